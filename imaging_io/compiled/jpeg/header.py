"""The headers of the kinds of JPEG that have a compiled decoder (annex B). Any other gives None."""

import functools
import struct
from collections import defaultdict
from typing import NamedTuple

import simplejpeg

_BASELINE, _LOSSLESS, _HUFFMAN, _SCAN, _QUANTISER, _RESTART = 0xC0, 0xC3, 0xC4, 0xDA, 0xDB, 0xDD
_BESIDE_FRAME = {_HUFFMAN, _SCAN, _QUANTISER, _RESTART, *range(0xE0, 0xF0), 0xFE}  # the last are remarks
_LUMA_BLOCKS = {b"\x11\x11\x11": 1, b"\x22\x11\x11": 2}  # by the components' sampling
_UNUSUAL = (ValueError, LookupError, struct.error)


class Baseline(NamedTuple):
    height: int
    width: int
    luma_blocks: int  # along each side of an MCU
    is_ycbcr: bool
    restart_interval: int
    quantisers: bytes  # 64 steps for each component
    codes: tuple[bytes, ...]  # a DC and an AC code for each component


class Lossless(NamedTuple):
    rows: int
    columns: int
    precision: int
    code: bytes


def header_of(stream: bytes) -> bytes:
    """All before the coded data. Should a segment hold the two bytes of a scan's marker, this will not parse."""
    scan = stream.find(b"\xff\xda")
    return stream[: scan + 2 + int.from_bytes(stream[scan + 2 : scan + 4])] if scan > 0 else b""


@functools.lru_cache(maxsize=16)  # the tiles of a level share their header
def read_baseline(header: bytes) -> Baseline | None:
    """Three components of 8 bits in one scan, with chroma at full or half size."""
    try:
        segments = _segments(header, _BASELINE)
        colours = simplejpeg.decode_jpeg_header(header)[2]
        precision, height, width, _, components = struct.unpack(">B2HB9s", segments[_BASELINE])
        _, scanned, spectrum = struct.unpack("B6s3s", segments[_SCAN])
        steps, names = dict(struct.iter_unpack("B64s", segments[_QUANTISER])), components[::3]
        if (precision, spectrum, scanned[::2], len({*names})) != (8, b"\0\x3f\0", names, 3) or max(steps) > 3:
            return None
        codes = _huffman_codes(segments[_HUFFMAN], largest_size=11)
        return Baseline(
            height,
            width,
            _LUMA_BLOCKS[components[1::3]],
            {"RGB": False, "YCbCr": True}[colours],
            int.from_bytes(segments[_RESTART][-2:]),
            b"".join(steps[number] for number in components[2::3]),
            tuple(codes[name] for both in scanned[1::2] for name in (both >> 4, 0x10 | both & 15)),
        )
    except _UNUSUAL:
        return None


def read_lossless(header: bytes) -> Lossless | None:
    """One component of 9 to 16 bits, with the first predictor and no restarts."""
    try:
        segments = _segments(header, _LOSSLESS)
        precision, rows, columns, components, name, sampling, _ = struct.unpack(">B2H4B", segments[_LOSSLESS])
        in_scan, scanned, codes, *prediction = segments[_SCAN]
        code = _huffman_codes(segments[_HUFFMAN], largest_size=16)[codes >> 4]
    except _UNUSUAL:
        return None
    is_plain = (components, in_scan, scanned, sampling, prediction) == (1, 1, name, 0x11, [1, 0, 0])
    has_more = _QUANTISER in segments or segments.get(_RESTART, b"\0\0") != b"\0\0"  # which the library may refuse
    if is_plain and 8 < precision <= 16 and rows and columns and not has_more:
        return Lossless(rows, columns, precision, code)
    return None


def _segments(header: bytes, frame: int) -> dict[int, bytes]:
    """The contents of each kind of segment, joined."""
    segments, at, marker = defaultdict[int, bytes](bytes), 2, 0
    while at < len(header):
        start, marker, length = struct.unpack_from(">2BH", header, at)
        if start != 0xFF or length < 2 or not (marker == frame or marker in _BESIDE_FRAME):
            raise ValueError
        segments[marker] += header[at + 4 : at + 2 + length]
        at += 2 + length
    if not header.startswith(b"\xff\xd8") or (at, marker) != (len(header), _SCAN):
        raise ValueError
    return segments


def _huffman_codes(data: bytes, largest_size: int) -> dict[int, bytes]:
    """The counts and symbols of each code, by its class and number (B.2.4.2). Those of class 0 are sizes."""
    codes = {}
    while data:
        name, counts = struct.unpack_from("B16s", data)
        [symbols] = struct.unpack_from(f"{sum(counts)}s", data, 17)
        # The word of all ones is reserved (annex C). Holding to that also keeps every word within its table.
        is_overfull = sum(count << 15 - at for at, count in enumerate(counts)) >= 1 << 16
        if name & ~0x13 or is_overfull or len(symbols) > 256 or (name < 0x10 and max(symbols) > largest_size):
            raise ValueError
        codes[name], data = counts + symbols, data[17 + len(symbols) :]
    return codes
