"""The classic tissue filter: a tile must be covered both by edges and by optical density."""

import cv2
import numpy as np


def _coverage(mask: np.ndarray, radius: int) -> float:
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disk = (x * x + y * y <= radius * radius).astype(np.uint8)
    grown = cv2.dilate(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, disk), disk)
    framed = cv2.copyMakeBorder(grown, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    outside = cv2.floodFill(framed, None, (0, 0), 255)[0] - (framed.size - mask.size)
    return 1 - outside / mask.size


def classic_tissue(tile: np.ndarray, threshold: float) -> float | None:
    """The lesser of an RGB tile's two coverages, or None if that is below the threshold."""
    dense = _coverage(cv2.inRange(tile, (0, 0, 0), (205, 205, 205)), 2)
    if dense < threshold:
        return None
    smooth = cv2.GaussianBlur(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), (9, 9), 1)
    coverage = min(dense, _coverage(cv2.Canny(smooth, 25.5, 51, L2gradient=True), 10))
    return coverage if coverage >= threshold else None
