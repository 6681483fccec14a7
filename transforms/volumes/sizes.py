"""How large a stack's records will be, and how many. Planning checks and sizes by it, and Resize follows it."""

import math

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.volumes.scan import Scan
from transforms.volumes.patches import patch_starts
from transforms.volumes.plan import check_gaps, plan_volume, slice_resizing
from transforms.volumes.settings import MAX_OUTPUT_SIDE, VolumeSettings

# A protocol buffer, and a Parquet cell, holds less than 2 GiB.
MAX_RECORD_BYTES = 2_000_000_000
_MAX_DEPTH, _MAX_PATCHES = 20_000, 100_000


def resized_shape(scan: Scan, settings: VolumeSettings) -> tuple[int, ...]:
    """Of a stack's volume, or of each of its slices. Raises SourceError where it cannot give what is asked for."""
    shape, native = (scan.grid[1], scan.grid[2]), scan.spacing
    volume = plan_volume(scan, settings) if settings.unit == "volume" else None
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
    if (count := records_of(result, settings)[0]) > _MAX_PATCHES:
        raise SourceError(
            "too_large", f"It would give {count:,} patches, past the limit of {_MAX_PATCHES:,}. Raise --patch_size."
        )
    if volume:
        check_gaps(volume.slices, settings)
    return result


def records_of(shape: tuple[int, ...], settings: VolumeSettings) -> tuple[int, int]:
    """How many records an image of this resized shape gives, and the bytes of each one's image."""
    count, size = 1, settings.patch_shape()
    if size:
        count, shape = math.prod(map(len, patch_starts(shape[:3], size))), (*size, shape[3])
    return count, math.prod(shape) * np.dtype(settings.dtype).itemsize
