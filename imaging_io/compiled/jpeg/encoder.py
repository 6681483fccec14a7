"""Baseline JPEG with whole chroma (annex F), with the constants and rounding of libjpeg.

As in decoding, a strip holds `LANES` blocks side by side.
"""

import numpy as np

from imaging_io.compiled.jpeg.idct import FRACTION, KEPT, PLANE, ROW, ZIGZAG, odd_part
from imaging_io.compiled.jpeg.layout import LARGEST_VALUE, RECIPROCAL_BITS
from imaging_io.compiled.lanes import LANES, Lanes, load, load_apart, store
from imaging_io.compiled.primitives import (
    Bytes,
    Ints,
    copy_through,
    inlined,
    offset,
    on_stack,
    rarely,
    store_big_endian,
    trailing_zeros,
    view,
)

__all__ = ["encode"]

_STRIP = 66 * LANES  # two more rows say which coefficients are not zero
_PLANES, _STRIPS = 3 * PLANE, 3 * _STRIP
_TABLE = 2 * LARGEST_VALUE * 16
_CODED = 3 * LANES * 256  # a coefficient takes under 4 bytes


def encode(pixels: Bytes, height: int, width: int, words: Ints, divisors: Ints, out: Bytes, room: int) -> int:
    """Returns the coded size, or 0 if that does not fit. The width is a multiple of `LANES`, the height of 8."""
    planes, strips, coded = on_stack(_PLANES, np.uint8), on_stack(_STRIPS, np.int32), on_stack(_CODED, np.uint8)
    means, size, pending, bit = on_stack(3, np.int64), 0, 0, 0
    means[0] = means[1] = means[2] = 0
    for at in range(_PLANES):  # a narrow image leaves lanes unused
        planes[at] = 0
    for top in range(0, height, 8):
        for left in range(0, width, ROW):
            if size > room:
                return 0
            columns = min(width - left, ROW)
            for row in range(8):
                _to_ycbcr(offset(pixels, 3 * ((top + row) * width + left)), columns, offset(planes, row * ROW))
            for component in range(3):
                strip = offset(strips, component * _STRIP)
                _transform(offset(planes, component * PLANE), strip)
                _quantise(strip, offset(divisors, component * 128))
            for lane in range(columns // 8):
                for component in range(3):
                    block = offset(strips, component * _STRIP + lane)
                    table = offset(words, 2 * min(component, 1) * _TABLE + _TABLE // 2)
                    pending, bit = _put(coded, pending, bit, table[(block[0] - means[component]) * 16])
                    pending, bit = _write_block(block, offset(table, _TABLE), coded, pending, bit)
                    means[component] = block[0]
            size, bit = size + _stuff(coded, bit >> 3, offset(out, size)), bit & 7
    pending, bit = _put(coded, pending, bit, 127 << 5 | 7)  # the last byte is filled with ones
    return size + _stuff(coded, bit >> 3, offset(out, size))


@inlined
def _to_ycbcr(pixels: Bytes, columns: int, planes: Bytes) -> None:
    """As JFIF defines them, with 16 bits after the point."""
    for at in range(0, columns, LANES):
        red, green, blue = load_apart(offset(pixels, 3 * at), 3)
        middle = (257 << 15) - 1
        store(offset(planes, at), red * 19595 + green * 38470 + blue * 7471 + (1 << 15) >> 16)
        store(offset(planes, PLANE + at), (blue << 15) - red * 11059 - green * 21709 + middle >> 16)
        store(offset(planes, 2 * PLANE + at), (red << 15) - green * 27439 - blue * 5329 + middle >> 16)


@inlined
def _transform(plane: Bytes, strip: Ints) -> None:
    """The DCT, in the order of coding."""
    values, between = on_stack(ROW, np.int32), on_stack(PLANE, np.int32)
    for row in range(8):
        halves = load_apart(view(offset(plane, row * ROW), np.int32), 2)
        for column in range(8):
            store(offset(values, column * LANES), (halves[column >> 2] >> 8 * (column & 3) & 255) - 128)
        points = _eight_points(values)
        for column in range(8):
            store(offset(between, column * ROW + row * LANES), _rounded(points[column], FRACTION - KEPT))
    for column in range(8):
        points = _eight_points(offset(between, column * ROW))
        for row in range(8):
            store(offset(strip, ZIGZAG[row * 8 + column] * LANES), _rounded(points[row], FRACTION + KEPT))


@inlined
def _quantise(strip: Ints, divisors: Ints) -> None:
    """`divisors` has the half of each step, and then the reciprocal of each."""
    for half in range(2):
        used = load(strip) * 0
        for place in range(32):
            number = 32 * half + place
            value = load(offset(strip, number * LANES))
            sign = value >> 31
            steps = ((value ^ sign) - sign + divisors[number]) * divisors[64 + number] >> RECIPROCAL_BITS
            store(offset(strip, number * LANES), (steps ^ sign) - sign)
            used = used | (steps * -1 >> 31) & 1 << place
        store(offset(strip, (64 + half) * LANES), used)


@inlined
def _eight_points(values: Ints) -> tuple[Lanes, ...]:
    """The inverse transform, run backwards."""
    s0, d0 = _butterfly(values, 0)
    s1, d1 = _butterfly(values, 1)
    s2, d2 = _butterfly(values, 2)
    s3, d3 = _butterfly(values, 3)
    c1, c3, c5, c7 = odd_part(d0, d1, d2, d3)
    turn = (s0 - s3 + s1 - s2) * 4433
    c0, c4 = s0 + s3 + s1 + s2 << FRACTION, s0 + s3 - s1 - s2 << FRACTION
    c2, c6 = turn + (s0 - s3) * 6270, turn - (s1 - s2) * 15137
    return c0, c1, c2, c3, c4, c5, c6, c7


@inlined
def _rounded(value: Lanes, bits: int) -> Lanes:
    return value + (1 << bits - 1) >> bits


@inlined
def _butterfly(values: Ints, number: int) -> tuple[Lanes, Lanes]:
    near, far = load(offset(values, number * LANES)), load(offset(values, (7 - number) * LANES))
    return near + far, near - far


@inlined
def _write_block(block: Ints, words: Ints, coded: Bytes, pending: int, bit: int) -> tuple[int, int]:
    """The AC coefficients. `words` is indexed by 16 times a value, plus the zeros before it."""
    used, last = np.int64(block[64 * LANES]) & 0xFFFFFFFE | np.int64(block[65 * LANES]) << 32, 0
    while used:
        number = trailing_zeros(used)
        zeros, last, used = number - last - 1, number, used & used - 1
        while rarely(zeros > 15):
            pending, bit = _put(coded, pending, bit, words[15])
            zeros -= 16
        pending, bit = _put(coded, pending, bit, words[block[number * LANES] * 16 + zeros])
    return _put(coded, pending, bit, words[0] * (last < 63))


@inlined
def _put(coded: Bytes, pending: int, bit: int, word: int) -> tuple[int, int]:
    """A word's lowest 5 bits are its length. `pending` ends with the bits so far: a begun byte is written again."""
    length = word & 31
    pending = pending << length | word >> 5
    store_big_endian(coded, bit >> 3, pending << (-((bit & 7) + length) & 63))
    return pending, bit + length


@inlined
def _stuff(coded: Bytes, size: int, out: Bytes) -> int:
    """Copies, with a zero after each FF. Returns the new size."""
    done, added = 0, 0
    while True:
        count = copy_through(offset(out, done + added), offset(coded, done), 0xFF, size - done)
        if not count:
            return size + added
        out[done + count + added] = 0
        done, added = done + count, added + 1
