"""Plans one slide from its header, a small level and a few samples: where the tissue is, and how it is stained."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.slides import Overview, Slide, companion_files, open_slide
from transforms.kernels.grid import Grid
from transforms.kernels.tissue import TissueMap, find_tissue, overview_downsample
from transforms.label_settings import TRAIN
from transforms.run import Run
from transforms.slides.decode import screen
from transforms.slides.plan import SlidePlan, read_patches
from transforms.slides.preview import slide_preview
from transforms.slides.read import SlideSource
from transforms.slides.regions import select_regions, user_mask
from transforms.slides.scale import Scale, choose_scale
from transforms.slides.settings import SlideSettings
from transforms.slides.stain import STAIN_SAMPLES, measure_stain

_MAX_INK_SHARE = 0.02  # a little ink spoils a tile, however much tissue it has
_LEAST_STAINED_SHARE = 0.03  # one wall of a fat cell covers more
_GLASS_LEVELS = 10  # how far from the glass's colour a pixel of the overview may be, and still be plain glass
_NO_TISSUE = SourceError(
    "no_tissue",
    "No tile has enough tissue. If the report shows some, lower --tissue_threshold or use --tissue_filter=none.",
    "empty",
)


def plan_slide(run: Run, source: SlideSource) -> Iterator[SlidePlan]:
    plan = SlidePlan(source.batch, source.files, features=source.features)
    if source.files:
        try:
            with working_on(source.files[0].path), open_slide(source.files, run.settings.icc) as slide:
                plan = replace(plan, inputs=tuple(companion_files(source.files[0].path)))
                plan = _survey(run, slide, plan, choose_scale(slide, source.table_mpp, run.settings))
        except SourceError as error:
            plan = SlidePlan(source.batch.stopped(error))
    yield plan


def _survey(run: Run, slide: Slide, plan: SlidePlan, scale: Scale) -> SlidePlan:
    settings, grid = run.settings, scale.grid
    plan = _describe(plan, slide, scale)
    footprint = settings.sample_size * grid.scale[0] * grid.downsample[0]
    overview = slide.overview(overview_downsample(slide.size, scale.slide_mpp[0], footprint))
    tissue = find_tissue(overview.pixels, scale.slide_mpp[0] * overview.downsample[0], _unknown(overview))
    plan = _find_tiles(plan, slide, overview, tissue, settings)
    samples: list[np.ndarray] = []
    try:
        if len(plan.cells):
            samples = _stain_samples(slide, plan, settings)
            plan = _narrow(_with_stain(plan, samples, tissue, settings), slide, settings)
        else:
            plan = replace(plan, batch=plan.batch.stopped(_NO_TISSUE))
    except SourceError as error:  # caught here, so that the report can show the slide
        plan = replace(plan.select(np.empty(0, int)), batch=plan.batch.stopped(error))
    slide_preview(plan, slide, overview, samples, settings).save(run, plan.batch.outcomes[0].source)
    return plan


def _describe(plan: SlidePlan, slide: Slide, scale: Scale) -> SlidePlan:
    facts = {"slide_mpp": round(scale.slide_mpp[0], 6), "mpp_origin": scale.origin, "reader": slide.reader}
    facts |= {"icc": "sRGB"} if slide.icc_applied else {}
    plan = replace(plan, scale=scale, features={**plan.features, "mpp": scale.sample_mpp})
    return plan.with_outcome(facts={**plan.batch.outcomes[0].facts, **facts})


def _unknown(overview: Overview) -> np.ndarray | None:
    masks = [mask for mask in (overview.absent, overview.damaged) if mask is not None]
    return np.logical_or.reduce(masks) if masks else None


def _find_tiles(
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
        kept = grid.tile_shares(~plain, overview.downsample) >= 0.02 * settings.tissue_threshold
    elif own is None:
        kept[:] = True
    tiles = np.flatnonzero(kept)
    counts = {name: int(mask.sum()) * grid.samples_per_tile for name, mask in lost.items()}
    counts["planned"] = len(tiles) * grid.samples_per_tile + counts.get("damaged", 0)
    cell_features = {"tissue": shares[tiles].repeat(grid.samples_per_tile)}
    return replace(plan, cells=grid.cells(tiles).astype(np.int32), cell_features=cell_features).counted(counts)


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


def _stain_samples(slide: Slide, plan: SlidePlan, settings: SlideSettings) -> list[np.ndarray]:
    """Samples from all over the tissue, where it is most solid. A small slide gives fewer, to stay cheap."""
    assert plan.scale
    shares = plan.cell_features["tissue"]
    count = min(STAIN_SAMPLES, max(4, len(shares) // 8)) if settings.stain != "none" else 4
    solid = plan.cells[shares >= min(0.9 * shares.max(), np.sort(shares)[-count:][0])]
    chosen = solid[plan.scale.grid.spread(solid, count)]
    return [sample for sample in read_patches(slide, plan.scale, chosen) if sample is not None]


def _with_stain(plan: SlidePlan, samples: list[np.ndarray], tissue: TissueMap, settings: SlideSettings) -> SlidePlan:
    stain = measure_stain(samples, tissue.glass, settings)
    plan = replace(plan, batch=replace(plan.batch, context=stain))
    return plan.with_outcome(facts={**plan.batch.outcomes[0].facts, **stain.facts})


def _narrow(plan: SlidePlan, slide: Slide, settings: SlideSettings) -> SlidePlan:
    """Applies annotations and the cap. The stain is fitted first, so that they do not change a sample's colours."""
    assert plan.scale
    choice = select_regions(settings, plan.key, slide.bounds, plan.scale.grid.level0_boxes(plan.cells))
    columns = {name: np.array(values, object) for name, values in choice.features.items()}
    plan = replace(plan, inputs=(*plan.inputs, *choice.files), cell_features={**plan.cell_features, **columns})
    if not choice.keep.all():
        plan = plan.keep(choice.keep, "outside_regions")
    must_count = settings.max_samples_per_slide or (settings.balance and plan.split == TRAIN)
    if must_count and (settings.tissue_filter == "edges" or settings.min_sharpness):
        plan = screen(plan, settings)
    if settings.max_samples_per_slide and plan.scale:
        plan = plan.keep(plan.scale.grid.spread(plan.cells, settings.max_samples_per_slide), "over_cap")
    return plan
