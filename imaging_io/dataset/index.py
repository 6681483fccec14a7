"""Reading a dataset's index, and the images that its rows point to."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.dataset.encodings import image_shape
from imaging_io.dataset.manifest import INDEX_COLUMNS, Feature, Manifest, stays_inside
from imaging_io.dataset.shards import LOCATION_COLUMNS, arrow_schema, read_images
from imaging_io.errors import UsageError

CHUNK_ROWS = 50_000  # index rows that are comfortable to hold at a time
# Images are fetched a run at a time. Locally a run fits the CPU's cache; on an object store it hides the latency.
_LOCAL_RUN_BYTES, _REMOTE_RUN_BYTES = 8 * 2**20, 32 * 2**20
_REMOTE_THREADS = 16


def index_schema(manifest: Manifest) -> pa.Schema:
    return arrow_schema({name: f for name, f in manifest.features.items() if name != "image"} | INDEX_COLUMNS)


def read_index_file(folder: str, manifest: Manifest, name: str, columns: Collection[str] | None = None) -> pa.Table:
    """One file of the index, with these or all of the dataset's columns, whichever of them its own records had."""
    path = storage.join(folder, name)
    schema = pa.schema(field for field in index_schema(manifest) if columns is None or field.name in columns)
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read_bytes(path)))
        present = set(file.schema_arrow.names) & set(schema.names)
        table = file.read(present, use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid):
        raise UsageError(
            f"The index file {path} is missing or damaged. Copy the dataset again, or rebuild it."
        ) from None
    names = (name for column in present & {"shard", "split"} for name in table[column].unique().to_pylist())
    if not all(name and stays_inside(name) for name in names):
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
    schema = pa.schema(f.with_type(pa.large_string()) if f.type == pa.string() else f for f in index_schema(manifest))
    with ThreadPoolExecutor(_REMOTE_THREADS if storage.is_remote(folder) else 1) as pool:
        tables = list(pool.map(lambda name: read_index_file(folder, manifest, name).cast(schema), manifest.index))
    table = pa.concat_tables([schema.empty_table(), *tables])
    paths = pa.array([shard.path for shards in manifest.splits.values() for shard in shards], pa.large_string())
    order = pa.table({"shard": pc.index_in(table["shard"], paths), "position": table["position"]})
    if len(table) != manifest.records() or order["shard"].null_count:
        raise _mismatch(folder)
    return table.take(pc.sort_indices(order, [("shard", "ascending"), ("position", "ascending")])).combine_chunks()


def index_chunks(folder: str, manifest: Manifest, size: int) -> Iterator[pa.Table]:
    """The index in tables of `size` rows, holding one file at a time. Each split's rows come in their order."""
    pending, seen = index_schema(manifest).empty_table(), 0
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


def recoded(rows: pa.Table, column: str, change: Callable[[str], str]) -> pa.Table:
    """The rows with each value of a text column changed."""
    old = rows[column].unique()
    new = pa.array([change(value) for value in old.to_pylist()], old.type)
    return rows.set_column(rows.column_names.index(column), column, new.take(pc.index_in(rows[column], old)))


def _mismatch(folder: str) -> UsageError:
    return UsageError(f"The index of {folder} does not match its dataset.json. Copy the dataset again, or rebuild it.")


def stored_images(folder: str, rows: pa.Table, image: Feature) -> Iterator[tuple[memoryview, tuple[int, ...]]]:
    """The encoded image of each of these index rows, and its shape."""
    shapes = zip(*(side.to_pylist() for side in image_shape(rows, len(image.shape))), strict=True)
    return zip((data for run in fetch_runs(folder, rows) for data in run.images), shapes, strict=True)


class ImageRun(NamedTuple):
    block: np.ndarray  # the bytes of the images, end to end
    images: list[memoryview]


def fetch_runs(folder: str, rows: pa.Table, local_bytes: int = _LOCAL_RUN_BYTES) -> Iterator[ImageRun]:
    """The encoded images of these index rows, in their order, a few megabytes at a time."""
    paths = map(functools.cache(functools.partial(storage.join, folder)), rows["shard"].to_pylist())
    places = list(zip(paths, *(rows[name].to_numpy().tolist() for name in LOCATION_COLUMNS), strict=True))
    limit = _REMOTE_RUN_BYTES if storage.is_remote(folder) else local_bytes
    start = size = 0
    for end, (_, _, length, _) in enumerate(places, 1):
        size += length
        if size >= limit or end == len(places):
            yield _fetch(folder, places[start:end], size)
            start, size = end, 0


def _fetch(folder: str, places: Sequence[tuple[str, int, int, int]], size: int) -> ImageRun:
    # Arrow aligns to 64 bytes, so TensorFlow adopts the array without a copy. It also reuses what was freed.
    run = ImageRun(np.frombuffer(pa.allocate_buffer(size), np.uint8), [])
    by_shard, rest = defaultdict(list), run.block.data
    for path, offset, length, crc in places:
        image, rest = rest[:length], rest[length:]
        run.images.append(image)
        by_shard[path].append((offset, image, crc))
    if storage.is_remote(folder):
        with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
            list(pool.map(read_images, by_shard, by_shard.values()))
    else:
        list(map(read_images, by_shard, by_shard.values()))
    return run
