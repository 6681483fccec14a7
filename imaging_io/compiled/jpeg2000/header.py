"""Tells from a main header whether a stream is one that scanners write, and so one that the compiled decoder follows.

That is one tile of 8-bit colour, with the 9/7 wavelet, one layer, no precincts and the default style of code-blocks.
The decoder's buffers rest on these checks.
"""

import struct
from typing import NamedTuple

MAX_SIDE, MIN_BLOCK, MAX_BLOCK = 1024, 32, 64
_MAX_PLANES = 24
_FULL_CHROMA, _NARROW_CHROMA = bytes([7, 1, 1] * 3), bytes([7, 1, 1, 7, 2, 1, 7, 2, 1])  # bits less one, steps in x, y
_A_STEP_FOR_EACH_BAND = 2


class MainHeader(NamedTuple):
    width: int
    height: int
    is_transformed: bool  # from RGB, by the stream's own colour transform
    has_narrow_chroma: bool
    levels: int
    block: tuple[int, int]
    quantisers: list[tuple[int, float]]  # for each band from the coarsest: its bit planes, and its step at a gain of 1


def plain_header(siz: bytes, cod: bytes, qcd: bytes) -> MainHeader | None:
    """From those three segments (A.5.1, A.6.1, A.6.4). None for any other kind of stream."""
    if len(siz) != 49 or len(cod) != 14 or len(qcd) != 7 + 6 * cod[9]:
        return None
    profile, width, height, left, top, *tile, tile_left, tile_top, components = struct.unpack_from(">H8IH", siz, 4)
    style, order, layers, transform, levels, *block, block_style, wavelet = struct.unpack_from(">BBH6B", cod, 4)
    guard_bits, quantisation = divmod(qcd[4], 32)
    steps = [divmod(step, 2048) for step in struct.unpack_from(f">{1 + 3 * levels}H", qcd, 5)]
    quantisers = [
        (guard_bits + exponent - 1, (2048 + mantissa) / (8 << exponent)) for exponent, mantissa in steps
    ]  # E.1
    is_narrow = siz[40:] == _NARROW_CHROMA
    header = MainHeader(width, height, transform == 1, is_narrow, levels, (4 << block[0], 4 << block[1]), quantisers)
    is_plain = (
        (components, layers, quantisation) == (3, 1, _A_STEP_FOR_EACH_BAND)
        and (siz[40:], transform) in ((_FULL_CHROMA, 0), (_FULL_CHROMA, 1), (_NARROW_CHROMA, 0))
        and not any((left, top, tile_left, tile_top, style, block_style, wavelet))
        and profile <= 2
        and order <= 2  # with one layer and one precinct, LRCP, RLCP and RPCL are the same
        and levels > 0
        and 1 << levels - 1 + is_narrow < width <= min(tile[0], MAX_SIDE)  # so no band is empty
        and 1 << levels - 1 < height <= min(tile[1], MAX_SIDE)
        and all(MIN_BLOCK <= side <= MAX_BLOCK for side in header.block)
        and all(1 <= planes <= _MAX_PLANES for planes, _ in quantisers)
    )
    return header if is_plain else None
