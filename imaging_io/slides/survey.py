"""What a header leaves open, settled from a few tiles: bit depth, focal plane, colour space and sharpness."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from imaging_io.errors import is_environment_fault
from imaging_io.slides.jpeg2000 import from_half_resolution
from imaging_io.slides.planes import Level
from imaging_io.slides.source import RangeSource, TileTable
from imaging_io.slides.tile_codecs import shrink

_MAX_TILES = 16
_AMPLE_PIXELS = 2**19
_MAX_VALUES = 2**18  # of one tile, for statistics
_OVERSHOOT = 1.03  # lossy codecs ring a little past the brightest value
_CLEARLY_SHARPER = 1.1
_COARSEST_40X = 0.35  # microns a pixel
_FAITHFUL_DB = 39  # as far from a picture as its JPEG at quality 95 is
_TRIAL_TILES = 9


def significant_bits(levels: Sequence[Level], tables: Sequence[TileTable], stated: int | None) -> int | None:
    """How many of 16 bits are used. None where the values cannot tell, as in a blank picture or one on a dark ground.

    Headers often say 16 for a 12-bit camera, or 12 for values that were scaled up to 16. But a bright-field scan is
    exposed so that glass lies near the top of the range.
    """
    for level, table in zip(levels[::-1], tables[::-1], strict=True):  # smallest first: a few tiles cover the slide
        values = _values(level, table).ravel()
        values = values[(values > 0) & (values < 2**16 - 1)]  # black and white may be fill, whatever the depth
        if values.size:
            break
    else:
        return None
    middle, top = np.percentile(values, [50, 99])
    needed = max(8, math.ceil(math.log2(top / _OVERSHOOT)))
    if middle < top / 4:
        return None
    if stated and needed <= stated < 16:
        return stated
    return needed if needed < 15 else 16  # no camera has 15 bits, so that is a dim picture


def holds_ycbcr(level: Level, table: TileTable) -> bool:
    """Whether tiles decode to Y, Cb and Cr. Cb stays near its middle, while in RGB green varies most of all."""
    values = _values(level, table)
    if not values.size or values.dtype != np.uint8:
        return False
    first, second = values[:, 0], values[:, 1]
    return bool(abs(np.median(second) - 128) < 48 and second.std() < 0.6 * first.std() + 1)


def sharpest_plane(level: Level, planes: Sequence[TileTable]) -> int:
    """Of a level's focal planes, the number of the one in focus. One that lacks much of the slide is passed over."""
    if len(planes) == 1:
        return 0
    lengths = np.array([plane.ranges[:, 0, 1] for plane in planes])
    held = (lengths > 0).sum(axis=1)
    whole = np.flatnonzero(held >= 0.9 * held.max()).tolist()
    tiles = _telling_tiles(level, lengths[whole].min(axis=0))
    detail = np.array([[_detail(tile) for tile in _decoded(level, planes[number], tiles)] for number in whole])
    totals = detail[:, ~np.isnan(detail).any(axis=0)].sum(axis=1)
    return whole[int(np.argmax(totals * _CLEARLY_SHARPER >= totals.max()))]


def halved_if_faithful(level: Level, table: TileTable, mpp: tuple[float, float] | None) -> TileTable:
    """The table of a JPEG 2000 level 0, which reduces from the half resolution if that is close to the true mean.

    It is where the lens resolves less than the pixels could, as in most scans at 40x and few at 20x.
    """
    # By the square of its bytes, a tile of tissue outweighs a hundred or so of glass, which any filter gets right.
    weights = np.square(table.ranges[:, 0, 1], dtype=float).cumsum()
    if not mpp or max(mpp) > _COARSEST_40X or math.prod(level.tile) > 2 * _AMPLE_PIXELS or not weights[-1]:
        return table
    halved = replace(table, decoders=[from_half_resolution(decoder) for decoder in table.decoders])
    tiles = np.unique(np.searchsorted(weights, (np.arange(_TRIAL_TILES) + 0.5) / _TRIAL_TILES * weights[-1])).tolist()
    both = zip(_decoded(level, table, tiles, 2), _decoded(level, halved, tiles, 2), strict=True)
    pairs = [(mean, half) for mean, half in both if mean is not None and mean.size]
    if not pairs:
        return table
    # Stain normalisation stretches a faint slide, and its errors with it. So those count against its own contrast.
    peak = min(255, 2 * max(float(np.ptp(np.percentile(mean, [1, 99]))) for mean, _ in pairs))
    scores = [
        cv2.PSNR(mean, half, peak) if half is not None and half.shape == mean.shape else 0 for mean, half in pairs
    ]
    return halved if np.median(scores) >= _FAITHFUL_DB else table


def _detail(tile: np.ndarray | None) -> float:
    if tile is None or min(tile.shape[:2]) < 2:
        return math.nan
    grey = shrink(tile[..., :3].mean(axis=2, dtype=np.float32), 2)  # halving leaves out the camera's noise
    return float(cv2.Laplacian(grey, cv2.CV_32F).var())


def _values(level: Level, table: TileTable) -> np.ndarray:
    """The colours of some pixels, one to a row."""
    lengths = table.ranges[:, 0, 1]
    tiles = [tile for tile in _decoded(level, table, _telling_tiles(level, lengths)) if tile is not None]
    if not tiles:  # a cut file still has its first ones
        first = np.flatnonzero(lengths)[:_MAX_TILES].tolist()
        tiles = [tile for tile in _decoded(level, table, first) if tile is not None]
    colours = [tile.reshape(-1, tile.shape[2])[:, :3] for tile in tiles]
    return np.concatenate([each[:: len(each) // _MAX_VALUES + 1] for each in colours]) if colours else np.empty((0, 3))


def _telling_tiles(level: Level, lengths: np.ndarray) -> list[int]:
    """An even spread of the tiles that take the most bytes, since those hold tissue."""
    count = min(max(_AMPLE_PIXELS // math.prod(level.tile), 1), _MAX_TILES)
    least = np.sort(lengths)[-max(count, len(lengths) // 10) :][0]
    heavy = np.flatnonzero(lengths >= max(least, 1))
    count = min(count, len(heavy))
    return [int(heavy[(2 * step + 1) * len(heavy) // (2 * count)]) for step in range(count)]


def _decoded(level: Level, table: TileTable, tiles: list[int], reduction: int = 1) -> Iterator[np.ndarray | None]:
    """Each tile as it is stored, less its padding. None for a damaged one, which is reported when it is needed."""
    source = RangeSource([level], [table])
    for tile, fetched in zip(tiles, source.fetch(0, tiles), strict=True):
        width, height = level.tile_boxes(np.array([tile]))[0, 2:] // reduction
        try:
            yield source.decode(0, fetched, reduction, False)[:height, :width]
        except Exception as error:
            if is_environment_fault(error):
                raise
            yield None
