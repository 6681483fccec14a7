"""Finds fat on an overview. Processing dissolves the fat itself, so all that is left is a net of thin walls."""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import Colour

_CELL_RADIUS = 75.0  # microns
_LEAST_WALL_SHARE = 0.095  # of a fat cell's surroundings
_NET_MPP = 8.0  # a finer overview is shrunk to about this, so that a wall is never wider than a pixel
_LEAST_NET_RADIUS = 6  # pixels: in fewer, noise alone may look like a net
_FAINTEST_NET = 0.3  # as a share of a plain one
# The rest are grey levels.
_BETWEEN_WALLS = 8  # the inside of a cell is no darker than glass by more
_FAINTEST_WALL = 2
_NET_DEPTH = 0.3  # green lost to the walls of a plain net, as a mean over all its pixels
_NET_TINT = 0.5  # by which its green falls below the mean of red and blue, likewise
_MOST_PER_PIXEL = 8  # so that one dark speck does not pass for a net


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
    to_tint = np.array([[0.5, -1, 0.5, 128 + glass[1] - (glass[0] + glass[2]) / 2]])
    depth, tint = (
        cv2.subtract(levels, base, dtype=cv2.CV_16S).clip(-_MOST_PER_PIXEL, _MOST_PER_PIXEL) * is_open
        for levels, base in ((around, green), (cv2.transform(image, to_tint), np.full_like(green, 128)))
    )
    radius = max(_LEAST_NET_RADIUS, round(1.5 * _CELL_RADIUS / mpp / factor))
    net = _net(_mean_around(depth, radius) / _NET_DEPTH, _mean_around(tint, radius) / _NET_TINT, radius)
    # The means reach past the net's edge, onto glass. That near the edge, a wall must be sure in itself.
    walls = (net & (depth >= _FAINTEST_WALL) & (tint > 0)) | (masks.shrink(net, radius) & (depth > 0))
    return masks.resized(walls, overview.shape)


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
    crowded = _mean_around(stained_walls.view(np.uint8), radius) >= _LEAST_WALL_SHARE
    return masks.close_gaps(faint | (stained_walls & crowded), radius)


def _mean_around(values: np.ndarray, radius: int) -> np.ndarray:
    return cv2.boxFilter(values, cv2.CV_32F, (2 * radius + 1,) * 2)
