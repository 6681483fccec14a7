"""A DICOM Segmentation: binary, fractional or a label map (PS3.3 C.8.20), on its images' grid or on one of its own."""

import copy
from collections.abc import Collection, Iterator

import numpy as np

from imaging_io.annotations.classes import Painted
from imaging_io.annotations.drawing import (
    MAX_REGIONS,
    Fit,
    Planes,
    References,
    Regions,
    cropped,
    referenced,
    split_values,
)
from imaging_io.annotations.label_maps import MOST_OUTSIDE, LabelMap
from imaging_io.annotations.seg_frames import SegFrames
from imaging_io.dicom.elements import parse_numbers
from imaging_io.dicom.items import Item, too_many
from imaging_io.nifti.header import MAX_VOXELS, VolumeHeader

_SAME_MM = 0.02  # by which the positions of frames in one plane may differ
_ON_SLICE = 0.2  # of a slice's reach


class Segmentation:
    def __init__(self, top: Item, frames: SegFrames) -> None:
        self._frames, self._numbers, self._whole_step = frames, np.arange(frames.count), 0.0
        each = top.items("PerFrameFunctionalGroupsSequence")
        if len(each) != frames.count:
            raise ValueError(f"It describes {len(each)} of {frames.count} frames")
        kind, characters = top.code("SegmentationType").upper(), top.code("SpecificCharacterSet")
        self._is_map = kind == "LABELMAP"
        self._least = ((top.word("MaximumFractionalValue") or 255) + 1) // 2 if kind == "FRACTIONAL" else 1
        self._background = (top.word("PixelPaddingValue") or 0) if self._is_map else None
        named = {one.word("SegmentNumber") or 0: one for one in top.items("SegmentSequence")}
        self.names = {
            number: one.text("SegmentLabel", characters) or str(number)
            for number, one in named.items()
            if number != self._background
        }
        if 0 in self.names and self._is_map:
            raise ValueError("It is a label map whose background is not 0")
        self._corners = np.array(
            [_group(top, own, "PlanePositionSequence").numbers("ImagePositionPatient", 3) for own in each]
        )
        self._segments = np.array([self._segment(top, own) for own in each])
        if len(self.names) > MAX_REGIONS:
            raise too_many("segments", MAX_REGIONS)
        measures = _group(top, each[0], "PixelMeasuresSequence")
        across, down = np.reshape(_orientation(top, each[0]), (2, 3))
        if not np.allclose([_orientation(top, own) for own in each], [*across, *down], atol=1e-3):
            raise ValueError("Its frames are not parallel")
        self._steps = np.array([down, across]) * np.reshape(measures.numbers("PixelSpacing", 2), (2, 1))
        self._normal = np.cross(across, down)
        if abs(np.linalg.norm(self._normal) - 1) > 0.02 or np.linalg.norm(self._steps, axis=1).min() < 1e-6:
            raise ValueError("Its orientation and pixel spacing describe no grid")
        self._heights = self._corners @ self._normal
        self._spacing, self._thickness = (
            abs((parse_numbers(measures.raw(name)) or [0])[0]) for name in ("SpacingBetweenSlices", "SliceThickness")
        )
        some = each[:: len(each) // 32 + 1]
        images = [image for own in some for image in own.items("DerivationImageSequence", "SourceImageSequence")]
        series = top.items("ReferencedSeriesSequence")
        self._references = referenced(top, series, images, [top.code("FrameOfReferenceUID")])

    def references(self) -> References:
        return self._references

    def excerpt(self, whole: Planes, some: Planes) -> "Segmentation | None":
        """The frames near some slices of a stack: small enough to send, so that they need no header parsed again."""
        if not self._is_parallel(whole):
            return None
        part, step, heights = copy.copy(self), self._step(whole), some.corners @ self._normal
        gaps = np.abs(self._heights - self._heights.clip(heights.min(), heights.max()))
        near = np.flatnonzero(gaps <= max(step, gaps.min()))
        part._corners, part._heights, part._segments = self._corners[near], self._heights[near], self._segments[near]
        part._frames, part._numbers, part._whole_step = self._frames.only(near), near, step
        return part

    def fit(self, planes: Planes, numbers: Collection[int]) -> Fit:
        middle = (np.array(self._frames.shape) - 1) / 2 @ self._steps
        is_parallel, centres = self._is_parallel(planes), self._corners + middle
        # Along each axis of the stack, the frames must reach into it.
        ends = np.concatenate([self._corners, self._corners + 2 * middle])
        pixels, heights = planes.pixels(len(planes.vectors) // 2, ends), ends @ planes.normal
        low, high = planes.vectors[[0, -1], 0] @ planes.normal + (-planes.reach[0, 0], planes.reach[-1, 1])
        reach = self._step(planes) / 2
        if (pixels.max(axis=0) < -1).any() or (pixels.min(axis=0) > planes.shape).any():
            return Fit(0, False)
        if not is_parallel:
            return Fit(float(heights.max() > low and heights.min() < high), False)
        heights = centres @ planes.normal
        inside = float(((heights + reach > low) & (heights - reach < high)).mean())
        own, theirs = (np.sort(np.linalg.norm(steps, axis=1)) for steps in (self._steps, planes.vectors[0, 1:]))
        is_exact = self._lies_on(planes) and reach < 1.5 * planes.reach.max() and np.allclose(own, theirs, 0.01)
        warnings = (f"{1 - inside:.0%} of its frames lie beyond the series",) if inside < 1 - MOST_OUTSIDE else ()
        return Fit(inside, bool(is_exact), {}, warnings, planes.middle_of(centres[self._frames_of(numbers)]))

    def regions(self, planes: Planes, numbers: Collection[int]) -> Iterator[Regions]:
        wanted = self._frames_of(numbers)
        if not self._is_parallel(planes):
            yield from self._across(planes, wanted, numbers)
            return
        reach = (self._whole_step or self._step(planes)) / 2
        for plane, vectors in enumerate(planes.vectors):
            centre = vectors[0] + (np.array(planes.shape) - 1) / 2 @ vectors[1:]
            # The small excess sends a slice that lies between two frames the same way, whatever the rounding.
            offsets = self._heights - centre @ self._normal - 1e-3
            nearest = offsets[np.abs(offsets).argmin()]
            here = wanted[np.abs(offsets[wanted] - nearest) < _SAME_MM] if abs(nearest) <= reach else wanted[:0]
            if len(here) > MAX_REGIONS:
                raise too_many("frames in one plane", MAX_REGIONS)
            regions: Regions = []
            for frame, values in zip(here, self._frames.read(self._numbers[here]), strict=True):
                # As thick as need be, since the slice is known to lie in it.
                block = self._block(self._inside(values)[None], self._corners[frame], 1e6)
                regions += self._found(block.on_planes(planes.vectors[[plane]], planes.shape)[0], frame, numbers)
            yield regions

    def _across(self, planes: Planes, wanted: np.ndarray, numbers: Collection[int]) -> list[Regions]:
        """For frames that cut through the slices: each segment is put together as a volume."""
        regions: list[Regions] = [[] for _ in planes.vectors]
        step = self._step(planes)
        for segment in np.unique(self._segments[wanted]):
            own = wanted[self._segments[wanted] == segment]
            first = own[self._heights[own].argmin()]
            levels = np.rint((self._heights[own] - self._heights[first]) / step).astype(int)
            expected = self._corners[first] + np.outer(levels * step, self._normal)
            if np.abs(self._corners[own] - expected).max() > step / 4:
                raise ValueError("Its frames run across the slices, and lie on no regular grid")
            if (levels.max() + 1.0) * np.prod(self._frames.shape) > MAX_VOXELS:
                raise too_many("voxels in one segment's volume", MAX_VOXELS)
            volume = np.zeros((levels.max() + 1, *self._frames.shape), self._frames.dtype)
            for level, values in zip(levels, self._frames.read(own), strict=True):
                volume[level] = self._inside(values)
            block = self._block(volume, self._corners[first], step)
            for vectors, found in zip(planes.vectors, regions, strict=True):
                found += self._found(block.on_planes(vectors[None], planes.shape)[0], first, numbers)
        return regions

    def _frames_of(self, numbers: Collection[int]) -> np.ndarray:
        return np.flatnonzero(np.isin(self._segments, list(numbers)) | self._is_map)

    def _inside(self, values: np.ndarray) -> np.ndarray:
        return values if self._is_map else values >= self._least

    def _found(self, placed: np.ndarray, frame: int, numbers: Collection[int]) -> list[tuple[int, Painted]]:
        if self._is_map:
            return split_values(placed, numbers)
        painted = cropped(placed.astype(bool, copy=False))
        return [(int(self._segments[frame]), painted)] if painted else []

    def _block(self, values: np.ndarray, corner: np.ndarray, step: float) -> LabelMap:
        affine = np.vstack([np.column_stack([self._normal * step, *self._steps, corner]), (0, 0, 0, 1)])
        return LabelMap("", VolumeHeader(values.shape, tuple(affine.ravel()), True, ""), values, {})

    def _is_parallel(self, planes: Planes) -> bool:
        return bool(np.linalg.norm(np.cross(self._normal, planes.normal)) < 2e-3)

    def _lies_on(self, planes: Planes) -> bool:
        index, distance = planes.locate(self._corners)
        return self._is_parallel(planes) and bool((index >= 0).any() and (distance[index >= 0] < _ON_SLICE).all())

    def _step(self, planes: Planes) -> float:
        """From one frame to the next. Empty ones are omitted, so their positions can only show it to be smaller.

        Slices often overlap, so for frames that lie on them the thickness counts only if they are that far apart.
        """
        gaps = np.diff(np.sort(self._heights))
        least = gaps[gaps > _SAME_MM].min(initial=np.inf)
        is_slab = abs(least - self._thickness) < _SAME_MM or not self._lies_on(planes)
        return float(min(least, self._spacing or is_slab * self._thickness or 2 * planes.reach.min()))

    def _segment(self, top: Item, own: Item) -> int:
        if self._is_map:
            return 0
        number = _group(top, own, "SegmentIdentificationSequence").word("ReferencedSegmentNumber") or 0
        self.names.setdefault(number, str(number))
        return number


def _group(top: Item, own: Item, keyword: str) -> Item:
    """A frame's functional group, or else the one that all share."""
    found = own.items(keyword) or top.items("SharedFunctionalGroupsSequence", keyword)
    if not found:
        raise ValueError(f"A frame has no {keyword}")
    return found[0]


def _orientation(top: Item, own: Item) -> tuple[float, ...]:
    return _group(top, own, "PlaneOrientationSequence").numbers("ImageOrientationPatient", 6)
