"""Reads a label table from its files. Several, such as one of slides and one of patients, are joined into one."""

import functools
from dataclasses import replace

import numpy as np
import pyarrow as pa

from imaging_io.errors import UsageError
from imaging_io.names import find_column, loose
from imaging_io.tables.columns import Column, names_an_id
from imaging_io.tables.keys import SPELLED_ALIKE, check_spellings, number_spellings
from imaging_io.tables.labels import LabelTable, Origin
from imaging_io.tables.spec import LabelSpec, resolve_names

_MAX_GROWTH = 20  # a join may have this many times the rows of its two tables


def read_table(spec: LabelSpec) -> LabelTable:
    spec, files = resolve_names(spec)
    return functools.reduce(_merge, (LabelTable.of_file(spec, file) for file in files))


def _merge(left: LabelTable, right: LabelTable) -> LabelTable:
    """A row for each pair of rows that share an id. Under --unlabelled=zero, the first table's other rows too."""
    named = [name for name in left.columns if not left.is_unnamed(name)]
    others = [name for name in right.columns if not right.is_unnamed(name)]
    shared = {found: name for name in others if (found := find_column(name, named))}  # left's spelling to right's
    notes = (*left.notes, *right.notes)
    if not shared:
        cause = f"{left.origin().layout.path} and {right.origin().layout.path} share no column to be joined on."
        raise UsageError(" ".join([cause, "Give the id the same header in both.", *notes]))
    link = _link(left, right, shared)
    left_ids, right_ids = _link_ids(left, link, right, shared[link]), _link_ids(right, shared[link], left, link)
    order = np.argsort(right_ids, kind="stable")
    starts = np.searchsorted(right_ids[order], left_ids)
    counts = np.where(left_ids == 0, 0, np.searchsorted(right_ids[order], left_ids, "right") - starts)
    paths = left.origin(link).layout.path, right.origin().layout.path
    left_over = counts == 0, (right_ids == 0) | ~np.isin(right_ids, left_ids)
    lost = list(filter(None, [left.lost_ids(link, left_over[0]), right.lost_ids(shared[link], left_over[1])]))
    if not counts.any() or (lost and left.spec.zero):
        cause = "cannot be joined" if counts.any() else "have no value in common"
        raise UsageError(
            " ".join([f"{paths[0]} and {paths[1]} {cause} in {link}.", *(lost or [f"Check that {SPELLED_ALIKE}."])])
        )
    if counts.sum() > _MAX_GROWTH * (len(left) + len(right)):
        raise UsageError(f"{link} repeats too often in both {' and '.join(paths)} to join them. Give both a finer id.")
    copies = np.maximum(counts, left.spec.zero)
    from_left = np.repeat(np.arange(len(left)), copies)
    nth = np.arange(len(from_left)) - (copies.cumsum() - copies)[from_left]
    from_right = np.where(counts[from_left] > 0, order[(starts[from_left] + nth).clip(max=len(order) - 1)], -1)

    first, second = _taken(left, from_left), _taken(right, from_right)
    for name, other in shared.items():
        if name != link:
            _check_agreement(first, name, second, other)
    note = (
        f"The tables were joined on {link}: {left_over[0].sum():,} of the {len(left):,} rows in {paths[0]} and "
        f"{left_over[1].sum():,} of the {len(right):,} rows in {paths[1]} matched nothing in the other."
    )
    for name in others:
        if name not in shared.values():
            first.origins[name] = second.origins[name]
            for mine, theirs in zip(_stores(first), _stores(second), strict=True):
                mine.update({name: theirs[name]} if name in theirs else {})
    return replace(first, last_file=second.last_file, links=(*left.links, link), notes=(*notes, note, *lost))


def _stores(table: LabelTable) -> tuple[dict, ...]:
    return table.text, table.hashed, table.stored_as


def _link(left: LabelTable, right: LabelTable, shared: dict[str, str]) -> str:
    """The shared column to join on: of several, the id that tells most rows apart."""
    paths = f"{left.origin().layout.path} and {right.origin().layout.path}"
    ids = [name for name in shared if names_an_id(name)] or list(shared)
    # Two tables may each number their own rows in a column named id, so one that says whose id it is comes first.
    ids = [name for name in ids if loose(name) != "id"] or ids
    link = max(ids, key=lambda name: len(right.index(shared[name]).rows))
    if not (names_an_id(link) or _is_unique(left, link) or _is_unique(right, shared[link])):
        raise UsageError(
            f"{paths} share only {', '.join(shared)}, which is no id. Give the id the same header in both."
        )
    return link


def _is_unique(table: LabelTable, column: str) -> bool:
    return len(table.index(column).rows) == np.count_nonzero(table.hashes(column))


def _link_ids(table: LabelTable, column: str, other: LabelTable, other_column: str) -> np.ndarray:
    """Each row's id. Where the other table stored it as a number, as 7 for 007, it is spelled as that one has it."""
    if other_column not in other.stored_as or column not in table.text:
        return table.hashes(column)
    text = table.text[column]
    ids = text.values.to_pylist()
    rows = other.find(other_column, ids)
    check_spellings(other, other_column, number_spellings(other, other_column, ids, rows))
    return np.where(rows[text.codes] < 0, table.hashes(column), other.hashes(other_column, rows)[text.codes])


def _taken(table: LabelTable, rows: np.ndarray) -> LabelTable:
    """These rows of a table; an empty one for -1."""

    def take(values: np.ndarray) -> np.ndarray:
        return np.where(rows < 0, 0, values[rows]).astype(values.dtype)

    def take_text(column: Column) -> Column:
        # Only the values in use stay, so that a dropped row gives no class.
        used, codes = np.unique(np.where(rows < 0, -1, column.codes[rows].astype(np.int32)), return_inverse=True)
        values = Column.of(column.values.take(pa.array(used, mask=used < 0)))
        return Column(values.values, values.codes[codes])

    origins = {id(origin): Origin(origin.layout, take(origin.rows)) for origin in table.origins.values()}
    return LabelTable(
        table.spec,
        {name: origins[id(origin)] for name, origin in table.origins.items()},
        {name: take_text(column) for name, column in table.text.items()},
        {name: take(hashes) for name, hashes in table.hashed.items()},
        {name: take(types) for name, types in table.stored_as.items()},
        origins[id(table.origin())],
    )


def _check_agreement(first: LabelTable, name: str, second: LabelTable, other: str) -> None:
    """A column that both tables have is read from the first, so it must say all that the second does."""
    ours, theirs = _link_ids(first, name, second, other), _link_ids(second, other, first, name)
    if (differ := (ours != theirs) & (theirs != 0)).any():
        row = int(differ.argmax())
        raise UsageError(
            f"{first.where(name, row)}, and {second.where(other, row)}, belong together but differ in {name}. "
            "Mend one, or rename or delete that column in one table."
        )
