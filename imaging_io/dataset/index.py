"""Reading a dataset's index: a row for each record, with its features and the places of its arrays."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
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


def index_schema(features: Features) -> pa.Schema:
    return arrow_schema(indexed_features(features) | index_columns(array_features(features)))


def read_index_file(
    folder: str, manifest: Manifest, name: str, columns: Collection[str] | None = None, encode_text: bool = False
) -> pa.Table:
    """One file of the index, with these columns or all. A feature that none of its records had is null.

    With `encode_text`, all text but the ids stays dictionary-encoded, as it is in the file.
    """
    path = storage.join(folder, name)
    fields = [field for field in index_schema(manifest.features) if columns is None or field.name in columns]
    encoded = {field.name for field in fields if encode_text and field.type == pa.string()} - {"id"}
    schema = pa.schema(f.with_type(pa.dictionary(pa.int32(), f.type)) if f.name in encoded else f for f in fields)
    try:
        file = pq.ParquetFile(data := pa.BufferReader(storage.read_bytes(path)))
        present = set(file.schema_arrow.names) & set(schema.names)
        if encoded:
            file = pq.ParquetFile(data, metadata=file.metadata, read_dictionary=encoded & present)
        table = file.read(present, use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid):
        raise UsageError(
            f"The index file {path} is missing or damaged. Copy the dataset again, or rebuild it."
        ) from None
    names = (name for column in present & {"shard", "split"} for name in table[column].unique().to_pylist())
    required = index_columns(array_features(manifest.features)).keys() & schema.names
    if required - present or not all(name and stays_inside(name) for name in names):
        raise index_mismatch(folder)
    arrays = [table[f.name].cast(f.type) if f.name in present else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def read_index_files(folder: str, manifest: Manifest, columns: Collection[str]) -> Iterator[pa.Table]:
    """Each of them in turn. From a bucket, the next few are read meanwhile."""
    read = functools.partial(read_index_file, folder, manifest, columns=columns)
    return storage.map_requests(read, manifest.index, folder, storage.LARGE_REQUESTS)


def count_records(folder: str, manifest: Manifest, columns: Sequence[str]) -> Counter[tuple[Any, ...]]:
    """The records of each combination of these columns' values. A column that the dataset lacks gives None."""
    counts = Counter[tuple[Any, ...]]()
    for table in read_index_files(folder, manifest, columns):
        starts = run_starts(table)  # far fewer rows to turn into Python values
        found = table.take(starts).to_pydict()
        keys = zip(*(found.get(one, [None] * len(starts)) for one in columns), strict=True)
        for key, count in zip(keys, np.diff(starts, append=len(table)).tolist(), strict=True):
            counts[key] += count
    return counts


def run_starts(rows: pa.Table) -> np.ndarray:
    """The numbers of the first row, and of each that differs from the one before it."""
    differs = np.arange(len(rows)) == 0
    for column in rows.columns:
        values = column.combine_chunks()
        differs[1:] |= pc.not_equal(values[1:], values[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
    return np.flatnonzero(differs)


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
        raise index_mismatch(folder)
    if len(pending):
        yield pending.combine_chunks()


def recoded(rows: pa.Table, column: str, change: Callable[[str], str]) -> pa.Table:
    """The rows with each value of a text column changed."""
    old = rows[column].unique()
    new = pa.array([change(value) for value in old.to_pylist()], old.type)
    return rows.set_column(rows.column_names.index(column), column, new.take(pc.index_in(rows[column], old)))


def index_mismatch(folder: str) -> UsageError:
    return UsageError(f"The index of {folder} does not match its dataset.json. Copy the dataset again, or rebuild it.")
