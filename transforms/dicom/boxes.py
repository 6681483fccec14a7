"""Takes the table's boxes from a file's stored pixels to its turned image."""

from collections.abc import Mapping, Sequence
from typing import Any

from imaging_io.dataset.manifest import BOX_CLASSES
from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from transforms.cohort.boxes import corners_of
from transforms.dicom.settings import DicomSettings
from transforms.kernels.boxes import turn_boxes
from transforms.volumes.boxes import box_features, region_of_boxes, resized_boxes
from transforms.volumes.plan import slice_resizing

_MANY_FRAMES = SourceError(
    "bad_boxes", "It has several frames, and the table cannot say which one a box lies on. Save each frame as a file."
)


def turned_boxes(labels: Mapping[str, Any], frame: Frame) -> dict[str, Any]:
    return box_features(turn_boxes(corners_of(labels), frame.turn, frame.shape), labels[BOX_CLASSES], frame.shape)


def boxes_error(labels: Mapping[str, Any], frame: Frame) -> SourceError | None:
    if not labels.get(BOX_CLASSES):
        return None
    if frame.instance.frames > 1:
        return _MANY_FRAMES
    if turned_boxes(labels, frame)[BOX_CLASSES]:
        return None
    stored = frame.instance.format
    return SourceError(
        "bad_boxes",
        f"All of its boxes lie off its {stored.columns} x {stored.rows} pixels. Check that the table counts this "
        "file's columns as x and its rows as y.",
    )


def planned_region(
    labels: Mapping[str, Any], frame: Frame, classes: Sequence[str], settings: DicomSettings
) -> dict[str, Any]:
    """By the boxes that the record will still have once it is cropped."""
    if labels[BOX_CLASSES]:
        resizing = slice_resizing(frame.shape, frame.plane.spacing, settings)
        labels = resized_boxes(turned_boxes(labels, frame), resizing)
    return region_of_boxes(labels[BOX_CLASSES], classes)
