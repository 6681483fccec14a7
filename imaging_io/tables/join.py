"""Joins a label table to slides, DICOM files or the records of a dataset: what is stored, and which row is whose.

A source has ids of several kinds, such as a slide's name and its patient. The finest kind that matches is used:

    ids = {"slide": names, "patient": patients}
    join = join_ids(table, [ids])
    labels = join.labels(join.rows(ids))
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from imaging_io.names import caseless, find_column, loose
from imaging_io.tables import cells
from imaging_io.tables.boxes import Boxes, BoxRows
from imaging_io.tables.columns import Column, typed
from imaging_io.tables.keys import IdsByKind, Key, choose_key, count_matches, find_rows
from imaging_io.tables.labels import LabelTable
from imaging_io.tables.stored_columns import StoredColumns

LISTED = "label"  # under --unlabelled=zero, the feature that marks the rows of a table with no numbers to store


class Join:
    """A source's row is an index into the table, or -1 where it has none.

    Under --unlabelled=zero it gets `zero_row` instead. That row has 0 for each number that is stored, and nothing else.
    Of joined tables, only the last may leave sources out: one that the first lacks could be anyone's.
    """

    def __init__(self, table: LabelTable, key: Key, reserved: Collection[str] = ()) -> None:
        """`reserved` has the names of the records' other features, which no label may take."""
        self.table, self.key, self.zero_row = table, key, len(table)
        self._choice = StoredColumns(table, key.column, reserved)
        self.stored, self.withheld = dict(self._choice.by_feature), self._choice.withheld  # feature to column name
        self._typed: dict[str, Column] = {}
        self._zeroed = self._add_zeros() if table.spec.zero else []
        self.features: dict[str, Feature] = {name: self._column(c).feature() for name, c in self.stored.items()}
        self._box_rows = None
        if box_columns := table.spec.box_columns:
            self._box_rows = BoxRows(table, key.column, self._column(box_columns[4]) if box_columns[4:] else None)
        self._check_repeats()

    def rows(self, ids: IdsByKind) -> np.ndarray:
        """The row of each source, from its ids of the key's kinds. Ask for many at once."""
        rows = find_rows(self.table, self.key, ids)
        return np.where(rows < 0, self.zero_row, rows) if self.table.spec.zero and not self.table.links else rows

    def boxes(self, rows: np.ndarray) -> list[Boxes]:
        """The boxes of each source, from all the rows with its id. Needs `LabelSpec.box_columns`."""
        assert self._box_rows
        return self._box_rows.at(rows)

    def box_classes(self) -> tuple[Any, ...]:
        return self._box_rows.classes if self._box_rows else ()

    def labels(self, rows: np.ndarray) -> list[dict[str, Any]]:
        """Every stored feature of each row. None is an absent feature."""
        columns = {name: self.values(column, rows) for name, column in self.stored.items()}
        return [{name: values[number] for name, values in columns.items()} for number in range(len(rows))]

    def values(self, column: str, rows: np.ndarray) -> list[Any]:
        """A column's cells, as numbers where it holds numbers."""
        return self._column(column).at(rows if column in self._zeroed else self._without_zero_row(rows))

    def texts(self, column: str | None, rows: np.ndarray) -> list[str | None]:
        """A column's cells as they were written; all None for no column."""
        return self.table.text[column].at(self._without_zero_row(rows)) if column else [None] * len(rows)

    def listed(self, column: str, rows: np.ndarray) -> np.ndarray:
        """Those of these rows that the column's file has, and that --unlabelled=zero did not add."""
        rows = rows[self._without_zero_row(rows) >= 0]
        return rows[self.table.origin(column).rows[rows] > 0]

    def distinct(self, column: str, limit: int) -> list[Any]:
        return self._column(column).values.drop_null()[:limit].to_pylist()

    def unmatched(self, rows: np.ndarray) -> np.ndarray:
        """Which of the table's rows are left over, given every source's row (in any order, repeats and -1 too)."""
        seen = np.zeros(len(self.table) + 1, bool)
        seen[rows] = True
        seen[-1] = False  # marks both a source with no row and a row with no id
        return ~seen[self.table.first_rows(self.key.column)]

    def lost_ids(self, rows: np.ndarray) -> list[str]:
        """Sentences on the left-over rows whose ids a spreadsheet changed, given every source's row."""
        columns = [name for name in self.table.spec.key_columns or [self.key.column] if name in self.table.stored_as]
        return list(filter(None, (self.table.lost_ids(name, self.unmatched(rows)) for name in columns)))

    def notes(self, rows: np.ndarray) -> list[str]:
        """Sentences for the closing summary, given every source's row."""
        column, kind = self.key
        by = "" if loose(column) == loose(kind) else f", by {' and '.join(self.key.kinds)}"
        notes = [f"Labels were joined on {column}{by}.", *self.table.notes]
        if unmatched := self.unmatched(rows).sum():
            notes.append(f"{unmatched:,} of the {len(self.table):,} rows in the label table matched no source.")
        notes += [*self.lost_ids(rows), *self._choice.notes(self.stored)]
        if zeroed := [name for name, column in self.stored.items() if column in self._zeroed]:
            notes.append(f"What the table does not list has 0 in {', '.join(zeroed)}.")
        for name, feature in self.features.items():
            words = [value for value in feature.classes or () if isinstance(value, str)]
            if len({caseless(word) for word in words}) < len(words):
                notes.append(f"Label {name} has classes that differ only in letter case; they were kept apart.")
            if 0 < sum(map(cells.is_number, words)) < len(words):
                notes.append(f"Label {name} mixes numbers and words, so it is stored as text; see --na_values.")
        return notes

    def _without_zero_row(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows == self.zero_row, -1, rows) if self.table.spec.zero else rows

    def _column(self, name: str) -> Column:
        if name not in self._typed:
            table, text = self.table, self.table.text[name]
            is_id = name in (*table.spec.text_columns, self.key.column, *table.patient_columns(), *table.links)
            self._typed[name] = text if is_id else typed(text, name, *table.origin(name))
        return self._typed[name]

    def _add_zeros(self) -> list[str]:
        """Adds `zero_row` to the columns of numbers, and gives their names. Of joined tables, the last has those."""
        table, last = self.table, self.table.last_file
        names = [
            name for name in self.stored.values() if table.origin(name) is last and self._column(name).holds_numbers()
        ]
        if not names and not table.spec.box_columns:
            if find_column(LISTED, [*self.stored, *table.text]):
                raise UsageError(
                    f"--unlabelled=zero needs a label of numbers, but {table.spec.path} gives none to store. Write 1 "
                    f"for the positives in column {LISTED}, or rename it to have them marked in a new one."
                )
            names, self.stored[LISTED] = [LISTED], LISTED
            self._typed[LISTED] = Column(pa.array([1], pa.int64()), np.zeros(len(table), np.uint8))
        for name in names:
            column = self._column(name)
            longer = Column(column.values, np.append(column.codes, column.codes[:1]))
            self._typed[name] = longer.zeroed(np.append(last.rows == 0, True))
        return names

    def _check_repeats(self) -> None:
        table = self.table
        if len(table.index(self.key.column).rows) == len(table):
            return
        firsts = table.first_rows(self.key.column)
        later = np.flatnonzero((firsts >= 0) & (firsts != np.arange(len(table), dtype=np.int32)))
        earlier = firsts[later]
        steering = [table.column("split"), table.spec.group_by, *table.patient_columns()]
        measured = [*self.stored.values(), *map(table.column, ("mpp", *table.spec.stratify))]
        compared = {name: table.hashes(name) for name in steering if name}
        compared |= {name: self._column(name).codes for name in measured if name and name not in compared}
        for name, codes in compared.items():
            if (differ := codes[earlier] != codes[later]).any():
                layout, rows = table.origin(name)
                first = differ.argmax()
                as_class = "name it last in --box_columns as the boxes' class, " * (len(table.spec.box_columns) == 4)
                raise UsageError(
                    f"{layout.path}: rows {rows[earlier[first]]} and {rows[later[first]]} have the same "
                    f"{self.key.column} but differ in {name}. Mend or delete one, join on a finer column with "
                    f"--label_key, {as_class}or leave that column out of --label_columns."
                )


def join_ids(table: LabelTable, batches: Iterable[IdsByKind], reserved: Collection[str] = ()) -> Join:
    """The join on the finest key that matches. Each batch lists some sources' ids by kind, from fine to coarse."""
    return Join(table, choose_key(table, (count_matches(table, ids) for ids in batches)), reserved)
