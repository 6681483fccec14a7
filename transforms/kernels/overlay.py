"""Draws masks and boxes on a picture, for people to check them."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

# Okabe and Ito's colours, which colour-blind readers can tell apart. Those least like H&E come first.
_COLOURS = np.array(
    [(0, 158, 115), (230, 159, 0), (0, 114, 178), (240, 228, 66), (213, 94, 0), (86, 180, 233)], np.uint8
)
_TINT = 0.3


def class_colour(value: int) -> tuple[int, ...]:
    """Of a class, counted from 1."""
    return tuple(_COLOURS[(value - 1) % len(_COLOURS)].tolist())


def legend(names: Mapping[int, str]) -> dict[str, str]:
    """The CSS colour of each class, from the names of their values."""
    return {names[value]: f"#{bytes(class_colour(value)).hex()}" for value in sorted(names)}


def draw_mask(picture: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A uint8 RGB picture with each class tinted and outlined. The mask covers the picture, at any scale."""
    drawn = _rgb(picture)
    mask = cv2.resize(mask, drawn.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    inside = mask > 0
    is_edge = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))[inside] > 0
    share = np.where(is_edge, 1, _TINT)[:, None]
    drawn[inside] = drawn[inside] * (1 - share) + _COLOURS[(mask[inside] - 1) % len(_COLOURS)] * share
    return drawn


def draw_boxes(picture: np.ndarray, boxes: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """With boxes (x0, y0, x1, y1) in the picture's pixels, each of a class counted from 1. A point gets a ring."""
    drawn = _rgb(picture)
    for (x0, y0, x1, y1), value in zip(np.rint(boxes).astype(int).reshape(-1, 4).tolist(), values, strict=True):
        if (x0, y0) == (x1, y1):
            cv2.circle(drawn, (x0, y0), 4, class_colour(value))
        else:
            cv2.rectangle(drawn, (x0, y0), (x1 - 1, y1 - 1), class_colour(value))
    return drawn


def _rgb(picture: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.broadcast_to(np.atleast_3d(picture), (*picture.shape[:2], 3))).copy()
