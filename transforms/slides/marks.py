"""What the samples of a slide get from its annotations: a mask, or boxes.

A window is a sample's (x, y, width, height) in level-0 pixels.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from imaging_io.annotations.label_image import LabelImage
from imaging_io.annotations.tally import LEFT_OUT
from imaging_io.dataset.manifest import BOX_CLASSES, BOXES, MASK, NO_REGION, REGION, REGION_OVERLAP
from imaging_io.storage import FileInfo
from transforms.core.sample import Array, BoxList
from transforms.kernels.box_search import boxes_on
from transforms.kernels.raster import Rings


class Marked(NamedTuple):
    """What one sample gains, and what it adds to its slide's row of sources.csv."""

    features: Mapping[str, Any]
    arrays: Mapping[str, Array]
    counts: Mapping[str, int]


@dataclass(frozen=True)
class Marks:
    classes: tuple[str, ...] | None  # of each value, from the background's 0; None where values are their own names
    threshold: float  # the least share for `region`

    def within(self, windows: np.ndarray) -> Self:
        """Just what these samples need."""
        return self

    def of(self, windows: np.ndarray, side: int) -> Iterator[Marked]:
        raise NotImplementedError

    def landmarks(self) -> np.ndarray:
        """Places (x, y) that are worth a picture."""
        return np.empty((0, 2))

    def name(self, value: int) -> str:
        return self.classes[value] if self.classes else str(value)

    def _region(self, amounts: Mapping[int, int], whole: int) -> dict[str, Any]:
        best = max(amounts, key=lambda value: (amounts[value], value), default=0)
        share = amounts[best] / whole if best else 0.0
        return {REGION: self.name(best) if share >= self.threshold * (1 - 1e-9) else NO_REGION, REGION_OVERLAP: share}

    def _masked(self, mask: np.ndarray, pixels: Mapping[int, int], **counts: int) -> Marked:
        counts |= {f"pixels_{self.name(value)}": count for value, count in pixels.items()}
        return Marked(self._region(pixels, mask.size), {MASK: Array(mask[..., None], "labels", self.classes)}, counts)


@dataclass(frozen=True)
class AreaMarks(Marks):
    rings: Rings

    def within(self, windows: np.ndarray) -> Self:
        return replace(self, rings=self.rings.near(*_extent(windows)))

    def of(self, windows: np.ndarray, side: int) -> Iterator[Marked]:
        masks = (self.rings.paint(window, side) for window in windows)
        return (self._masked(mask, _pixel_counts(mask)) for mask in masks)

    def landmarks(self) -> np.ndarray:
        return self.rings.points


@dataclass(frozen=True)
class ImageMarks(Marks):
    file: FileInfo
    covers: tuple[int, int, int, int]  # (x, y, width, height) in level-0 pixels
    values: tuple[int, ...]  # the mask's, for each of the image's

    def of(self, windows: np.ndarray, side: int) -> Iterator[Marked]:
        image, table, centres = LabelImage(self.file), np.array(self.values, np.uint8), (np.arange(side) + 0.5) / side
        places = windows[:, :2, None] + windows[:, 2:, None] * centres - np.reshape(self.covers[:2], (2, 1))
        size = np.reshape(image.size, (2, 1))
        nearest = np.floor(places * size / np.reshape(self.covers[2:], (2, 1)) + 1e-7).astype(int).clip(0, size - 1)
        for stored in image.at([(columns, rows) for columns, rows in nearest]):
            pixels = Counter[int]()
            for value, count in _pixel_counts(stored).items():
                pixels[self.values[value]] += count
            unused = {f"{LEFT_OUT}pixels_of_other_classes": pixels.pop(0)} if 0 in pixels else {}
            yield self._masked(cv2.LUT(stored, table) if self.classes else stored, pixels, **unused)


@dataclass(frozen=True)
class BoxMarks(Marks):
    boxes: np.ndarray  # (x0, y0, x1, y1) in level-0 pixels
    values: np.ndarray  # the class of each, from 1

    def within(self, windows: np.ndarray) -> Self:
        low, high = _extent(windows)
        near = ((self.boxes[:, :2] < high) & (self.boxes[:, 2:] >= low)).all(axis=1)
        return replace(self, boxes=self.boxes[near], values=self.values[near])

    def of(self, windows: np.ndarray, side: int) -> Iterator[Marked]:
        for window, chosen in zip(windows, boxes_on(self.boxes, windows), strict=True):
            corners = (self.boxes[chosen].reshape(-1, 2) - window[:2]) * (side / window[2:])
            boxes, values = BoxList.of(corners.clip(0, side), (side, side)), self.values[chosen].tolist()
            features = {BOXES: boxes, BOX_CLASSES: list(map(self.name, values))}
            yield Marked(features | self._region(Counter(values), len(values)), {}, {})

    def landmarks(self) -> np.ndarray:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2


def regions_of(marks: Marks, windows: np.ndarray, pieces: Sequence[np.ndarray], side: int) -> np.ndarray:
    """Each sample's `region`, ahead of decoding."""
    regions = np.empty(len(windows), object)
    for piece in pieces:
        regions[piece] = [one.features[REGION] for one in marks.within(windows[piece]).of(windows[piece], side)]
    return regions


def _extent(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return windows[:, :2].min(axis=0), (windows[:, :2] + windows[:, 2:]).max(axis=0)


def _pixel_counts(mask: np.ndarray) -> dict[int, int]:
    """Of each value but 0. A mask is mostly long runs, and counting those is several times quicker."""
    flat = mask.ravel()
    if (highest := int(flat.max())) == 0 or highest == flat.min():
        return {highest: flat.size} if highest else {}
    ends = np.concatenate([[-1], np.flatnonzero(flat[1:] != flat[:-1]), [flat.size - 1]])
    counts = np.bincount(flat[ends[1:]], ends[1:] - ends[:-1])
    return {value: int(counts[value]) for value in np.flatnonzero(counts).tolist() if value}
