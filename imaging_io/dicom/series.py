"""The frames of one series as ordered stacks. Geometry comes from positions, never from tilt or gap tags."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from imaging_io.dicom.frames import Frame, SliceGrid
from imaging_io.dicom.passes import split_passes
from imaging_io.volumes.geometry import Geometry
from imaging_io.volumes.orientation import nearest_axes

_ROUNDING_MM = 0.1  # the coarsest that scanners write positions
_SAME_PLANE = 1e-3  # in a direction cosine, or in mm of pixel spacing
_PLANES_COMPARED = 64  # the latest ones; in a rotating series, every frame has a new plane


def slice_axes(orientation: tuple[float, ...]) -> np.ndarray:
    """As Geometry.axes."""
    across, down = np.array(orientation, float).reshape(2, 3)
    axes = np.stack([np.cross(across, down), down, across], axis=1)
    return axes / np.linalg.norm(axes, axis=0)


def plane_name(frame: Frame) -> str:
    """The plane that it lies nearest to; empty where it has no orientation."""
    if frame.plane.orientation is None:
        return ""
    across, down = np.reshape(frame.plane.orientation, (2, 3))
    return ("sagittal", "coronal", "axial")[nearest_axes(np.array([across, down, np.cross(across, down)])).index(2)]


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
    planes: list[SliceGrid] = []
    nearest: dict[SliceGrid, SliceGrid] = {}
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


def _alike(one: SliceGrid, other: SliceGrid) -> bool:
    return all(
        a is b or (a is not None and b is not None and math.dist(a, b) <= _SAME_PLANE)
        for a, b in zip(one, other, strict=True)
    )


def _by_phase(frames: list[Frame]) -> list[list[Frame]]:
    found = geometry(frames)
    return [frames] if found is None else split_passes(frames, found.offsets[:, 0].tolist())
