"""The part of a slide's header that some boxes need, small enough to travel with a unit of work.

Reading a remote header again costs many requests in a row. For DICOM with no offset table, it costs the whole file.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from imaging_io.slides.planes import Level, Plane
from imaging_io.slides.source import RangeSource, TileSource, TileTable
from imaging_io.slides.tile_codecs import is_portable
from imaging_io.storage.versions import Versions

_FACTS = ("reader", "mpp", "objective_power", "bounds", "background", "read_profile")


class _Some(NamedTuple):
    """Some rows of a level's TileTable. As steps from one tile to the next, they compress to two bytes each."""

    table: TileTable  # where each offset counts from the end of the tile before
    number_steps: np.ndarray

    @classmethod
    def of(cls, table: TileTable, tiles: np.ndarray) -> Self:
        ranges = table.ranges[tiles].astype(np.int64)
        ranges[1:, :, 0] -= ranges[:-1].sum(axis=2)
        files = None if table.file_numbers is None else table.file_numbers[tiles]
        return cls(replace(table, ranges=np.asfortranarray(ranges), file_numbers=files), np.diff(tiles, prepend=0))

    def spread(self, level: Level) -> TileTable:
        """The level's table, in which the other tiles pass for absent."""
        tiles, own = self.number_steps.cumsum(), self.table
        ranges = np.zeros((math.prod(level.grid), *own.ranges.shape[1:]), np.int64)
        lengths = own.ranges[..., 1]
        ranges[tiles] = np.stack([own.ranges.sum(axis=2).cumsum(axis=0) - lengths, lengths], axis=2)
        if own.file_numbers is None:
            return replace(own, ranges=ranges)
        files = np.zeros(len(ranges), np.int32)
        files[tiles] = own.file_numbers
        return replace(own, ranges=ranges, file_numbers=files)


@dataclass(frozen=True)
class Excerpt:
    facts: dict[str, Any]
    levels: Sequence[Level]
    tiles: Sequence[_Some]  # for each level
    bits: int | None

    @classmethod
    def of(cls, source: TileSource, plane: Plane, boxes: np.ndarray) -> Self | None:
        """For reading these (x, y, width, height) of the plane. None for a format whose tiles are not plain ranges."""
        if not isinstance(source, RangeSource):
            return None
        if not all(is_portable(decoder) for table in source.tables for decoder in table.decoders):
            return None
        needed = _needed_tiles(source, plane, np.asarray(boxes, np.int64).reshape(-1, 4))
        tiles = [_Some.of(table, np.flatnonzero(marks)) for table, marks in zip(source.tables, needed, strict=True)]
        return cls({name: getattr(source, name) for name in _FACTS}, source.levels, tiles, source.bits)


class ExcerptSource(RangeSource):
    """Asked for a tile that the excerpt lacks, it reads the whole header after all."""

    def __init__(self, excerpt: Excerpt, whole: Callable[[], Any], icc: bool) -> None:
        tables = [some.spread(level) for some, level in zip(excerpt.tiles, excerpt.levels, strict=True)]
        super().__init__(excerpt.levels, tables, excerpt.bits)
        vars(self).update(excerpt.facts)
        self.icc_profile = self.read_profile() if icc and self.read_profile else None
        self._held, self._whole = [some.number_steps.cumsum() for some in excerpt.tiles], whole
        self.versions = Versions()

    def fetch(self, level: int, tiles: list[int]) -> Iterable[Any]:
        with self.versions.noting():  # remote tiles are all read before this returns
            if not np.isin(tiles, self._held[level]).all():
                self.tables = self._whole().tables
            return super().fetch(level, tiles)


def _needed_tiles(source: RangeSource, plane: Plane, boxes: np.ndarray) -> list[np.ndarray]:
    """Marks, by level, the tiles under the boxes, and those that Painter would draw an absent one of them from."""
    levels = source.levels
    needed = [np.zeros(level.grid[::-1], bool) for level in levels]
    span = levels[plane.level].span(plane.reduction)
    first, past = boxes[:, :2] // plane.tile, -(-(boxes[:, :2] + boxes[:, 2:]) // plane.tile)
    _mark(needed[plane.level], first * span, past * span)
    for number in range(plane.level, 0, -1):
        level = levels[number]
        absent = level.tile_boxes(np.flatnonzero(needed[number] & (source.stored(number) == 0)))
        for finer in {number - 1, 0}:
            scale = np.divide(level.downsample, levels[finer].downsample) / levels[finer].tile
            # One more tile on each side allows for rounding.
            _mark(
                needed[finer], np.floor(absent[:, :2] * scale) - 1, np.ceil((absent[:, :2] + absent[:, 2:]) * scale) + 1
            )
    return needed


def _mark(marks: np.ndarray, first: np.ndarray, past: np.ndarray) -> None:
    for left, top, right, bottom in np.hstack([first, past]).clip(0).astype(int).tolist():
        marks[top:bottom, left:right] = True
