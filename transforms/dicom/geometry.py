"""Where a stack's pixels go under the settings. Planning checks and sizes by it, and Resize follows it."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import slice_axes
from imaging_io.errors import SourceError
from transforms.dicom.settings import MAX_OUTPUT_SIDE, DicomSettings
from transforms.dicom.volume import check_gaps, plan_volume
from transforms.kernels.resize import Layout, plan_layout

# A protocol buffer, and a Parquet cell, holds less than 2 GiB.
MAX_RECORD_BYTES = 2_000_000_000
_MAX_DEPTH = 20_000


@functools.lru_cache(maxsize=16)
def slice_layout(shape: tuple[int, int], native: tuple[float, float] | None, settings: DicomSettings) -> Layout:
    spacing = settings.axis_spacing()
    in_plane = (spacing[0], spacing[1]) if spacing else None
    return plan_layout(shape, native or (1, 1), settings.shape(), in_plane, settings.aspect == "stretch")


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


def record_shape(stack: Sequence[Frame], settings: DicomSettings) -> tuple[int, ...]:
    """Raises SourceError where the stack cannot give the records that the settings ask for."""
    shape, native = stack[0].shape, stack[0].plane.spacing
    volume = plan_volume(stack, shape, settings) if settings.unit == "volume" else None
    if volume:
        grid = volume.grids[-1]
        depth, layout, canvas = [grid.depth], grid.layout, grid.canvas
    elif settings.spacing and native is None:
        raise SourceError("no_spacing", "It has no valid PixelSpacing, so --spacing cannot apply. Use --size instead.")
    else:
        depth, layout, canvas = [], slice_layout(shape, native, settings), shape
    result = (*depth, *layout.size, settings.channel_count())
    too_wide = max(*canvas, *layout.scaled) > MAX_OUTPUT_SIDE or max(depth, default=1) > _MAX_DEPTH
    if too_wide or math.prod(result) * np.dtype(settings.dtype).itemsize > MAX_RECORD_BYTES:
        raise SourceError(
            "too_large",
            f"Its record would be {' x '.join(map(str, (*depth, *layout.scaled)))} pixels, past the limit of "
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
