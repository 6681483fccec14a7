"""Lays out the compiled decoder's work, once for each header, and calls it for each tile."""

import functools
from typing import NamedTuple

import numpy as np

from imaging_io.compiled.jpeg2000.header import MainHeader, plain_header
from imaging_io.compiled.loading import Compiled

# A band's row: 0 to 3 for LL, HL, LH and HH; where it starts among the values, and how far apart its rows are; its
# size; its bit planes; what a bit of the first plane is worth, in parts of ONE; and how many last passes are left out.
ORIENTATION, FIRST, STRIDE, WIDTH, HEIGHT, PLANES, WORTH, SPARED, BAND = range(9)
ONE = 1 << 13
LEVEL = 7  # a level's row has the arguments of `wavelet.synthesise`

# The sum of squares that a low-pass and a high-pass coefficient of 1 add to a line of samples, and to their means.
# The last is in truth 0.06. But those coefficients are large at a tile's far edges, where losing them would show.
_ENERGY, _ENERGY_IN_MEANS = (1.966, 0.520), (0.807, 0.2)
# A rough picture leaves out each bit plane that changes it by less: in grey levels, as the root of a sum of squares.
_NEGLIGIBLE = 4

plain_decoder = Compiled("jpeg2000.decoder")


class DecodingPlan(NamedTuple):
    bands: np.ndarray  # in the order of their packets
    levels: np.ndarray  # each component's, from the coarsest
    block: tuple[int, int]
    values: int  # room for the three finished components, and then for each level's bands
    shape: tuple[int, int]
    colours: tuple[bool, bool]  # the last arguments of `decoder.make_pixels`

    def decode(self, packets: bytes) -> np.ndarray | None:
        """RGB pixels. None if the packets' headers do not fit their data, which is a sign of damage."""
        words, values = np.empty(len(packets) // 4 + 2, np.int64), np.zeros(self.values, np.float32)
        layout = self.bands, len(self.bands), *self.block
        if not plain_decoder.call("decode_bands", packets, len(packets), *layout, words, values):
            return None
        pixels = np.empty((*self.shape, 3), np.uint8)
        plain_decoder.call("undo_wavelet", values, self.levels, len(self.levels))
        plain_decoder.call("make_pixels", values, pixels, *self.shape, *self.colours)
        return pixels


@functools.lru_cache(64)
def plan_for(segments: tuple[bytes, ...], ycbcr: bool, halved: bool) -> DecodingPlan | None:
    """From SIZ, COD and QCD: for the full pixels, or a rough mean of each 2 x 2. None leaves the stream to the library.

    `ycbcr` says that the container calls the components Y, Cb and Cr. The mean is rough as it leaves out faint bit
    planes, and is taken before the pixels are clipped to 8 bits.
    """
    header = plain_header(*segments)
    if not header or not (header.is_transformed or ycbcr or header.has_narrow_chroma):
        return None
    shape = _halved(header.height, halved), _halved(header.width, halved)
    values, levels, bands = 3 * shape[0] * shape[1], [], {}
    for component in range(3):
        is_narrow = component > 0 and header.has_narrow_chroma
        out = component * shape[0] * shape[1], shape[1]
        for level in range(1, header.levels + 1):
            width, height = _halved(header.width, level - 1 + is_narrow), _halved(header.height, level - 1)
            is_mean = halved and level == 1
            levels.append((values, width, height, *out, is_mean and not is_narrow, is_mean))
            for orientation in range(level < header.levels, 4):  # a finer level's LL is what the next one gives
                planes, step = _quantiser(header, level, orientation)
                energy = _energy(level, orientation & 1, not is_narrow) * _energy(level, orientation >> 1, True)
                spared = _negligible_passes(step, energy) if halved else 0
                start, *size = _quarter(width, height, orientation)
                row = orientation, values + start, width, *size, planes, int(step * (ONE << planes - 1)), spared
                bands[-level, orientation > 0, component, orientation] = row
            out, values = (values, width), values + width * height
    rows = [bands[key] for key in sorted(bands)]
    tables = np.array(rows, np.int64), np.array(levels[::-1], np.int64)
    colours = header.is_transformed, header.has_narrow_chroma and not halved
    return DecodingPlan(*tables, header.block, values, shape, colours)


def _halved(length: int, times: int) -> int:
    return -(-length >> times)


def _quarter(width: int, height: int, orientation: int) -> tuple[int, int, int]:
    """Where a band starts within its level, and its size. Of an odd side, the low-pass half is the larger."""
    left, columns = (_halved(width, 1), width // 2) if orientation & 1 else (0, _halved(width, 1))
    top, rows = (_halved(height, 1), height // 2) if orientation & 2 else (0, _halved(height, 1))
    return top * width + left, columns, rows


def _quantiser(header: MainHeader, level: int, orientation: int) -> tuple[int, float]:
    planes, step = header.quantisers[3 * (header.levels - level) + orientation]
    return planes, step * (1 << orientation.bit_count())  # table E.1


def _energy(level: int, is_high: int, is_averaged: bool) -> float:
    if is_averaged and level == 1:
        return _ENERGY_IN_MEANS[is_high]
    return _ENERGY[is_high] * (1 << level - 1 - is_averaged)


def _negligible_passes(step: float, energy: float) -> int:
    """Three for each doubling that makes the step count. A logarithm might round otherwise on another machine."""
    ratio = _NEGLIGIBLE**2 / (step * step * energy)
    return int(ratio * ratio * ratio).bit_length() // 2
