"""Where a stack's pixels go under the settings. Planning checks and sizes by it, and Resize follows it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import Geometry, geometry
from imaging_io.errors import SourceError
from transforms.dicom.settings import MAX_OUTPUT_SIDE, DicomSettings
from transforms.kernels.resample import Grid, plan_grid
from transforms.kernels.resize import Layout, plan_layout

# A protocol buffer, and a Parquet cell, holds less than 2 GiB.
MAX_RECORD_BYTES = 2_000_000_000
_MAX_DEPTH = 20_000


@functools.lru_cache(maxsize=16)
def slice_layout(shape: tuple[int, int], native: tuple[float, float] | None, settings: DicomSettings) -> Layout:
    spacing = settings.axis_spacing()
    in_plane = (spacing[0], spacing[1]) if spacing else None
    return plan_layout(shape, native or (1, 1), settings.shape(), in_plane, settings.aspect == "stretch")


def volume_grid(
    stack: Sequence[Frame], shape: tuple[int, int], settings: DicomSettings | None
) -> tuple[Grid, dict[str, Any]]:
    """The grid that the settings ask for (the native one, without them), and the features that describe it."""
    found, native = _volume_geometry(stack)
    grid = plan_grid(
        found.offsets,
        shape,
        native,
        is_even=found.is_even,
        size=settings.shape() if settings else None,
        spacing=settings.axis_spacing() if settings else None,
        stretch=settings is not None and settings.aspect == "stretch",
    )
    return grid, {"spacing": list(grid.spacing), "affine": grid.affine(found.axes, found.origin).ravel().tolist()}


def _volume_geometry(stack: Sequence[Frame]) -> tuple[Geometry, tuple[float, float]]:
    if len(stack) < 2:
        raise SourceError("not_a_volume", "No other slice lies above or below it. Use --unit=slice.", "skipped")
    found, native = geometry(stack), stack[0].plane.spacing
    if found is None or native is None:
        raise SourceError(
            "no_geometry", "A volume needs a valid position, orientation and pixel spacing. Use --unit=slice."
        )
    return found, native


def record_shape(stack: Sequence[Frame], settings: DicomSettings) -> tuple[int, ...]:
    """Raises SourceError where the stack cannot give the records that the settings ask for."""
    format, native = stack[0].instance.format, stack[0].plane.spacing
    shape = format.rows, format.columns
    if settings.unit == "volume":
        grid, _ = volume_grid(stack, shape, settings)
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
    return result


def check_stack(stack: Sequence[Frame], settings: DicomSettings) -> SourceError | None:
    try:
        record_shape(stack, settings)
    except SourceError as error:
        return error
    return None
