"""How much of each box lies within a set of polygons."""

from collections.abc import Sequence

import numpy as np
import shapely


def covered_shares(areas: Sequence[shapely.Geometry], boxes: np.ndarray) -> np.ndarray:
    """The exact share of each (x, y, width, height) that the areas cover, counting overlaps once."""
    boxes = np.asarray(boxes, float).reshape(-1, 4)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    covered = np.zeros(len(boxes))
    if len(areas) and len(boxes):
        _cover(areas[0] if len(areas) == 1 else shapely.union_all(areas), corners, np.arange(len(boxes)), covered)
    return covered.clip(0, 1)


def _cover(area: shapely.Geometry, corners: np.ndarray, chosen: np.ndarray, covered: np.ndarray) -> None:
    """Halves the boxes again and again, clipping the area as it goes, so that no box meets the whole outline."""
    low, high = corners[chosen, :2].min(axis=0), corners[chosen, 2:].max(axis=0)
    window = shapely.box(*low, *high)
    area = shapely.intersection(area, window)
    if area.geom_type == "GeometryCollection":  # lines and points where it only touches the window
        area = shapely.union_all([part for part in area.geoms if part.area])
    if not area.area:
        return
    if area.area >= window.area * (1 - 1e-12):
        covered[chosen] = 1
    elif len(chosen) <= 64:
        squares = shapely.box(*corners[chosen].T)
        shapely.prepare(area)
        shares = shapely.covers(area, squares).astype(float)
        crossed = (shares == 0) & shapely.intersects(area, squares)
        shares[crossed] = shapely.area(shapely.intersection(area, squares[crossed])) / shapely.area(squares[crossed])
        covered[chosen] = shares
    else:
        order = chosen[np.argsort(corners[chosen, np.argmax(high - low)], kind="stable")]
        for half in np.array_split(order, 2):
            _cover(area, corners, half, covered)
