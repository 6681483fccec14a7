"""A label table in memory, and the rows that ids find in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from imaging_io.errors import UsageError
from imaging_io.names import find_column, loose
from imaging_io.tables import cells
from imaging_io.tables.columns import Column, names_patient, names_uid
from imaging_io.tables.layout import TableLayout
from imaging_io.tables.rows import TableFile
from imaging_io.tables.spec import ROW_NUMBER, LabelSpec
from imaging_io.tables.typed_cells import DATE, LONG_NUMBER, NUMBER, as_number

Ids = Sequence[str | None]
_YES_OR_NO = frozenset({"0", "1", "yes", "no", "true", "false", "case", "control"})


class Origin(NamedTuple):
    """Where a column's cells came from, for messages."""

    layout: TableLayout
    rows: np.ndarray  # each row's number in that file; 0 where the file had none


class IdIndex(NamedTuple):
    """A column's distinct ids in order, each with the first row that has it."""

    hashes: np.ndarray
    rows: np.ndarray

    def find(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.full(len(hashes), -1, np.int32)
        at = self.hashes[:-1].searchsorted(hashes)
        return np.where(self.hashes[at] == hashes, self.rows[at], np.int32(-1))


@dataclass(eq=False)
class LabelTable:
    spec: LabelSpec
    origins: dict[str, Origin]  # of every column, in order
    text: dict[str, Column]
    hashed: dict[str, np.ndarray]  # UID columns, whose text is not worth its memory; and a key of several columns
    stored_as: dict[str, np.ndarray]  # for a workbook or Parquet, each cell's type: see `typed_cells`
    last_file: Origin  # which may have given no column but the one that it was joined on
    links: tuple[str, ...] = ()  # the columns that several files were joined on
    notes: tuple[str, ...] = ()  # on that join, and on the choice of a sheet
    _indexes: dict[str, IdIndex] = field(default_factory=dict, repr=False)

    @classmethod
    def of_file(cls, spec: LabelSpec, file: TableFile) -> Self:
        layout = file.layout
        asked = {column for _, column in spec.columns} | {spec.group_by, *spec.stratify}
        uids = [name for name in layout.columns if names_uid(name) and not find_column(name, filter(None, asked))]
        # Buffers that grow in place: many small arrays, once joined, would leave as much again in holes.
        hashes, rows = {name: bytearray() for name in uids}, bytearray()
        types = defaultdict[str, bytearray](bytearray)
        parts: dict[str, list[Column]] = {name: [] for name in layout.columns if name not in uids}
        for block in file.blocks(layout):
            rows += block.rows.astype(np.int32).tobytes()
            for name in hashes:
                hashes[name] += cells.id_hashes(block.cells[name]).tobytes()
            for name in parts:
                parts[name].append(Column.of(block.cells[name]))
            for name, stored in zip(layout.columns, block.stored_as, strict=False):
                types[name] += stored.tobytes()
        if not rows:
            raise UsageError(f"{layout.path} has a header but no rows. Give a table with a row for each source.")
        missing = cells.MISSING | {*spec.na_values}
        text = {name: Column.concatenate(parts.pop(name)).composed().without(missing) for name in list(parts)}
        pa.default_memory_pool().release_unused()
        hashed = {name: np.frombuffer(buffer, "<u8") for name, buffer in hashes.items()}
        for column in hashed.values():  # NA is no UID, and must not join two rows
            column[np.isin(column, cells.id_hashes(list(missing)))] = 0
        stored_as = {name: found for name, buffer in types.items() if (found := np.frombuffer(buffer, np.uint8)).any()}
        origin = Origin(layout, np.frombuffer(rows, np.int32))
        if spec.key == ROW_NUMBER:
            hashed[ROW_NUMBER] = _row_numbers(origin)
        return cls(spec, dict.fromkeys(layout.columns, origin), text, hashed, stored_as, origin, notes=file.notes)

    def __len__(self) -> int:
        return len(self.origin().rows)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.origins)

    def origin(self, column: str = "") -> Origin:
        """That of the first file, for a key that is no column."""
        return self.origins.get(column) or next(iter(self.origins.values()))

    def where(self, column: str, row: int) -> str:
        """A cell's file and row, as a message gives them."""
        layout, rows = self.origin(column)
        return f"{layout.path}, row {rows[row]}"

    def is_unnamed(self, column: str) -> bool:
        return column in self.origin(column).layout.unnamed

    def column(self, name: str | None) -> str | None:
        """The table's own spelling of a column's name, if it has that column."""
        return find_column(name, self.text) if name else None

    def patient_columns(self) -> list[str]:
        """Columns that identify the patient, the surest first."""
        found = [name for name in self.text if names_patient(name)]
        found = [name for name in found if loose(name) != "case" or not self._says_yes_or_no(name)]
        return sorted(found, key=lambda name: "patient" not in loose(name))

    def most_patients(self) -> int:
        """An upper bound on the patients, of whom each may have many rows."""
        studies = [name for name in self.columns if loose(name) in ("studyuid", "studyinstanceuid")]
        counts = (len(self.index(name).rows) for name in (*self.patient_columns(), *studies))
        return min(filter(None, counts), default=len(self))

    def find(self, column: str, ids: Ids, hashes: np.ndarray | None = None) -> np.ndarray:
        """Each id's first row, or -1. A cell that was stored as the number 7 is found by 007 too."""
        rows = self.index(column).find(cells.id_hashes(ids) if hashes is None else hashes)
        if column in self.stored_as and len(lacking := np.flatnonzero(rows < 0)):
            found = self.index(column).find(cells.id_hashes([as_number(ids[at]) for at in lacking.tolist()]))
            rows[lacking] = np.where(self.stored_as[column][found] == NUMBER, found, -1)
        return rows

    def lost_ids(self, column: str, among: np.ndarray | bool = True) -> str | None:
        """A sentence on the first of these rows whose id a spreadsheet changed beyond recall."""
        stored_as = self.stored_as.get(column, np.zeros(1))
        if not (is_lost := np.isin(stored_as, (LONG_NUMBER, DATE)) & among).any():
            return None
        row = int(is_lost.argmax())
        turned = "a date" if stored_as[row] == DATE else "a number that keeps only 15 digits"
        return (
            f"{is_lost.sum():,} id(s) in column {column}, first in {self.where(column, row)}, are stored as {turned}, "
            "as a spreadsheet makes of ids that look like one. Format the column as text and enter them again."
        )

    def index(self, column: str) -> IdIndex:
        if column not in self._indexes:
            hashes = self.hashes(column)
            rows = np.argsort(hashes, kind="stable").astype(np.int32)[np.count_nonzero(hashes == 0) :]
            hashes, is_first = hashes[rows], np.ones(len(rows), bool)
            is_first[1:] = hashes[1:] != hashes[:-1]
            found = IdIndex(hashes, rows) if is_first.all() else IdIndex(hashes[is_first], rows[is_first])
            self._indexes[column] = found
        return self._indexes[column]

    def first_rows(self, column: str) -> np.ndarray:
        """For each row, the first one with the same id in this column; -1 where it has none."""
        pieces = np.array_split(self.hashes(column), len(self) // 2**17 + 1)  # bounds the temporary arrays
        return np.concatenate([self.index(column).find(piece) for piece in pieces])

    def same_ids(self, one: str, other: str) -> bool:
        """Whether two columns name the same things row by row, as a slide's id and its file name do."""
        first, second = (self.hashes(name, slice(100)) for name in (one, other))
        return np.array_equal(first, second) and np.array_equal(self.hashes(one), self.hashes(other))

    def hashes(self, column: str, rows: slice | np.ndarray | None = None) -> np.ndarray:
        """A column's cells as ids, in all rows or a few."""
        if column not in self.hashed and column not in self.text:
            self.hashed[column] = cells.combined_hashes([self.hashes(part) for part in self.spec.key_columns])
        if column in self.hashed:
            return self.hashed[column] if rows is None else self.hashed[column][rows]
        text = self.text[column]
        if rows is None:
            return cells.id_hashes(text.values)[text.codes]
        return cells.id_hashes(text.values.take(text.codes[rows]))

    def _says_yes_or_no(self, column: str) -> bool:
        return bool(cells.among(self.text[column].values.drop_null(), _YES_OR_NO).all())


def _row_numbers(origin: Origin) -> np.ndarray:
    layout, rows = origin
    expected = layout.first_row + np.arange(len(rows))
    if (shifted := rows != expected).any():
        raise UsageError(
            f"{layout.path}, row {expected[shifted.argmax()]}, is blank, so --label_key=row_number cannot tell "
            "which slide the rows below it belong to. Delete it, or write NA in its cells to hold a slide's place."
        )
    return cells.id_hashes([str(number + 1) for number in range(len(rows))])
