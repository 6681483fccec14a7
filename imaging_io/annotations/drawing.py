"""What any annotation of a scan can say, whatever its format."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from imaging_io.annotations.classes import Painted
from imaging_io.dicom.items import Item
from imaging_io.volumes.geometry import plane_corners

MAX_REGIONS = 1000  # of one file, and frames of one plane: each may take a whole slice's memory
Regions = list[tuple[int, Painted]]  # of one plane, each with the file's number for it


@dataclass(frozen=True)
class Planes:
    """Parallel slices, in order along their normal."""

    vectors: np.ndarray  # (count, 3, 3): each one's first pixel, and its steps to the next row and column, in LPS mm
    shape: tuple[int, int]
    reach: np.ndarray  # (count, 2): how far each one's voxels reach below and above it, in mm

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.vectors[0, 2], self.vectors[0, 1])
        return normal / np.linalg.norm(normal)

    @property
    def corners(self) -> np.ndarray:
        return plane_corners(self.vectors, self.shape)

    def between(self, points: np.ndarray) -> range:
        """The slices from the lowest of these points to the highest, and one more at each end."""
        at = points @ self.normal
        first, end = np.searchsorted(self.vectors[:, 0] @ self.normal, (at.min(), at.max())).tolist()
        return range(max(first - 1, 0), end + 1)

    def only(self, indexes: list[int]) -> "Planes":
        return Planes(self.vectors[indexes], self.shape, self.reach[indexes])

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slice that each point lies in, or -1; and its distance from that slice as a share of the reach."""
        heights = self.vectors[:, 0] @ self.normal
        at = points @ self.normal + 1e-3  # so that rounding does not decide where a point between two slices goes
        index = (np.searchsorted(heights - self.reach[:, 0], at, "right") - 1).clip(0)
        offset = at - heights[index]
        share = np.abs(offset) / self.reach[index, (offset > 0).astype(int)]
        return np.where(share <= 1, index, -1), share

    def middle_of(self, points: np.ndarray) -> int | None:
        """The slice of the middle one among the points that lie in any."""
        index = np.sort(self.locate(points)[0])
        return int(index[index >= 0][(index >= 0).sum() // 2]) if (index >= 0).any() else None

    def pixels(self, index: int, points: np.ndarray) -> np.ndarray:
        """Each point's row and column in that slice, with the centre of the first pixel at 0."""
        return (points - self.vectors[index, 0]) @ np.linalg.pinv(self.vectors[index, 1:])


class Fit(NamedTuple):
    """How an annotation lies on a stack."""

    inside: float  # the share of it that lies on the slices
    is_exact: bool  # it seems to be drawn on these very slices
    counts: Mapping[str, int] = {}  # for sources.csv
    warnings: tuple[str, ...] = ()
    middle: int | None = None  # a slice amid what is drawn
    needs_reference: bool = False  # only the slices that it names can take it: on others it would leave gaps
    span: range | None = None  # nothing is drawn on the slices beyond these


class References(NamedTuple):
    """What a DICOM annotation says that it was drawn on."""

    patient: str = ""
    study: str = ""
    series: frozenset[str] = frozenset()
    images: frozenset[str] = frozenset()  # some of them
    frames_of_reference: frozenset[str] = frozenset()


class ScanDrawing(Protocol):
    @property
    def names(self) -> dict[int, str]:
        """Of its regions, by the file's numbers for them."""

    def references(self) -> References: ...

    def fit(self, planes: Planes, numbers: Collection[int]) -> Fit:
        """Of these regions on a whole stack."""

    def regions(self, planes: Planes, numbers: Collection[int]) -> Iterable[Regions]:
        """These regions on each of some slices."""


def referenced(top: Item, series: Iterable[Item], images: Iterable[Item], places: Iterable[str]) -> References:
    return References(
        top.text("PatientID", top.code("SpecificCharacterSet")),
        top.code("StudyInstanceUID"),
        frozenset(one.code("SeriesInstanceUID") for one in series) - {""},
        frozenset(one.code("ReferencedSOPInstanceUID") for one in images) - {""},
        frozenset(places) - {""},
    )


def cropped(inside: np.ndarray) -> Painted | None:
    """A boolean plane without its empty margins. None if that is all."""
    left, top, width, height = cv2.boundingRect(inside.view(np.uint8))
    return Painted(top, left, inside[top : top + height, left : left + width].copy()) if width else None


def split_values(plane: np.ndarray, numbers: Collection[int]) -> Regions:
    """The regions of a plane that has a number in each pixel."""
    if (drawn := cropped(plane != 0)) is None:
        return []
    top, left, inside = drawn
    plane = plane[top : top + inside.shape[0], left : left + inside.shape[1]]
    flat = plane.ravel()
    present = np.unique(np.append(flat[:-1][flat[1:] != flat[:-1]], flat[-1])).tolist()
    found = ((number, cropped(plane == number)) for number in present if number in numbers)
    return [(number, Painted(top + one.top, left + one.left, one.inside)) for number, one in found if one]
