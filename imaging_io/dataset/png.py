"""A fast PNG writer: one fixed row filter, and ISA-L's deflate, which is several times quicker than zlib's."""

import struct

import numpy as np
from isal import isal_zlib

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channel count (PNG specification, 11.2.2)
_FILTER_UP = 2


def encode_png(image: np.ndarray) -> bytes:
    """A PNG of a uint8 or uint16 image of shape (height, width, 1 to 4)."""
    height, width, channels = image.shape
    rows = image.astype(image.dtype.newbyteorder(">"), copy=False).reshape(height, -1)
    if rows.strides[1] != rows.itemsize:
        rows = rows.copy()
    rows = rows.view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _FILTER_UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8 * image.itemsize, _COLOUR_TYPES[channels], 0, 0, 0)
    pixels = isal_zlib.compress(filtered.data, 1)
    return b"".join((_SIGNATURE, *_chunk(b"IHDR", header), *_chunk(b"IDAT", pixels), *_chunk(b"IEND", b"")))


def _chunk(kind: bytes, data: bytes) -> tuple[bytes, ...]:
    return struct.pack(">I", len(data)), kind, data, struct.pack(">I", isal_zlib.crc32(data, isal_zlib.crc32(kind)))
