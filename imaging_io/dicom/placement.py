"""Where a header puts its frames: in the patient, and in time."""

import functools

import numpy as np

from imaging_io.dicom.elements import Elements, parse_numbers
from imaging_io.dicom.frames import SliceGrid
from imaging_io.volumes.orientation import Turn, standard_turn


def plane_of(elements: Elements, standard: bool) -> tuple[SliceGrid, Turn]:
    """The plane in the standard orientation or as it is stored, and the turn that brings the pixels there."""
    spacing = elements.numbers("PixelSpacing", 2) or elements.numbers("ImagerPixelSpacing", 2)
    return _plane(elements.numbers("ImageOrientationPatient", 6), spacing, standard)


@functools.lru_cache(maxsize=256)
def _plane(
    orientation: tuple[float, ...] | None, spacing: tuple[float, ...] | None, standard: bool
) -> tuple[SliceGrid, Turn]:
    """Values that describe no grid, such as the zeros that some anonymisers leave, count as absent."""
    if orientation:
        directions = np.reshape(orientation, (2, 3))
        if np.abs(directions @ directions.T - np.eye(2)).max() > 0.02:
            orientation = None
    turn = Turn()
    if orientation and standard:
        turn, orientation = standard_turn(orientation)
    if not spacing or not all(1e-6 < side < 1e3 for side in spacing):
        return SliceGrid(orientation, None), turn
    return SliceGrid(orientation, (spacing[1], spacing[0]) if turn.transposed else (spacing[0], spacing[1])), turn


def classic_positions(elements: Elements, count: int, is_ct: bool) -> list[tuple[float, ...] | None]:
    """For a multi-frame image with no functional groups, which gives the position of its first frame only."""
    first, orientation = elements.numbers("ImagePositionPatient", 3), plane_of(elements, False)[0].orientation
    if first is None or orientation is None:
        return [None] * count
    normal = np.cross(orientation[:3], orientation[3:])
    heights = _heights(elements, count, is_ct, float(normal @ first))
    if heights is None:
        return [None] * count
    return [tuple(position) for position in (first + np.outer(heights - heights[0], normal)).tolist()]


def _heights(elements: Elements, count: int, is_ct: bool, first_height: float) -> np.ndarray | None:
    """Of each frame along the normal, from any zero. None for frames that follow one another in time."""
    offsets, locations = (
        parse_numbers(elements.raw(name)) for name in ("GridFrameOffsetVector", "SliceLocationVector")
    )
    if offsets and len(offsets) == count:
        return np.array(offsets)
    if locations and len(locations) == count:
        # Locations may be counted against the normal, which shows in the first one's sign.
        is_reversed = abs(locations[0] + first_height) < 0.1 < abs(first_height)
        return np.array(locations) * (-1 if is_reversed else 1)
    if elements.raw("FrameTime") or elements.raw("FrameTimeVector"):
        return None
    # A cone-beam scanner reconstructs a block of voxels, so its slices touch.
    gap = elements.first_number("SpacingBetweenSlices") or (is_ct and elements.first_number("SliceThickness"))
    return np.arange(count) * gap if gap else None


def phase_of(elements: Elements) -> tuple[float, ...]:
    time = elements.first_number("TemporalPositionIdentifier") or int(elements.text("TemporalPositionIndex") or 0)
    stack, echo, acquisition = map(elements.first_number, ("StackID", "EchoNumbers", "AcquisitionNumber"))
    return time, stack or 0, echo or 0, acquisition or elements.word("FrameAcquisitionNumber") or 0
