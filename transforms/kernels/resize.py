"""One slice to another size or pixel spacing. Pairs are (rows, columns), and pixels have their centres at integers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

Pair = tuple[float, float]
_INTERPOLATIONS = {"area": cv2.INTER_AREA, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}


class Resizing(NamedTuple):
    """An image is scaled, and then cropped or padded about its centre."""

    scale: Pair  # output pixels per input pixel
    scaled: tuple[int, int]
    size: tuple[int, int]

    @property
    def margin(self) -> tuple[int, int]:
        """Pixels added above and to the left; negative where they are cropped."""
        return int((self.size[0] - self.scaled[0]) / 2), int((self.size[1] - self.scaled[1]) / 2)

    @property
    def origin(self) -> Pair:
        """Where the first output pixel lies, in input pixels."""
        return _origin(self)

    def move(self, affine: Sequence[float]) -> list[float]:
        """The output's affine from the input's: 4 x 4, row by row, from (plane, row, column, 1) to a position."""
        (y, x), (top, left), moved = self.scale, self.origin, list(affine)
        for at in (1, 5, 9):
            down, across, start = moved[at : at + 3]
            moved[at : at + 3] = down / y, across / x, start + top * down + left * across
        return moved

    def spacing(self, native: Pair) -> Pair:
        return native[0] / self.scale[0], native[1] / self.scale[1]


@functools.lru_cache(maxsize=16)  # every slice of a series asks
def _origin(resizing: Resizing) -> Pair:
    y, x = ((0.5 - margin) / scale - 0.5 for margin, scale in zip(resizing.margin, resizing.scale, strict=True))
    return y, x


def plan_resizing(
    shape: tuple[int, int], native: Pair, size: tuple[int, int] | None, spacing: Pair | None, stretch: bool = False
) -> Resizing:
    """For an image with pixels of `native` mm. Given a size alone, the whole image fits it, in true proportion."""
    if spacing:
        # At least one pixel remains.
        y, x = (max(old / new, 1 / side) for old, new, side in zip(native, spacing, shape, strict=True))
        scaled = round(shape[0] * y), round(shape[1] * x)
        return Resizing((y, x), scaled, size or scaled)
    scaled = size or shape
    if size and not stretch:
        height, width = shape[0] * native[0], shape[1] * native[1]
        per_mm = min(size[0] / height, size[1] / width)
        scaled = max(1, round(height * per_mm)), max(1, round(width * per_mm))
    return Resizing((scaled[0] / shape[0], scaled[1] / shape[1]), scaled, size or shape)


def resize(image: np.ndarray, resizing: Resizing, interpolation: str, fill: float) -> np.ndarray:
    """As float32, with `fill` for what lies outside the image."""
    image = _scale(image.astype(np.float32, copy=False), resizing.scale, interpolation)
    if image.shape == resizing.size:
        return image
    (top, left), (height, width) = resizing.margin, resizing.size
    kept = image[max(-top, 0) :, max(-left, 0) :][:height, :width]
    out = np.full(resizing.size, fill, np.float32)
    out[max(top, 0) :, max(left, 0) :][: kept.shape[0], : kept.shape[1]] = kept
    return out


def resize_labels(labels: np.ndarray, resizing: Resizing, shift: Pair = (0, 0)) -> np.ndarray:
    """Each pixel takes the label under its centre, and 0 outside the image, which first moves by `shift` pixels."""
    axes = zip(resizing.origin, resizing.size, resizing.scale, shift, labels.shape, strict=True)
    rows, columns = (
        np.floor(first + np.arange(count) / scale - moved + 0.5).astype(int).clip(-1, side)
        for first, count, scale, moved, side in axes
    )
    return np.pad(labels, (0, 1)).take(rows, 0).take(columns, 1)  # -1 and the side both find the padding


def _scale(image: np.ndarray, scale: Pair, interpolation: str) -> np.ndarray:
    if interpolation == "area" and max(scale) > 1:
        # OpenCV averages only where both axes shrink, and enlarges in blocks.
        shrunk = _scale(image, (min(scale[0], 1), min(scale[1], 1)), "area")
        return _scale(shrunk, (max(scale[0], 1), max(scale[1], 1)), "linear")
    if scale == (1, 1):
        return image
    return cv2.resize(image, None, fx=scale[1], fy=scale[0], interpolation=_INTERPOLATIONS[interpolation])
