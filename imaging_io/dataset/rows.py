"""A dataset's whole index in little memory, and selections of it that copy no rows."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import storage
from imaging_io.dataset.index import index_mismatch, index_schema, read_index_file
from imaging_io.dataset.manifest import Manifest

_BLOCK_ROWS = 1024  # turned into Python values at a time
_FILTER_ROWS = 2**18  # unpacked at a time, to meet a condition
_POSITION = "\0position"  # no feature is named so
# 64-bit offsets, since a column of a few million paths can pass 2 GB.
_TEXT = pa.large_string()
_PACKED_TEXT = pa.dictionary(pa.int32(), _TEXT)
_PACKED_INTEGERS = [np.iinfo(name) for name in ("int8", "int16", "int32", "uint32")]


class IndexRows:
    """The rows at some `positions` of a packed table, which keeps each text once and integers in the fewest bytes."""

    def __init__(self, packed: pa.RecordBatch, positions: np.ndarray) -> None:
        self._packed, self._positions = packed, positions
        self._groups: dict[str, tuple[dict[str, slice], Self]] = {}

    @classmethod
    def read(cls, folder: str, manifest: Manifest, columns: Collection[str] | None = None) -> Self:
        """A row for each record, in the order of dataset.json's shards. `columns` include `shard` and `position`."""

        def read_packed(name: str) -> pa.Table:
            return _pack(read_index_file(folder, manifest, name, columns, encode_text=True))

        tables = list(storage.map_requests(read_packed, manifest.index, folder))
        packed = _joined(tables or [_pack(index_schema(manifest.features).empty_table())])
        paths = pa.array([shard.path for shards in manifest.splits.values() for shard in shards], _TEXT)
        shards = packed["shard"]
        numbers = pc.index_in(shards.dictionary, paths).take(shards.indices)
        if len(packed) != manifest.records() or numbers.null_count:
            raise index_mismatch(folder)
        return cls(packed, np.lexsort((packed["position"].to_numpy(), numbers.to_numpy())))

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def names(self) -> list[str]:
        return self._packed.column_names

    def take(self, positions: np.ndarray | slice) -> Self:
        return type(self)(self._packed, self._positions[positions])

    def select(self, names: Iterable[str]) -> Self:
        return type(self)(self._packed.select(list(dict.fromkeys(names))), self._positions)

    def column(self, name: str) -> pa.Array:
        """With its own type, except that text which repeats is still dictionary-encoded."""
        values = self._packed[name].take(self._positions)
        return values.cast(pa.int64()) if pa.types.is_integer(values.type) else values

    def has_nulls(self, name: str) -> bool:
        return bool(self._packed[name].null_count and self.column(name).null_count)

    def counts(self, name: str) -> dict[str, int]:
        return {row["values"]: row["counts"] for row in pc.value_counts(self.column(name)).to_pylist()}

    def table(self) -> pa.Table:
        """Unpacked, which takes several times the memory."""
        taken = self._packed.take(self._positions).to_struct_array()  # one cast for all columns is quicker
        return pa.Table.from_struct_array(taken.cast(_unpacked(taken.type)))

    def blocks(self) -> Iterator[pa.Table]:
        return (self.take(slice(at, at + _BLOCK_ROWS)).table() for at in range(0, len(self), _BLOCK_ROWS))

    def packed_row(self, position: int) -> pa.Table:
        """For turning into Python values: unpacking a single row would take longer than reading its record."""
        return pa.Table.from_batches([self._packed.slice(self._positions[position], 1)])

    def filter(self, condition: pc.Expression) -> Self:
        if not isinstance(condition, pc.Expression):  # a mask
            return type(self)(self._packed, pa.array(self._positions).filter(condition).to_numpy())
        # Arrow tells which columns an expression needs only by printing it. FieldPath is how it prints one by number.
        text = str(condition)
        needed = [
            one for one in self.names if "FieldPath" in text or re.search(rf"(?<!\w){re.escape(one)}(?!\w)", text)
        ]
        self.take(slice(0)).table().filter(condition)  # so that the error for a wrong name lists every column
        kept = [self._positions[:0]]
        for at in range(0, len(self), _FILTER_ROWS):
            rows = self.take(slice(at, at + _FILTER_ROWS))
            table = rows.select(needed or ["position"]).table().append_column(_POSITION, pa.array(rows._positions))
            kept.append(table.filter(condition)[_POSITION].to_numpy())
        return type(self)(self._packed, np.concatenate(kept))

    def sort_by(self, names: Sequence[str]) -> Self:
        """Ascending. Rows that tie keep their order."""
        keys = pa.table({name: _sort_key(self.column(name)) for name in names})
        return self.take(pc.sort_indices(keys, [(name, "ascending") for name in names]).to_numpy())

    def bounds(self, name: str) -> np.ndarray:
        """Where each run of one value starts in a column, and where the last ends."""
        return np.append(np.flatnonzero(changes(self.column(name))), len(self))

    def having(self, name: str, value: str) -> Self:
        """The rows with this value. They are grouped once, so that a loop over all values takes linear time."""
        if name not in self._groups:
            rows = self.sort_by([name])
            bounds = rows.bounds(name)
            values = rows.take(bounds[:-1]).column(name).to_pylist()
            runs = itertools.starmap(slice, itertools.pairwise(bounds.tolist()))
            self._groups[name] = dict(zip(values, runs, strict=True)), rows
        run_of, rows = self._groups[name]
        return rows.take(run_of.get(value, slice(0)))


def changes(column: pa.Array) -> np.ndarray:
    """Where a value is not the one before it. Being absent counts as a value."""
    column = column.indices if pa.types.is_dictionary(column.type) else column
    numbers = column.dictionary_encode(null_encoding="encode").indices.to_numpy()
    return np.diff(numbers, prepend=np.int32(-1)) != 0


def by_distinct(column: pa.Array, convert: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """`convert(column)` of dictionary-encoded text, with one str for each distinct text instead of one for each row."""
    numbers = column.indices.dictionary_encode(null_encoding="encode")
    return convert(column.dictionary.take(numbers.dictionary))[numbers.indices.to_numpy()]


def _pack(table: pa.Table) -> pa.Table:
    return pa.Table.from_arrays(list(map(_pack_column, table.columns, table.column_names)), table.column_names)


def _pack_column(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    if column.type == pa.string() or pa.types.is_dictionary(column.type):
        return column.cast(_TEXT if name == "id" else _PACKED_TEXT)
    if column.type != pa.int64():
        return column
    least, most = (one or 0 for one in pc.min_max(column).as_py().values())
    fits = (kind.dtype for kind in _PACKED_INTEGERS if kind.min <= least and most <= kind.max)
    return column.cast(pa.from_numpy_dtype(next(fits, np.int64)))


def _joined(tables: list[pa.Table]) -> pa.RecordBatch:
    """It empties `tables`, so that only one column is ever held twice."""
    whole = pa.concat_tables(tables, promote_options="permissive")
    columns = dict(zip(whole.column_names, whole.columns, strict=True))
    del whole, tables[:]
    for name in columns:
        columns[name] = columns[name].combine_chunks()
        pa.default_memory_pool().release_unused()
    return pa.record_batch(columns)


@functools.lru_cache(maxsize=16)
def _unpacked(packed: pa.StructType) -> pa.StructType:
    plain = {_PACKED_TEXT: _TEXT}
    return pa.struct((f.name, pa.int64() if pa.types.is_integer(f.type) else plain.get(f.type, f.type)) for f in packed)


def _sort_key(values: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(values.type):
        return values
    if len(values) < len(values.dictionary):
        return values.dictionary_decode()
    return pc.rank(values.dictionary).cast(pa.int32()).take(values.indices)
