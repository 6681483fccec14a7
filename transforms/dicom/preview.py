"""A stack's card in the report. It shows slices that one unit has decoded anyway."""

import posixpath
from collections.abc import Mapping, Sequence

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import geometry
from transforms.core.previews import Preview, picture
from transforms.dicom.rescale import rescale_plane
from transforms.dicom.settings import DicomSettings
from transforms.kernels.window import cast, header_window, window
from transforms.volumes.settings import WINDOWS

_SLICES, _SIDE, _BINS = 4, 128, 64
_HU_RANGE = (-1024, 2048)


def describe_stack(stack: Sequence[Frame]) -> dict[str, str]:
    (rows, columns), spacing, found = stack[0].shape, stack[0].plane.spacing, geometry(stack)
    facts = {"Slices": f"{len(stack):,} of {rows} x {columns}"}
    facts["Pixel spacing"] = "{:.3g} x {:.3g} mm".format(*spacing) if spacing else "unknown"
    if found and len(stack) > 1:
        gaps = found.gaps
        facts["Gap"] = f"{gaps.mean():.3g} mm" if found.is_even else f"{gaps.min():.3g} to {gaps.max():.3g} mm"
    return facts


def preview_of(
    planes: Mapping[int, tuple[np.ndarray, Frame]], facts: Mapping[str, str], settings: DicomSettings
) -> Preview:
    """`planes` has stored values and their frame, by slice index."""
    indexes = list(planes)
    shown = sorted({indexes[(2 * at + 1) * len(indexes) // (2 * _SLICES)] for at in range(_SLICES)})
    frame = planes[shown[0]][1]
    step = max(1, max(planes[shown[0]][0].shape) // _SIDE)
    values = [
        rescale_plane(np.ascontiguousarray(planes[at][0][::step, ::step]), planes[at][1].calibration, settings)
        for at in shown
    ]
    sample = np.stack(values)[:, ::2, ::2]
    calibration = frame.calibration
    span = _HU_RANGE if calibration.is_ct else (float(sample.min()), float(sample.max()) + 1)
    usual = WINDOWS["soft_tissue"] if calibration.is_ct else span
    own = header_window(*calibration.window) if calibration.window else usual
    low, high = next(iter(settings.windows()), None) or own
    pictures = [
        picture(cast(window(plane, low, high, invert=calibration.inverted), "uint8"), _SIDE) for plane in values
    ]
    bins = ((sample - span[0]) * (_BINS / (span[1] - span[0]))).clip(0, _BINS - 1).astype(np.intp)
    return Preview(
        "/".join(posixpath.dirname(frame.path).split("/")[-2:]),
        strips={f"Slices {', '.join(map(str, shown))}, from {low:g} to {high:g}": pictures},
        facts={**facts, "Series": frame.instance.series_uid},
        histogram=np.bincount(bins.ravel(), minlength=_BINS).tolist(),
        histogram_range=span,
        histogram_unit="HU" if calibration.is_ct else "values",
    )
