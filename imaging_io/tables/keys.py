"""Which of a label table's columns holds the ids of the sources, and which kind of id that is."""

import functools
import itertools
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.errors import UsageError
from imaging_io.names import loose
from imaging_io.tables import cells
from imaging_io.tables.columns import names_an_id
from imaging_io.tables.labels import Ids, LabelTable
from imaging_io.tables.typed_cells import NUMBER

FOLDER, FILE_NAME = "folder", "file name"
SPELLED_ALIKE = "its ids kept their leading zeros, and gained no .0 or thousands separator"
IdsByKind = Mapping[str, Ids]  # from fine to coarse; each list has an entry for every source


class Key(NamedTuple):
    """What a table is joined on. In a key of several columns, commas part both the columns and their kinds."""

    column: str
    kind: str  # of id that the column holds, such as "slide" or "PatientID"

    @property
    def kinds(self) -> list[str]:
        return self.kind.split(",")


class Matches(NamedTuple):
    """What some sources' ids find in a table."""

    kinds: list[str]
    counts: Counter[Key]  # how many sources each possible key finds
    spellings: set[tuple[Key, int, str]]  # the ids that found a cell stored as a number, each with that cell's row


def path_ids(paths: Iterable[str], kind: str) -> list[str | None]:
    """The name of each file, or of its folder."""
    return [posixpath.basename(posixpath.dirname(path) if kind == FOLDER else path) for path in paths]


def find_rows(table: LabelTable, key: Key, ids: IdsByKind) -> np.ndarray:
    """Each source's first row, or -1."""
    if len(key.kinds) == 1:
        return table.find(key.column, ids[key.kind])
    return _joint_rows(table, [table.find(column, ids[kind]) for column, kind in _parts(table, key)])


def count_matches(table: LabelTable, ids: IdsByKind) -> Matches:
    """Tries each possible key on these sources. Workers can count apart, and `choose_key` adds up."""
    named, every_id = table.spec.key_columns, [one for values in ids.values() for one in values]
    hashes = cells.id_hashes(every_id)
    found: dict[Key, np.ndarray] = {}
    spellings = set[tuple[Key, int, str]]()
    for column in named or _possible_keys(table):
        by_kind = table.find(column, every_id, hashes).reshape(len(ids), -1)
        for kind, rows in itertools.compress(zip(ids, by_kind, strict=True), by_kind.max(axis=1, initial=-1) >= 0):
            if kind == FOLDER and not (named or names_an_id(column) or FOLDER in loose(column)):
                continue  # folders are often named after classes
            found[key := Key(column, kind)] = rows
            spellings.update((key, *pair) for pair in number_spellings(table, column, ids[kind], rows))
    if len(named) > 1:
        choices = itertools.product(*([key for key in found if key.column == column] for column in named))
        found = {
            Key(",".join(named), ",".join(key.kind for key in keys)): _joint_rows(table, [found[key] for key in keys])
            for keys in choices
            if len({key.kind for key in keys}) == len(keys)
        }
    return Matches(list(ids), +Counter({key: int((rows >= 0).sum()) for key, rows in found.items()}), spellings)


def choose_key(table: LabelTable, matches: Iterable[Matches]) -> Key:
    """The column that holds the finest kind of id."""
    kinds, counts, spellings = list[str](), Counter[Key](), set[tuple[Key, int, str]]()
    for some in matches:
        kinds = some.kinds
        counts.update(some.counts)
        spellings |= some.spellings

    def rank(key: Key) -> list[int]:
        return [kinds.index(kind) for kind in key.kinds]

    best: dict[str, Key] = {}
    for key in sorted(_plausible(table, list(counts), kinds), key=lambda key: (-counts[key], rank(key), key.column)):
        best.setdefault(key.column, key)
    if not best:
        raise _no_match(table, kinds)
    finest = min(best.values(), key=rank).kind
    first, *rivals = (key for key in best.values() if key.kind == finest)
    if names_an_id(first.column):  # then a site called S1 is no rival for the slide S1
        rivals = [key for key in rivals if names_an_id(key.column)]
    if rivals := [key for key in rivals if not table.same_ids(key.column, first.column)]:
        raise UsageError(
            f"Columns {first.column} and {rivals[0].column} of {table.spec.path} both match sources by {finest}. "
            "Name the right one with --label_key."
        )
    for part in _parts(table, first):
        check_spellings(table, part.column, [(row, spelling) for key, row, spelling in spellings if key == part])
    return first


def number_spellings(table: LabelTable, column: str, ids: Ids, rows: np.ndarray) -> Iterator[tuple[int, str]]:
    """Those of the ids whose rows hold a number in this column, and not text."""
    if column in table.stored_as:
        for at in np.flatnonzero((rows >= 0) & (table.stored_as[column][rows] == NUMBER)).tolist():
            yield int(rows[at]), str(ids[at]).strip().lower()


def check_spellings(table: LabelTable, column: str, spellings: Iterable[tuple[int, str]]) -> None:
    """The number 7 stands for the id 007 only if no other id, such as 7 or 07, would have become 7 too."""
    rows = Counter(row for row, _ in {(row, cells.without_extension(one)) for row, one in spellings})
    if doubtful := [row for row, count in rows.items() if count > 1]:
        raise UsageError(
            f"{table.where(column, min(doubtful))}: {column} is stored as a number, which fits several ids, as 7 fits "
            "both 007 and 07. Format the column as text and enter the ids again."
        )


def _parts(table: LabelTable, key: Key) -> list[Key]:
    return [key] if len(key.kinds) == 1 else list(map(Key, table.spec.key_columns, key.kinds))


def _joint_rows(table: LabelTable, found: Sequence[np.ndarray]) -> np.ndarray:
    """The rows in which all of the key's columns match, given those in which each one does."""
    parts = zip(table.spec.key_columns, found, strict=True)
    hashes = cells.combined_hashes([np.where(rows < 0, 0, table.hashes(column, rows)) for column, rows in parts])
    return table.index(",".join(table.spec.key_columns)).find(hashes)


def _plausible(table: LabelTable, keys: Sequence[Key], kinds: Sequence[str]) -> list[Key]:
    """Of the keys that match something, those that may be meant."""
    patients = table.patient_columns()
    # A column that matches the id it is named after is not tried as any other id: patient 7 is not accession 7.
    # A slide's ids are parts of one name, so there any may serve.
    promised = {
        (column, kind)
        for key in (() if "slide" in kinds else keys)
        for column, kind in _parts(table, key)
        if loose(column) == loose(kind) or (kind == "PatientID" and column in patients)
    }
    settled = {column for column, _ in promised}
    kept = [key for key in keys if all(part in promised or part.column not in settled for part in _parts(table, key))]
    # A folder may hold the scans of others too, so it names a scan only where nothing else does.
    return [key for key in kept if key.kind != FOLDER] or kept


@functools.lru_cache(maxsize=1)  # each series asks, and the answer takes a look at every cell
def _possible_keys(table: LabelTable) -> list[str]:
    return [name for name in table.columns if _may_be_key(table, name)]


def _may_be_key(table: LabelTable, column: str) -> bool:
    """A grade of 1 or a running number must not be taken for the slide 1.svs."""
    if column in table.hashed or names_an_id(column):
        return True
    text = table.text[column]
    if np.isnan(cells.to_numbers(text.values.drop_null())).any():
        return True
    counts_rows = table.is_unnamed(column) or loose(column) in ("index", "row", "#", "unnamed:0")
    has_better = any(map(names_an_id, table.columns))
    return len(text.values) == len(table) and not counts_rows and not has_better


def _no_match(table: LabelTable, kinds: Sequence[str]) -> UsageError:
    spec = table.spec
    where = f"No {'row' if len(spec.key_columns) > 1 else 'cell'} in column {spec.key}" if spec.key else "No column"
    causes = [*table.notes, *filter(None, map(table.lost_ids, spec.key_columns or filter(names_an_id, table.columns)))]
    remedy = (
        f"Check that the table belongs to these inputs and that {SPELLED_ALIKE}. Name the id column with --label_key."
    )
    return UsageError(
        " ".join([f"{where} of {spec.path} matches any source by {' or '.join(kinds)}.", *causes, remedy])
    )
