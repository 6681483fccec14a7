"""Label maps in NIfTI or NRRD: a class for each voxel, on a grid of their own, placed on a scan by their affine."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from imaging_io.annotations.classes import MAX_MASK_CLASSES
from imaging_io.errors import SourceError
from imaging_io.nifti.header import VolumeHeader
from imaging_io.nifti.plane_copy import read_by_copy
from imaging_io.nifti.reading import read_blocks, read_header, scaled

MOST_OUTSIDE = 0.05  # of a map's labelled voxels, which may lie beyond its scan
_FIT_POINTS = 50_000
_MAX_VALUE = 65_535
_ROUNDING = 0.01  # by which scaling or a float may miss a whole number


class LabelMap(NamedTuple):
    """Planes are given as (count, 3, 3): the centre of each one's first pixel, the step to the next row, and the step
    to the next column, in LPS millimetres. `shape` is their height and width."""

    path: str
    header: VolumeHeader
    values: np.ndarray  # uint8 or uint16, in the file's order
    counts: dict[int, int]  # of the voxels of each value that occurs, but for 0
    labelled: Sequence[int] = ()  # the planes of `values` that have any

    def names(self, known: Mapping[int, str] | None = None, structure: str = "") -> dict[int, str]:
        """Each value's name: the file's own, else the `structure` that the file is named for, else its number.

        Only the value of a binary mask is the structure itself, so that a scan's lacking a value renames no other.
        """
        named = dict(self.header.names) or known or {}
        plain = {255 if self.counts.keys() == {255} else 1: structure}
        return {value: named.get(value) or plain.get(value) or f"{structure} {value}".strip() for value in self.counts}

    def outline(self) -> np.ndarray:
        """The corners of a box that holds all labelled voxels, with one to spare on each side. There must be some."""
        seen = self.values[self.labelled[0] : self.labelled[-1] + 1].max(axis=0)
        drawn = self.labelled, np.flatnonzero(seen.any(axis=1)), np.flatnonzero(seen.any(axis=0))
        box = itertools.product(*((along[0] - 1, along[-1] + 1) for along in drawn), [1])
        return np.array([*box]) @ self.header.matrix[:3].T

    def on_planes(self, planes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """The value of the voxel in which each pixel's centre lies, and 0 beyond the map."""
        placed = np.zeros((len(planes), *shape), self.values.dtype)
        inverse = np.linalg.inv(self.header.matrix)
        for plane, out in zip(planes, placed, strict=True):
            start, down, across = plane @ inverse[:3, :3].T
            # The small excess sends a centre that lies between two voxels the same way, whatever the rounding.
            _sample(self.values, start + inverse[:3, 3] + 0.501, down, across, out)
        return placed

    def share_outside(self, planes: np.ndarray, shape: tuple[int, int]) -> float:
        """Of the labelled voxels, how many lie beyond these parallel planes. With none, 1 if the whole map does."""
        points = np.concatenate(list(self._points())) @ self.header.matrix[:3, :3].T + self.header.matrix[:3, 3]
        normal = np.cross(planes[0, 1], planes[0, 2])
        normal /= np.linalg.norm(normal)
        planes = planes[np.argsort(planes[:, 0] @ normal)]
        heights, at = planes[:, 0] @ normal, points @ normal
        reach = max(np.abs(normal @ self.header.matrix[:3, :3]).max(), *np.diff(heights), 0) * 0.51
        nearest = np.searchsorted((heights[1:] + heights[:-1]) / 2, at)
        pixels = (points - planes[nearest, 0]) @ np.linalg.pinv(planes[0, 1:])
        inside = (np.abs(at - heights[nearest]) <= reach) & ((pixels > -1) & (pixels < shape)).all(axis=1)
        return float(1 - inside.mean() if self.counts else not inside.any())

    def check_fit(self, planes: np.ndarray, shape: tuple[int, int], is_oriented: bool = True) -> None:
        """Raises SourceError where the map is not of the scan that has these planes, and no others."""
        if self.header.is_oriented != is_oriented:
            cause = f"{'the scan' if self.header.is_oriented else 'it'} does not say where it lies in the patient"
        elif (share := self.share_outside(planes, shape)) > MOST_OUTSIDE:
            cause = f"by its affine, {share:.0%} of it lies outside the scan"
        elif (shift := self._shift(planes, shape)) > 0:
            cause = f"it has the scan's size, but its affine puts it {shift:.3g} mm aside"
        else:
            return
        raise SourceError(
            "annotation_misfit",
            f"The label map {self.path} does not fit: {cause}. Check that it is this scan's, and save it with the "
            "scan's position and orientation.",
        )

    def _shift(self, planes: np.ndarray, shape: tuple[int, int]) -> float:
        """How far off a map of the scan's own size lies, if by over a voxel: it was saved without the scan's affine."""
        if sorted(self.values.shape) != sorted((len(planes), *shape)):
            return 0
        own = self.header.matrix[:3] @ (*((side - 1) / 2 for side in self.values.shape), 1)
        centres = (1, (shape[0] - 1) / 2, (shape[1] - 1) / 2) @ planes
        shift = float(np.linalg.norm(own - (centres.min(axis=0) + centres.max(axis=0)) / 2))
        return shift if shift > np.linalg.norm(self.header.matrix[:3, :3], axis=0).max() else 0

    def _points(self) -> Iterator[np.ndarray]:
        """The indexes of an even share of the labelled voxels, or of all voxels if none is labelled."""
        if not self.counts:
            axes = [np.linspace(0, side - 1, min(side, 32)) for side in self.values.shape]
            yield np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
            return
        step = sum(self.counts.values()) // _FIT_POINTS + 1
        for depth in self.labelled:
            rows, columns = np.divmod(np.flatnonzero(self.values[depth] != 0)[::step], self.values.shape[2])
            yield np.column_stack([np.full(len(rows), depth), rows, columns])


def read_label_map(path: str, around: np.ndarray | None = None, copy: str = "") -> LabelMap:
    """Raises SourceError, with the map's path, for a file that is unreadable or holds no classes.

    With points `around`, it is just the file's planes that they span, and its values are not counted.
    One of many such calls may name a path for `read_by_copy`.
    """
    try:
        header = read_header(path)
        span = range(header.shape[0]) if around is None else spanned(header.matrix, header.shape[0], around)
        values, counts = np.zeros((len(span), *header.shape[1:]), np.uint8), np.zeros(_MAX_VALUE + 1, np.int64)
        labelled = []
        blocks = read_by_copy(path, header, span, copy) if copy else read_blocks(path, header, span)
        for planes, stored in blocks if span else ():
            if (block := _whole_numbers(scaled(stored, header))) is None:
                continue  # the zeros are not even touched, so they take no memory
            values = values.astype(np.promote_types(values.dtype, block.dtype), copy=False)
            first = planes.start - span.start
            values[first : first + len(block)] = block
            labelled += (first + np.flatnonzero(block.max(axis=(1, 2)))).tolist()
            if around is None:
                own = np.bincount(block[block != 0]) if block.itemsize > 1 else _histogram(block)
                counts[: len(own)] += own
        found = {int(value): int(counts[value]) for value in np.flatnonzero(counts) if value}
        if len(found) > MAX_MASK_CLASSES:
            raise _no_classes(f"It has {len(found):,} values, and the limit is {MAX_MASK_CLASSES}")
    except SourceError as error:
        raise SourceError("bad_annotations", f"The label map {path} cannot be used. {error.detail}") from error
    affine = header.matrix
    affine[:, 3] += span.start * affine[:, 0]
    header = header._replace(shape=(len(span), *header.shape[1:]), affine=tuple(affine.ravel().tolist()))
    return LabelMap(path, header, values, found, labelled)


def planes_of(affine: Sequence[float] | np.ndarray, count: int) -> np.ndarray:
    """The planes of a volume that has this affine."""
    step, down, across, origin = np.reshape(affine, (4, 4))[:3].T
    return np.array([(origin + at * step, down, across) for at in range(count)])


def spanned(affine: np.ndarray, count: int, points: np.ndarray) -> range:
    """Of a volume's planes, those from the lowest of these points to the highest."""
    inverse = np.linalg.inv(affine)
    depths = points @ inverse[0, :3] + inverse[0, 3]
    return range(max(math.floor(depths.min()), 0), min(math.ceil(depths.max()) + 1, count))


def _whole_numbers(block: np.ndarray) -> np.ndarray | None:
    """In the smallest type that holds them, or None if all are 0."""
    low, high = block.min(), block.max()
    if low == high == 0:
        return None
    if not -_ROUNDING <= low <= high <= _MAX_VALUE:
        raise _no_classes(f"Its values run from {low:g} to {high:g}")
    whole = (np.rint(block) if block.dtype.kind == "f" else block).astype("u1" if high < 255.5 else "u2", copy=False)
    if block.dtype.kind == "f" and np.abs(block - whole).max() > _ROUNDING:
        raise _no_classes("Its values have fractions, as probabilities or interpolated classes have")
    return whole


def _histogram(block: np.ndarray) -> np.ndarray:
    """OpenCV counts faster than NumPy, but in floats, which are exact only up to 2 ** 24."""
    rows = block.reshape(-1, block.shape[-1])
    rows = rows[rows.max(axis=1) > 0]
    parts = np.array_split(rows, rows.size // (1 << 23) + 1)
    return np.sum([cv2.calcHist([part], [0], None, [256], [0, 256]).ravel().astype(np.int64) for part in parts], axis=0)


def _no_classes(cause: str) -> SourceError:
    return SourceError("bad_annotations", f"{cause}. Give each class a whole number from 1 to {_MAX_VALUE:,}.")


def _sample(values: np.ndarray, start: np.ndarray, down: np.ndarray, across: np.ndarray, out: np.ndarray) -> None:
    """Sets each pixel of `out` to the voxel at start + row * down + column * across, rounded down."""
    rows, columns = np.arange(out.shape[0]), np.arange(out.shape[1])
    # A drift of under a thousandth of a voxel over the whole plane is the header's rounding.
    down, across = (np.where(np.abs(step) * max(out.shape) < 1e-3, 0, step) for step in (down, across))
    if np.count_nonzero(down) == np.count_nonzero(across) == 1:  # the plane runs along two of the map's axes
        first, second = int(np.abs(down).argmax()), int(np.abs(across).argmax())
        third = 3 - first - second
        if 0 <= start[third] < values.shape[third]:
            plane = values.transpose(third, first, second)[int(start[third])]
            to_rows, from_rows = _within(start[first] + rows * down[first], plane.shape[0])
            to_columns, from_columns = _within(start[second] + columns * across[second], plane.shape[1])
            out[to_rows, to_columns] = plane[from_rows][:, from_columns]
        return
    indexes = [np.floor(start[axis] + rows[:, None] * down[axis] + columns * across[axis]) for axis in range(3)]
    inside = np.logical_and.reduce([(at >= 0) & (at < side) for at, side in zip(indexes, values.shape, strict=True)])
    out[inside] = values[tuple(at[inside].astype(np.intp) for at in indexes)]


def _within(places: np.ndarray, side: int) -> tuple[slice, slice | np.ndarray]:
    """Which of these evenly spaced places lie in the map, and their indexes: as a slice, if they are adjacent."""
    if not len(inside := np.flatnonzero((places >= 0) & (places < side))):
        return slice(0), slice(0)
    kept, indexes = slice(inside[0], inside[-1] + 1), places[inside].astype(np.intp)
    for step in (1, -1):
        if (np.diff(indexes) == step).all():
            return kept, slice(indexes[0], None if indexes[-1] + step < 0 else indexes[-1] + step, step)
    return kept, indexes
