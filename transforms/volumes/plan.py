"""Where the settings put the pixels of a slice, and how a stack becomes a volume on a regular grid."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.volumes.geometry import Geometry
from imaging_io.volumes.orientation import nearest_axes
from imaging_io.volumes.scan import Scan
from transforms.kernels.resample import VoxelGrid, plan_grid, resample, resample_labels
from transforms.kernels.resize import Resizing, plan_resizing
from transforms.volumes.settings import VolumeSettings


class Reslicing(NamedTuple):
    """Turns a regular volume of coronal or sagittal slices so that its planes are axial."""

    order: tuple[int, ...]  # of its axes
    flips: tuple[int, ...]  # the axes that are then reversed
    grid: VoxelGrid  # applies --size and --spacing to the turned volume


class VolumePlan(NamedTuple):
    slices: Geometry
    grid: VoxelGrid  # along the slices' own axes
    reslicing: Reslicing | None
    affine: np.ndarray

    @property
    def grids(self) -> list[VoxelGrid]:
        return [self.grid, self.reslicing.grid] if self.reslicing else [self.grid]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grids[-1].shape

    @property
    def keeps_voxels(self) -> bool:
        return self.grid.keeps_voxels and not self.reslicing

    @property
    def slice_axis(self) -> int:
        """The axis of the volume along which the slices were stacked."""
        return self.reslicing.order.index(0) if self.reslicing else 0

    def features(self) -> dict[str, Any]:
        return {
            "spacing": list(self.grids[-1].spacing),
            "affine": self.affine.ravel().tolist(),
            "slice_axis": self.slice_axis,
            "filled_planes": self._filled_planes(),
        }

    def apply(
        self, slices: np.ndarray, interpolation: str, fill: float, dtype: str, overwrite: bool = False
    ) -> np.ndarray:
        return self._through_grids(
            slices, lambda volume, grid: resample(volume, grid, interpolation, fill, dtype, overwrite)
        )

    def apply_to_labels(self, slices: np.ndarray, overwrite: bool = False) -> np.ndarray:
        return self._through_grids(slices, lambda volume, grid: resample_labels(volume, grid, overwrite))

    def _through_grids(self, slices: np.ndarray, move: Callable[[np.ndarray, VoxelGrid], np.ndarray]) -> np.ndarray:
        def on(grid: VoxelGrid, volume: np.ndarray) -> np.ndarray:
            return volume if grid.keeps_voxels else move(volume, grid)

        volume = on(self.grid, slices)
        if self.reslicing:
            order, flips, grid = self.reslicing
            volume = on(grid, np.flip(volume.transpose(order), flips).copy())
        return volume

    def plane_labels(self, values: Sequence[Any]) -> list[Any]:
        """From a label for each slice, one for each plane along `slice_axis`: the highest of those that it covers."""
        heights, (planes, step) = self.grid.heights, self._planes()
        nearest = np.searchsorted((heights[1:] + heights[:-1]) / 2, planes)
        # A slice counts for the plane that it lies in, or for both if it lies on their boundary.
        # The planes stop up to a step short of the last slice, so the outermost ones take what lies just beyond.
        within = heights.clip(planes.min(), planes.max())
        within[np.abs(within - heights) >= step] = np.inf  # cropped away
        reach = (step + self.grid.spacing[0]) / 2
        labels = []
        for plane, at in zip(planes, nearest, strict=True):
            covered = [at, *np.flatnonzero(np.abs(within - plane) <= 0.501 * step)]
            is_padding = not -reach < plane < heights[-1] + reach
            labels.append(min(_known(values)) if is_padding else max(_known([values[n] for n in covered])))
        return labels

    def _planes(self) -> tuple[np.ndarray, float]:
        """The height of each plane along `slice_axis` above the first slice, and their thickness."""
        first, step = np.linalg.solve(
            self.slices.axes, np.stack([self.affine[:3, 3] - self.slices.origin, self.affine[:3, self.slice_axis]], 1)
        )[0]
        # Rounded, so that a plane midway between two slices goes to the same one wherever the scan lies.
        return np.round(first + step * np.arange(self.shape[self.slice_axis]), 6), abs(step)

    def _filled_planes(self) -> int:
        """How many planes lie where slices are missing."""
        if self.slices.is_even:
            return 0
        heights, planes, usual = self.grid.heights, self._planes()[0], self.slices.usual_gaps
        holes = np.flatnonzero(self.slices.gaps > 1.5 * usual)
        starts, ends = heights[holes] + usual[holes] / 2, heights[holes + 1] - usual[holes] / 2
        return int(((planes[:, None] > starts) & (planes[:, None] < ends)).sum())


def _known(values: Sequence[Any]) -> Sequence[Any]:
    """Without the stand-ins for empty cells, unless there is nothing else."""
    return [value for value in values if value != "" and not (isinstance(value, float) and math.isnan(value))] or values


@functools.lru_cache(maxsize=16)
def slice_resizing(shape: tuple[int, int], native: tuple[float, float] | None, settings: VolumeSettings) -> Resizing:
    spacing = settings.axis_spacing()
    in_plane = (spacing[0], spacing[1]) if spacing else None
    return plan_resizing(shape, native or (1, 1), settings.shape(), in_plane, settings.aspect == "stretch")


def plan_volume(scan: Scan, settings: VolumeSettings | None) -> VolumePlan:
    """Without settings, the volume keeps the slices' own axes and spacing."""
    if scan.grid[0] < 2:
        raise SourceError("not_a_volume", "No other slice lies above or below it. Use --unit=slice.", "skipped")
    found, native, shape = scan.geometry, scan.spacing, (scan.grid[1], scan.grid[2])
    if found is None or native is None:
        raise SourceError(
            "no_geometry", "A volume needs a valid position, orientation and pixel spacing. Use --unit=slice."
        )
    offsets = np.column_stack([found.heights, found.offsets[:, 1:]])
    is_standard = settings and settings.orientation == "standard" and min(shape) > 1
    order = nearest_axes(found.axes.T)[::-1] if is_standard else (0, 1, 2)
    if order[0] == 0:
        grid = _grid(offsets, shape, native, found.is_even, settings)
        return VolumePlan(found, grid, None, grid.affine(found.axes, found.origin))
    grid = _grid(offsets, shape, native, found.is_even, None)
    return VolumePlan(found, grid, *_reslicing(grid, grid.affine(found.axes, found.origin), order, settings))


def _reslicing(
    regular: VoxelGrid, affine: np.ndarray, order: tuple[int, ...], settings: VolumeSettings | None
) -> tuple[Reslicing, np.ndarray]:
    steps, origin = affine[:3, list(order)], affine[:3, 3]
    depth, height, width = sides = [regular.shape[axis] for axis in order]
    z, y, x = (regular.spacing[axis] for axis in order)
    flips = tuple(axis for axis in range(3) if steps[2 - axis, axis] < 0)
    for axis in flips:
        origin = origin + (sides[axis] - 1) * steps[:, axis]
        steps[:, axis] *= -1
    grid = _grid(np.outer(np.arange(depth), (z, 0, 0)), (height, width), (y, x), True, settings)
    return Reslicing(order, flips, grid), grid.affine(steps / (z, y, x), origin)


def _grid(
    offsets: np.ndarray,
    shape: tuple[int, int],
    native: tuple[float, float],
    is_even: bool,
    settings: VolumeSettings | None,
) -> VoxelGrid:
    return plan_grid(
        offsets,
        shape,
        native,
        is_even=is_even,
        size=settings.shape() if settings else None,
        spacing=settings.axis_spacing() if settings else None,
        stretch=settings is not None and settings.aspect == "stretch",
    )


def check_gaps(slices: Geometry, settings: VolumeSettings) -> None:
    """Raises SourceError where a volume would need more invented planes in a row than --max_missing allows."""
    if long := slices.long_gaps(settings.max_missing):
        gaps = slices.gaps[long]
        missing = np.rint(gaps / slices.usual_gaps[long]).max() - 1
        raise SourceError(
            "missing_slices",
            f"Its stack has a gap of {gaps.max():.4g} mm, where {missing:.0f} slices are missing or unreadable. "
            f"Add them, use --unit=slice, or pass --max_missing={missing:.0f} to fill the gap by interpolation.",
        )
