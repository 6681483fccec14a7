"""Decodes the commonest kinds of JPEG faster than libjpeg does, to the same values.

Each function returns None for another kind, and at any sign of damage. The library then decodes it, or says what is
wrong. Sections are those of ITU-T T.81.
"""

import functools
import struct
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import simplejpeg

from imaging_io.compiled.layout import AC, DC, LOSSLESS, SLACK, SLOTS, ZIGZAG
from imaging_io.compiled.loading import Compiled

_BASELINE, _LOSSLESS, _HUFFMAN, _END, _SCAN, _QUANTISER, _RESTART = 0xC0, 0xC3, 0xC4, 0xD9, 0xDA, 0xDB, 0xDD
_REMARKS = {*range(0xE0, 0xF0), 0xFE}  # applications' segments, and comments

# Each waits for about two seconds of the library's work.
_baseline, _lossless = Compiled("baseline", patience=10_000), Compiled("lossless", patience=1_500)


def decode_baseline(stream: bytes, reduction: int) -> np.ndarray | None:
    """RGB pixels at full or half size, from three components that need no upsampling at that size."""
    if reduction > 2 or not _baseline.is_worth_calling():
        return None
    header = _header(stream)
    if not (plan := _plan(header, reduction)):
        return None
    out, coded = np.empty(plan.shape, np.uint8), np.empty(len(stream) + SLACK, np.uint8)
    return out if _baseline.call("decode", stream, len(header), len(stream), coded, out, *plan.arguments) else None


class _Plan(NamedTuple):
    shape: tuple[int, int, int]
    arguments: tuple[bytes | int, ...]
    tables: list[np.ndarray]  # kept alive, as the arguments hold their addresses


@functools.lru_cache(maxsize=16)  # the tiles of a level share their header
def _plan(header: bytes, reduction: int) -> _Plan | None:
    try:
        _, _, colours, _ = simplejpeg.decode_jpeg_header(header + bytes([0xFF, _END]))
        segments = _segments(header, _BASELINE)
        precision, height, width, _, components = struct.unpack(">B2HB9s", segments[_BASELINE])
        _, scanned, spectrum = struct.unpack("B6s3s", segments[_SCAN])
        codes, steps = _huffman_codes(segments[_HUFFMAN]), _quantisers(segments[_QUANTISER])
        names = [name for both in scanned[1::2] for name in (both >> 4, 0x10 | both & 15)]
        tables = [_table(_baseline, AC if name & 0x10 else DC, codes[name]) for name in names]
        quantisers = b"".join(steps[number] for number in components[2::3])
    except (ValueError, LookupError, struct.error):
        return None
    luma_blocks = {b"\x11\x11\x11": 1, b"\x22\x11\x11": 2}.get(components[1::3])  # along each side of an MCU
    is_plain = (precision, spectrum, scanned[::2]) == (8, b"\0\x3f\0", components[::3])
    if not (is_plain and luma_blocks and luma_blocks <= reduction and colours in ("RGB", "YCbCr")):
        return None
    shape = -(-height // reduction), -(-width // reduction), 3
    addresses = np.array([table.ctypes.data for table in tables], np.uintp).tobytes()
    interval = int.from_bytes(segments[_RESTART][-2:])
    return _Plan(
        shape, (*shape[:2], addresses, quantisers, luma_blocks, 8 // reduction, colours == "YCbCr", interval), tables
    )


def decode_lossless(stream: bytes) -> np.ndarray | None:
    """One component of 9 to 16 bits, with the first predictor. The caller has checked the size that it claims."""
    if not _lossless.is_worth_calling():
        return None
    header = _header(stream)
    try:
        segments = _segments(header, _LOSSLESS)
        precision, rows, columns, components, name, sampling, _ = struct.unpack(">B2H4B", segments[_LOSSLESS])
        in_scan, scanned, tables, *prediction = segments[_SCAN]
        table = _table(_lossless, LOSSLESS, _huffman_codes(segments[_HUFFMAN])[tables >> 4])
    except (ValueError, LookupError, struct.error):
        return None
    is_plain = (components, in_scan, scanned, sampling, prediction) == (1, 1, name, 0x11, [1, 0, 0])
    if not (is_plain and 8 < precision <= 16 and rows and columns) or any(segments[_RESTART]):
        return None
    out, coded = np.empty(rows * columns + 1, np.uint16), np.empty(len(stream) + SLACK, np.uint8)
    is_whole = _lossless.call("decode", stream, len(header), len(stream), coded, out, rows, columns, table, precision)
    return out[:-1].reshape(rows, columns) if is_whole else None


def _header(stream: bytes) -> bytes:
    """Up to the coded data, unless a segment holds the same two bytes as a scan's marker. Then it does not parse."""
    scan = stream.find(b"\xff\xda")
    return stream[: scan + 2 + int.from_bytes(stream[scan + 2 : scan + 4])] if scan > 0 else b""


def _segments(header: bytes, frame: int) -> dict[int, bytes]:
    """The contents of each kind of segment, joined (B.2)."""
    segments, at, marker = defaultdict[int, bytes](bytes), 2, 0
    while at < len(header):
        start, marker, length = struct.unpack_from(">2BH", header, at)
        if (
            start != 0xFF
            or length < 2
            or not (marker in _REMARKS or marker in (frame, _HUFFMAN, _SCAN, _QUANTISER, _RESTART))
        ):
            raise ValueError
        segments[marker] += header[at + 4 : at + 2 + length]
        at += 2 + length
    if not header.startswith(b"\xff\xd8") or (at, marker) != (len(header), _SCAN):
        raise ValueError
    return segments


def _huffman_codes(data: bytes) -> dict[int, bytes]:
    """The counts and symbols of each table, by its class and number (B.2.4.2)."""
    codes = {}
    while data:
        end = 17 + sum(data[1:17])
        if len(data) < end or end > 17 + 256 or data[0] & ~0x13:
            raise ValueError
        codes[data[0]], data = data[1:end], data[end:]
    return codes


def _quantisers(data: bytes) -> dict[int, bytes]:
    """The 8-bit steps of each table, in the order of a block's rows, by its number (B.2.4.1)."""
    if len(data) % 65 or max(data[::65]) > 3:
        raise ValueError
    return {
        data[at]: bytes(data[at + 1 + ZIGZAG.index(place)] for place in range(64)) for at in range(0, len(data), 65)
    }


@functools.lru_cache(maxsize=16)
def _table(decoder: Compiled, kind: int, code: bytes) -> np.ndarray:
    # The code of all ones is reserved (annex C). This also keeps every code within the table.
    if sum(count << 15 - length for length, count in enumerate(code[:16])) >= 1 << 16:
        raise ValueError
    if max(code[16:]) > {DC: 11, AC: 255, LOSSLESS: 16}[kind]:
        raise ValueError
    table = np.zeros(8 * SLOTS + len(code), np.uint8)
    table[8 * SLOTS :] = np.frombuffer(code, np.uint8)
    decoder.call("fill_table", table, kind)
    return table
