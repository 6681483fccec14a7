"""The classic tissue filter: a tile must be covered both by optical density and by Canny edges."""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import GREY_WEIGHTS

_LIGHTEST_DENSE = (205, 205, 205)  # -ln((level + 1) / 240) >= 0.15 in every channel
_WEAK_EDGE, _STRONG_EDGE = 0.1 * 255, 0.2 * 255
_GAUSSIAN = cv2.getGaussianKernel(9, 1.0, cv2.CV_32F)
_TOLERANCE = 0.002  # by which the coverage, but never the decision, may differ from the full calculation


def classic_tissue(tile: np.ndarray, threshold: float) -> float | None:
    """The lesser of an RGB tile's two coverages, or None if that is below the threshold."""
    dense = cv2.inRange(tile, (0, 0, 0), _LIGHTEST_DENSE)
    width, height = cv2.boundingRect(dense)[2:]
    if (width + 8) * (height + 8) < threshold * dense.size:
        return None
    by_density = _coverage(dense, 2)
    if by_density < threshold:
        return None
    gradient = _Gradient(tile)
    # A few of the edges, grown by a square that fits in the disc, mostly prove that density is the lesser.
    at_least = _filled_share(masks.grow(gradient.ridges(_STRONG_EDGE, row_step=6), 7).view(np.uint8))
    if at_least >= max(threshold, by_density - _TOLERANCE):
        return by_density
    edges = masks.touching(gradient.ridges(_WEAK_EDGE), gradient.magnitude >= _STRONG_EDGE)
    coverage = min(by_density, _coverage(edges.view(np.uint8), 10))
    return coverage if coverage >= threshold else None


class _Gradient:
    """Canny's first steps as scikit-image takes them. OpenCV's Canny rounds directions, and finds other edges."""

    def __init__(self, tile: np.ndarray) -> None:
        planes = cv2.split(tile)
        grey = cv2.addWeighted(planes[0], GREY_WEIGHTS[0], planes[1], GREY_WEIGHTS[1], 0, dtype=cv2.CV_32F)
        grey = cv2.addWeighted(grey, 1, planes[2], GREY_WEIGHTS[2], 0, dst=grey, dtype=cv2.CV_32F)
        smooth = cv2.sepFilter2D(grey, -1, _GAUSSIAN, _GAUSSIAN, borderType=cv2.BORDER_CONSTANT)
        for lines in (smooth, smooth.T):  # make up for the zeros beyond the frame
            inside = np.convolve(np.ones(len(lines), np.float32), _GAUSSIAN.ravel())[4:-4]
            rim = np.flatnonzero(inside < 0.99999)
            lines[rim] /= inside[rim, None]
        self.dx = cv2.Sobel(smooth, -1, 1, 0, dst=grey, borderType=cv2.BORDER_REFLECT)
        self.dy = cv2.Sobel(smooth, -1, 0, 1, borderType=cv2.BORDER_REFLECT)
        self.magnitude = cv2.magnitude(self.dx, self.dy, smooth)

    def ridges(self, least: float, row_step: int = 1) -> np.ndarray:
        """Pixels at least this steep, and no less steep than the points just uphill and downhill of them."""
        found = np.zeros(self.magnitude.shape, bool)
        found[1:-1:row_step, 1:-1] = self.magnitude[1:-1:row_step, 1:-1] >= least
        at, row = np.flatnonzero(found), found.shape[1]
        dx, dy, steepness = self.dx.take(at), self.dy.take(at), self.magnitude.take(at)
        run, rise = np.abs(dx), np.abs(dy)
        down = np.where(dx * dy >= 0, row, -row)
        straight, diagonal = np.where(rise > run, down, 1), down + 1
        weight = np.minimum(run, rise) / np.maximum(run, rise)
        peak = np.ones(len(at), bool)
        for move in (np.add, np.subtract):
            near, far = self.magnitude.take(move(at, straight)), self.magnitude.take(move(at, diagonal))
            peak &= near + (far - near) * weight <= steepness
        found.ravel()[at] = peak
        return found


def _coverage(mask: np.ndarray, radius: int) -> float:
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disc = (x * x + y * y <= radius * radius).astype(np.uint8)
    return _filled_share(cv2.dilate(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, disc), disc))


def _filled_share(mask: np.ndarray) -> float:
    """The share of the frame that the mask covers or encloses."""
    framed = cv2.copyMakeBorder(mask, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    outside = cv2.floodFill(framed, None, (0, 0), 1)[0] - (framed.size - mask.size)
    return 1 - outside / mask.size
