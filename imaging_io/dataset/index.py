"""Reading a dataset's index: a row for each record, with its features and the places of its arrays."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.dataset.manifest import (
    Features,
    Manifest,
    array_features,
    index_columns,
    indexed_features,
    stays_inside,
)
from imaging_io.dataset.shards import arrow_schema
from imaging_io.errors import UsageError

CHUNK_ROWS = 50_000  # index rows that are comfortable to hold at a time
_BLOCK_ROWS = 1024  # index rows turned into Python values at a time
REMOTE_THREADS = 16


def index_schema(features: Features) -> pa.Schema:
    return arrow_schema(indexed_features(features) | index_columns(array_features(features)))


def read_index_file(folder: str, manifest: Manifest, name: str, columns: Collection[str] | None = None) -> pa.Table:
    """One file of the index, with these columns or all. A feature that none of its records had is null."""
    path = storage.join(folder, name)
    schema = pa.schema(field for field in index_schema(manifest.features) if columns is None or field.name in columns)
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read_bytes(path)))
        present = set(file.schema_arrow.names) & set(schema.names)
        table = file.read(present, use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid):
        raise UsageError(
            f"The index file {path} is missing or damaged. Copy the dataset again, or rebuild it."
        ) from None
    names = (name for column in present & {"shard", "split"} for name in table[column].unique().to_pylist())
    required = index_columns(array_features(manifest.features)).keys() & schema.names
    if required - present or not all(name and stays_inside(name) for name in names):
        raise _mismatch(folder)
    arrays = [table[f.name].cast(f.type) if f.name in present else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def count_records(folder: str, manifest: Manifest, columns: Sequence[str]) -> Counter[tuple[Any, ...]]:
    """The records of each combination of these columns' values. A column that the dataset lacks gives None."""
    counts = Counter[tuple[Any, ...]]()
    for name in manifest.index:
        table = read_index_file(folder, manifest, name, columns)
        values = (table[one].to_pylist() if one in table.column_names else [None] * len(table) for one in columns)
        counts.update(zip(*values, strict=True))
    return counts


def read_index(folder: str, manifest: Manifest) -> pa.Table:
    """A row per record, in the order of dataset.json's shards."""
    # Text gets 64-bit offsets, since a column of a few million paths can pass 2 GB.
    fields = index_schema(manifest.features)
    schema = pa.schema(f.with_type(pa.large_string()) if f.type == pa.string() else f for f in fields)
    with ThreadPoolExecutor(REMOTE_THREADS if storage.is_remote(folder) else 1) as pool:
        tables = list(pool.map(lambda name: read_index_file(folder, manifest, name).cast(schema), manifest.index))
    table = pa.concat_tables([schema.empty_table(), *tables])
    paths = pa.array([shard.path for shards in manifest.splits.values() for shard in shards], pa.large_string())
    order = pa.table({"shard": pc.index_in(table["shard"], paths), "position": table["position"]})
    if len(table) != manifest.records() or order["shard"].null_count:
        raise _mismatch(folder)
    return table.take(pc.sort_indices(order, [("shard", "ascending"), ("position", "ascending")])).combine_chunks()


def index_chunks(folder: str, manifest: Manifest, size: int) -> Iterator[pa.Table]:
    """The index in tables of `size` rows, holding one file at a time. Each split's rows come in their order."""
    pending, seen = index_schema(manifest.features).empty_table(), 0
    for name in manifest.index:
        table = read_index_file(folder, manifest, name)
        pending, seen = pa.concat_tables([pending, table]), seen + len(table)
        while len(pending) >= size:
            yield pending[:size].combine_chunks()
            pending = pending[size:]
    if seen != manifest.records():
        raise _mismatch(folder)
    if len(pending):
        yield pending.combine_chunks()


def take_blocks(index: pa.Table, positions: np.ndarray) -> Iterator[pa.Table]:
    """The rows at these positions, a block at a time."""
    return (index.take(positions[at : at + _BLOCK_ROWS]) for at in range(0, len(positions), _BLOCK_ROWS))


def recoded(rows: pa.Table, column: str, change: Callable[[str], str]) -> pa.Table:
    """The rows with each value of a text column changed."""
    old = rows[column].unique()
    new = pa.array([change(value) for value in old.to_pylist()], old.type)
    return rows.set_column(rows.column_names.index(column), column, new.take(pc.index_in(rows[column], old)))


def _mismatch(folder: str) -> UsageError:
    return UsageError(f"The index of {folder} does not match its dataset.json. Copy the dataset again, or rebuild it.")
