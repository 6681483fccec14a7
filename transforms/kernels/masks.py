"""Morphology on boolean masks. Squares, not discs: OpenCV does them in two quick passes."""

import cv2
import numpy as np


def _square(radius: int) -> np.ndarray:
    return np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)


def grow(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _square(radius)).view(bool)


def shrink(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.erode(mask.view(np.uint8), _square(radius)).view(bool)


def wide_parts(mask: np.ndarray, radius: int) -> np.ndarray:
    """The mask less its specks and thin lines."""
    return grow(shrink(mask, radius), radius)


def close_gaps(mask: np.ndarray, radius: int) -> np.ndarray:
    """Fills gaps within the mask, but not those between it and the frame."""
    return shrink(grow(np.pad(mask, radius), radius), radius)[radius:-radius, radius:-radius].copy()


def without_holes(mask: np.ndarray) -> np.ndarray:
    """The mask and all that it encloses."""
    framed = np.pad(mask.view(np.uint8), 1)
    cv2.floodFill(framed, None, (0, 0), 2)
    return framed[1:-1, 1:-1] != 2


def pieces(mask: np.ndarray) -> tuple[int, np.ndarray]:
    """How many connected pieces there are, the background included, and each pixel's piece (background: 0)."""
    return cv2.connectedComponents(mask.view(np.uint8))


def touching(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The connected pieces of the mask that hold a seed."""
    seeds = seeds & mask
    if not seeds.any():
        return seeds
    # Only the other pixels, and the seeds beside them, are looked up: the seeds may be nearly all of a large mask.
    rest = mask & ~seeds
    count, labels = pieces(mask)
    seeded, where = np.zeros(count, bool), np.flatnonzero(rest)
    seeded[labels.take(np.flatnonzero(seeds & grow(rest, 1)))] = True
    seeds.put(where, seeded[labels.take(where)])
    return seeds


def resized(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(mask.view(np.uint8), (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def shrunk(image: np.ndarray, factor: int) -> np.ndarray:
    """A picture averaged down by a whole factor, for a mask that `resized` will bring back to its size."""
    size = max(1, image.shape[1] // factor), max(1, image.shape[0] // factor)
    whole = image[: size[1] * factor, : size[0] * factor]  # whole multiples take OpenCV's fast path
    return cv2.resize(whole, size, interpolation=cv2.INTER_AREA)
