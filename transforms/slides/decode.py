"""Reads a planned batch of samples, and applies the checks that need full resolution."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from imaging_io.slides import open_slide
from transforms.batch import Batch, Sample
from transforms.kernels.classic_filter import classic_tissue
from transforms.kernels.sharpness import sharpness
from transforms.slides.plan import SlidePlan, read_tiles
from transforms.slides.settings import SlideSettings


def decode_samples(settings: SlideSettings, batch: Batch, plan: SlidePlan) -> Batch:
    dropped, samples = Counter[str](), []
    source, ids, positions, labels = batch.outcomes[0].source, plan.record_ids(), plan.positions(), plan.record_labels()
    for at, image, measured in _surviving(plan, settings, dropped):
        x, y = positions[at]
        samples.append(Sample(image, {**labels[at], **measured, "id": ids[at], "x": x, "y": y}, source))
    return replace(replace(plan, batch=batch).counted(dropped).batch, samples=tuple(samples))


def screen(plan: SlidePlan, settings: SlideSettings) -> SlidePlan:
    """Runs those checks ahead of time, for the settings that must know exactly which samples there will be."""
    dropped, passed = Counter[str](), np.zeros(len(plan.cells), bool)
    for piece in plan.pieces():
        passed[piece[[at for at, _, _ in _surviving(plan.select(piece), settings, dropped)]]] = True
    return plan.select(passed).counted(dropped)


def _surviving(
    plan: SlidePlan, settings: SlideSettings, dropped: Counter[str]
) -> Iterator[tuple[int, np.ndarray, dict[str, float]]]:
    """The position in the plan, the pixels and the measures of each sample that passes. Counts the rest."""
    assert plan.scale
    grid, side = plan.scale.grid, settings.sample_size
    numbers, tile_of_cell = np.unique(plan.cells // grid.samples_per_tile, return_inverse=True)
    with open_slide([file.path for file in plan.files], settings.icc) as slide:
        tiles = read_tiles(slide, plan.scale, numbers)
    by_edges = settings.tissue_filter == "edges"
    coverage = [classic_tissue(t, settings.tissue_threshold) if by_edges and t is not None else None for t in tiles]
    for at, (number, (x, y)) in enumerate(zip(tile_of_cell.tolist(), grid.offsets(plan.cells).tolist(), strict=True)):
        tile, tissue = tiles[number], coverage[number]
        if tile is None:
            dropped["damaged"] += 1
        elif by_edges and tissue is None:
            dropped["dropped_glass"] += 1
        elif (score := sharpness(image := tile[y : y + side, x : x + side])) < settings.min_sharpness:
            dropped["dropped_blur"] += 1
        else:
            yield at, image, {"sharpness": score} if tissue is None else {"sharpness": score, "tissue": tissue}
