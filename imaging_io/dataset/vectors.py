"""Reads the vectors of many records as one matrix, with no Python work for each where they lie close together."""

import functools
import itertools
from collections import defaultdict

import numpy as np
import pyarrow as pa

from imaging_io import storage
from imaging_io.dataset.arrays import fetch_arrays
from imaging_io.dataset.checksums import joined_crc32c
from imaging_io.dataset.manifest import Feature, location_columns
from imaging_io.storage.probes import crc32c

_BLOCK_BYTES = 2**20  # read, copied and checked while still in the CPU's cache
_GAP_BYTES = 2**14  # between two vectors; more than this is quicker to skip than to read
_LEAST_BLOCK = 4  # vectors in the average block, below which reading them singly is quicker


class VectorReader:
    """For the index `rows`, and an array whose vectors all have one length."""

    def __init__(self, folder: str, rows: pa.Table, name: str, feature: Feature) -> None:
        self._folder, self._arrays = folder, {name: feature}
        self._rows = rows.select(["shard", *location_columns(name)]).combine_chunks()
        shards = self._rows["shard"].combine_chunks().dictionary_encode()
        self._shard_names, self._shards = shards.dictionary, shards.indices.to_numpy()
        self._offsets, _, self._checksums = (self._rows[column].to_numpy() for column in location_columns(name))
        self._length = 4 * int(feature.shape[0] or 0)

    def read(self, positions: np.ndarray) -> np.ndarray:
        """float32, a row for each position, checked against the checksums."""
        # Arrow's memory is aligned as TensorFlow wants it, and reused without new page faults.
        found = np.frombuffer(pa.allocate_buffer(len(positions) * self._length), np.uint8).reshape(-1, self._length)
        if storage.is_remote(self._folder) or not self._read_local(positions, found):
            # This also names the shard that is missing or damaged.
            rows = self._rows.take(positions)
            rows = rows.set_column(0, "shard", rows["shard"].cast(pa.large_string()))  # quicker to list than if encoded
            for some, fetched in fetch_arrays(self._folder, rows, self._arrays):
                (vectors,) = fetched.values()
                found[some] = np.frombuffer(vectors.buffer, np.uint8).reshape(-1, self._length)
        return found.view("<f4")

    def _read_local(self, positions: np.ndarray, found: np.ndarray) -> bool:
        """Fills `found`. False where that gives the wrong bytes."""
        shards, offsets, length = self._shards[positions], self._offsets[positions], self._length
        steps = np.diff(offsets)
        apart = (np.diff(shards) != 0) | (steps < length) | (steps > length + _GAP_BYTES)
        starts = np.flatnonzero(apart | (np.diff(offsets // _BLOCK_BYTES) != 0)) + 1
        try:
            if (len(starts) + 1) * _LEAST_BLOCK > len(positions):
                crc = self._read_singly(shards, offsets, found)
            else:
                crc = self._read_blocks(shards, offsets, starts, found)
        except OSError:
            return False
        return crc == joined_crc32c(self._checksums[positions], length)

    def _read_singly(self, shards: np.ndarray, offsets: np.ndarray, found: np.ndarray) -> int | None:
        """Returns the checksum of all that it read, or None where a shard is cut short."""
        flat, length, by_shard = found.ravel().data, self._length, defaultdict(list)
        for shard, offset, at in zip(shards.tolist(), offsets.tolist(), range(0, len(flat), length), strict=True):
            by_shard[shard].append((offset, flat[at : at + length]))
        filled = sum(sum(map(len, storage.read_into(self._path(shard), some))) for shard, some in by_shard.items())
        return crc32c(flat) if filled == len(flat) else None

    def _read_blocks(
        self, shards: np.ndarray, offsets: np.ndarray, starts: np.ndarray, found: np.ndarray
    ) -> int | None:
        """As `_read_singly`, with one read for the vectors from each of `starts` to the next."""
        length, steps, path_of = self._length, np.diff(offsets), functools.cache(self._path)
        scratch, crc = np.empty(_BLOCK_BYTES + length, np.uint8), 0
        windows = np.ndarray((_BLOCK_BYTES, length), np.uint8, scratch, strides=(1, 1))  # row n starts at byte n
        for start, end in itertools.pairwise([0, *starts.tolist(), len(found)]):
            block, first = found[start:end], int(offsets[start])
            size, flat = int(offsets[end - 1]) + length - first, block.ravel().data
            target = flat if size == len(flat) else scratch.data[:size]
            (filled,) = storage.read_into(path_of(shards[start]), [(first, target)])
            if len(filled) < size:
                return None
            if target is not flat:
                within = steps[start : end - 1]
                is_even = within.tobytes() == within[:1].tobytes() * len(within)
                # A slice spares the copy that indexing by an array makes.
                block[:] = windows[: size - length + 1 : within[0]] if is_even else windows[offsets[start:end] - first]
            crc = crc32c(flat, crc)
        return crc

    def _path(self, shard: int) -> str:
        return storage.join(self._folder, self._shard_names[shard].as_py())
