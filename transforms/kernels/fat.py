"""Finds fat on an overview. Processing dissolves the fat itself, so all that is left is a net of thin walls."""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import Colour

_CELL_RADIUS = 75.0  # microns
_LEAST_PERCENT_WALL = 10  # of a fat cell's surroundings
_NET_MPP = 8.0  # a finer overview is shrunk to about this, so that a wall is never wider than a pixel
_BLOCK = 4  # pixels of that view: means are taken, and nets found, on blocks of this side
_FAINTEST_NET = 0.3  # as a share of a plain one
# The rest are grey levels.
_BETWEEN_WALLS = 8  # the inside of a cell is no darker than glass by more
_FAINTEST_WALL = 2
_NET_DEPTH = 0.3  # green lost to the walls of a plain net, as a mean over all its pixels
_NET_TINT = 0.55  # by which its green falls below the mean of red and blue, likewise
# Signed differences are held in bytes. They saturate at 8 levels, so one dark speck does not pass for a net.
_ZERO, _PER_LEVEL = 128, 16


def faint_walls(overview: np.ndarray, glass: Colour, mpp: float, ruled_out: np.ndarray) -> np.ndarray:
    """Walls that are too thin to show their colour, each on its own.

    A wall of one micron takes a few grey levels from a pixel of eight, as noise and dirt do. But noise brightens as
    much as it darkens, and dirt is grey, so on average only a net of walls is both darker and pinker than glass.
    """
    factor = max(1, round(_NET_MPP / mpp))
    image = masks.shrunk(overview, factor)
    green = cv2.extractChannel(image, 1)
    around = cv2.medianBlur(green, 5)
    is_open = (around >= glass[1] - _BETWEEN_WALLS) & ~masks.resized(ruled_out, green.shape)
    to_tint = _PER_LEVEL * np.array([0.5, -1, 0.5])
    depth, tint = (
        cv2.copyTo(signed, is_open.view(np.uint8), np.full_like(green, _ZERO))
        for signed in (
            cv2.addWeighted(around, _PER_LEVEL, green, -_PER_LEVEL, _ZERO),
            cv2.transform(image, np.array([[*to_tint, _ZERO - to_tint @ glass]])),
        )
    )
    radius = max(2, round(1.4 * _CELL_RADIUS / mpp / factor / _BLOCK))
    mean_depth, mean_tint = (
        (_mean_around(masks.shrunk(s, _BLOCK), radius) - _ZERO) / _PER_LEVEL for s in (depth, tint)
    )
    net = _net(mean_depth / _NET_DEPTH, mean_tint / _NET_TINT, radius)
    if not net.any():
        return np.zeros_like(ruled_out)
    # The means reach past the net's edge, onto glass. That near the edge, a wall must be sure in itself.
    sure = (depth >= _ZERO + _FAINTEST_WALL * _PER_LEVEL) & (tint >= _ZERO + _PER_LEVEL)
    whole, inner = (masks.resized(part, green.shape) for part in (net, masks.shrink(net, radius)))
    return masks.resized((whole & sure) | (inner & (depth > _ZERO)), overview.shape)


def _net(depth: np.ndarray, tint: np.ndarray, radius: int) -> np.ndarray:
    """From local means that reach this far, as shares of a plain net's."""
    plainness = np.minimum(depth, tint)
    plain = masks.wide_parts(plainness >= 1, radius)  # wider than the means make a lone strand
    if not plain.any():
        return plain
    # The middle of a lobule is often paler, and JPEG may have taken all its colour.
    net = masks.touching(plainness >= _FAINTEST_NET, plain)
    return masks.without_holes(net) & (depth >= _FAINTEST_NET)


def fat_cells(stained_walls: np.ndarray, faint: np.ndarray, mpp: float) -> np.ndarray:
    """What lies between walls that are no farther apart than a fat cell is wide."""
    radius = max(1, round(_CELL_RADIUS / mpp))
    # Lone specks must not be joined up as if they were walls.
    percent = cv2.blur(stained_walls.view(np.uint8) * np.uint8(100), (2 * radius + 1,) * 2)
    return masks.close_gaps(faint | (stained_walls & (percent >= _LEAST_PERCENT_WALL)), radius)


def _mean_around(values: np.ndarray, radius: int) -> np.ndarray:
    return cv2.boxFilter(values, cv2.CV_32F, (2 * radius + 1,) * 2)
