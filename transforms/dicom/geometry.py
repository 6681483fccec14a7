"""Where a stack's pixels go under the settings. Planning checks and sizes by it, and Resize follows it."""

import functools
from collections.abc import Sequence

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import geometry, slice_axes
from imaging_io.errors import SourceError
from imaging_io.volumes.scan import Scan
from transforms.dicom.settings import DicomSettings
from transforms.volumes.sizes import resized_shape


def slice_affine(frame: Frame) -> list[float] | None:
    """4 x 4, row by row, from (mm along the normal, row, column, 1) to patient coordinates."""
    (orientation, spacing), corner = frame.plane, frame.corner
    if not (orientation and spacing and corner):
        return None
    affine = list(_affine_at_origin(orientation, spacing))
    affine[3:12:4] = corner
    return affine


@functools.lru_cache(maxsize=16)
def _affine_at_origin(orientation: tuple[float, ...], spacing: tuple[float, float]) -> tuple[float, ...]:
    affine = np.eye(4)
    affine[:3, :3] = slice_axes(orientation) * (1, *spacing)
    return tuple(affine.ravel().tolist())


def volume_scan(stack: Sequence[Frame]) -> Scan:
    first = stack[0]
    return Scan(
        [frame.calibration for frame in stack], first.plane.spacing, geometry(stack), (len(stack), *first.shape)
    )


def record_shape(stack: Sequence[Frame], settings: DicomSettings) -> tuple[int, ...]:
    """Raises SourceError where the stack cannot give the records that the settings ask for."""
    if settings.unit == "volume":
        return resized_shape(volume_scan(stack), settings)
    return resized_shape(Scan((), stack[0].plane.spacing, None, (1, *stack[0].shape)), settings)


def check_stack(stack: Sequence[Frame], settings: DicomSettings) -> SourceError | None:
    try:
        record_shape(stack, settings)
    except SourceError as error:
        return error
    return None
