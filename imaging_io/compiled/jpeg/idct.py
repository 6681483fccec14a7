"""From coefficients to pixels, with the constants and rounding of libjpeg, and so with its very results.

A strip holds `LANES` blocks side by side: their first coefficients, then their second ones, and so on.
"""

import numpy as np

from imaging_io.compiled.lanes import LANES, Lanes, is_zero, load, store, store_pixels
from imaging_io.compiled.primitives import Bytes, Ints, Shorts, inlined, offset, on_stack

ROW = 8 * LANES  # values in one row of all the blocks
PLANE = 8 * ROW
FRACTION, KEPT = 13, 2  # bits after the point: in the constants, and between the two passes
_LIMIT_BITS = 13  # No encoder of 8-bit pixels comes near such a value. Past it, libjpeg's 16-bit sums overflow.
# When each coefficient of a block's rows is coded: by diagonals, up and down in turn (figure A.6).
ZIGZAG = np.argsort(sorted(range(64), key=lambda at: (diagonal := at // 8 + at % 8, at if diagonal % 2 else -at)))


@inlined
def inverse_dct(strip: Shorts, steps: Bytes, side: int, plane: Bytes) -> bool:
    """Writes blocks of 8 or 4 pixels a side, from the quantiser's `steps`. False if a value is past the limit."""
    values, between, reach = on_stack(ROW, np.int32), on_stack(PLANE, np.int32), load(strip) * 0
    for column in range(8):
        for row in range(8):
            number = ZIGZAG[row * 8 + column]
            value = load(offset(strip, number * LANES)) * steps[number]
            store(offset(values, row * LANES), value)
            reach = reach | value + (1 << _LIMIT_BITS)
        kept = offset(between, column * LANES)
        if side == 8:
            reach = _keep(_eight_points(values, FRACTION - KEPT, 0), kept, reach)
        else:
            reach = _keep(_four_points(values, FRACTION - KEPT + 1, 0), kept, reach)
    for row in range(side):
        kept, pixels = offset(between, row * ROW), offset(plane, row * ROW)
        if side == 8:
            store_pixels(pixels, _eight_points(kept, FRACTION + KEPT + 3, 128))
        else:
            store_pixels(pixels, _four_points(kept, FRACTION + KEPT + 4, 128))
    return is_zero(reach >> _LIMIT_BITS + 1)


@inlined
def _keep(points: tuple[Lanes, ...], column: Ints, reach: Lanes) -> Lanes:
    for row in range(len(points)):
        store(offset(column, row * ROW), points[row])
        reach = reach | points[row] + (1 << _LIMIT_BITS)
    return reach


@inlined
def _four(values: Ints, first: int) -> tuple[Lanes, ...]:
    """Every other one of eight."""
    at = offset(values, first * LANES)
    return load(at), load(offset(at, 2 * LANES)), load(offset(at, 4 * LANES)), load(offset(at, 6 * LANES))


@inlined
def _eight_points(values: Ints, shift: int, level: int) -> tuple[Lanes, ...]:
    """Loeffler, Ligtenberg and Moschytz's transform (ICASSP 1989), rounded by `shift` bits, plus `level`."""
    (c0, c2, c4, c6), (c1, c3, c5, c7) = _four(values, 0), _four(values, 1)
    mean, turn = (c0 << FRACTION) + (2 * level + 1 << shift - 1), (c2 + c6) * 4433
    outer, inner = mean + (c4 << FRACTION), mean - (c4 << FRACTION)
    wide, narrow = turn + c2 * 6270, turn - c6 * 15137
    odd0, odd1, odd2, odd3 = odd_part(c1, c3, c5, c7)
    p0, p7 = _butterfly(outer + wide, odd0, shift)
    p1, p6 = _butterfly(inner + narrow, odd1, shift)
    p2, p5 = _butterfly(inner - narrow, odd2, shift)
    p3, p4 = _butterfly(outer - wide, odd3, shift)
    return p0, p1, p2, p3, p4, p5, p6, p7


@inlined
def odd_part(c1: Lanes, c3: Lanes, c5: Lanes, c7: Lanes) -> tuple[Lanes, ...]:
    """Its matrix is symmetric, so it serves both directions."""
    shared, of17, of35 = (c1 + c3 + c5 + c7) * 9633, (c1 + c7) * -7373, (c3 + c5) * -20995
    of37, of15 = shared - (c3 + c7) * 16069, shared - (c1 + c5) * 3196
    return c1 * 12299 + of17 + of15, c3 * 25172 + of35 + of37, c5 * 16819 + of35 + of15, c7 * 2446 + of17 + of37


@inlined
def _four_points(values: Ints, shift: int, level: int) -> tuple[Lanes, ...]:
    """The sums of neighbours among those eight points. The middle coefficient cancels out."""
    (c0, c2, _, c6), (c1, c3, c5, c7) = _four(values, 0), _four(values, 1)
    mean, bend = (c0 << FRACTION + 1) + (2 * level + 1 << shift - 1), c2 * 15137 - c6 * 6270
    p0, p3 = _butterfly(mean + bend, c1 * 20995 + c3 * 7373 - c5 * 4926 - c7 * 4176, shift)
    p1, p2 = _butterfly(mean - bend, c1 * 8697 - c3 * 17799 + c5 * 11893 - c7 * 1730, shift)
    return p0, p1, p2, p3


@inlined
def _butterfly(even: Lanes, odd: Lanes, shift: int) -> tuple[Lanes, Lanes]:
    return even + odd >> shift, even - odd >> shift


@inlined
def rgb(luma: Lanes, blue: Lanes, red: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """From Y, Cb and Cr, as JFIF defines them, with 16 bits after the point."""
    luma, blue, red = (luma << 16) + (1 << 15), blue - 128, red - 128
    return luma + red * 91881 >> 16, luma - blue * 22554 - red * 46802 >> 16, luma + blue * 116130 >> 16
