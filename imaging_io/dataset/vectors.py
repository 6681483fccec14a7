"""Reads the vectors of many records as one matrix, with no Python work for each where they lie close together."""

import itertools
import mmap

import numpy as np
import pyarrow as pa

from imaging_io import storage
from imaging_io.dataset.arrays import fetch_arrays
from imaging_io.dataset.checksums import joined_crc32c
from imaging_io.dataset.manifest import Feature, location_columns
from imaging_io.storage.probes import crc32c

_BLOCK_BYTES = 2**19  # copied and checked while still in the CPU's cache
_MOST_SPREAD = 8  # bytes of a shard for each one wanted; beyond it, the kernel would read ahead through images
_LEAST_RUN = 16  # records from one shard that repay mapping it


class VectorReader:
    """For the index `rows`, and an array whose vectors all have one length."""

    def __init__(self, folder: str, rows: pa.Table, name: str, feature: Feature) -> None:
        self._folder, self._arrays = folder, {name: feature}
        self._rows = rows.select(["shard", *location_columns(name)]).combine_chunks()
        shards = self._rows["shard"].combine_chunks().dictionary_encode()
        self._paths = [storage.join(folder, shard) for shard in shards.dictionary.to_pylist()]
        self._shards = shards.indices.to_numpy()
        self._offsets, _, self._checksums = (self._rows[column].to_numpy() for column in location_columns(name))
        self._length = 4 * int(feature.shape[0] or 0)

    def read(self, positions: np.ndarray) -> np.ndarray:
        """float32, a row for each position, checked against the checksums."""
        # Arrow's memory is aligned as TensorFlow wants it, and reused without new page faults.
        found = np.frombuffer(pa.allocate_buffer(len(positions) * self._length), np.uint8).reshape(-1, self._length)
        if storage.is_remote(self._folder) or not self._copy_mapped(positions, found):
            # One by one. This also names the shard that is missing or damaged.
            for some, fetched in fetch_arrays(self._folder, self._rows.take(positions), self._arrays):
                (vectors,) = fetched.values()
                found[some] = np.frombuffer(vectors.buffer, np.uint8).reshape(-1, self._length)
        return found.view("<f4")

    def _copy_mapped(self, positions: np.ndarray, found: np.ndarray) -> bool:
        """Fills `found` from mapped shards. False where that does not pay, cannot be done, or gives wrong bytes."""
        shards, offsets = self._shards[positions], self._offsets[positions]
        starts = [0, *(np.flatnonzero(np.diff(shards)) + 1).tolist()]
        spread = np.sum(np.maximum.reduceat(offsets, starts) - np.minimum.reduceat(offsets, starts))
        if len(starts) * _LEAST_RUN > len(positions) or spread > _MOST_SPREAD * found.size:
            return False
        crc, step = 0, max(1, _BLOCK_BYTES // self._length)
        try:
            for start, end in itertools.pairwise([*starts, len(positions)]):
                windows = _windows(self._paths[shards[start]], self._length)
                for at in range(start, end, step):
                    some = slice(at, min(at + step, end))
                    found[some] = block = windows[offsets[some]]
                    crc = crc32c(block.ravel().data, crc)
        except (OSError, ValueError, IndexError):
            return False
        return crc == joined_crc32c(self._checksums[positions], self._length)


def _windows(path: str, length: int) -> np.ndarray:
    """A view of a file whose row n is the `length` bytes from offset n on."""
    with open(path, "rb", buffering=0) as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray((len(mapped) - length + 1, length), np.uint8, mapped, strides=(1, 1))
