"""Moves boxes with their image. Each is (x0, y0, x1, y1), and (0, 0) is the corner of the first pixel."""

from collections.abc import Sequence

import numpy as np

from imaging_io.volumes.orientation import Turn
from transforms.kernels.resize import Resizing


def turn_boxes(boxes: np.ndarray, turn: Turn, shape: Sequence[int]) -> np.ndarray:
    """`shape` is the image's rows and columns once it is turned."""
    x0, y0, x1, y1 = boxes.T[[1, 0, 3, 2]] if turn.transposed else boxes.T
    y0, y1 = (shape[0] - y1, shape[0] - y0) if turn.upside_down else (y0, y1)
    x0, x1 = (shape[1] - x1, shape[1] - x0) if turn.mirrored else (x0, x1)
    return np.column_stack([x0, y0, x1, y1])


def resize_boxes(boxes: np.ndarray, resizing: Resizing) -> np.ndarray:
    return boxes * np.tile(resizing.scale[::-1], 2) + np.tile(resizing.margin[::-1], 2)


def cut_boxes(boxes: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The part of each box that lies on an image of this shape, and whether there is any. A point counts as a part."""
    cut = boxes.clip(0, np.tile(shape[::-1], 2))
    is_left = (cut[:, 2:] > cut[:, :2]) | ((cut[:, :2] == boxes[:, :2]) & (cut[:, 2:] == boxes[:, 2:]))
    return cut, is_left.all(axis=1)
