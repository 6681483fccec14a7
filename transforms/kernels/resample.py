"""A stack of parallel slices, at any gaps and sheared by any gantry tilt, to a regular, right-angled grid.

The grid keeps the slices' own axes, so each slice is only moved within its plane and scaled, and each output plane
is a weighted sum of a few of them. Triples are (normal, down a column, along a row), in mm.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from transforms.kernels.resize import Pair, Resizing, plan_resizing, resize, resize_labels

_NEGLIGIBLE_SHIFT = 0.1  # pixels; positions are rounded when they are written
_REACH = 2  # slices on each side of a place, on which a cubic curve depends


class VoxelGrid(NamedTuple):
    heights: np.ndarray  # of each input slice
    shifts: np.ndarray  # of each input slice on a canvas that holds them all, in pixels
    canvas: tuple[int, int]
    resizing: Resizing  # from the canvas to an output plane
    depth: int
    spacing: tuple[float, float, float]
    origin: tuple[float, float, float]  # of the first voxel, from the first input slice's first pixel

    @property
    def planes(self) -> np.ndarray:
        return np.arange(self.depth) * self.spacing[0]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.depth, *self.resizing.size

    @property
    def keeps_voxels(self) -> bool:
        """Whether the input lies on this grid already."""
        in_plane = not self.shifts.any() and self.resizing == Resizing((1, 1), self.canvas, self.canvas)
        return in_plane and self.depth == len(self.heights) and np.allclose(self.planes, self.heights)

    def affine(self, axes: np.ndarray, position: np.ndarray) -> np.ndarray:
        """From (plane, row, column, 1) to patient coordinates, given the axes as columns and the first position."""
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = axes * self.spacing, position + axes @ self.origin
        return matrix


def plan_grid(
    offsets: np.ndarray,
    shape: tuple[int, int],
    native: Pair,
    *,
    is_even: bool,
    size: tuple[int, int] | None = None,
    spacing: tuple[float, ...] | None = None,
    stretch: bool = False,
) -> VoxelGrid:
    """The grid that covers slices at these offsets from the first. Its default step is their median gap."""
    heights = np.linspace(0, offsets[-1, 0], len(offsets)) if is_even else offsets[:, 0]
    shifts = offsets[:, 1:] / native
    shifts[:, np.abs(shifts).max(axis=0) < _NEGLIGIBLE_SHIFT] = 0
    corner = shifts.min(axis=0)
    rows, columns = (side + round(float(reach)) for side, reach in zip(shape, np.ptp(shifts, axis=0), strict=True))
    resizing = plan_resizing((rows, columns), native, size, (spacing[1], spacing[2]) if spacing else None, stretch)
    gaps = np.sort(np.diff(heights))
    step = spacing[0] if spacing else float(gaps[(len(gaps) - 1) // 2])
    depth = math.floor(heights[-1] / step + 0.01) + 1
    y, x = ((corner + resizing.origin) * native).tolist()
    return VoxelGrid(
        heights, shifts - corner, (rows, columns), resizing, depth, (step, *resizing.spacing(native)), (0, y, x)
    )


def resample(
    slices: np.ndarray,
    grid: VoxelGrid,
    interpolation: str,
    fill: float,
    dtype: str = "float32",
    overwrite: bool = False,
) -> np.ndarray:
    """(slices, rows, columns) to (depth, height, width). An integer type is rounded. Holds few slices at a time.

    With `overwrite`, the result may take the memory of the slices.
    """

    @functools.lru_cache(maxsize=8)
    def placed(index: int) -> np.ndarray:
        image = _shift(slices[index], grid.shifts[index], grid.canvas, interpolation, fill)
        return resize(image, grid.resizing, interpolation, fill)

    def planes() -> Iterator[tuple[np.ndarray, int]]:
        for first, weights in _weights(grid, interpolation):
            used = np.flatnonzero(np.abs(weights) > 1e-4)
            shares = (weights[used] / weights[used].sum()).astype(np.float32)
            total = shares[0] * placed(first + used[0])
            for index, share in zip(first + used[1:], shares[1:], strict=True):
                total += share * placed(index)
            if np.dtype(dtype).kind == "i":
                np.clip(np.rint(total, out=total), np.iinfo(dtype).min, np.iinfo(dtype).max, out=total)
            yield total, first

    return _stacked(planes(), grid.shape, np.dtype(dtype), slices if overwrite else None)


def resample_labels(slices: np.ndarray, grid: VoxelGrid, overwrite: bool = False) -> np.ndarray:
    """As `resample`, but each voxel takes the label under its centre."""
    nearest = np.searchsorted((grid.heights[1:] + grid.heights[:-1]) / 2, grid.planes)
    planes = (
        (resize_labels(slices[at], grid.resizing, grid.shifts[at]) if slices[at].any() else 0, at) for at in nearest
    )
    return _stacked(planes, grid.shape, slices.dtype, slices if overwrite else None)


def _stacked(
    planes: Iterator[tuple[np.ndarray | int, int]], shape: tuple[int, ...], dtype: np.dtype, slices: np.ndarray | None
) -> np.ndarray:
    """The planes as a volume, written over the `slices` if it fits. Each comes with the first slice still needed."""
    if slices is None or not (slices.flags.carray and slices.dtype == dtype and math.prod(shape) <= slices.size):
        return np.fromiter((plane for plane, _ in planes), (dtype, shape[1:]), shape[0])
    out = slices.reshape(-1)[: math.prod(shape)].reshape(shape)
    waiting, written = deque[np.ndarray | int](), 0
    for plane, needed in itertools.chain(planes, [(0, len(slices))]):
        waiting.append(plane)
        while waiting and written < len(out) and (written + 1) * out[0].size <= needed * slices[0].size:
            out[written], written = waiting.popleft(), written + 1
    return out


def _shift(
    image: np.ndarray, shift: np.ndarray, canvas: tuple[int, int], interpolation: str, fill: float
) -> np.ndarray:
    if image.shape == canvas and not shift.any():
        return image
    from scipy import ndimage

    order = 3 if interpolation == "cubic" else 1
    return ndimage.affine_transform(
        image, np.ones(2), -shift, canvas, np.float32, order=order, mode="grid-constant", cval=fill
    )


def _weights(grid: VoxelGrid, interpolation: str) -> Iterator[tuple[int, np.ndarray]]:
    """For each output plane, the first slice near it, and the share of each from there on, by its true position."""
    # Where a plane is thicker than the gaps, `area` takes the mean over its thickness, so no slice is passed over.
    gap = float(np.quantile(np.diff(grid.heights), 0.25))
    count = math.ceil(grid.spacing[0] / gap - 0.05) if interpolation == "area" else 1
    across = ((np.arange(max(count, 1)) + 0.5) / max(count, 1) - 0.5) * grid.spacing[0]
    for places in np.clip(grid.planes[:, None] + across, 0, grid.heights[-1]):
        low, high = grid.heights.searchsorted(places[[0, -1]]).tolist()
        heights = grid.heights[(first := max(low - _REACH, 0)) : high + _REACH]
        unit = np.eye(len(heights), dtype=np.float32)
        if interpolation == "cubic":
            from scipy.interpolate import CubicHermiteSpline

            yield first, CubicHermiteSpline(heights, unit, np.gradient(unit, heights, axis=0))(places).mean(axis=0)
        else:
            yield first, np.array([np.interp(places, heights, one) for one in unit]).mean(axis=1)
