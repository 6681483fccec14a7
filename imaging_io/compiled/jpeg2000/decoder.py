"""From a tile's packets to its pixels, by the tables of a plan.

Those alone say where values may be written. The packets only choose among those places, whatever they hold.
"""

import numpy as np

from imaging_io.compiled.jpeg2000 import mq, plan
from imaging_io.compiled.jpeg2000.blocks import decode_block
from imaging_io.compiled.jpeg2000.header import MAX_SIDE
from imaging_io.compiled.jpeg2000.packets import BLOCK, BLOCK_LIST, read_header
from imaging_io.compiled.jpeg2000.wavelet import synthesise
from imaging_io.compiled.primitives import Bytes, Floats, Longs, inlined, offset, on_stack

__all__ = ["decode_bands", "make_pixels", "undo_wavelet"]


def decode_bands(
    data: Bytes, end: int, bands: Longs, count: int, width: int, height: int, words: Longs, values: Floats
) -> int:
    """Fills in the coefficients, from blocks of that width and height. Returns 0 unless the packets fit the data."""
    blocks, done, at = on_stack(BLOCK_LIST, np.int32), 0, 0
    while done < count:
        packet = offset(bands, done * plan.BAND)
        held = 3 if packet[plan.ORIENTATION] else 1
        found, at = read_header(data, at, end, packet, held, (width, height), blocks)
        for number in range(found):
            block = offset(blocks, number * BLOCK)
            band, left, top, missing = offset(packet, block[0] * plan.BAND), block[1], block[2], block[3]
            if block[5] > end - at or not mq.unstuff(offset(data, at), block[5], words):
                return 0
            at += block[5]
            passes = min(block[4], 3 * (band[plan.PLANES] - missing) - 2 - band[plan.SPARED])
            unit = np.float32(band[plan.WORTH]) / np.float32(2 * plan.ONE << missing)
            corner = offset(values, band[plan.FIRST] + top * band[plan.STRIDE] + left)
            columns, rows = min(band[plan.WIDTH] - left, width), min(band[plan.HEIGHT] - top, height)
            decode_block(words, passes, unit, band[plan.ORIENTATION], corner, band[plan.STRIDE], columns, rows)
        done += held
    return at == end


def undo_wavelet(values: Floats, levels: Longs, count: int) -> int:
    """Leaves Y, Cb and Cr at the start of the values."""
    for number in range(count):
        level = offset(levels, number * plan.LEVEL)
        synthesise(offset(values, level[0]), level[1], level[2], offset(values, level[3]), level[4], level[5], level[6])
    return 0


def make_pixels(values: Floats, out: Bytes, height: int, width: int, is_transformed: int, is_narrow: int) -> int:
    """Turns those into RGB (G.3.2). Narrow chroma fills the first half of each row."""
    pixels = height * width
    if not is_transformed:  # then they are the stream's own samples, which end at 8 bits (G.1.2)
        for at in range(3 * pixels):
            values[at] = min(max(values[at], np.float32(-128)), np.float32(127))
    if is_narrow:
        for row in range(height, 3 * height):
            _widen(offset(values, row * width), width)
    for at in range(pixels):
        luma, blue, red = values[at] + np.float32(128.5), values[pixels + at], values[2 * pixels + at]
        out[3 * at] = _byte(luma + np.float32(1.402) * red)
        out[3 * at + 1] = _byte(luma - np.float32(0.34413) * blue - np.float32(0.71414) * red)
        out[3 * at + 2] = _byte(luma + np.float32(1.772) * blue)
    return 0


@inlined
def _widen(row: Floats, width: int) -> None:
    """Repeats each value, as OpenJPEG and OpenSlide do."""
    narrow = on_stack(MAX_SIDE, np.float32)
    for x in range(width):
        narrow[x] = row[x]
    for x in range(width >> 1):
        row[2 * x] = row[2 * x + 1] = narrow[x]
    row[width - 1] = narrow[width - 1 >> 1]


@inlined
def _byte(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(min(max(value, np.float32(0)), np.float32(255))))
