"""A label table, and its join to slides, DICOM files or the records of a dataset.

A source has ids of several kinds, such as a slide's name and its patient. Joining takes three steps, and none needs
to see every source at once:

    counts = table.count_matches({"slide": names, "patient": patients})  # Counters add up, across workers too
    join = table.join(table.choose_key(counts, ["slide", "patient"]), reserved)
    labels = join.labels(join.rows(ids_of[join.key.kind]))
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from imaging_io import cells, label_columns
from imaging_io.errors import UsageError
from imaging_io.label_columns import Column
from imaging_io.manifest import INDEX_COLUMNS, Feature
from imaging_io.tables import TableLayout, find_column, inspect_table, loose, read_blocks, require_column

ROW_NUMBER = "row_number"
MAX_UNLISTED_COLUMNS = 20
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


class Key(NamedTuple):
    column: str  # of the table
    kind: str  # of the sources' id that it holds


class _Index(NamedTuple):
    """The rows that have an id, in the order of its hash."""

    hashes: np.ndarray
    rows: np.ndarray

    def find(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.full(len(hashes), -1, np.int32)
        at = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[at] == hashes, self.rows[at], np.int32(-1))


@dataclass
class LabelTable:
    spec: LabelSpec
    layout: TableLayout
    rows: np.ndarray  # each row's number in the file, for messages
    text: dict[str, Column]
    hashed: dict[str, np.ndarray]  # UID columns, whose text is not worth its memory
    _indexes: dict[str, _Index] = field(default_factory=dict, repr=False)
    _joins: dict[tuple[Key, frozenset[str]], "Join"] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, spec: LabelSpec) -> Self:
        spec, layout = _resolve_names(spec)
        asked = {column for _, column in spec.columns} | {spec.group_by, spec.stratify}
        uids = [name for name in layout.columns if label_columns.names_uid(name) and name not in asked]
        hashes: dict[str, list[np.ndarray]] = {name: [] for name in uids}
        parts: dict[str, list[Column]] = {name: [] for name in layout.columns if name not in uids}
        rows = []
        for block in read_blocks(layout):
            rows.append(block.rows.astype(np.int32))
            for name in hashes:
                hashes[name].append(cells.id_hashes(block.cells[name]))
            for name in parts:
                parts[name].append(Column.of(block.cells[name]))
        if not rows:
            raise UsageError(f"{spec.path} has a header but no rows. Give a table with a row for each source.")
        missing = cells.MISSING | {*spec.na_values}
        text = {name: Column.concatenate(parts.pop(name)).without(missing) for name in list(parts)}
        table = cls(spec, layout, np.concatenate(rows), text, {name: np.concatenate(hashes.pop(name)) for name in uids})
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
        found = [name for name in self.text if label_columns.names_patient(name)]
        found = [name for name in found if loose(name) != "case" or not self._says_yes_or_no(name)]
        return sorted(found, key=lambda name: "patient" not in loose(name))

    def count_matches(self, ids: Mapping[str, Sequence[str | None]]) -> Counter[Key]:
        """How many of these sources each possible key would find. `ids` has, for each kind, an id a source."""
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
        if rivals := [key for key in rivals if not self.same_ids(key.column, first.column)]:
            raise UsageError(
                f"Columns {first.column} and {rivals[0].column} of {self.spec.path} both match sources by {finest}. "
                "Name the right one with --label_key."
            )
        return first

    def join(self, key: Key, reserved: Collection[str] = ()) -> "Join":
        """Checked and built once. `reserved` has the names of the records' other features."""
        memo = key, frozenset(reserved)
        if memo not in self._joins:
            self._joins[memo] = Join(self, key, {*reserved, *INDEX_COLUMNS})
        return self._joins[memo]

    def index(self, column: str) -> _Index:
        if column not in self._indexes:
            hashes = self._hashes(column)
            order = np.argsort(hashes, kind="stable").astype(np.int32)[np.count_nonzero(hashes == 0) :]
            self._indexes[column] = _Index(hashes[order], order)
        return self._indexes[column]

    def same_ids(self, one: str, other: str) -> bool:
        """Whether two columns name the same things row by row, as a slide's id and its file name do."""
        first, second = (self._hashes(name, rows=100) for name in (one, other))
        return np.array_equal(first, second) and np.array_equal(self._hashes(one), self._hashes(other))

    def _hashes(self, column: str, rows: int | None = None) -> np.ndarray:
        if column in self.hashed:
            return self.hashed[column][:rows]
        text = self.text[column]
        if rows:
            return cells.id_hashes(text.values.take(text.codes[:rows]))
        return cells.id_hashes(text.values)[text.codes]

    def _may_be_key(self, column: str) -> bool:
        """A grade of 1 or a running number must not be taken for the slide 1.svs."""
        if column in self.hashed or label_columns.names_an_id(column):
            return True
        text = self.text[column]
        if np.isnan(cells.to_numbers(text.values.drop_null())).any():
            return True
        counts_rows = column in self.layout.unnamed or loose(column) in ("index", "row", "#", "unnamed:0")
        return len(text.values) == len(self) and not counts_rows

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


def _resolve_names(spec: LabelSpec) -> tuple[LabelSpec, TableLayout]:
    """The table's layout, and the spec with its columns spelled as the table spells them."""
    path, listed = spec.path, [column for _, column in spec.columns]
    layout = inspect_table(path, expected=[*listed, *filter(None, [spec.key, spec.stratify])])
    if not layout.has_header:
        names = tuple(dict.fromkeys(listed))
        if len(names) != len(layout.columns):
            raise UsageError(
                f"{path} seems to have no header, since its first row looks like the others. Add one, or name all "
                f"{len(layout.columns)} of its columns in order with --label_columns."
            )
        layout = replace(layout, columns=names, unnamed=frozenset())
        if all(feature == column for feature, column in spec.columns) and loose(spec.key or "") != loose(ROW_NUMBER):
            spec = replace(spec, columns=())  # they were names, and no request to store the key or the patient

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
        group_by=group_by and find_column(group_by, layout.columns),  # else it is the reader's to understand
        stratify=stratify and find_column(stratify, layout.columns),
    )
    return resolved, layout


class Join:
    """A table under one key. A source's row is an index into the table, or -1 where it has none."""

    def __init__(self, table: LabelTable, key: Key, reserved: Collection[str]) -> None:
        self.table, self.key = table, key
        self._index = table.index(key.column)
        self.stored = self._choose_columns({*map(loose, reserved)})  # feature name to column name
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
        return len(self.table) - int(seen[self._index.find(self._index.hashes)].sum())

    def notes(self, rows: np.ndarray) -> list[str]:
        """Sentences for the closing summary, given every source's row."""
        notes = [f"Labels were joined on {self.key.column}, by {self.key.kind.replace('_', ' ')}."]
        if unmatched := self.unmatched(rows):
            notes.append(f"{unmatched:,} of the {len(self.table):,} rows in the label table matched no source.")
        for name, feature in self.features.items():
            words = [value for value in feature.classes or () if isinstance(value, str)]
            if len({word.casefold() for word in words}) < len(words):
                notes.append(f"Label {name} has classes that differ only in letter case; they were kept apart.")
            if 0 < sum(map(cells.is_number, words)) < len(words):
                notes.append(f"Label {name} mixes numbers and words, so it is stored as text; see --na_values.")
        return notes

    def _column(self, name: str) -> Column:
        if name not in self._typed:
            table, text = self.table, self.table.text[name]
            is_id = name in (*table.spec.text_columns, self.key.column, *table.patient_columns())
            self._typed[name] = text if is_id else label_columns.typed(text, name, table.layout, table.rows)
        return self._typed[name]

    def _choose_columns(self, reserved: set[str]) -> dict[str, str]:
        table, path = self.table, self.table.spec.path
        wanted = table.spec.columns or [(name, name) for name in table.text if self._is_label(name)]
        if not table.spec.columns and len(wanted) > MAX_UNLISTED_COLUMNS:
            raise UsageError(
                f"{path} has {len(wanted)} label columns, and at most {MAX_UNLISTED_COLUMNS} are stored unasked. "
                "Choose the ones that you need with --label_columns."
            )
        stored: dict[str, str] = {}
        for feature, column in wanted:
            if loose(feature) in reserved and self._is_read_otherwise(column):
                continue
            if loose(feature) in reserved or feature.casefold() in map(str.casefold, stored):
                raise UsageError(
                    f"Column {column} of {path} cannot be stored as {feature}, since records have another feature of "
                    f"that name. Rename it, as in --label_columns=label_{loose(feature)}={column}, or leave it out."
                )
            stored[feature] = column
        return stored

    def _is_read_otherwise(self, column: str) -> bool:
        if loose(column) in ("split", "mpp") or column == self.key.column:
            return True
        return label_columns.names_an_id(column) and self.table.same_ids(column, self.key.column)

    def _is_label(self, column: str) -> bool:
        table = self.table
        names_group = column == table.spec.group_by and not label_columns.names_site(column)
        private = column in table.patient_columns() or label_columns.names_personal_detail(column) or names_group
        bookkeeping = column in table.layout.unnamed or label_columns.names_uid(column)
        return not (private or bookkeeping or self._is_read_otherwise(column))

    def _check_repeats(self) -> None:
        table, (hashes, rows) = self.table, self._index
        repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
        earlier, later = rows[repeats], rows[repeats + 1]
        steering = [table.column("split"), table.spec.group_by, *table.patient_columns()]
        measured = [*self.stored.values(), table.column("mpp"), table.spec.stratify]
        compared = {
            name: cells.id_hashes(table.text[name].values)[table.text[name].codes]
            for name in steering
            if name and len(repeats)
        }
        compared |= {name: self._column(name).codes for name in measured if name and name not in compared}
        for name, codes in compared.items():
            if (differ := codes[earlier] != codes[later]).any():
                first = differ.argmax()
                raise UsageError(
                    f"{table.spec.path}: rows {table.rows[earlier[first]]} and {table.rows[later[first]]} have the "
                    f"same {self.key.column} but differ in {name}. Mend or delete one, join on a finer column with "
                    "--label_key, or leave that column out of --label_columns."
                )
