"""Paints the annotations of a stack on some of its slices."""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from imaging_io import storage
from imaging_io.annotations.classes import Painted
from imaging_io.annotations.drawing import Planes, ScanDrawing
from imaging_io.annotations.scan_files import LABEL_MAP, SEG, blaming, open_drawing
from imaging_io.content import Content, changed
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import geometry
from imaging_io.errors import SourceError
from imaging_io.storage import FileInfo
from transforms.core.run import digest
from transforms.dicom.annotations.survey import file_crc
from transforms.dicom.geometry import slice_affine
from transforms.volumes.masks import paint

_LONE_SLICE_MM = 1


class Layer(NamedTuple):
    """One annotation file's part in a mask."""

    file: FileInfo
    kind: str
    crc: int
    structure: str
    values: dict[int, int]  # in the mask, by the file's numbers for its regions
    span: range | None = None  # as its fit has it
    copies: str = ""  # a folder for a label map's planes, where several units will each read a few
    excerpt: ScanDrawing | None = None  # what a unit needs of it, where that saves opening it

    @property
    def identity(self) -> list[int | list[tuple[int, int]]]:
        """All that it adds to a record, wherever the file lies."""
        return [self.file.size, self.crc, sorted(self.values.items())]


class Painting(NamedTuple):
    """What a unit needs to paint its masks."""

    classes: tuple[str, ...]
    layers: Sequence[Layer]
    planes: Planes | None  # the slices of its records; None where nothing is drawn
    levels: Sequence[int]  # their indexes in the stack

    @classmethod
    def of(
        cls, classes: tuple[str, ...], layers: Sequence[Layer], whole: Planes | None, levels: list[int]
    ) -> "Painting":
        if whole is None:
            return cls(classes, layers, None, levels)
        planes = whole.only(levels)
        if len(levels) < len(whole.vectors):  # one of a series' many units, each of which would open every file
            segs = _opened_segs(tuple(layer[:4] for layer in layers if layer.kind == SEG))
            layers = [
                layer._replace(excerpt=segs[layer.file].excerpt(whole, planes)) if layer.file in segs else layer
                for layer in layers
                if layer.span is None or any(level in layer.span for level in levels)
            ]
        return cls(classes, layers, planes, levels)

    def only(self, levels: Collection[int]) -> "Painting":
        kept = [at for at, level in enumerate(self.levels) if level in levels]
        return self._replace(planes=self.planes and self.planes.only(kept), levels=[self.levels[at] for at in kept])


class Masks(NamedTuple):
    values: np.ndarray  # (levels, height, width)
    overlaps: list[int]  # the voxels of each plane that several classes share
    hidden: set[int]  # the values that were painted, and then wholly covered by later classes


def planes_of_stack(stack: Sequence[Frame]) -> Planes | None:
    """None where the headers do not place the slices. A slice does not reach into the place of a missing one."""
    if (found := geometry(stack)) is None or stack[0].plane.spacing is None:
        return None
    vectors = np.reshape([slice_affine(frame) for frame in stack], (-1, 4, 4))[:, :3, [3, 1, 2]].transpose(0, 2, 1)
    halves = (found.usual_gaps if len(stack) > 1 else np.array([_LONE_SLICE_MM])) / 2
    reach = np.column_stack([np.append(halves[0], halves), np.append(halves, halves[-1])])
    return Planes(vectors, stack[0].shape, reach[: len(stack)])


def opened(layer: Layer) -> ScanDrawing:
    """Raises SourceError where the file is no longer the one that was surveyed."""
    now = storage.stat(layer.file.path)
    if not now or not (Content.of(layer.file).is_untouched(now) or file_crc(now.path) == layer.crc):
        raise changed("its content differs" if now else "it is gone")
    if layer.kind == LABEL_MAP:  # it would stay in the cache, as large as a scan
        copy = layer.copies and storage.join(layer.copies, digest(layer.file.path, layer.crc))
        return open_drawing(layer.file, layer.kind, layer.structure, copy)
    return layer.excerpt or _opened(*layer[:4])


@functools.lru_cache(maxsize=1)  # a worker often plans, and then decodes, one series several times in a row
def _opened(file: FileInfo, kind: str, _crc: int, structure: str) -> ScanDrawing:
    return open_drawing(file, kind, structure)


@functools.lru_cache(maxsize=1)
def _opened_segs(keys: tuple[tuple[Any, ...], ...]) -> dict[FileInfo, Any]:
    """Those of one series. One that cannot be opened is left to its units, which account for the error."""
    found = {}
    for file, *rest in keys:
        with suppress(SourceError), blaming(file):
            found[file] = _opened(file, *rest)
    return found


def painted(painting: Painting, shape: tuple[int, ...]) -> Masks:
    masks, drawn, shown = np.zeros((len(painting.levels), *shape), np.uint8), set[int](), set[int]()
    overlaps = []
    layers = [_regions(layer, painting.planes) for layer in painting.layers if painting.planes and layer.values]
    for plane in masks:
        regions = [region for layer in layers for region in next(layer)]
        overlaps.append(paint(plane, regions))
        for value, (top, left, inside) in regions:
            if value not in shown and inside.any():
                is_shown = (plane[top:, left:][: inside.shape[0], : inside.shape[1]] == value).any()
                (shown if is_shown else drawn).add(value)
    return Masks(masks, overlaps, drawn - shown)


def _regions(layer: Layer, planes: Planes) -> Iterator[list[tuple[int, Painted]]]:
    with blaming(layer.file):
        each = iter(opened(layer).regions(planes, layer.values))
    for _ in planes.vectors:
        with blaming(layer.file):
            regions = next(each)
        yield [(layer.values[number], region) for number, region in regions]
