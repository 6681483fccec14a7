"""Parts of a bright-field slide that were never scanned, and that an exporter stored as black pixels."""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import Colour

_BLACK = 16  # no channel of the fill is brighter, but for the ripples that JPEG leaves along its border
_RIPPLED = 40
_NUCLEUS_RADIUS = 8  # pixels of a tile
_LEAST_RUN = 5  # pixels of the overview, in an outline, that count as straight
_LEAST_AREA = 25


def find_black_fill(overview: np.ndarray) -> np.ndarray | None:
    """A mask of the fill, or None if there is none.

    Black ink is out of focus and drawn by hand. Fill ends abruptly, along the frame or the scanner's rows and columns.
    """
    black = cv2.inRange(overview, (0, 0, 0), (_BLACK,) * 3) > 0
    if not masks.shrink(black, 1).any() or not _is_bright_field(overview[::3, ::3]):
        return None
    level = _brightest(overview)
    dark = masks.wide_parts(level <= _RIPPLED, 1)
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(dark.view(np.uint8))
    fill = np.zeros_like(dark)
    for piece in np.flatnonzero(boxes[1:, cv2.CC_STAT_AREA] >= _LEAST_AREA) + 1:
        x, y, width, height, _ = boxes[piece]
        near = np.s_[max(0, y - 4) : y + height + 4, max(0, x - 4) : x + width + 4]
        shape = labels[near] == piece
        is_black = np.count_nonzero(shape & black[near]) > np.count_nonzero(shape) / 2
        if is_black and _is_ruled(shape) and _ends_abruptly(shape, level[near]):
            fill[near] |= shape
    return fill if fill.any() else None


def without_dark_rim(overview: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """Pixels beside the fill are partly fill, and would pass for a coverslip's edge. They take a neighbour's light."""
    rim = masks.grow(fill, 1) & ~fill
    return cv2.copyTo(cv2.dilate(overview, np.ones((3, 3), np.uint8)), rim.view(np.uint8), overview.copy())


def without_black_fill(tile: np.ndarray, background: Colour) -> np.ndarray:
    """A tile that is known to lie on fill or beside it, with the background in its place."""
    # Fill goes on past the tile's edge, so even a sliver of it is wider than a nucleus.
    level = np.pad(_brightest(tile), 2 * _NUCLEUS_RADIUS, mode="edge")
    dark = masks.wide_parts(masks.close_gaps(level <= _RIPPLED, 1), _NUCLEUS_RADIUS)
    fill = masks.touching(dark, masks.shrink(level <= _BLACK, _NUCLEUS_RADIUS // 2))
    fill = masks.grow(fill, 1)  # resampling mixes the outermost pixel with what lies beside it
    painted, inside = tile.copy(), slice(2 * _NUCLEUS_RADIUS, -2 * _NUCLEUS_RADIUS)
    painted[fill[inside, inside]] = background
    return painted


def _brightest(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.maximum(np.maximum(red, green), blue)


def _is_bright_field(pixels: np.ndarray) -> bool:
    """Whether much of what is not black is glass or pale tissue. In fluorescence, black is the true background."""
    red, green, blue = cv2.split(np.ascontiguousarray(pixels))
    dimmest, brightest = np.minimum(np.minimum(red, green), blue), _brightest(pixels)
    lit = (dimmest >= 170) | ((dimmest >= 50) & (brightest - dimmest >= 25))
    return bool(np.count_nonzero(lit) > 0.5 * np.count_nonzero(brightest > _BLACK))


def _is_ruled(shape: np.ndarray) -> bool:
    outlines = cv2.findContours(shape.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    steps = np.abs(np.concatenate([(np.roll(outline, 1, axis=0) - outline)[:, 0] for outline in outlines]))
    lengths = steps.max(axis=1)
    return bool(lengths[(steps.min(axis=1) == 0) & (lengths >= _LEAST_RUN)].sum() >= 0.4 * lengths.sum())


def _ends_abruptly(shape: np.ndarray, level: np.ndarray) -> bool:
    """Whether the picture is as bright two pixels away as it is four away. The first pixel is a mixture."""
    second, fourth = ((masks.grow(shape, away) & ~masks.grow(shape, away - 1)).view(np.uint8) for away in (2, 4))
    return cv2.mean(level, second)[0] >= 0.85 * cv2.mean(level, fourth)[0]
