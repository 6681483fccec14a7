"""Fetches the arrays that index rows point to, from shards of any format."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from imaging_io import storage
from imaging_io.dataset.encodings import AXES, PICTURE_ENCODINGS, EncodedArray, decode_array, decode_raw, stored_dtype
from imaging_io.dataset.manifest import IMAGE, Feature, Features, location_columns
from imaging_io.dataset.shards import read_arrays

T = TypeVar("T")

# The size of one fetch. Locally it fits the CPU's cache; on an object store it hides the latency.
_LOCAL_FETCH_BYTES, _REMOTE_FETCH_BYTES = 8 * 2**20, 32 * 2**20


class FetchedArrays(NamedTuple):
    """The arrays of one name in several records, already checked against their checksums."""

    feature: Feature
    buffer: memoryview  # all of their bytes, end to end
    pieces: list[memoryview]  # of the buffer: one for each record
    exact: list[Feature]  # `feature`, with each record's own shape

    def encoded(self) -> Iterator[EncodedArray]:
        return map(EncodedArray, self.pieces, self.exact)

    def decoded(self) -> Iterable[np.ndarray]:
        """With channels last. Raw arrays are views of the buffer, and come as one array if their shape is fixed."""
        feature = self.feature
        if feature.encoding in PICTURE_ENCODINGS or None in feature.shape:
            return map(decode_array, self.encoded())
        return decode_raw(self.buffer, feature.encoding, feature.layout, feature.type, feature.shape)


def decoded_arrays(
    folder: str, rows: pa.Table, arrays: Features, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """For each index row, its `arrays` in their order. Raw ones share a few megabytes with their neighbours."""
    for some, fetched in fetch_arrays(folder, rows, arrays):
        yield from by_record([map(convert, one.decoded()) for one in fetched.values()], some.stop - some.start)


def encoded_arrays(folder: str, rows: pa.Table, arrays: Features) -> Iterator[tuple[EncodedArray, ...]]:
    """For each index row, its `arrays` in their order, as they are stored."""
    for some, fetched in fetch_arrays(folder, rows, arrays):
        yield from by_record([one.encoded() for one in fetched.values()], some.stop - some.start)


def by_record(columns: Sequence[Iterable[T]], records: int) -> Iterator[tuple[T, ...]]:
    """Zips a column for each array. Records without arrays still get a tuple each."""
    return zip(*columns, strict=True) if columns else itertools.repeat((), records)


def fetch_arrays(
    folder: str, rows: pa.Table, arrays: Features, local_bytes: int = _LOCAL_FETCH_BYTES
) -> Iterator[tuple[slice, dict[str, FetchedArrays]]]:
    """Slices of the index rows that hold a few megabytes each, with their `arrays` by name."""
    paths = list(map(functools.cache(functools.partial(storage.join, folder)), rows["shard"].to_pylist()))
    exact = {name: _exact_features(rows, name, feature) for name, feature in arrays.items()}
    locations = {name: [rows[column].to_numpy().tolist() for column in location_columns(name)] for name in arrays}
    sizes = list(map(sum, by_record([lengths for _, lengths, _ in locations.values()], len(rows))))
    for some in _slices(sizes, _REMOTE_FETCH_BYTES if storage.is_remote(folder) else local_bytes):
        fetched, by_shard = {}, defaultdict(list)
        for name, (offsets, lengths, checksums) in locations.items():
            buffer, pieces = _allocate(lengths[some])
            fetched[name] = FetchedArrays(arrays[name], buffer, pieces, exact[name][some])
            for path, offset, piece, checksum in zip(paths[some], offsets[some], pieces, checksums[some], strict=True):
                by_shard[path].append((offset, piece, checksum))
        _read(folder, by_shard)
        yield some, fetched


def _exact_features(rows: pa.Table, name: str, feature: Feature) -> list[Feature]:
    """The feature with the shape that it has in each row."""
    if None not in feature.shape:
        return [feature] * len(rows)
    # A vector has no grid. The index may hold sides in integers too narrow for their product.
    grid = [rows[axis].to_numpy().astype(np.int64) for axis in AXES[-len(feature.shape) : -1]]
    if name == IMAGE:
        last = rows["channels"].to_numpy()
    elif feature.shape[-1]:
        last = np.full(len(rows), feature.shape[-1])
    else:  # the index has no column for it, but such an array is not compressed, so its size tells
        _, length, _ = location_columns(name)
        last = rows[length].to_numpy().astype(np.int64) // (
            stored_dtype(feature.type, feature.encoding).itemsize * math.prod(grid)
        )
    with_shape = functools.cache(lambda shape: replace(feature, shape=shape))
    return list(map(with_shape, zip(*(sides.tolist() for sides in (*grid, last)), strict=True)))


def _slices(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= limit or end == len(sizes):
            yield slice(start, end)
            start, total = end, 0


def _allocate(lengths: Sequence[int]) -> tuple[memoryview, list[memoryview]]:
    """One buffer, and its pieces of these lengths."""
    ends = [0, *itertools.accumulate(lengths)]
    # Arrow aligns to 64 bytes, so TensorFlow adopts the array without a copy. It also reuses what was freed.
    buffer = np.frombuffer(pa.allocate_buffer(ends[-1]), np.uint8).data
    return buffer, [buffer[start:end] for start, end in itertools.pairwise(ends)]


def _read(folder: str, by_shard: Mapping[str, Sequence[tuple[int, memoryview, int]]]) -> None:
    list(storage.map_requests(lambda path: read_arrays(path, by_shard[path]), by_shard, folder))
