"""Finds tissue on a slide's overview: whatever is coloured against the slide's own glass, less artefacts."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.artefacts import find_artefacts
from transforms.kernels.black_fill import find_black_fill, without_dark_rim
from transforms.kernels.fat import faint_walls, fat_cells
from transforms.kernels.glass import Colour, find_glass, is_dark

OVERVIEW_MPP = 8.0
MIN_OVERVIEW_PIXELS = 100_000
MAX_OVERVIEW_PIXELS = 8_000_000

_SMALLEST_FRAME = 1500.0  # microns: in a smaller frame all lengths shrink too, or one gap would span it
_SPECK_RADIUS = 2  # pixels, as is the next: in microns, too fine a stated resolution would join or erase small cores
_GAP_RADIUS = 3
_DENSE = 40  # grey levels of green lost
_FAINTEST_TINT = 5  # grey levels by which green must fall below the mean of red and blue
_FAINTEST_SHADED_TINT = 8  # the same where it is also dim, as glass is on one side of a coverslip's edge
_FAINTEST_SHADE = 14  # grey levels by which anything else must fall below the glass


class TissueMap(NamedTuple):
    mask: np.ndarray
    glass: Colour
    artefacts: dict[str, np.ndarray]  # ink, edge and dust: what each check removed from the mask
    stained: np.ndarray  # the part of the mask that shows something: not its filled gaps and fat cells
    black_fill: np.ndarray | None  # what was not scanned, and is stored as black pixels


def overview_downsample(size: tuple[int, int], mpp: float, sample_footprint: float = math.inf) -> float:
    """The downsample of level 0 that the mask wants. `sample_footprint` is a sample's side in level-0 pixels."""
    area = size[0] * size[1]
    wanted = min(OVERVIEW_MPP / mpp, sample_footprint / 8, math.sqrt(area / MIN_OVERVIEW_PIXELS))
    return max(1.0, wanted, math.sqrt(area / MAX_OVERVIEW_PIXELS))


def find_tissue(overview: np.ndarray, mpp: float, absent: np.ndarray | None = None) -> TissueMap:
    """Tissue on an RGB overview of `mpp` microns a pixel. `absent` marks what was never scanned."""
    mpp = max(mpp, _SMALLEST_FRAME / max(overview.shape[:2]))
    if (black_fill := find_black_fill(overview)) is not None:
        overview = without_dark_rim(overview, black_fill)
        absent = black_fill if absent is None else absent | black_fill
    glass = find_glass(overview, absent)
    if absent is not None and absent.any():
        overview = overview.copy()
        overview[absent] = glass
    if is_dark(glass):
        stained = marked = seen = _glowing(overview, glass)
        artefacts = {name: np.zeros_like(stained) for name in ("ink", "edge", "dust")}
    else:
        artefacts, other_stain = find_artefacts(overview, glass)
        tinted, shaded = _tinted_and_shaded(overview, mpp, glass)
        marked = tinted | shaded
        stained = marked if other_stain else tinted
        seen = overview[..., 1] < glass[1] - _FAINTEST_TINT  # unblurred, so that no colour seeps onto the glass
    pen_or_edge = artefacts["ink"] | artefacts["edge"]
    clean = stained & ~pen_or_edge & ~artefacts["dust"]
    dirt = pen_or_edge | masks.grow(masks.wide_parts(artefacts["dust"], _SPECK_RADIUS), 1)
    speck, gap = (max(1, round(radius / max(1, mpp / OVERVIEW_MPP))) for radius in (_SPECK_RADIUS, _GAP_RADIUS))
    # A lumen has thick walls, unlike fat, and stays open.
    thick = masks.grow(masks.wide_parts(clean & (overview[..., 1] < glass[1] - _DENSE), speck), 2 * speck)
    faint = np.zeros_like(clean) if is_dark(glass) else faint_walls(overview, glass, mpp, dirt | thick)
    mask = _solid(clean, fat_cells(clean & ~thick, faint, mpp) & ~dirt, speck, gap) & ~pen_or_edge
    if absent is not None:
        mask &= ~absent
    removed = marked & ~mask
    fringe = masks.grow(mask, 2 * _SPECK_RADIUS)  # the tissue's own ragged rim is not dust
    artefacts["dust"] = (artefacts["dust"] | clean) & ~pen_or_edge & ~fringe
    artefacts = {name: found & removed for name, found in artefacts.items()}
    return TissueMap(mask, glass, artefacts, mask & ((stained & seen) | faint), black_fill)


def _solid(stained: np.ndarray, fat: np.ndarray, speck: int, gap: int) -> np.ndarray:
    """Fills the gaps and drops the specks that have up to these radii."""
    gaps = ~(masks.wide_parts(stained, 1) | fat)
    solid = ~masks.touching(gaps, masks.wide_parts(gaps, gap))  # a gap that opens onto glass is glass
    return masks.wide_parts(solid, speck)


def _tinted_and_shaded(overview: np.ndarray, mpp: float, glass: Colour) -> tuple[np.ndarray, np.ndarray]:
    """Where the slide is pinker or more purple than its glass, however faintly, and where it is darker."""
    if (side := 2 * int(OVERVIEW_MPP / mpp / 2) + 1) > 1:
        overview = cv2.blur(overview, (side, side))  # a finer overview is noisier than faded tissue is tinted
    red, green, blue = 255 / np.array(glass)
    weights = [[red / 2, -green, blue / 2, 128], [-red / 3, -green / 3, -blue / 3, 255], [0, -green, 0, 255]]
    tint, shade, green_loss = cv2.split(cv2.transform(overview, np.array(weights)))
    # Noise tints glass green as often as pink, and no stain does, so the green tail measures the noise.
    on_glass = tint[::5, ::5][shade[::5, ::5] <= 3]
    noise = 128 - int(np.percentile(on_glass, 4)) if len(on_glass) > 100 else 0
    tinted = (tint >= 128 + max(_FAINTEST_TINT, noise + 1)) & (green_loss > _FAINTEST_TINT)
    shaded = shade >= _FAINTEST_SHADE
    return tinted & (~shaded | (tint >= 128 + _FAINTEST_SHADED_TINT)), shaded


def _glowing(overview: np.ndarray, background: Colour) -> np.ndarray:
    """Fluorescence: brighter than the background, by a share of the signal's own range."""
    signal = cv2.transform(cv2.subtract(overview, (*background, 0)), np.ones((1, 3)))
    return signal > max(4, 0.1 * np.percentile(signal[::4, ::4], 95))
