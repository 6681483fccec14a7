"""Chooses and labels a slide's samples by its annotations. Only a job that has some imports this, and Shapely."""

from dataclasses import replace

import numpy as np

from imaging_io.dataset.manifest import NO_REGION, REGION, REGION_OVERLAP
from imaging_io.errors import SourceError
from imaging_io.names import loose
from imaging_io.slides import Slide
from transforms.core.split_names import TRAIN
from transforms.kernels.box_search import boxes_on
from transforms.kernels.overlap import covered_shares
from transforms.slides.annotated import with_areas, with_left_out, with_marks
from transforms.slides.marks import AreaMarks, BoxMarks, regions_of
from transforms.slides.plan import SlidePlan
from transforms.slides.region_settings import MARKING
from transforms.slides.settings import SlideSettings

MAX_STORED_BOXES = 10_000_000  # in all the records of one slide, since the index holds them
_NO_OBJECTS = SourceError("no_objects", "Its annotations have no point or box to centre a sample on.", "empty")


def select_regions(plan: SlidePlan, slide: Slide, settings: SlideSettings) -> SlidePlan:
    """Judges the samples of a grid."""
    if settings.roi in MARKING:
        return with_marks(plan, slide, settings)
    plan, areas = with_areas(plan, slide, settings)
    boxes, enough = plan.windows(), settings.roi_threshold * (1 - 1e-9)
    if settings.roi != "label":
        share = covered_shares(list(areas.values()), boxes)
        keep = (share if settings.roi == "inside" else 1 - share) >= enough
        return plan if keep.all() else plan.keep(keep, "outside_regions")
    # Smallest first, so that a class drawn within another wins the tie.
    names = sorted(areas, key=lambda name: areas[name].area)
    best, overlap = np.zeros(len(boxes), int), np.zeros(len(boxes))
    for number, name in enumerate(names):
        share = covered_shares([areas[name]], boxes)
        better = share > overlap + 1e-9
        best[better], overlap[better] = number, share[better]
    regions = np.array([*names, NO_REGION], object)[np.where(overlap >= enough, best, -1)]
    return replace(plan, cell_features={**plan.cell_features, REGION: regions, REGION_OVERLAP: overlap})


def centre_on_objects(plan: SlidePlan, slide: Slide, settings: SlideSettings) -> SlidePlan:
    """A sample for each point or box, whose class is its `region`. Objects that would give the same sample share it."""
    plan = with_marks(plan, slide, settings)
    assert plan.scale
    marks = plan.marks
    assert isinstance(marks, BoxMarks)
    grid, centres, corner = plan.scale.grid.sliding(), marks.landmarks(), np.array(slide.bounds[:2])
    on_slide = ((centres >= corner) & (centres < corner + slide.bounds[2:])).all(axis=1)
    cells, first = np.unique(grid.centred_on(centres[on_slide]), return_index=True)
    if not len(cells):
        return with_left_out(
            replace(plan, batch=plan.batch.stopped(_NO_OBJECTS)), {"objects_on_no_sample": len(centres)}
        )
    regions = np.array(marks.classes, object)[marks.values[on_slide][first]]
    features = {REGION: regions, REGION_OVERLAP: np.ones(len(cells))}
    return replace(plan, scale=plan.scale._replace(grid=grid), cells=cells, cell_features=features, is_scattered=True)


def settle_marks(plan: SlidePlan, settings: SlideSettings) -> SlidePlan:
    """Once the samples are chosen: counts the shapes that they miss, and gives `region` early if it is to thin by."""
    if isinstance(plan.marks, BoxMarks):
        is_stored, stored = np.zeros(len(plan.marks.boxes), bool), 0
        for chosen in boxes_on(plan.marks.boxes, plan.windows()):
            is_stored[chosen] = True
            if (stored := stored + len(chosen)) > MAX_STORED_BOXES:
                raise SourceError(
                    "too_many_boxes",
                    f"Its samples would hold over {MAX_STORED_BOXES:,} boxes, which is the limit. Use fewer "
                    "--roi_classes, a smaller --sample_size or --max_samples_per_slide.",
                )
        plan = with_left_out(plan, {"objects_on_no_sample": int((~is_stored).sum())})
    elif isinstance(plan.marks, AreaMarks):
        is_missed = np.ones(len(plan.marks.rings.bounds), bool)
        for chosen in boxes_on(plan.marks.rings.bounds, plan.windows()):
            is_missed[chosen] = False
        plan = with_left_out(plan, {"outlines_on_no_sample": int(is_missed.sum())})
    columns = [settings.balance or "", *(rule.column for rule in settings.keep_rules())]
    if plan.marks and plan.split == TRAIN and REGION in map(loose, columns) and REGION not in plan.cell_features:
        regions = regions_of(plan.marks, plan.windows(), plan.pieces(), settings.sample_size)
        return replace(plan, cell_features={**plan.cell_features, REGION: regions})
    return plan
