"""Reads a few planes of a compressed file without inflating all before them, for callers in any order or process."""

import math
from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from imaging_io import storage
from imaging_io.nifti.header import VolumeHeader
from imaging_io.nifti.reading import read_blocks

_FEWEST_VOXELS = 2**24  # a smaller file is inflated sooner than a copy is written


def read_by_copy(path: str, header: VolumeHeader, span: range, copy: str) -> Iterator[tuple[slice, np.ndarray]]:
    """As `read_blocks`, but planes of zeros may be passed over. For a label map, whose copy is small.

    The first caller writes the `copy`: where each plane begins, and then the planes, each compressed by itself.
    """
    if not header.compression or math.prod(header.shape) < _FEWEST_VOXELS:
        yield from read_blocks(path, header, span)
        return
    if not (data := storage.read_if_present(copy)):
        planes = (plane for _, block in read_blocks(path, header) for plane in block)
        packed = [isal_zlib.compress(plane.data, 1) if header.intercept or plane.any() else b"" for plane in planes]
        starts = np.cumsum([8 * (len(packed) + 1), *map(len, packed)], dtype="<i8")
        storage.write_bytes(copy, data := b"".join([starts.tobytes(), *packed]))
    starts, dtype = np.frombuffer(data, "<i8", header.shape[0] + 1), np.dtype(header.dtype).newbyteorder("=")
    for at in span:
        if own := data[starts[at] : starts[at + 1]]:
            yield slice(at, at + 1), np.frombuffer(isal_zlib.decompress(own), dtype).reshape(1, *header.shape[1:])
