"""The frames of one series as ordered stacks. Geometry comes from positions, never from tilt or gap tags."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.dicom.frames import Frame, Plane

_SAME_POSITION_MM = 0.01
_SAME_PLANE = 1e-3  # in a direction cosine, or in mm of pixel spacing
_PLANES_COMPARED = 64  # the latest ones; in a rotating series, every frame has a new plane


class Geometry(NamedTuple):
    """Where the slices of a stack lie."""

    axes: np.ndarray  # 3 x 3; its columns are the unit normal, the direction down a column and that along a row
    origin: np.ndarray  # the first slice's position
    offsets: np.ndarray  # of each slice from there along those axes, in mm

    @property
    def gaps(self) -> np.ndarray:
        return np.diff(self.offsets[:, 0])

    @property
    def is_even(self) -> bool:
        """Whether each slice is within a tenth of a gap of its even place. Positions are rounded when written."""
        heights = self.offsets[:, 0]
        even, gap = np.linspace(0, heights[-1], len(heights), retstep=True)
        return len(heights) < 3 or bool(np.abs(heights - even).max() <= gap / 10)

    @property
    def tilt(self) -> float:
        """Degrees between the slices' normal and the line that they follow."""
        along, down, across = self.offsets[-1]
        return math.degrees(math.atan2(math.hypot(down, across), along))


def geometry(stack: Sequence[Frame]) -> Geometry | None:
    """None where the headers give no orientation or position."""
    orientation = stack[0].plane.orientation
    if orientation is None or stack[0].position is None:
        return None
    across, down = np.array(orientation, float).reshape(2, 3)
    axes = np.stack([np.cross(across, down), down, across], axis=1)
    axes /= np.linalg.norm(axes, axis=0)
    positions = np.array([frame.position for frame in stack])
    return Geometry(axes, positions[0], np.linalg.solve(axes, (positions - positions[0]).T).T)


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
        format = frame.instance.format
        kind = (format.rows, format.columns, frame.position is None, frame.calibration.is_ct)
        groups[nearest[frame.plane], kind].append(frame)
    return groups.values()


def _alike(one: Plane, other: Plane) -> bool:
    return all(
        a is b or (a is not None and b is not None and math.dist(a, b) <= _SAME_PLANE)
        for a, b in zip(one, other, strict=True)
    )


def _by_phase(frames: list[Frame]) -> list[list[Frame]]:
    found = geometry(frames)
    if found is None:
        return [frames]
    heights = found.offsets[:, 0]
    upward = np.argsort(heights, kind="stable")
    levels = np.empty(len(frames), int)
    levels[upward] = np.cumsum(np.diff(heights[upward], prepend=heights.min()) > _SAME_POSITION_MM)
    phases = _phases(frames, levels.tolist())
    groups = defaultdict(list)
    for index in upward.tolist():
        groups[phases[index]].append(frames[index])
    return [groups[phase] for phase in sorted(groups)]


def _phases(frames: list[Frame], levels: list[int]) -> Sequence[tuple[float, ...]]:
    """A key for each frame, such that no phase visits a level twice.

    Numbers in the header are believed only if they give just as many phases as there must be, since some scanners
    raise the acquisition number with every slice.
    """
    needed = max(Counter(levels).values())
    if needed == 1:
        return [()] * len(frames)
    numbers = [frame.phase for frame in frames]
    each_number = [[phase[at : at + 1] for phase in numbers] for at in range(len(numbers[0]))]
    for keys in (*each_number, numbers, list(_sweeps(levels))):
        if len(set(keys)) == needed and len(set(zip(keys, levels, strict=True))) == len(frames):
            return keys
    visits: Counter[int] = Counter()
    ranks: list[tuple[float, ...]] = [()] * len(frames)
    for index in sorted(range(len(frames)), key=numbers.__getitem__):
        visits[levels[index]] += 1
        ranks[index] = (visits[levels[index]],)
    return ranks


def _sweeps(levels: list[int]) -> Iterator[tuple[float, ...]]:
    """Counts passes over the body: a new one starts when, in instance order, a level comes again."""
    sweep, seen = 0, set[int]()
    for level in levels:
        if level in seen:
            sweep, seen = sweep + 1, set()
        seen.add(level)
        yield (sweep,)
