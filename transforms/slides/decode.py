"""Reads a planned batch of samples, and applies the checks that need full resolution."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.slides import open_slide
from transforms.core.batch import Outcome
from transforms.core.sample import Sample
from transforms.kernels.black_fill import without_black_fill
from transforms.kernels.classic_filter import classic_tissue
from transforms.kernels.sharpness import sharpness
from transforms.slides.content import check_slide_unchanged
from transforms.slides.plan import SlidePlan, read_tiles
from transforms.slides.settings import SlideSettings

T = TypeVar("T")
_RUN_BYTES = 8 * 2**20


def decode_samples(plan: SlidePlan, settings: SlideSettings) -> Generator[Sample, None, Sequence[Outcome]]:
    """Yields the samples, and returns the outcomes with what was dropped."""
    counts, source = Counter[str](), plan.files[0].path
    ids, positions, labels = plan.record_ids(), plan.positions(), plan.record_labels()
    try:
        side = settings.sample_size
        marks = enumerate(_in_runs(plan.marks.of(plan.windows(), side), side) if plan.marks else ())
        for at, image, measured in _in_runs(_surviving(plan, settings, counts), side):
            x, y = positions[at]
            sample = Sample(image, {**labels[at], **measured, "id": ids[at], "x": x, "y": y}, source)
            if plan.marks:
                marked = next(marked for number, marked in marks if number == at)
                sample = sample._replace(features={**marked.features, **sample.features}, arrays=marked.arrays)
                counts.update(marked.counts)
            yield sample
    except SourceError:  # a changed slide must not pass for a broken one
        check_slide_unchanged(plan.files, plan.batch.outcomes[0].stamp)
        raise
    return plan.counted(counts).batch.outcomes


def screen(plan: SlidePlan, settings: SlideSettings) -> SlidePlan:
    """Runs those checks ahead of time, for the settings that must know exactly which samples there will be."""
    dropped, passed = Counter[str](), np.zeros(len(plan.cells), bool)
    for piece in plan.pieces():
        passed[piece[[at for at, _, _ in _surviving(plan.select(piece), settings, dropped)]]] = True
    return plan.select(passed).counted(dropped)


def _surviving(
    plan: SlidePlan, settings: SlideSettings, dropped: Counter[str]
) -> Iterator[tuple[int, np.ndarray, dict[str, float]]]:
    """The position in the plan, the pixels and the measures of each sample that passes. Counts the rest.

    Ends in SourceError where the slide has changed since it was planned.
    """
    assert plan.scale
    grid, side = plan.scale.grid, settings.sample_size
    tile_of_cell, offsets = plan.cells // grid.samples_per_tile, grid.offsets(plan.cells).tolist()
    starts = np.flatnonzero(np.diff(tile_of_cell, prepend=-1)).tolist()
    by_edges = settings.tissue_filter == "edges"
    with working_on(plan.files[0].path), open_slide(plan.files, settings.icc, plan.excerpt) as slide:
        tiles = _in_runs(read_tiles(slide, plan.scale, tile_of_cell[starts]), grid.tile_size)
        for tile, (start, end) in zip(tiles, pairwise([*starts, len(offsets)]), strict=True):
            if tile is not None and plan.on_black_fill is not None and plan.on_black_fill[start]:
                tile = without_black_fill(tile, slide.background)
            tissue = classic_tissue(tile, settings.tissue_threshold) if by_edges and tile is not None else None
            for at, (x, y) in enumerate(offsets[start:end], start):
                if tile is None:
                    dropped["damaged"] += 1
                elif by_edges and tissue is None:
                    dropped["dropped_glass"] += 1
                elif (score := sharpness(image := tile[y : y + side, x : x + side])) < settings.min_sharpness:
                    dropped["dropped_blur"] += 1
                else:
                    yield at, image, {"sharpness": score} if tissue is None else {"sharpness": score, "tissue": tissue}
    if not slide.was_read_from(plan.files):
        check_slide_unchanged(plan.files, plan.batch.outcomes[0].stamp)


def _in_runs(images: Iterator[T], side: int) -> Iterator[T]:
    """Reads a little ahead. A step that runs many times in a row is faster, as long as the pixels stay in the cache."""
    while run := list(islice(images, max(1, _RUN_BYTES // (3 * side**2)))):
        yield from run
