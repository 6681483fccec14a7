"""EXIF orientation: how a viewer flips and turns a picture's stored pixels."""

from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

UPRIGHT = 1


def read_orientation(image: Image.Image) -> int:
    """From 1 to 8. Pillow's own `getexif` would decode a whole PNG to look for it."""
    with suppress(Exception):  # viewers show a picture whose EXIF is broken as it is stored
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
        if (orientation := exif.get(ExifTags.Base.Orientation, UPRIGHT)) in range(1, 9):
            return int(orientation)
    return UPRIGHT


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if swaps_axes(orientation):
        pixels = pixels.swapaxes(0, 1)
    down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(pixels[::down, ::across])
