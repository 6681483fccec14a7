"""Where a stack's pixels go under the settings. Planning checks and sizes by it, and Resize follows it."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import geometry, slice_axes
from imaging_io.errors import SourceError
from imaging_io.volumes.scan import Scan
from transforms.dicom.settings import DicomSettings
from transforms.volumes.plan import check_gaps, plan_volume, slice_resizing
from transforms.volumes.settings import MAX_OUTPUT_SIDE

# A protocol buffer, and a Parquet cell, holds less than 2 GiB.
MAX_RECORD_BYTES = 2_000_000_000
_MAX_DEPTH = 20_000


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
    shape, native = stack[0].shape, stack[0].plane.spacing
    volume = plan_volume(volume_scan(stack), settings) if settings.unit == "volume" else None
    if volume:
        grid = volume.grids[-1]
        depth, resizing, canvas = [grid.depth], grid.resizing, grid.canvas
    elif settings.spacing and native is None:
        raise SourceError("no_spacing", "It has no valid PixelSpacing, so --spacing cannot apply. Use --size instead.")
    else:
        depth, resizing, canvas = [], slice_resizing(shape, native, settings), shape
    result = (*depth, *resizing.size, settings.channel_count())
    too_wide = max(*canvas, *resizing.scaled) > MAX_OUTPUT_SIDE or max(depth, default=1) > _MAX_DEPTH
    if too_wide or math.prod(result) * np.dtype(settings.dtype).itemsize > MAX_RECORD_BYTES:
        raise SourceError(
            "too_large",
            f"Its record would be {' x '.join(map(str, (*depth, *resizing.scaled)))} pixels, past the limit of "
            f"{MAX_OUTPUT_SIDE} a side, {_MAX_DEPTH} planes and 2 GB. Use a coarser --spacing, or check its positions.",
        )
    if volume:
        check_gaps(volume.slices, settings)
    return result


def check_stack(stack: Sequence[Frame], settings: DicomSettings) -> SourceError | None:
    try:
        record_shape(stack, settings)
    except SourceError as error:
        return error
    return None
