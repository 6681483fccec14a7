"""Paints polygons into masks. A pixel is inside when its centre is; a centre on a left or top edge counts."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import shapely

from imaging_io.errors import SourceError

MAX_CROSSINGS = 20_000_000  # of outlines with the rows of one mask
_TIE = 1e-7  # in pixels: far more than rounding errors, so that a centre on an edge falls one way in every window


class Rings(NamedTuple):
    """The closed outlines and holes of valid areas, as plain arrays."""

    points: np.ndarray  # (x, y) of all rings, end to end; each ends with its first point
    starts: np.ndarray  # of each ring in `points`, and then their number
    bounds: np.ndarray  # (x0, y0, x1, y1) of each ring
    values: np.ndarray  # of each ring's class, ascending

    @classmethod
    def of(cls, areas: Mapping[int, shapely.Geometry]) -> Self:
        values = sorted(areas)
        polygons, area_of = shapely.get_parts(np.array([areas[value] for value in values], object), return_index=True)
        rings, polygon_of = shapely.get_rings(polygons, return_index=True)
        starts = np.append(0, shapely.get_num_coordinates(rings).cumsum())
        ring_values = np.array(values, np.uint8)[area_of[polygon_of]]
        return cls(shapely.get_coordinates(rings), starts, shapely.bounds(rings), ring_values)

    def near(self, low: np.ndarray, high: np.ndarray) -> Self:
        """Fewer points that paint the same between these corners. No edge that reaches in there is changed."""
        chosen = np.flatnonzero(((self.bounds[:, :2] < high) & (self.bounds[:, 2:] > low)).all(axis=1))
        counts = np.diff(self.starts)[chosen]
        points = self.points[_ranges(self.starts[chosen], counts)]
        is_end = np.zeros(len(points), bool)
        is_end[counts.cumsum() - 1] = is_end[counts.cumsum() - counts] = True
        # One side at a time: a run of points beyond a side can be cut short without passing through the box.
        for axis, is_beyond, limit in (
            (0, np.less, low),
            (1, np.less, low),
            (0, np.greater, high),
            (1, np.greater, high),
        ):
            beyond = is_beyond(points[:, axis], limit[axis])
            kept = is_end | ~(beyond & np.roll(beyond, 1) & np.roll(beyond, -1))
            points, is_end = points[kept], is_end[kept]
        starts = np.append(np.flatnonzero(is_end)[::2], len(points))
        return type(self)(points, starts, self.bounds[chosen], self.values[chosen])

    def paint(self, box: np.ndarray, side: int) -> np.ndarray:
        """The square mask of (x, y, width, height). Where areas overlap, the higher value wins."""
        x, y, width, height = box.tolist()
        left, top, right, bottom = self.bounds.T
        near = np.flatnonzero((left < x + width) & (right > x) & (top < y + height) & (bottom > y))
        mask = np.zeros(side * side, np.uint8)
        if len(near):
            counts = self.starts[near + 1] - self.starts[near] - 1
            edges, values = _ranges(self.starts[near], counts), self.values[near].repeat(counts)
            ends = (self.points[np.add.outer([0, 1], edges)] - (x, y)) * (side / width, side / height)
            pixels, edge_of = _crossings(ends - 0.5 - _TIE, side)
            crossed = values[edge_of]
            for value in set(self.values[near].tolist()):
                # Each row has an even number of crossings, so runs outside and inside alternate through the mask.
                turns = np.concatenate([[0], np.sort(pixels[crossed == value]), [side * side]])
                fills = np.zeros(len(turns) - 1, np.uint8)
                fills[1::2] = value
                np.maximum(mask, fills.repeat(turns[1:] - turns[:-1]), out=mask)
        return mask.reshape(side, side)


def _crossings(ends: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Wherever an edge crosses a row: the next pixel's place in the flat mask, and the edge. Centres are integers."""
    first, second = np.ceil(ends[..., 1]).clip(0, side).astype(np.intp)
    edges = np.flatnonzero(first != second)
    counts = np.abs(first - second)[edges]
    if counts.sum() > MAX_CROSSINGS:
        detail = f"Outlines cross the rows of one sample over {MAX_CROSSINGS:,} times, which is the limit."
        raise SourceError("bad_annotations", f"{detail} Simplify them, or use a smaller --sample_size.")
    (x0, y0), (x1, y1) = ends[0, edges].T, ends[1, edges].T
    rows, slopes = _ranges(np.minimum(first, second)[edges], counts), (x1 - x0) / (y1 - y0)
    # The rows were moved by _TIE along with the points, and a flat edge would magnify that.
    columns = np.ceil(x0.repeat(counts) + (rows - _TIE - y0.repeat(counts)) * slopes.repeat(counts))
    return rows * side + columns.clip(0, side).astype(np.intp), edges.repeat(counts)


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers of each range, end to end."""
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
