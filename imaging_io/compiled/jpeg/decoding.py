"""Decodes the commonest kinds of JPEG faster than libjpeg does, and to the same values.

Each function returns None for another kind, and at any sign of damage. The library then decodes the stream, or says
what is wrong with it. The caller must have checked the size that the stream claims.
"""

import functools

import numpy as np

from imaging_io.compiled.jpeg.header import header_of, read_baseline, read_lossless
from imaging_io.compiled.jpeg.layout import AC, DC, LOSSLESS, SLACK, SLOTS
from imaging_io.compiled.loading import Compiled

# So many streams are about two seconds' work for the library.
baseline_decoder = Compiled("jpeg.baseline", patience=10_000)
lossless_decoder = Compiled("jpeg.lossless", patience=1_500)


def decode_baseline(stream: bytes, reduction: int) -> np.ndarray | None:
    """RGB pixels at full or half size, if no component needs upsampling at that size."""
    header = header_of(stream)
    frame = read_baseline(header)
    if not (frame and frame.luma_blocks <= reduction <= 2 and baseline_decoder.is_ready()):
        return None
    size = -(-frame.height // reduction), -(-frame.width // reduction)
    out, (addresses, _tables) = np.empty((*size, 3), np.uint8), _baseline_tables(frame.codes)
    how = addresses, frame.quantisers, frame.luma_blocks, 8 // reduction, frame.is_ycbcr, frame.restart_interval
    return out if baseline_decoder.call("decode", *_coded(stream, header), out, *size, *how) else None


def decode_lossless(stream: bytes) -> np.ndarray | None:
    header = header_of(stream)
    frame = read_lossless(header)
    if not (frame and lossless_decoder.is_ready()):
        return None
    size, table = (frame.rows, frame.columns), _table(lossless_decoder, LOSSLESS, frame.code)
    out = np.empty(frame.rows * frame.columns + 1, np.uint16)
    is_sound = lossless_decoder.call("decode", *_coded(stream, header), out, *size, table, frame.precision)
    return out[:-1].reshape(size) if is_sound else None


def _coded(stream: bytes, header: bytes) -> tuple[bytes, int, int, np.ndarray]:
    """Where the coded data is, and room for it without its stuffing."""
    return stream, len(header), len(stream), np.empty(len(stream) + SLACK, np.uint8)


@functools.lru_cache(maxsize=4)
def _baseline_tables(codes: tuple[bytes, ...]) -> tuple[bytes, list[np.ndarray]]:
    """The tables' addresses, which hold for as long as the caller keeps the tables."""
    made = functools.cache(_table)  # components share their codes, and the processor's cache is small
    tables = [made(baseline_decoder, kind, code) for kind, code in zip([DC, AC] * 3, codes, strict=True)]
    return np.array([table.ctypes.data for table in tables], np.uintp).tobytes(), tables


def _table(decoder: Compiled, kind: int, code: bytes) -> np.ndarray:
    table = np.frombuffer(bytearray(8 * SLOTS) + code, np.uint8)
    decoder.call("fill_table", table, kind)
    return table
