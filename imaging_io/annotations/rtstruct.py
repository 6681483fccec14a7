"""An RT Structure Set: contours in patient coordinates (PS3.3 C.8.8.6). Points are parsed only for wanted slices."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.annotations.contours import fill_contours, join_contours
from imaging_io.annotations.drawing import MAX_REGIONS, Fit, Planes, References, Regions, referenced
from imaging_io.annotations.tally import LEFT_OUT
from imaging_io.dicom.items import MAX_ITEMS, Item, too_many
from imaging_io.dicom.keywords import TAGS

MAX_POINTS = 20_000_000
_FAR_MM = 1e6
_ON_SLICE = 0.2  # of a slice's reach: a contour that is further from it was drawn on another plane
_NOT_PLANAR = "A contour does not lie in a slice's plane, so it was drawn on another view"


class _Contour(NamedTuple):
    number: int  # of its region
    item: Item
    is_exclusive: bool


class StructureSet:
    def __init__(self, top: Item) -> None:
        self._top, self._contours, self._open = top, list[_Contour](), list[int]()
        if TAGS["ROIContourSequence"] not in top.found:  # even a set with no regions has it
            raise EOFError
        points = 0
        for region in top.items("ROIContourSequence"):
            number = int(region.numbers("ReferencedROINumber")[0])
            for item in region.items("ContourSequence"):
                kind, text = item.code("ContourGeometricType").upper(), item.raw("ContourData")
                points += text.count(b"\\") // 3 + 1
                if text.strip() and (kind.startswith("CLOSED") or (kind != "POINT" and _ends_at_start(text))):
                    self._contours.append(_Contour(number, item, kind.endswith("XOR")))
                else:
                    self._open.append(number)
            if len(self._contours) + len(self._open) > MAX_ITEMS:
                raise too_many("contours", MAX_ITEMS)
            if points > MAX_POINTS:
                raise too_many("points", MAX_POINTS)
        characters = top.code("SpecificCharacterSet")
        named = {
            int(one.numbers("ROINumber")[0]): one.text("ROIName", characters)
            for one in top.items("StructureSetROISequence")
        }
        self.names = {one.number: named.get(one.number) or str(one.number) for one in self._contours}
        if len(self.names) > MAX_REGIONS:
            raise too_many("regions", MAX_REGIONS)
        self._numbers = np.array([one.number for one in self._contours], int)
        self._firsts = _points([b"\\".join(c.item.raw("ContourData", 200).split(b"\\")[:3]) for c in self._contours])[0]

    def references(self) -> References:
        top, frames = self._top, self._top.items("ReferencedFrameOfReferenceSequence")
        series = top.items(
            "ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"
        )
        some = self._contours[:: len(self._contours) // 32 + 1]
        places = [one.code("FrameOfReferenceUID") for one in frames]
        places += [one.code("ReferencedFrameOfReferenceUID") for one in top.items("StructureSetROISequence")]
        return referenced(
            top, series, [image for one in some for image in one.item.items("ContourImageSequence")], places
        )

    def fit(self, planes: Planes, numbers: Collection[int]) -> Fit:
        opened = sum(number in numbers or number not in self.names for number in self._open)
        counts = {f"{LEFT_OUT}points_and_open_contours": opened}
        wanted = np.flatnonzero(np.isin(self._numbers, list(numbers or self.names)))
        if not len(wanted):
            return Fit(1, True, counts)
        index, distance = planes.locate(self._firsts[wanted])
        # A few contours in full show whether they run along the slices, and within the image.
        some = np.flatnonzero(index >= 0)[:: len(wanted) // 16 + 1]
        found = [self._on_slice(planes, index[at], [self._contours[wanted[at]]])[0] for at in some]
        if not any(((points.max(axis=0) > -1) & (points.min(axis=0) < planes.shape)).all() for points in found):
            return Fit(0, False)
        drawn = np.unique(np.column_stack([self._numbers[wanted], index])[index >= 0], axis=0)
        steps = np.diff(drawn[:, 1])[np.diff(drawn[:, 0]) == 0]
        off_slices = int((index < 0).sum())
        counts |= {f"{LEFT_OUT}contours_off_slices": off_slices, "skipped_planes": int((steps - 1).sum())}
        is_sparse = len(steps) > 1 and np.median(steps) > 1
        warnings = [
            "A region has open contours, which enclose nothing" * any(number in numbers for number in self._open),
            f"{off_slices} contour(s) lie on no slice" * bool(off_slices),
            "Contours skip slices, which stay empty" * bool(is_sparse or (steps == 2).any()),
        ]
        is_exact = not is_sparse and (distance[index >= 0] < _ON_SLICE).all()
        return Fit(
            float((index >= 0).mean()),
            bool(is_exact),
            counts,
            tuple(filter(None, warnings)),
            planes.middle_of(self._firsts[wanted]),
            not is_exact,
        )

    def regions(self, planes: Planes, numbers: Collection[int]) -> Iterator[Regions]:
        index, distance = planes.locate(self._firsts)
        index[~np.isin(self._numbers, list(numbers))] = -1
        for plane in range(len(planes.vectors)):
            contours, here = list[_Contour](), np.flatnonzero(index == plane)
            for number in np.unique(self._numbers[here]):
                own = here[self._numbers[here] == number]
                # Where thinner slices were drawn on, only the nearest counts, or one would be a hole in the next.
                heights = self._firsts[own] @ planes.normal
                nearest = np.abs(heights - heights[distance[own].argmin()]) < _ON_SLICE * planes.reach[plane].min()
                contours += [self._contours[at] for at in own[nearest]]
            yield self._filled(planes, plane, contours) if contours else []

    def _filled(self, planes: Planes, plane: int, contours: Sequence[_Contour]) -> Regions:
        filled = zip(contours, fill_contours(*self._on_slice(planes, plane, contours), planes.shape), strict=True)
        regions = []
        for number, group in itertools.groupby(filled, lambda pair: pair[0].number):
            own, shapes = zip(*group, strict=True)
            if painted := join_contours(shapes, own[0].is_exclusive):
                regions.append((number, painted))
        return regions

    def _on_slice(self, planes: Planes, plane: int, contours: Sequence[_Contour]) -> tuple[np.ndarray, list[int]]:
        points, lengths = _points([one.item.raw("ContourData") for one in contours])
        if np.ptp(points @ planes.normal) > 1.01 * planes.reach[plane].sum():
            raise ValueError(_NOT_PLANAR)
        return planes.pixels(plane, points), lengths


def _ends_at_start(text: bytes) -> bool:
    first, last = text.split(b"\\", 3), text.strip(b"\0 \\").rsplit(b"\\", 3)
    return len(first) > 3 and [part.strip() for part in first[:3]] == [part.strip() for part in last[1:]]


def _points(texts: Sequence[bytes]) -> tuple[np.ndarray, list[int]]:
    """The points of some ContourData, and how many each has. Arrow parses numbers several times as fast as NumPy."""
    try:
        cleaned = [text.strip(b"\0 \\").replace(b",", b".").replace(b" ", b"") for text in texts]
        lists = pc.split_pattern(pa.array(cleaned, pa.binary()), b"\\")
        values, lengths = lists.values.cast(pa.float64()).to_numpy(), np.diff(lists.offsets.to_numpy())
        if not (lengths % 3).any() and (np.abs(values) < _FAR_MM).all():
            return values.reshape(-1, 3), (lengths // 3).tolist()
    except pa.ArrowInvalid:
        pass
    raise ValueError("A contour's points are not three numbers each")
