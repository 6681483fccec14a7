"""From the contours of one plane to pixels. A pixel is inside when its centre is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.annotations.classes import Painted
from imaging_io.dicom.items import too_many

MAX_CROSSINGS = 2_000_000  # of rows of pixels by the contours of one plane
MAX_BOXED_PIXELS = 1 << 26  # in the boxes around them
_ON_CENTRE = 0.02  # in pixels: what the rounding of millimetres to two decimals may do
_WITHIN = 0.95  # the share of a contour that must lie in the larger ones for it to be a hole


class Filled(NamedTuple):
    """One contour."""

    painted: Painted
    outline: tuple[np.ndarray, np.ndarray]  # the rows and columns, within its box, of the centres that it runs through


def fill_contours(points: np.ndarray, lengths: Sequence[int], shape: tuple[int, int]) -> Iterator[Filled]:
    """`points` has the (row, column) of all contours' vertices, and `lengths` how many each has.

    Tools that trace a mask draw through the centres of its outermost pixels. For those, the outline is inside too.
    """
    starts = np.cumsum([0, *lengths[:-1]])
    owner = np.repeat(np.arange(len(lengths)), lengths)
    following = np.arange(1, len(points) + 1)
    following[starts + lengths - 1] = starts
    rows, columns = np.ascontiguousarray(points.T)
    off_centre = np.maximum(np.abs(rows - np.rint(rows)), np.abs(columns - np.rint(columns)))
    is_traced = (np.maximum.reduceat(off_centre, starts) < _ON_CENTRE)[owner]
    if is_traced.any():
        rows, columns = (np.where(is_traced, np.rint(values), values) for values in (rows, columns))
    (top, height), (left, width) = _extent(rows, starts, shape[0]), _extent(columns, starts, shape[1])
    offsets = np.cumsum([0, *height * width])
    if offsets[-1] > MAX_BOXED_PIXELS:
        raise too_many("pixels in the boxes around one slice's contours", MAX_BOXED_PIXELS)

    # Each edge crosses the rows from its upper end, included, to its lower end. In a row, crossings come in pairs.
    whole = np.ceil(rows).clip(0, shape[0]).astype(np.int64)
    edge, step = _spread(np.abs(whole[following] - whole))
    row, to, of = np.minimum(whole, whole[following])[edge] + step, following[edge], owner[edge]
    column = columns[edge] + (row - rows[edge]) * (columns[to] - columns[edge]) / (rows[to] - rows[edge])
    column = (np.ceil(column) - left[of]).clip(0, width[of]).astype(np.int64)
    switches = np.sort(offsets[of] + (row - top[of]) * width[of] + column)
    runs = np.diff(switches, prepend=0, append=offsets[-1])
    inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs)

    traced = np.flatnonzero(is_traced)
    edge, row, column = _centres_on(
        *(values[ends] for ends in (traced, following[traced]) for values in (rows, columns))
    )
    in_plane = (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1])
    of = owner[traced[edge[in_plane]]]
    row, column = row[in_plane] - top[of], column[in_plane] - left[of]
    inside[offsets[of] + row * width[of] + column] = True
    ends = np.searchsorted(of, np.arange(len(lengths) + 1))
    for at in range(len(lengths)):
        box, own = inside[offsets[at] : offsets[at + 1]].reshape(height[at], width[at]), slice(*ends[at : at + 2])
        yield Filled(Painted(int(top[at]), int(left[at]), box), (row[own], column[own]))


def join_contours(contours: Sequence[Filled], is_exclusive: bool) -> Painted | None:
    """One region's. A contour within others is a hole, and one within a hole an island. Others add up.

    `is_exclusive` is for CLOSEDPLANAR_XOR, by which any overlap is a hole (PS3.3 C.8.8.6.1).
    """
    contours = [one for one in contours if one.painted.inside.size]
    if len(contours) < 2:
        return contours[0].painted if contours else None
    # A contour that is listed twice is no hole in itself.
    distinct = {(*one.painted[:2], one.painted.inside.tobytes()): one for one in contours}.values()
    corners = np.array([one.painted[:2] for one in distinct])
    top, left = corners.min(axis=0).tolist()
    joined = np.zeros((corners + [one.painted.inside.shape for one in distinct]).max(axis=0) - (top, left), bool)
    for (row, column, inside), outline in sorted(distinct, key=lambda one: -np.count_nonzero(one.painted.inside)):
        part = joined[row - top :, column - left :][: inside.shape[0], : inside.shape[1]]
        if is_exclusive:
            part ^= inside
        elif np.count_nonzero(part & inside) >= _WITHIN * np.count_nonzero(inside):
            part &= ~inside
        else:
            part |= inside
        part[outline] = True
    return Painted(top, left, joined)


def _extent(values: np.ndarray, starts: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The first of each contour's pixels along an axis, and their number."""
    first = np.ceil(np.minimum.reduceat(values, starts)).clip(0, side)
    end = (np.floor(np.maximum.reduceat(values, starts)) + 1).clip(first, side)
    return first.astype(np.int64), (end - first).astype(np.int64)


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as many times as its count says, and beside it 0, 1, 2 and so on."""
    if counts.sum(dtype=float) > MAX_CROSSINGS:
        raise too_many("pixels along one slice's contours", MAX_CROSSINGS)
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def _centres_on(*ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edge, row and column of each centre that lies on an edge between two centres."""
    row, column, to_row, to_column = (values.astype(np.int64) for values in ends)
    steps = np.maximum(np.gcd(to_row - row, to_column - column), 1)
    edge, step = _spread(steps)
    down, across = (to_row - row) // steps, (to_column - column) // steps
    return edge, row[edge] + step * down[edge], column[edge] + step * across[edge]
