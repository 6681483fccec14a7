"""Plans one slide from its header, a small level and a few patches: where the tissue is, and how it is stained."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.guard import working_on
from imaging_io.slides import Overview, Slide, companion_files, open_slide
from transforms.core.run import Run
from transforms.core.split_names import TRAIN
from transforms.kernels.glass import Colour
from transforms.kernels.tissue import TissueMap, find_tissue, overview_downsample
from transforms.slides.decode import screen
from transforms.slides.plan import SlidePlan
from transforms.slides.preview import SHOWN_PATCHES, slide_preview
from transforms.slides.read import SlideSource
from transforms.slides.scale import Scale, choose_scale
from transforms.slides.settings import SlideSettings
from transforms.slides.stain import measure_stain
from transforms.slides.stain_patches import MAX_PATCHES, read_stain_patches
from transforms.slides.stain_settings import NOT_HE
from transforms.slides.tile_choice import find_tiles, measure_tissue

_OVERVIEW_SLACK = 1.5  # Slide.overview may miss the downsample that it is asked for by this factor
_NO_TISSUE = SourceError(
    "no_tissue",
    "No tile has enough tissue. If the report shows some, lower --tissue_threshold or use --tissue_filter=none.",
    "empty",
)


def plan_slide(run: Run[SlideSettings], source: SlideSource) -> Iterator[SlidePlan]:
    plan = SlidePlan(
        source.batch, source.files, features=source.features, classes=source.classes, parked_shapes=source.parked_shapes
    )
    if source.files:
        try:
            with working_on(source.files[0].path), open_slide(source.files, run.settings.icc) as slide:
                plan = replace(plan, inputs=tuple(companion_files(source.files[0].path)))
                plan = _survey(run, slide, plan, choose_scale(slide, source.table_mpp, run.settings))
        except SourceError as error:
            plan = SlidePlan(source.batch.stopped(error))
    yield plan


def _survey(run: Run[SlideSettings], slide: Slide, plan: SlidePlan, scale: Scale) -> SlidePlan:
    settings = run.settings
    # The stain is fitted from an overview that no setting shapes, so that a slide has the same colours on every grid.
    overview, tissue = _look(slide, scale, overview_downsample(slide.size, scale.slide_mpp[0]))
    plan, choose = _describe(plan, slide, scale), find_tiles
    if settings.sample_at == "objects":
        from transforms.slides.regions import centre_on_objects

        plan, choose = centre_on_objects(plan, slide, settings), measure_tissue
    plan = choose(plan, slide, *_look_for_tiles(slide, scale, overview, tissue), settings)
    patches: list[np.ndarray] = []
    try:
        if len(plan.cells):
            count = MAX_PATCHES if settings.checks_stain else SHOWN_PATCHES
            patches = read_stain_patches(slide, scale, overview, tissue, count)
            plan = _narrow(_with_stain(plan, patches, tissue.glass, settings), slide, settings)
        else:
            plan = replace(plan, batch=plan.batch.stopped(_NO_TISSUE))
    except SourceError as error:  # caught here, so that the report can show the slide
        plan = replace(plan.select(np.empty(0, int)), batch=plan.batch.stopped(error))
    slide_preview(plan, slide, overview, patches, settings).save(run, plan.batch.outcomes[0].source)
    return plan


def _describe(plan: SlidePlan, slide: Slide, scale: Scale) -> SlidePlan:
    width, height = map(int, slide.size)
    sizes = {"level0_size": scale.level0_size, "level0_width": width, "level0_height": height}
    plan = replace(plan, scale=scale, features={**plan.features, **sizes, "mpp": scale.sample_mpp}).with_facts(**sizes)
    plan = plan.with_facts(slide_mpp=round(scale.slide_mpp[0], 6), mpp_origin=scale.origin, reader=slide.reader)
    return plan.with_facts(icc="sRGB") if slide.icc_applied else plan


def _look(slide: Slide, scale: Scale, downsample: float) -> tuple[Overview, TissueMap]:
    overview = slide.overview(downsample)
    masks = [mask for mask in (overview.absent, overview.damaged) if mask is not None]
    unknown = np.logical_or.reduce(masks) if masks else None
    return overview, find_tissue(overview.pixels, scale.slide_mpp[0] * overview.downsample[0], unknown)


def _look_for_tiles(slide: Slide, scale: Scale, overview: Overview, tissue: TissueMap) -> tuple[Overview, TissueMap]:
    """The slide's own overview and tissue, or finer ones where its samples are too small to be judged on those."""
    footprint = scale.grid.sample_size * scale.grid.scale[0] * scale.grid.downsample[0]
    wanted = overview_downsample(slide.size, scale.slide_mpp[0], footprint)
    return _look(slide, scale, wanted) if overview.downsample[0] > _OVERVIEW_SLACK * wanted else (overview, tissue)


def _with_stain(plan: SlidePlan, patches: list[np.ndarray], glass: Colour, settings: SlideSettings) -> SlidePlan:
    stain, is_other = measure_stain(patches, glass, settings)
    plan = replace(plan, batch=replace(plan.batch, normalizer=stain)).with_facts(**stain.facts)
    if settings.not_he != "keep":
        return plan
    if NOT_HE in plan.features:
        raise UsageError(f"--not_he=keep marks records with {NOT_HE}, but a label has that name. Rename its column.")
    batch = replace(plan.batch, features={**plan.batch.features, NOT_HE: Feature("int64")})
    mark = {NOT_HE: int(is_other)}
    return replace(plan, batch=batch, features={**plan.features, **mark}).with_facts(**mark)


def _narrow(plan: SlidePlan, slide: Slide, settings: SlideSettings) -> SlidePlan:
    """Applies annotations and the cap."""
    assert plan.scale
    if settings.is_annotated():
        from transforms.slides.regions import select_regions, settle_marks

        plan = plan if plan.is_scattered else select_regions(plan, slide, settings)
    must_count = settings.max_samples_per_slide or (settings.balance and plan.split == TRAIN)
    if must_count and (settings.tissue_filter == "edges" or settings.min_sharpness):
        plan = screen(plan, settings)
    if settings.max_samples_per_slide and plan.scale:
        plan = plan.keep(plan.scale.grid.spread(plan.cells, settings.max_samples_per_slide), "over_cap")
    return settle_marks(plan, settings) if plan.marks else plan
