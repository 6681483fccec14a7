"""Joins a label table to slides, DICOM files or the records of a dataset: what is stored, and which row is whose.

A source has ids of several kinds, such as a slide's name and its patient. The finest kind that matches is used:

    ids = {"slide": names, "patient": patients}
    join = join_ids(table, [ids])
    labels = join.labels(join.rows(ids[join.key.kind]))
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from imaging_io.dataset.manifest import INDEX_COLUMNS, Feature
from imaging_io.errors import UsageError
from imaging_io.names import caseless, find_column, loose
from imaging_io.tables import cells
from imaging_io.tables.columns import Column, names_an_id, names_personal_detail, names_site, names_uid, typed
from imaging_io.tables.labels import Key, LabelTable
from imaging_io.tables.private_values import looks_like

MAX_UNLISTED_COLUMNS = 20


class Join:
    """A source's row is an index into the table, or -1 where it has none."""

    def __init__(self, table: LabelTable, key: Key, reserved: Collection[str] = ()) -> None:
        """`reserved` has the names of the records' other features, which no label may take."""
        self.table, self.key = table, key
        self._index = table.index(key.column)
        self.withheld: dict[str, str] = {}  # columns left out for their values, each with what they look like
        self.stored = self._choose_columns({*map(loose, (*reserved, *INDEX_COLUMNS))})  # feature name to column name
        self._typed: dict[str, Column] = {}
        self.features: dict[str, Feature] = {name: self._column(c).feature() for name, c in self.stored.items()}
        self._check_repeats()

    def rows(self, ids: Sequence[str | None]) -> np.ndarray:
        """The row of each id of the key's kind. Ask for many at once."""
        return self._index.find(cells.id_hashes(ids))

    def labels(self, rows: np.ndarray) -> list[dict[str, Any]]:
        """Every stored feature of each row. None is an absent feature."""
        columns = {name: self.values(column, rows) for name, column in self.stored.items()}
        return [{name: values[number] for name, values in columns.items()} for number in range(len(rows))]

    def values(self, column: str, rows: np.ndarray) -> list[Any]:
        """A column's cells, as numbers where it holds numbers."""
        return self._column(column).at(rows)

    def texts(self, column: str | None, rows: np.ndarray) -> list[str | None]:
        """A column's cells as they were written; all None for no column."""
        return self.table.text[column].at(rows) if column else [None] * len(rows)

    def distinct(self, column: str, limit: int) -> list[Any]:
        return self._column(column).values.drop_null()[:limit].to_pylist()

    def unmatched(self, rows: np.ndarray) -> int:
        """How many of the table's rows are left over, given every source's row (in any order, repeats and -1 too)."""
        seen = np.zeros(len(self.table) + 1, bool)
        seen[rows] = True
        seen[-1] = False  # -1 marks both a source with no row and a row with no id
        return len(self.table) - int(seen[self.table.first_rows(self.key.column)].sum())

    def notes(self, rows: np.ndarray) -> list[str]:
        """Sentences for the closing summary, given every source's row."""
        column, kind = self.key
        by = "" if loose(column) == loose(kind) else f", by {kind}"
        notes = [f"Labels were joined on {column}{by}."]
        if unmatched := self.unmatched(rows):
            notes.append(f"{unmatched:,} of the {len(self.table):,} rows in the label table matched no source.")
        notes += self._column_notes()
        for name, feature in self.features.items():
            words = [value for value in feature.classes or () if isinstance(value, str)]
            if len({caseless(word) for word in words}) < len(words):
                notes.append(f"Label {name} has classes that differ only in letter case; they were kept apart.")
            if 0 < sum(map(cells.is_number, words)) < len(words):
                notes.append(f"Label {name} mixes numbers and words, so it is stored as text; see --na_values.")
        return notes

    def _column_notes(self) -> list[str]:
        """Only names of columns, never their cells."""
        notes = [f"Stored labels: {', '.join(self.stored) or 'none'}."]
        left_out = [
            f"{name} ({self.withheld.get(name, 'by its name')})"
            for name in self.table.text
            if name in self.withheld or (self._is_private_by_name(name) and name != self.key.column)
        ]
        if left_out and not self.table.spec.columns:
            notes.append(f"Left out as private: {', '.join(left_out)}. To choose yourself, pass --label_columns.")
        return notes

    def _column(self, name: str) -> Column:
        if name not in self._typed:
            table, text = self.table, self.table.text[name]
            is_id = name in (*table.spec.text_columns, self.key.column, *table.patient_columns())
            self._typed[name] = text if is_id else typed(text, name, table.layout, table.rows)
        return self._typed[name]

    def _choose_columns(self, reserved: set[str]) -> dict[str, str]:
        table, path = self.table, self.table.spec.path
        wanted = table.spec.columns or [(name, name) for name in self._unlisted_labels()]
        if not table.spec.columns and len(wanted) > MAX_UNLISTED_COLUMNS:
            raise UsageError(
                f"{path} has {len(wanted)} label columns, and at most {MAX_UNLISTED_COLUMNS} are stored unasked. "
                "Choose the ones that you need with --label_columns."
            )
        stored: dict[str, str] = {}
        for feature, column in wanted:
            if loose(feature) in reserved and self._is_read_otherwise(column):
                continue
            if loose(feature) in reserved or caseless(feature) in map(caseless, stored):
                raise UsageError(
                    f"Column {column} of {path} cannot be stored as {feature}, since records have another feature of "
                    f"that name. Rename it, as in --label_columns=label_{loose(feature)}={column}, or leave it out."
                )
            stored[feature] = column
        return stored

    def _is_read_otherwise(self, column: str) -> bool:
        if loose(column) in ("split", "mpp") or column == self.key.column:
            return True
        return names_an_id(column) and self.table.same_ids(column, self.key.column)

    def _unlisted_labels(self) -> list[str]:
        table, spec = self.table, self.table.spec
        asked = {spec.stratify, *spec.text_columns, *(find_column(name, table.text) for name in spec.wanted)}
        candidates, patients = list(filter(self._may_be_label, table.text)), table.most_patients()
        for name in candidates:
            if name not in asked:
                earlier = "as in the dataset" if find_column(name, spec.withheld) else None
                if kind := looks_like(name, table.text[name], patients) or earlier:
                    self.withheld[name] = kind
        return [name for name in candidates if name not in self.withheld]

    def _is_private_by_name(self, column: str) -> bool:
        table = self.table
        names_group = column == table.spec.group_by and not names_site(column)
        return column in table.patient_columns() or names_personal_detail(column) or names_group

    def _may_be_label(self, column: str) -> bool:
        bookkeeping = column in self.table.layout.unnamed or names_uid(column)
        return not (self._is_private_by_name(column) or bookkeeping or self._is_read_otherwise(column))

    def _check_repeats(self) -> None:
        table = self.table
        if len(self._index.rows) == len(table):
            return
        firsts = table.first_rows(self.key.column)
        later = np.flatnonzero((firsts >= 0) & (firsts != np.arange(len(table), dtype=np.int32)))
        earlier = firsts[later]
        steering = [table.column("split"), table.spec.group_by, *table.patient_columns()]
        measured = [*self.stored.values(), table.column("mpp"), table.spec.stratify]
        compared = {name: table.hashes(name) for name in steering if name}
        compared |= {name: self._column(name).codes for name in measured if name and name not in compared}
        for name, codes in compared.items():
            if (differ := codes[earlier] != codes[later]).any():
                first = differ.argmax()
                raise UsageError(
                    f"{table.spec.path}: rows {table.rows[earlier[first]]} and {table.rows[later[first]]} have the "
                    f"same {self.key.column} but differ in {name}. Mend or delete one, join on a finer column with "
                    "--label_key, or leave that column out of --label_columns."
                )


def join_ids(
    table: LabelTable, batches: Iterable[Mapping[str, Sequence[str | None]]], reserved: Collection[str] = ()
) -> Join:
    """The join on the finest key that matches. Each batch lists some sources' ids by kind, from fine to coarse."""
    counts, kinds = Counter[Key](), list[str]()
    for ids in batches:
        counts, kinds = counts + table.count_matches(ids), list(ids)
    return Join(table, table.choose_key(counts, kinds), reserved)
