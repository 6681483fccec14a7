"""Baseline JPEG of three components in one scan (annex F), `LANES` MCUs at a time.

An MCU is one block of each component, or 2 x 2 blocks of luma and one of each chroma.
"""

import numpy as np

from imaging_io.compiled.jpeg.huffman import END_OF_BLOCK, END_OF_IMAGE, FIRST_RESTART, fill_table, look_up, unstuff
from imaging_io.compiled.jpeg.idct import PLANE, ROW, inverse_dct, rgb
from imaging_io.compiled.jpeg.layout import AC, DC
from imaging_io.compiled.lanes import LANES, load, store_pixels
from imaging_io.compiled.primitives import Bytes, Longs, Shorts, Tables, inlined, offset, on_stack

__all__ = ["decode", "fill_table"]

_STRIP = 65 * LANES  # a spare row takes what lies past a block's end
_STRIPS, _PLANES, _ROW_BYTES = 6 * _STRIP, 3 * PLANE, 3 * ROW


def decode(
    data: Bytes,
    start: int,
    size: int,
    coded: Bytes,
    out: Bytes,
    height: int,
    width: int,
    tables: Tables,
    quantisers: Bytes,
    luma_blocks: int,
    luma_side: int,
    is_ycbcr: int,
    restart_interval: int,
) -> int:
    """Returns whether the stream is sound. Sizes are those of the output; each component has a DC and an AC table."""
    strips, planes, means = on_stack(_STRIPS, np.int16), on_stack(_PLANES, np.uint8), on_stack(3, np.int64)
    side, lumas = luma_blocks * luma_side, luma_blocks**2
    bit, end, marker, restarts, until_restart = 0, 0, start - 1, 0, 0
    for down in range(-(-height // side)):
        for across in range(-(-width // (LANES * side))):
            top, left = down * side, across * LANES * side
            columns = min(width - left, LANES * side)
            for at in range((lumas + 2) * _STRIP):
                strips[at] = 0
            for lane in range(-(-columns // side)):
                if not until_restart:
                    if restarts and not (end - bit < 8 and data[marker] == FIRST_RESTART + (restarts - 1) % 8):
                        return False
                    end, marker = unstuff(data, marker + 1, size, coded)
                    bit, restarts, until_restart = 0, restarts + 1, restart_interval or -1
                    means[0] = means[1] = means[2] = 0
                until_restart -= 1
                for number in range(lumas + 2):
                    component = max(number - lumas + 1, 0)
                    place = number * LANES + lane
                    if number < lumas:  # a row of luma blocks fills one strip before the next
                        place = (number & 2) * LANES + lane * luma_blocks + (number & 1)
                    block = offset(strips, place // LANES * _STRIP + place % LANES)
                    bit = _read_block(coded, bit, tables[2 * component], tables[2 * component + 1], block)
                    if not 0 < bit <= end:
                        return False
                    block[0] = means[component] = means[component] + block[0]
            for number in range(lumas + 2):
                component = max(number - lumas + 1, 0)
                corner = component * PLANE if component else (number >> 1) * 4 * ROW + (number & 1) * 4 * LANES
                strip, steps = offset(strips, number * _STRIP), offset(quantisers, 64 * component)
                if not inverse_dct(strip, steps, side if component else luma_side, offset(planes, corner)):
                    return False
            for row in range(min(height - top, side)):
                pixels = offset(out, 3 * ((top + row) * width + left))
                _interleave(offset(planes, row * ROW), columns, is_ycbcr, pixels)
    return end - bit < 8 and data[marker] == END_OF_IMAGE


@inlined
def _read_block(coded: Bytes, bit: int, dc_table: Longs, ac_table: Longs, block: Shorts) -> int:
    """Returns the bit after the block, or 0 for a bad code or a run of zeros past the block's end."""
    _, _, _, bits, _, block[0] = look_up(dc_table, DC, coded, bit, 0)
    last = 0
    while bits:
        symbols, bit = look_up(ac_table, AC, coded, bit, bits), bit + bits
        first_bits, first_advance, first_value, bits, advance, value = symbols
        if last + advance >= 63:
            block[min(last + first_advance, 64) * LANES] = first_value
            block[min(last + advance, 64) * LANES] = value
            if last + first_advance >= 63:  # the second symbol belongs to the next block
                bits, advance = first_bits, first_advance
            return 0 if 63 < last + advance < END_OF_BLOCK else bit + bits
        block[(last + first_advance) * LANES] = first_value
        last += advance
        block[last * LANES] = value
    return 0


@inlined
def _interleave(planes: Bytes, columns: int, is_ycbcr: int, pixels: Bytes) -> None:
    row = on_stack(_ROW_BYTES, np.uint8)  # the last lanes may reach past the image
    for at in range(0, columns, LANES):
        values = load(offset(planes, at)), load(offset(planes, PLANE + at)), load(offset(planes, 2 * PLANE + at))
        store_pixels(offset(row, 3 * at), rgb(*values) if is_ycbcr else values)
    for at in range(3 * columns):
        pixels[at] = row[at]
