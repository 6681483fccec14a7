"""The frames of one series as ordered stacks. Geometry comes from positions, never from tilt or gap tags."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from imaging_io.dicom.frames import Frame, Plane
from imaging_io.dicom.passes import split_passes

_ROUNDING_MM = 0.1  # the coarsest that scanners write positions
_WIDEST_STEP_MM = 10  # between the slices of any protocol
_SAME_PLANE = 1e-3  # in a direction cosine, or in mm of pixel spacing
_PLANES_COMPARED = 64  # the latest ones; in a rotating series, every frame has a new plane


class Geometry(NamedTuple):
    """Where the slices of a stack lie."""

    axes: np.ndarray  # 3 x 3; its columns are the unit normal, the direction down a column and that along a row
    origin: np.ndarray  # the first slice's corner
    offsets: np.ndarray  # of each slice from there along those axes, in mm
    rounding: float = 0  # how far the rounding of positions may have moved a slice along the normal, in mm

    @property
    def gaps(self) -> np.ndarray:
        return np.diff(self.offsets[:, 0])

    @property
    def is_even(self) -> bool:
        return len(self.offsets) < 3 or self._fitted(np.arange(len(self.offsets))) is not None

    @property
    def heights(self) -> np.ndarray:
        """Along the normal. Where the slices are evenly spaced but for missing ones, these are their even places."""
        gaps = self.gaps
        usual = gaps[gaps < 1.5 * median_low(gaps)].mean()
        fitted = self._fitted(np.cumsum([0, *np.maximum(np.rint(gaps / usual), 1)]))
        return self.offsets[:, 0] if fitted is None else fitted

    def _fitted(self, places: np.ndarray) -> np.ndarray | None:
        """Heights in proportion to `places`, if each slice is within a tenth of a gap, or rounding, of its own."""
        heights = self.offsets[:, 0]
        gap = heights[-1] / places[-1]
        tolerance = max(gap / 10, min(self.rounding, 0.4 * gap))
        return places * gap if np.abs(heights - places * gap).max() <= tolerance else None

    @property
    def usual_gaps(self) -> np.ndarray:
        """What each gap would be with no slice missing. That goes by the gaps around it, as protocols change step."""
        gaps = self.gaps.tolist()
        sides = ((gaps[max(at - 3, 0) : at], gaps[at + 1 : at + 4]) for at in range(len(gaps)))
        usual = [max(map(median_low, filter(None, both)), default=gaps[0]) for both in sides]
        return np.minimum(usual, gaps)

    def long_gaps(self, most_missing: int) -> list[int]:
        """The slices above which more than this many are missing."""
        if self.is_even:
            return []
        gaps = self.gaps
        # Two equal gaps in a row are a step of their own, however few slices have it.
        repeats = np.isclose(gaps[1:], gaps[:-1], rtol=0.05) & (gaps[1:] <= _WIDEST_STEP_MM)
        is_step = np.append(repeats, False) | np.append(False, repeats)
        return np.flatnonzero((np.rint(gaps / self.usual_gaps) - 1 > most_missing) & ~is_step).tolist()

    @property
    def tilt(self) -> float:
        """Degrees between the slices' normal and the line that they follow."""
        along, down, across = self.offsets[-1]
        return math.degrees(math.atan2(math.hypot(down, across), along))


def slice_axes(orientation: tuple[float, ...]) -> np.ndarray:
    """As Geometry.axes."""
    across, down = np.array(orientation, float).reshape(2, 3)
    axes = np.stack([np.cross(across, down), down, across], axis=1)
    return axes / np.linalg.norm(axes, axis=0)


def geometry(stack: Sequence[Frame]) -> Geometry | None:
    """None where the headers give no orientation or position."""
    orientation = stack[0].plane.orientation
    if orientation is None or stack[0].position is None:
        return None
    axes = slice_axes(orientation)
    corners = np.array([frame.corner for frame in stack])
    offsets = np.linalg.solve(axes, (corners - corners[0]).T).T
    written = np.array([frame.position for frame in stack]) / _ROUNDING_MM
    if np.abs(written - np.rint(written)).max() > 1e-3:
        return Geometry(axes, corners[0], offsets)
    rounding = 1.001 * _ROUNDING_MM * np.abs(axes).sum(axis=0)
    for axis in (1, 2):
        if np.abs(offsets[:, axis]).max() <= rounding[axis]:
            offsets[:, axis] = 0
    return Geometry(axes, corners[0], offsets, rounding[0])


def geometry_warnings(stack: Sequence[Frame]) -> list[str]:
    found, spacing = geometry(stack), stack[0].plane.spacing
    warnings = []
    if spacing is None:
        warnings.append("No pixel spacing")
    elif not math.isclose(*spacing, rel_tol=0.01):
        warnings.append(f"Pixels are not square ({spacing[0]:.3g} x {spacing[1]:.3g} mm)")
    if len(stack) > 1 and found is None:
        warnings.append("No positions, so slices are in instance order")
    if found and found.tilt > 0.5:
        warnings.append(f"Gantry tilt of {found.tilt:.1f} degrees")
    if found and not found.is_even:
        steps = found.gaps / found.gaps.min()
        has_holes = np.allclose(steps, np.rint(steps), atol=0.05) and np.median(steps) < 1.05
        missing = f": {np.rint(steps - 1).sum():.0f} slice(s) seem to be missing" if has_holes else ""
        warnings.append(f"Uneven gaps of {found.gaps.min():.3g} to {found.gaps.max():.3g} mm{missing}")
    return warnings


def stacks(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Frames that share a grid, in order along its normal, with phases apart. Any input order gives one result."""
    return [stack for alike in _by_grid(sorted(frames, key=_acquired)) for stack in _by_phase(alike)]


def _acquired(frame: Frame) -> tuple[float, str, int, str]:
    return frame.instance_number, frame.instance.sop_uid, frame.number, frame.path


def _by_grid(frames: Iterable[Frame]) -> Iterable[list[Frame]]:
    planes: list[Plane] = []
    nearest: dict[Plane, Plane] = {}
    groups = defaultdict(list)
    for frame in frames:
        if frame.plane not in nearest:
            nearest[frame.plane] = next(
                (known for known in planes[:-_PLANES_COMPARED:-1] if _alike(known, frame.plane)), frame.plane
            )
            if nearest[frame.plane] is frame.plane:
                planes.append(frame.plane)
        kind = (frame.shape, frame.position is None, frame.calibration.is_ct)
        groups[nearest[frame.plane], kind].append(frame)
    return groups.values()


def _alike(one: Plane, other: Plane) -> bool:
    return all(
        a is b or (a is not None and b is not None and math.dist(a, b) <= _SAME_PLANE)
        for a, b in zip(one, other, strict=True)
    )


def _by_phase(frames: list[Frame]) -> list[list[Frame]]:
    found = geometry(frames)
    return [frames] if found is None else split_passes(frames, found.offsets[:, 0].tolist())
