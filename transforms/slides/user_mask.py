"""Finds the user's own tissue mask for a slide."""

import numpy as np

from imaging_io.annotations.sidecars import find_sidecar
from imaging_io.errors import SourceError
from imaging_io.storage import FileInfo
from transforms.slides.region_settings import RegionSettings

# How far a mask's aspect may be from its slide's, beyond rounding.
_ASPECT_TOLERANCE = 0.02


def user_mask(settings: RegionSettings, slide_id: str, size: tuple[int, int]) -> tuple[np.ndarray, FileInfo] | None:
    """The user's tissue mask, which covers all of level 0 at a scale of its own. None without --masks."""
    if not settings.masks:
        return None
    from imaging_io.annotations.masks import MASK_EXTENSIONS, read_mask

    file = find_sidecar(settings.masks, slide_id, MASK_EXTENSIONS)
    if file is None:
        raise SourceError("no_mask", f"There is no {slide_id}.png in {settings.masks}. Add it, or --exclude the slide.")
    mask = read_mask(file)
    (height, width), (slide_width, slide_height) = mask.shape, size
    if abs(width * slide_height - height * slide_width) > _ASPECT_TOLERANCE * width * slide_height + sum(size):
        raise SourceError(
            "bad_mask",
            f"{file.path} is {width} x {height} pixels, which is not the shape of the slide ({slide_width} x "
            f"{slide_height}). A mask must cover the whole of level 0.",
        )
    return mask, file
