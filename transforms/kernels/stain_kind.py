"""Tells H&E from other stains, which normalising would paint in false colours."""

from collections.abc import Sequence

import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import Colour, is_dark
from transforms.kernels.stain_fit import LEAST_PIXELS, STAINED, sample_density
from transforms.kernels.stain_vectors import percentile

_DAB = (0.27, 0.57, 0.78)  # Ruifrok and Johnston (2001)
_PIXELS = 10_000
_BLOCK = 4  # pixels averaged along each side, since JPEG's colour noise would pass for a second stain
_HUE_NOISE = 0.03  # the colour fringes of pale tissue
_BLOCK_NOISE = 0.02


def other_stain(samples: Sequence[np.ndarray], glass: Colour) -> str | None:
    """What shows that these RGB samples are not H&E. None if they are, or if they hold too little tissue to tell."""
    if is_dark(glass):
        return "its background is dark, as in fluorescence"
    if not len(samples) or (pixels := _stained(samples, glass)) is None:
        return None
    if _is_neither_pink_nor_purple(pixels):
        return "much of its tissue is neither pink nor purple"
    blocks = _stained([masks.shrunk(sample, _BLOCK) for sample in samples], glass)
    return None if blocks is None else _lacks_eosin(blocks)


def _stained(samples: Sequence[np.ndarray], glass: Colour) -> np.ndarray | None:
    """The densities of stained pixels, in shape (3, pixels). None for glass with some dirt."""
    found = sample_density(samples, glass, _PIXELS)
    most = found.max(axis=0)
    if np.count_nonzero(most > 2 * STAINED) < max(LEAST_PIXELS, 0.03 * len(most)):
        return None
    # The palest pixels have the least sure hue, but in a faded slide they are all of its eosin.
    return found.compress(most >= min(2 * STAINED, percentile(most[most > STAINED], 30)), axis=1)


def _is_neither_pink_nor_purple(stained: np.ndarray) -> bool:
    """Haematoxylin with eosin absorbs green most. A blue counterstain, DAB and trichrome's blue do not."""
    red, green, blue = stained
    rival = np.maximum(red, blue)
    has_eosin = np.mean((red < 0.7 * green) & (blue < 0.85 * green)) > 0.1
    is_purple = np.mean(rival < 0.95 * green) > 0.6
    return bool(np.mean(rival > 1.15 * green + _HUE_NOISE) > 0.25 or not (has_eosin or is_purple))


def _lacks_eosin(stained: np.ndarray) -> str | None:
    """Haematoxylin can be as purple as H&E, but only eosin absorbs more green than its mixtures with DAB do."""
    red, green, blue = stained
    blueness = (red - blue) / (red + green + blue)
    haematoxylin = stained.compress(blueness >= percentile(blueness.copy(), 80), axis=1).mean(axis=1)
    if haematoxylin[0] < 0.65 * haematoxylin[1]:  # even the bluest tissue is pink
        return None
    normal = np.cross(_DAB, haematoxylin)
    extra_green = (normal / normal[1]).astype(np.float32) @ stained - _BLOCK_NOISE
    brown = np.mean((blue > green + _BLOCK_NOISE) & (green > red) & (blue > 3 * STAINED))
    # H&E has browns too, such as melanin and haemosiderin, but eosin outweighs them.
    if brown > 0.001 and np.mean(extra_green > 0.1 * green) < brown + min(brown, 0.025):
        return "it has brown, as from DAB, and next to no eosin"
    if np.mean(extra_green > 0.05 * green) < 0.005:
        return "it has haematoxylin and no eosin"
    return None
