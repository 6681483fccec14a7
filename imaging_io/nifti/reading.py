"""Reads a NIfTI or NRRD file, on a disk or an object store. Its content tells which, whatever its name."""

import bz2
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO

import numpy as np

from imaging_io import storage
from imaging_io.errors import SourceError, blame_source
from imaging_io.nifti.header import VolumeHeader
from imaging_io.nifti.nifti import LONGEST_HEADER, parse_nifti
from imaging_io.nifti.nrrd import parse_nrrd

_REMEDY = "Copy or export the file again."
_BLOCK_BYTES = 1 << 20  # stays in the processor's cache while it is converted


def read_header(path: str, channels: int = 1) -> VolumeHeader:
    """A NIfTI file may have a fourth axis if it is known to hold so many `channels`. It could as well be time."""
    with blame_source("unreadable", _REMEDY), storage.open_read(path) as file:
        magic = file.read(4)
        file.seek(0)
        if magic == b"NRRD":
            return parse_nrrd(file)
        compression = "gzip" if magic.startswith(b"\x1f\x8b") else ""
        with _decompressed(file, compression) as stream:
            return parse_nifti(stream.read(LONGEST_HEADER), compression, channels)


def read_blocks(
    path: str, header: VolumeHeader, span: range | None = None, least: int = 1
) -> Iterator[tuple[slice, np.ndarray]]:
    """The planes of `span`, a few and at `least` so many at a time, and which they are. As stored, and read-only."""
    dtype, (depth, *plane) = np.dtype(header.dtype), header.shape
    plane_bytes = math.prod(plane) * dtype.itemsize
    step, span = max(_BLOCK_BYTES // plane_bytes, least), span or range(depth)
    with blame_source("unreadable", _REMEDY), storage.open_read(path) as file:
        file.seek(header.stream_start)
        with _decompressed(file, header.compression) as stream:
            if header.compression:
                for left in range(header.voxels_start + span.start * plane_bytes, 0, -_BLOCK_BYTES):
                    stream.read(min(left, _BLOCK_BYTES))  # faster than seeking, which reads in small pieces
            else:
                stream.seek(header.voxels_start + span.start * plane_bytes, os.SEEK_CUR)
            for first in span[::step]:
                count = min(step, span.stop - first)
                if len(data := stream.read(count * plane_bytes)) < count * plane_bytes:
                    raise SourceError("unreadable", f"It ends before the last of its {depth:,} planes. {_REMEDY}")
                block = np.frombuffer(data, dtype).reshape(count, *plane)
                yield slice(first, first + count), block.astype(dtype.newbyteorder("="), copy=False)
            stream.read(1)  # gzip checks its checksum only on reaching the end


def scaled(stored: np.ndarray, header: VolumeHeader) -> np.ndarray:
    if (header.slope, header.intercept) == (1, 0):
        return stored
    is_whole = stored.dtype.kind != "f" and stored.itemsize <= 2 and header.slope == 1 and header.intercept % 1 == 0
    if is_whole and abs(header.intercept) < 2**30:  # as in most CT, and faster than floats
        return np.add(stored, int(header.intercept), dtype=np.int32)
    return np.multiply(stored, header.slope, dtype=np.float64) + header.intercept


def _decompressed(file: BinaryIO, compression: str) -> AbstractContextManager[Any]:
    if compression == "gzip":
        from isal import igzip

        return igzip.open(file)
    return bz2.open(file) if compression else nullcontext(file)
