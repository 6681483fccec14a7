"""The colour of a slide where nothing lies on it, and optical density against that colour."""

import functools

import cv2
import numpy as np

Colour = tuple[int, int, int]

# Typical scanned glass: assumed for a frame that shows none, and what normalised glass becomes.
WHITE: Colour = (245, 245, 245)
GREY_WEIGHTS = (0.2125, 0.7154, 0.0721)  # ITU-R BT.709, as scikit-image has them
_DIMMEST_GLASS = 170
_PROBES = 16_000


def is_dark(glass: Colour) -> bool:
    """Whether this is the background of a fluorescence or dark-field scan."""
    return max(glass) < _DIMMEST_GLASS


@functools.lru_cache(maxsize=16)
def density_table(glass: Colour) -> np.ndarray:
    """For cv2.LUT: each level's natural-log optical density in each channel. Brighter than glass counts as glass."""
    levels = np.arange(1, 257).reshape(1, 256, 1)
    return np.log(np.add(glass, 1.0) / levels).clip(0).astype(np.float32)


def find_glass(image: np.ndarray, absent: np.ndarray | None = None) -> Colour:
    """The background of an RGB image: the colour of its bright, flat and nearly neutral parts."""
    pixels, roughness = _probe(image, absent)
    if not len(pixels):
        return WHITE
    red, green, blue = pixels.T
    dimmest, brightest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    tint = brightest - dimmest
    pink = np.minimum(red, blue) - green > 10
    clear = (dimmest >= _DIMMEST_GLASS) & (tint <= 40) & ~pink & (roughness <= 4)
    # Scanners fill what they skipped with pure white, which outshines the real glass beside it.
    filler = dimmest >= 254
    scanned = clear & ~filler & (tint <= 12) & (roughness <= 2) & (dimmest < 250)
    if scanned.sum() > 0.05 * (~filler).sum() + 0.002 * len(pixels):
        clear &= ~filler
    if clear.mean() < 0.02 and np.median(dimmest) < 25:
        return _colour(np.minimum(np.percentile(pixels, 2, axis=0), 40))
    if clear.mean() < 0.005:
        return WHITE
    pixels, level = pixels.compress(clear, axis=0), dimmest[clear]
    glass = _colour(np.median(pixels[np.abs(level - np.percentile(level, 85, method="nearest")) <= 5], axis=0))
    # A flat patch is pale tissue if much else is brighter, or if it is both dim and rare.
    outshone = np.mean(~filler & (dimmest > min(glass) + 15)) > 0.25 * clear.mean()
    return WHITE if outshone or (min(glass) < 234 and clear.sum() < 0.15 * (~filler).sum()) else glass


def _probe(image: np.ndarray, absent: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """An even grid of pixels, and how far the green of each is from that of two pixels nearby."""
    step = max(1, round((image.size / 3 / _PROBES) ** 0.5))
    pixels = image[:-2:step, :-2:step].astype(np.int16)
    green = pixels[..., 1]
    roughness = np.maximum(abs(green - image[2::step, :-2:step, 1]), abs(green - image[:-2:step, 2::step, 1]))
    if absent is None:
        return pixels.reshape(-1, 3), roughness.ravel()
    present = ~absent[:-2:step, :-2:step]
    return pixels[present], roughness[present]


def _colour(levels: np.ndarray) -> Colour:
    return round(levels[0]), round(levels[1]), round(levels[2])


def density(image: np.ndarray, glass: Colour) -> np.ndarray:
    """Optical density of an RGB image, as float32 of the same shape."""
    return cv2.LUT(image, density_table(glass))
