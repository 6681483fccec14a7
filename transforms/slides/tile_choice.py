"""Chooses a slide's tiles from its overview, and counts what each check took."""

from dataclasses import replace

import cv2
import numpy as np

from imaging_io.slides import Overview, Slide
from transforms.kernels import masks
from transforms.kernels.grid import Grid, box_shares
from transforms.kernels.hidden_tissue import hidden_tissue
from transforms.kernels.tissue import TissueMap
from transforms.slides.plan import SlidePlan
from transforms.slides.settings import SlideSettings
from transforms.slides.user_mask import user_mask

_MAX_INK_SHARE = 0.02  # a little ink spoils a tile, however much tissue it has
_LEAST_STAINED_SHARE = 0.03  # one wall of a fat cell covers more
_GLASS_LEVELS = 10  # how far from the glass's colour a pixel of the overview may be, and still be plain glass
_NOTABLE_LOSS = 0.2  # of a slide's tiles of tissue
_ARTEFACT_WORDS = {"dropped_ink": "ink", "dropped_edge": "a coverslip's edge", "dropped_dust": "dust"}


def find_tiles(
    plan: SlidePlan, slide: Slide, overview: Overview, tissue: TissueMap, settings: SlideSettings
) -> SlidePlan:
    assert plan.scale
    grid, threshold = plan.scale.grid, max(settings.tissue_threshold, 1e-6)
    lost: dict[str, np.ndarray] = {}
    if own := user_mask(settings, plan.key, slide.size):
        mask, file = own
        plan = replace(plan, inputs=(*plan.inputs, file))
        shares = grid.tile_shares(mask, (slide.size[0] / mask.shape[1], slide.size[1] / mask.shape[0]))
    else:
        shares = grid.tile_shares(tissue.mask, overview.downsample)
    kept = shares >= settings.tissue_threshold
    if own is None and settings.tissue_filter == "mask":
        marks = {f"dropped_{name}": mask for name, mask in tissue.artefacts.items()} | {"damaged": overview.damaged}
        marked = {name: _shares(grid, mask, overview) for name, mask in marks.items()}
        kept &= marked["dropped_ink"] + marked["dropped_edge"] <= _MAX_INK_SHARE
        kept &= ~_blank(grid, tissue, overview, settings.tissue_threshold)
        # A tile counts against the check that covers most of it, if it might have been kept but for the checks.
        missed = ~kept & (shares + sum(marked.values()) >= threshold) & (sum(marked.values()) > 0)
        blamed = np.argmax(list(marked.values()), axis=0)
        lost = {name: missed & (blamed == number) for number, name in enumerate(marked)}
    elif own is None and settings.tissue_filter == "edges":
        # The classic checks fill holes, so a few thin walls can pass them. Only plain glass is spared the decoding.
        glass = np.array(tissue.glass)
        plain = cv2.inRange(overview.pixels, glass - _GLASS_LEVELS, glass + _GLASS_LEVELS) > 0
        plain &= True if overview.damaged is None else ~overview.damaged
        plain |= False if tissue.black_fill is None else tissue.black_fill
        kept = grid.tile_shares(~plain, overview.downsample) >= 0.02 * settings.tissue_threshold
    elif own is None:
        kept[:] = True
    tiles = np.flatnonzero(kept)
    counts = {name: int(mask.sum()) * grid.samples_per_tile for name, mask in lost.items()}
    counts["planned"] = len(tiles) * grid.samples_per_tile + counts.get("damaged", 0)
    cell_features = {"tissue": shares[tiles].repeat(grid.samples_per_tile)}
    plan = replace(plan, cells=grid.cells(tiles).astype(np.int32), cell_features=cell_features).counted(counts)
    if tissue.black_fill is not None:
        beside_fill = _shares(grid, masks.grow(tissue.black_fill, 3), overview)[tiles] > 0
        plan = replace(plan, on_black_fill=beside_fill.repeat(grid.samples_per_tile))
    return _warn_of_loss(plan, lost, shares, overview, tissue, threshold) if lost else plan


def measure_tissue(
    plan: SlidePlan, slide: Slide, overview: Overview, tissue: TissueMap, settings: SlideSettings
) -> SlidePlan:
    """For samples that are centred on objects. Only the user's own mask drops any."""
    windows = plan.windows()
    on_overview = windows / np.tile(overview.downsample, 2)
    if own := user_mask(settings, plan.key, slide.size):
        plan = replace(plan, inputs=(*plan.inputs, own[1]))
        shares = box_shares(own[0], windows * np.tile(np.divide(own[0].shape[::-1], slide.size), 2))
    else:
        shares = box_shares(tissue.mask, on_overview)
    if tissue.black_fill is not None:
        plan = replace(plan, on_black_fill=box_shares(masks.grow(tissue.black_fill, 3), on_overview) > 0)
    plan = replace(plan, cell_features={**plan.cell_features, "tissue": shares})
    plan = plan.keep(shares >= settings.tissue_threshold, "outside_regions") if own else plan
    return plan.counted({"planned": len(plan.cells)})


def _blank(grid: Grid, tissue: TissueMap, overview: Overview, threshold: float) -> np.ndarray:
    """Tiles that only lie in a filled gap or a fat cell. Rims are left out: the overview smears walls into them."""
    rim = grid.tile_size // 8
    x, y = (round(rim * scale) for scale in grid.scale)
    middles = replace(
        grid,
        origin=(grid.origin[0] + x, grid.origin[1] + y),
        extent=np.subtract(grid.extent, np.multiply(2 * rim, grid.scale)).tolist(),
        tile_size=grid.tile_size - 2 * rim,
        overlap=grid.overlap - 2 * rim,
    )
    whole, middle = (each.tile_shares(tissue.stained, overview.downsample) for each in (grid, middles))
    return (middle < _LEAST_STAINED_SHARE) & (whole < threshold)


def _shares(grid: Grid, mask: np.ndarray | None, overview: Overview) -> np.ndarray:
    return (
        np.zeros(np.prod(grid.shape)) if mask is None or not mask.any() else grid.tile_shares(mask, overview.downsample)
    )


def _warn_of_loss(
    plan: SlidePlan,
    lost: dict[str, np.ndarray],
    shares: np.ndarray,
    overview: Overview,
    tissue: TissueMap,
    least: float,
) -> SlidePlan:
    """Flags a slide that lost much of its tissue to artefacts. Tiles of pen on bare glass were no loss."""
    assert plan.scale
    grid = plan.scale.grid
    kept = len(plan.cells) // grid.samples_per_tile
    at_most = sum(int(lost[name].sum()) for name in _ARTEFACT_WORDS)
    if at_most <= _NOTABLE_LOSS * (kept + at_most):
        return plan
    had_tissue = shares + _shares(grid, hidden_tissue(overview.pixels, tissue), overview) >= least
    losses = {word: int((lost[name] & had_tissue).sum()) for name, word in _ARTEFACT_WORDS.items()}
    total = sum(losses.values())
    if total <= _NOTABLE_LOSS * (kept + total):
        return plan
    causes = " and ".join(word for word, count in losses.items() if count >= total / 5)
    return plan.warned(f"About {total / (kept + total):.0%} of its tissue was lost to {causes}")
