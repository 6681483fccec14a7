"""A DICOM stack's card in the report."""

import posixpath
from collections.abc import Mapping, Sequence

import numpy as np

from imaging_io.dicom.frames import Frame
from transforms.core.previews import Preview
from transforms.dicom.geometry import volume_scan
from transforms.dicom.settings import DicomSettings
from transforms.volumes.masks import Classes
from transforms.volumes.preview import ShownBoxes, describe_scan, scan_preview


def describe_stack(stack: Sequence[Frame]) -> dict[str, str]:
    return describe_scan(volume_scan(stack))


def preview_of(
    planes: Mapping[int, tuple[np.ndarray, Frame]],
    facts: Mapping[str, str],
    settings: DicomSettings,
    masks: Mapping[int, np.ndarray] | None = None,
    classes: Classes = (),
    boxes: Mapping[int, ShownBoxes] | None = None,
) -> Preview:
    """`planes` has stored values and their frame, by slice index."""
    frame = next(iter(planes.values()))[1]
    title = "/".join(posixpath.dirname(frame.path).split("/")[-2:])
    stored = {at: (values, own.calibration) for at, (values, own) in planes.items()}
    return scan_preview(title, stored, {**facts, "Series": frame.instance.series_uid}, settings, masks, classes, boxes)
