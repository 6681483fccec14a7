"""Conversion from a scanner's ICC profile to sRGB."""

import functools
import io
from collections.abc import Callable

import numpy as np

from imaging_io.errors import blame_source


@functools.lru_cache(maxsize=4)
def to_srgb(profile: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """A function on RGB pixels. It uses the profile's own rendering intent, as OpenSlide's examples do."""
    from PIL import Image, ImageCms

    with blame_source("bad_icc_profile", "The slide's ICC profile cannot be used. Run without --icc."):
        scanner = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(scanner))
        # Without its one-pixel cache, a transform may be shared between threads.
        flags = ImageCms.Flags.NOCACHE
        transform = ImageCms.buildTransform(scanner, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent, flags)
    return lambda pixels: np.asarray(transform.apply(Image.fromarray(pixels)))
