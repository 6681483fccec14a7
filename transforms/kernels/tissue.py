"""Finds tissue on a slide's overview."""

import math
from typing import NamedTuple

import numpy as np

OVERVIEW_MPP = 8.0
MAX_OVERVIEW_PIXELS = 16_000_000


class TissueMap(NamedTuple):
    mask: np.ndarray
    glass: tuple[int, int, int]
    artefacts: dict[str, np.ndarray]  # what each check removed from the mask


def overview_downsample(size: tuple[int, int], mpp: float, sample_footprint: float) -> float:
    """The downsample of level 0 that the mask wants. `sample_footprint` is a sample's side in level-0 pixels."""
    wanted = min(OVERVIEW_MPP / mpp, sample_footprint / 8)
    return max(1.0, wanted, math.sqrt(size[0] * size[1] / MAX_OVERVIEW_PIXELS))


def find_tissue(overview: np.ndarray, mpp: float, absent: np.ndarray | None = None) -> TissueMap:
    """Tissue on an RGB overview of `mpp` microns a pixel. `absent` marks what was never scanned."""
    red, green, blue = (max(220, int(level)) for level in np.percentile(overview[::8, ::8], 90, axis=(0, 1)))
    mask = overview[..., 1] < 0.9 * green
    if absent is not None:
        mask &= ~absent
    return TissueMap(mask, (red, green, blue), {})
