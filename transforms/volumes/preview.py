"""A stack's card in the report. It shows slices that one unit has decoded anyway."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.scan import Scan
from transforms.core.previews import Preview, picture, shrink
from transforms.kernels.overlay import draw_boxes, legend
from transforms.kernels.window import cast, header_window, window
from transforms.volumes.masks import Classes, legend_of, planes_to_show, shown_with_mask
from transforms.volumes.rescale import rescale_plane
from transforms.volumes.settings import WINDOWS, VolumeSettings

_SLICES, _SIDE, _BINS = 4, 128, 64
_HU_RANGE = (-1024, 2048)


class ShownBoxes(NamedTuple):
    corners: np.ndarray
    values: Sequence[int]  # the class of each, from 1
    names: Sequence[str]


def describe_scan(scan: Scan) -> dict[str, str]:
    """Of a whole stack."""
    (depth, rows, columns), found = scan.grid, scan.geometry
    facts = {"Slices": f"{depth:,} of {rows} x {columns}"}
    facts["Pixel spacing"] = "{:.3g} x {:.3g} mm".format(*scan.spacing) if scan.spacing else "unknown"
    if found and depth > 1:
        gaps = found.gaps
        facts["Gap"] = f"{gaps.mean():.3g} mm" if found.is_even else f"{gaps.min():.3g} to {gaps.max():.3g} mm"
    return facts


def scan_preview(
    title: str,
    planes: Mapping[int, tuple[np.ndarray, Calibration]],
    facts: Mapping[str, str],
    settings: VolumeSettings,
    masks: Mapping[int, np.ndarray] | None = None,
    classes: Classes = (),
    boxes: Mapping[int, ShownBoxes] | None = None,
) -> Preview:
    """`planes` has stored values and their meaning, by slice index, and `masks` and `boxes` what is drawn on them."""
    boxes = boxes or {}
    marked = {at: np.array(own.values) for at, own in boxes.items()}
    shown = planes_to_show(masks or marked or dict.fromkeys(planes, np.empty(0)), _SLICES)
    first, calibration = planes[shown[0]]
    step = max(1, max(first.shape) // _SIDE)
    values = [
        rescale_plane(np.ascontiguousarray(planes[at][0][::step, ::step]), planes[at][1], settings) for at in shown
    ]
    sample = np.stack(values)[:, ::2, ::2]
    span = _HU_RANGE if calibration.is_ct else (float(sample.min()), float(sample.max()) + 1)
    usual = WINDOWS["soft_tissue"] if calibration.is_ct else span
    own = header_window(*calibration.window) if calibration.window else usual
    low, high = next(iter(settings.windows()), None) or own
    images = [cast(window(plane, low, high, invert=calibration.inverted), "uint8") for plane in values]
    drawn = [masks[at] for at in shown] if masks else []
    if drawn:
        images = [shown_with_mask(image, mask, _SIDE) for image, mask in zip(images, drawn, strict=True)]
    colours = legend_of(drawn, classes)
    for number, at in enumerate(shown):
        if at in boxes:
            corners, class_values, names = boxes[at]
            images[number] = draw_boxes(shrink(images[number], _SIDE), corners * _SIDE / max(first.shape), class_values)
            colours |= legend(dict(zip(class_values, names, strict=True)))
    bins = ((sample - span[0]) * (_BINS / (span[1] - span[0]))).clip(0, _BINS - 1).astype(np.intp)
    return Preview(
        title,
        strips={f"Slices {', '.join(map(str, shown))}, from {low:g} to {high:g}": [picture(i, _SIDE) for i in images]},
        facts=facts,
        histogram=np.bincount(bins.ravel(), minlength=_BINS).tolist(),
        histogram_range=span,
        histogram_unit="HU" if calibration.is_ct else "values",
        legend=colours,
    )
