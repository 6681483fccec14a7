"""Pastes pictures at positions that may lie between pixels, with the result that OpenSlide's Cairo gives."""

import math

import cv2
import numpy as np

_OPAQUE = 255


class Canvas:
    """A square that starts transparent. What is pasted later lies on top."""

    def __init__(self, side: int) -> None:
        self._colours = np.full((side, side, 3), 255, np.uint8)
        self._alpha = np.zeros((side, side), np.uint8)

    def pixels(self) -> np.ndarray:
        """RGB, or RGBA unless all of it is covered."""
        return self._colours if self._alpha.min() == _OPAQUE else cv2.merge([self._colours, self._alpha])

    def paste(self, picture: np.ndarray, x: float, y: float) -> None:
        (rows, from_rows, down), (columns, from_columns, across) = (
            _span(start, length, len(self._alpha)) for start, length in zip((y, x), picture.shape, strict=False)
        )
        if not (len(down) and len(across) and picture.size):
            return
        moved = _moved(picture, from_rows, from_columns, y % 1, x % 1)
        colours, alpha = self._colours[rows, columns], self._alpha[rows, columns]
        # Only the first and last row and column can be partly covered.
        edges: list[tuple[tuple, np.ndarray]] = [(np.s_[n, :], down[n] * across) for n in (0, -1) if down[n] < 1]
        edges += [(np.s_[:, n], down * across[n]) for n in (0, -1) if across[n] < 1]
        blends = [(edge, _over(moved[edge], cover, colours[edge], alpha[edge])) for edge, cover in edges]
        colours[:], alpha[:] = moved, _OPAQUE
        for edge, blend in blends:
            colours[edge], alpha[edge] = blend


def _span(start: float, length: int, side: int) -> tuple[slice, range, np.ndarray]:
    """Along one axis: where a picture lies on the canvas, which of its pixels, and how much of each it covers."""
    first, fraction = math.floor(start), start % 1
    cover = np.ones(length + (fraction > 0), np.float32)
    if fraction:
        cover[0], cover[-1] = 1 - fraction, fraction
    low, high = (min(max(end - first, 0), len(cover)) for end in (0, side))
    return slice(first + low, first + high), range(low, high), cover[low:high]


def _moved(picture: np.ndarray, rows: range, columns: range, down: float, right: float) -> np.ndarray:
    """These rows and columns, after a bilinear shift of less than a pixel. The picture's edges are repeated."""
    top, left = rows.start - (down > 0), columns.start - (right > 0)
    part = picture[max(top, 0) : rows.stop, max(left, 0) : columns.stop]
    border = top < 0, rows.stop > picture.shape[0], left < 0, columns.stop > picture.shape[1]
    if any(border):
        part = np.atleast_3d(cv2.copyMakeBorder(part, *map(int, border), cv2.BORDER_REPLICATE))
    if down:
        part = np.atleast_3d(cv2.addWeighted(part[:-1], down, part[1:], 1 - down, 0))
    if right:
        part = np.atleast_3d(cv2.addWeighted(part[:, :-1], right, part[:, 1:], 1 - right, 0))
    return part


def _over(top: np.ndarray, cover: np.ndarray, below: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A line of colours and alphas. What lies below fills the rest of each pixel, so two halves leave no seam."""
    total = np.minimum(cover + alpha / np.float32(_OPAQUE), 1)
    share = (cover / total)[:, None]
    return top * share + below * (1 - share) + 0.5, np.ceil(total * _OPAQUE - 0.25)
