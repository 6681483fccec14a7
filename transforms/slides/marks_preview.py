"""The samples that show a slide's mask or boxes in the report."""

import numpy as np

from imaging_io.dataset.manifest import BOX_CLASSES, BOXES, MASK
from imaging_io.slides import Slide
from transforms.core.previews import picture, shrink
from transforms.kernels.overlay import draw_boxes, draw_mask, legend
from transforms.slides.marks import Marked
from transforms.slides.plan import SlidePlan, read_tiles

_SIDE = 128
_CANDIDATES = 16  # near something that was drawn, and as many again from all over the slide


def marked_pictures(plan: SlidePlan, slide: Slide, count: int) -> tuple[list[str], dict[str, str]]:
    """Pictures of the samples that show the most classes, and the legend."""
    assert plan.scale
    assert plan.marks
    grid, windows, landmarks = plan.scale.grid, plan.windows(), plan.marks.landmarks()
    centres = windows[:, :2] + windows[:, 2:] / 2
    near = [np.abs(centres - at).sum(axis=1).argmin() for at in landmarks[:: len(landmarks) // _CANDIDATES + 1]]
    candidates = np.union1d(grid.spread(plan.cells, _CANDIDATES), np.array(near, int))
    marks = [next(plan.marks.within(window).of(window, _SIDE)) for window in windows[candidates, None]]
    values = [set(_values(marked, plan)) for marked in marks]
    best = sorted(sorted(range(len(marks)), key=lambda at: (any(values[at]), len(values[at])), reverse=True)[:count])
    cells, pictures = plan.cells[candidates[best]], []
    shown = {value: plan.marks.name(value) for at in best for value in values[at] if value}
    tiles = read_tiles(slide, plan.scale, cells // grid.samples_per_tile)
    for at, tile, (x, y) in zip(best, tiles, grid.offsets(cells), strict=True):
        if tile is not None:
            image = shrink(tile[y : y + grid.sample_size, x : x + grid.sample_size], _SIDE)
            pictures.append(picture(_drawn(image, marks[at], plan), _SIDE))
    return pictures, legend(shown)


def _values(marked: Marked, plan: SlidePlan) -> list[int]:
    """Those of its mask, or of each box in turn."""
    if marked.arrays:
        return np.flatnonzero(np.bincount(marked.arrays[MASK].values.ravel())).tolist()
    return [(plan.classes or ()).index(name, 1) for name in marked.features[BOX_CLASSES]]


def _drawn(image: np.ndarray, marked: Marked, plan: SlidePlan) -> np.ndarray:
    if marked.arrays:
        return draw_mask(image, marked.arrays[MASK].values[..., 0])
    return draw_boxes(image, np.array(marked.features[BOXES]), _values(marked, plan))
