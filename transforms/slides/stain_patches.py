"""The patches that a slide's stain is fitted on. Of the settings, only the resolution moves them."""

from dataclasses import replace

import cv2
import numpy as np

from imaging_io.slides import Overview, Slide
from transforms.kernels.black_fill import without_black_fill
from transforms.kernels.grid import Grid
from transforms.kernels.tissue import TissueMap
from transforms.slides.plan import read_tiles
from transforms.slides.scale import Scale

# Small, so that each costs few stored tiles, and the same work sees more of the slide.
PATCH_SIDE = 96
MAX_PATCHES = 32
_MIN_PATCHES = 14
_SCRAP = 25  # a picture of no more patches than this is read whole
_TISSUE_PER_PATCH = 32  # in patches: a small slide gives fewer, to stay cheap
_SOLID = 0.5  # as a share of the most tissue that any patch has
_MOST_PLACES = 50_000  # that are weighed; on a larger slide they lie farther apart


def read_stain_patches(
    slide: Slide, scale: Scale, overview: Overview, tissue: TissueMap, most: int = MAX_PATCHES
) -> list[np.ndarray]:
    """Patches at the output's resolution from all over the tissue."""
    size = np.divide(scale.grid.extent, scale.grid.scale)
    side = min(PATCH_SIDE, int(size.min() + 1e-6))
    stride = side * max(1, round((size.prod() / _MOST_PLACES) ** 0.5 / side))
    grid = replace(scale.grid, tile_size=side, sample_size=side, overlap=side - stride)
    shares = grid.tile_shares(tissue.stained, overview.downsample)
    area = shares.sum() * (stride / side) ** 2
    count = min(most, _SCRAP if len(shares) <= _SCRAP else max(_MIN_PATCHES, int(area / _TISSUE_PER_PATCH)))
    solid = np.flatnonzero(shares >= min(_SOLID * shares.max(), np.sort(shares)[-count:][0]))
    if shares.any():
        solid = solid[shares[solid] > 0]
    read = read_tiles(slide, scale._replace(grid=grid), _pale_to_dark(solid, count, grid, overview))
    patches = [patch for patch in read if patch is not None]
    return patches if tissue.black_fill is None else [without_black_fill(each, slide.background) for each in patches]


def _pale_to_dark(places: np.ndarray, count: int, grid: Grid, overview: Overview) -> np.ndarray:
    """Even steps through the places in order of darkness, so that a few have stroma and nuclei in their true shares."""
    if len(places) <= count:
        return places
    boxes = grid.level0_boxes(places) / np.tile(overview.downsample, 2)
    red = cv2.blur(cv2.extractChannel(overview.pixels, 0), np.ceil(boxes[0, 2:]).astype(int).tolist())
    x, y = (boxes[:, :2] + boxes[:, 2:] / 2).astype(int).T
    order = np.argsort(red[y.clip(0, red.shape[0] - 1), x.clip(0, red.shape[1] - 1)], kind="stable")
    return np.sort(places[order[(2 * np.arange(count) + 1) * len(places) // (2 * count)]])
