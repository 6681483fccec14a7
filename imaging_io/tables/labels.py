"""A label table in memory, and which of its columns holds the ids of the sources."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from imaging_io.errors import UsageError
from imaging_io.names import find_column, loose, require_column
from imaging_io.tables import cells
from imaging_io.tables.columns import Column, names_an_id, names_patient, names_uid
from imaging_io.tables.layout import TableLayout, inspect_table
from imaging_io.tables.rows import read_blocks

ROW_NUMBER = "row_number"
# A first row with one of these is a header, whatever else it holds.
_USUAL_KEYS = ("id", "slide", "slide_id", "file", "filename", "image_id", "patient", "patient_id", "case_id")
_YES_OR_NO = frozenset({"0", "1", "yes", "no", "true", "false", "case", "control"})


@dataclass(frozen=True)
class LabelSpec:
    """How to read a label table; the fields are the flags of like names."""

    path: str
    key: str | None = None
    columns: tuple[tuple[str, str], ...] = ()  # (feature, column)
    text_columns: tuple[str, ...] = ()
    na_values: tuple[str, ...] = ()
    group_by: str | None = None
    stratify: str | None = None
    # Without `columns`, a column is left out if its values look private. These two overrule that, either way.
    wanted: tuple[str, ...] = ()  # always stored: what thinning goes by, and on append the dataset's labels
    withheld: tuple[str, ...] = ()  # never stored: on append, the columns that the dataset left out


class Key(NamedTuple):
    """What a table is joined on."""

    column: str
    kind: str  # of id that the column holds, such as "slide" or "PatientID"


class _Index(NamedTuple):
    """A column's distinct ids in order, each with the first row that has it."""

    hashes: np.ndarray
    rows: np.ndarray

    def find(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.full(len(hashes), -1, np.int32)
        at = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[at] == hashes, self.rows[at], np.int32(-1))


@dataclass(eq=False)
class LabelTable:
    spec: LabelSpec
    layout: TableLayout
    rows: np.ndarray  # each row's number in the file, for messages
    text: dict[str, Column]
    hashed: dict[str, np.ndarray]  # UID columns, whose text is not worth its memory
    _indexes: dict[str, _Index] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, spec: LabelSpec) -> Self:
        spec, layout = resolve_names(spec)
        asked = {column for _, column in spec.columns} | {spec.group_by, spec.stratify}
        uids = [name for name in layout.columns if names_uid(name) and name not in asked]
        # Buffers that grow in place: many small arrays, once joined, would leave as much again in holes.
        hashes, rows = {name: bytearray() for name in uids}, bytearray()
        parts: dict[str, list[Column]] = {name: [] for name in layout.columns if name not in uids}
        for block in read_blocks(layout):
            rows += block.rows.astype(np.int32).tobytes()
            for name in hashes:
                hashes[name] += cells.id_hashes(block.cells[name]).tobytes()
            for name in parts:
                parts[name].append(Column.of(block.cells[name]))
        if not rows:
            raise UsageError(f"{spec.path} has a header but no rows. Give a table with a row for each source.")
        missing = cells.MISSING | {*spec.na_values}
        text = {name: Column.concatenate(parts.pop(name)).composed().without(missing) for name in list(parts)}
        pa.default_memory_pool().release_unused()
        hashed = {name: np.frombuffer(buffer, "<u8") for name, buffer in hashes.items()}
        table = cls(spec, layout, np.frombuffer(rows, np.int32), text, hashed)
        if spec.key == ROW_NUMBER:
            table._number_rows()
        return table

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.layout.columns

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

    def count_matches(self, ids: Mapping[str, Sequence[str | None]]) -> Counter[Key]:
        """How many of these sources each possible key would find. `ids` lists the sources' ids by kind."""
        hashes = {kind: cells.id_hashes(values) for kind, values in ids.items()}
        counts: Counter[Key] = Counter()
        for column in [self.spec.key] if self.spec.key else filter(self._may_be_key, self.columns):
            for kind, wanted in hashes.items():
                counts[Key(column, kind)] = int((self.index(column).find(wanted) >= 0).sum())
        return +counts

    def choose_key(self, counts: Mapping[Key, int], kinds: Sequence[str]) -> Key:
        """The column that holds the finest kind of id. `kinds` runs from fine to coarse."""
        best: dict[str, Key] = {}
        for key in sorted(counts, key=lambda key: (-counts[key], kinds.index(key.kind), key.column)):
            if counts[key]:
                best.setdefault(key.column, key)
        if not best:
            where = f"No cell in column {self.spec.key}" if self.spec.key else "No column"
            raise UsageError(
                f"{where} of {self.spec.path} matches any source by {' or '.join(kinds)}. Check that the table belongs "
                "to these inputs and that its ids kept their leading zeros, and name the id column with --label_key."
            )
        finest = min((key.kind for key in best.values()), key=kinds.index)
        first, *rivals = (key for key in best.values() if key.kind == finest)
        if names_an_id(first.column):  # then a site called S1 is no rival for the slide S1
            rivals = [key for key in rivals if names_an_id(key.column)]
        if rivals := [key for key in rivals if not self.same_ids(key.column, first.column)]:
            raise UsageError(
                f"Columns {first.column} and {rivals[0].column} of {self.spec.path} both match sources by {finest}. "
                "Name the right one with --label_key."
            )
        return first

    def index(self, column: str) -> _Index:
        if column not in self._indexes:
            hashes = self.hashes(column)
            rows = np.argsort(hashes, kind="stable").astype(np.int32)[np.count_nonzero(hashes == 0) :]
            hashes, is_first = hashes[rows], np.ones(len(rows), bool)
            is_first[1:] = hashes[1:] != hashes[:-1]
            self._indexes[column] = _Index(hashes, rows) if is_first.all() else _Index(hashes[is_first], rows[is_first])
        return self._indexes[column]

    def first_rows(self, column: str) -> np.ndarray:
        """For each row, the first one with the same id in this column; -1 where it has none."""
        pieces = np.array_split(self.hashes(column), len(self) // 2**17 + 1)  # bounds the temporary arrays
        return np.concatenate([self.index(column).find(piece) for piece in pieces])

    def same_ids(self, one: str, other: str) -> bool:
        """Whether two columns name the same things row by row, as a slide's id and its file name do."""
        first, second = (self.hashes(name, rows=100) for name in (one, other))
        return np.array_equal(first, second) and np.array_equal(self.hashes(one), self.hashes(other))

    def hashes(self, column: str, rows: int | None = None) -> np.ndarray:
        """A column's cells as ids, in all rows or the first few."""
        if column in self.hashed:
            return self.hashed[column][:rows]
        text = self.text[column]
        if rows:
            return cells.id_hashes(text.values.take(text.codes[:rows]))
        return cells.id_hashes(text.values)[text.codes]

    def _may_be_key(self, column: str) -> bool:
        """A grade of 1 or a running number must not be taken for the slide 1.svs."""
        if column in self.hashed or names_an_id(column):
            return True
        text = self.text[column]
        if np.isnan(cells.to_numbers(text.values.drop_null())).any():
            return True
        counts_rows = column in self.layout.unnamed or loose(column) in ("index", "row", "#", "unnamed:0")
        has_better = any(map(names_an_id, self.columns))
        return len(text.values) == len(self) and not counts_rows and not has_better

    def _says_yes_or_no(self, column: str) -> bool:
        return bool(cells.among(self.text[column].values.drop_null(), _YES_OR_NO).all())

    def _number_rows(self) -> None:
        expected = self.layout.first_row + np.arange(len(self))
        if (shifted := self.rows != expected).any():
            raise UsageError(
                f"{self.spec.path}, row {expected[shifted.argmax()]}, is blank, so --label_key=row_number cannot tell "
                "which slide the rows below it belong to. Delete it, or write NA in its cells to hold a slide's place."
            )
        self.hashed[ROW_NUMBER] = cells.id_hashes([str(number + 1) for number in range(len(self))])


def resolve_names(spec: LabelSpec) -> tuple[LabelSpec, TableLayout]:
    """The table's layout, and the spec with its columns spelled as the table spells them."""
    path, listed = spec.path, [column for _, column in spec.columns]
    layout = inspect_table(path, expected=[*_USUAL_KEYS, *listed, *filter(None, [spec.key, spec.stratify])])
    if not layout.has_header:
        names = tuple(dict.fromkeys(listed))
        if not len(layout.columns) - layout.padding <= len(names) <= len(layout.columns):
            raise UsageError(
                f"{path} seems to have no header, since its first row looks like the others. Add one, or name all "
                f"{len(layout.columns) - layout.padding} of its columns in order with --label_columns."
            )
        padding = layout.columns[len(names) :]
        layout = replace(layout, columns=names + padding, unnamed=frozenset(padding))
        if all(feature == column for feature, column in spec.columns) and loose(spec.key or "") != loose(ROW_NUMBER):
            spec = replace(spec, columns=())  # the flag only named the columns, so ids still stay out

    def spelled(name: str, flag: str) -> str:
        return require_column(name, layout.columns, flag, path)

    key = spec.key and (ROW_NUMBER if loose(spec.key) == loose(ROW_NUMBER) else spelled(spec.key, "--label_key"))
    stratify = dict(spec.columns).get(spec.stratify or "", spec.stratify)
    group_by = dict(spec.columns).get(spec.group_by or "", spec.group_by)
    resolved = replace(
        spec,
        key=key,
        columns=tuple((feature, spelled(column, "--label_columns")) for feature, column in spec.columns),
        text_columns=tuple(spelled(column, "--text_columns") for column in spec.text_columns),
        group_by=group_by and find_column(group_by, layout.columns),  # None for slide, study or series
        stratify=stratify and find_column(stratify, layout.columns),
    )
    return resolved, layout
