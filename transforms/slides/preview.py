"""A slide's card in the report."""

from collections.abc import Sequence

import cv2
import numpy as np

from imaging_io.slides import Overview, Slide
from transforms.core.previews import Preview, picture, shrink
from transforms.slides.plan import SlidePlan
from transforms.slides.settings import SlideSettings

SHOWN_PATCHES = 4
_THUMBNAIL_SIDE = 400
_GRID_COLOUR = (0, 130, 90)
_MIN_CELL_PIXELS = 6  # smaller cells would hide the tissue, so only their outline is drawn


def slide_preview(
    plan: SlidePlan, slide: Slide, overview: Overview, patches: Sequence[np.ndarray], settings: SlideSettings
) -> Preview:
    assert plan.scale
    shown = patches[:: max(1, len(patches) // SHOWN_PATCHES)][:SHOWN_PATCHES]
    strips = {"As scanned": [picture(patch) for patch in shown]} if shown else {}
    if plan.batch.normalizer and plan.batch.normalizer.recipe.stain != "none":
        strips["Normalised"] = [picture(plan.batch.normalizer.apply(patch)) for patch in shown]
    legend: dict[str, str] = {}
    if plan.marks and len(plan.cells) and not settings.plan_only:
        from transforms.slides.marks_preview import marked_pictures

        strips[f"With {'masks' if settings.roi == 'mask' else 'boxes'}"], legend = marked_pictures(
            plan, slide, SHOWN_PATCHES
        )
    facts = {
        "split": plan.split,
        "size": "{:,} x {:,} px".format(*slide.size),
        "resolution": f"{plan.scale.slide_mpp[0]:.4g} µm/px ({plan.scale.origin})",
    }
    for name, count in plan.batch.outcomes[0].counts.items():
        if name.startswith("dropped_") and count:
            facts[name.replace("_", ": ", 1).replace("_", " ")] = f"{count:,}"
    if settings.tissue_filter == "edges":
        facts["grid"] = "tiles that the edge filter judges"
    return Preview(plan.key, picture(_thumbnail(plan, overview), _THUMBNAIL_SIDE), strips, facts, legend=legend)


def _thumbnail(plan: SlidePlan, overview: Overview) -> np.ndarray:
    assert plan.scale
    thumbnail = shrink(overview.pixels, _THUMBNAIL_SIDE)
    to_thumbnail = np.divide(thumbnail.shape[1::-1], overview.pixels.shape[1::-1]) / overview.downsample
    boxes = plan.windows() * np.tile(to_thumbnail, 2)
    corners = np.rint(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])).astype(int)
    if len(boxes) and boxes[0, 2] >= _MIN_CELL_PIXELS:
        for left, top, right, bottom in corners.tolist():
            cv2.rectangle(thumbnail, (left, top), (right, bottom), _GRID_COLOUR)
    else:
        contours, _ = cv2.findContours(_covered(corners, thumbnail.shape), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(thumbnail, contours, -1, _GRID_COLOUR)
    return thumbnail


def _covered(corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of the boxes, summed from marks at their corners, since there may be a million."""
    left, top, right, bottom = corners.clip(0, [shape[1] - 1, shape[0] - 1] * 2).T
    marks = np.zeros((shape[0] + 1, shape[1] + 1), np.float32)
    for y, x, sign in ((top, left, 1), (top, right + 1, -1), (bottom + 1, left, -1), (bottom + 1, right + 1, 1)):
        np.add.at(marks, (y, x), np.float32(sign))
    return (cv2.integral(marks)[1:, 1:] > 0).view(np.uint8)
