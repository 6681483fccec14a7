"""An open slide, whatever its format."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np

from imaging_io.errors import SourceError, blame_source
from imaging_io.slides.excerpt import Excerpt, ExcerptSource
from imaging_io.slides.icc import to_srgb
from imaging_io.slides.painter import Painter, Patch
from imaging_io.slides.planes import Plane
from imaging_io.slides.source import COPY_AGAIN, TileSource
from imaging_io.storage import FileInfo

REDUCTIONS = (1, 2, 4, 8)
# An overview takes this many stored pixels at a time, which bounds the bytes that it holds.
_BLOCK_PIXELS = 2**25


class Overview(NamedTuple):
    """The whole slide, small. A mask is None where it would mark nothing; marked pixels show the background."""

    pixels: np.ndarray
    downsample: tuple[float, float]
    absent: np.ndarray | None
    damaged: np.ndarray | None


class Slide:
    """Made by `open_slide`. Pairs are (x, y), and `size` and `bounds` are in OpenSlide's level-0 pixels."""

    def __init__(self, source: TileSource, icc: bool, resources: ExitStack) -> None:
        self._source = source
        self._recolour = to_srgb(source.icc_profile) if icc and source.icc_profile else None
        self.reader = source.reader
        self.size = source.levels[0].size
        self.bounds = source.bounds or (0, 0, *self.size)
        self.mpp = source.mpp
        self.objective_power = source.objective_power
        self.background = source.background
        self.icc_applied = self._recolour is not None
        self.planes = tuple(
            level.plane(number, reduction)
            for number, level in enumerate(source.levels)
            for reduction in REDUCTIONS
            if reduction <= min(level.size)
        )
        self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def read(self, plane: Plane, boxes: np.ndarray) -> list[np.ndarray | None]:
        """uint8 RGB pixels for each (x, y, width, height) in plane pixels; None where a box touches a damaged tile.

        Absent tiles, and whatever lies past the edge, show the background.
        """
        return list(self.stream(plane, boxes))

    def stream(self, plane: Plane, boxes: np.ndarray) -> Iterator[np.ndarray | None]:
        """As `read`, but decodes as it goes. Boxes that come row by row need memory for only one row."""
        listed = np.asarray(boxes, np.int64).reshape(-1, 4).tolist()
        with blame_source("unreadable", COPY_AGAIN):
            for patch in Painter(self._source, self._recolour, overview=False).paint(plane, listed):
                yield patch.pixels if patch.damaged is None else None

    def excerpt(self, plane: Plane, boxes: np.ndarray) -> Excerpt | None:
        """What `open_slide` needs to read these boxes without the header; None where the format does not allow it."""
        if self.icc_applied and not self._source.read_profile:  # a profile is too large to travel
            return None
        return Excerpt.of(self._source, plane, boxes)

    def was_read_from(self, files: Sequence[FileInfo]) -> bool:
        """Whether a store's replies have shown every tile so far to be from these files as they were listed."""
        return isinstance(self._source, ExcerptSource) and self._source.versions.are_of(files)

    def overview(self, downsample: float) -> Overview:
        """The slide within a factor of 1.5 of this downsample. Damage to a small level is mended from a finer one."""
        plane = self._cheapest_plane(downsample)
        painter = Painter(self._source, self._recolour, overview=True)
        whole = Patch(np.empty((plane.size[1], plane.size[0], 3), np.uint8))
        with blame_source("unreadable", COPY_AGAIN):
            for x, y, w, h in _blocks(plane):
                whole.paste((slice(y, y + h), slice(x, x + w)), next(painter.paint(plane, [[x, y, w, h]])))
        if whole.damaged is not None and (whole.damaged | (False if whole.absent is None else whole.absent)).all():
            raise SourceError("damaged", f"No part of the image can be decoded: {painter.damage}. {COPY_AGAIN}")
        return Overview(whole.pixels, plane.downsample, whole.absent, whole.damaged)

    def _cheapest_plane(self, downsample: float) -> Plane:
        levels = self._source.levels
        number = max((n for n, level in enumerate(levels) if max(level.downsample) <= 1.5 * downsample), default=0)
        level = levels[number]
        halvings = min(round(math.log2(downsample / max(level.downsample))), int(math.log2(min(level.size))))
        return level.plane(number, 2 ** max(halvings, 0))


def _blocks(plane: Plane) -> Iterator[tuple[int, int, int, int]]:
    """Boxes of whole tiles that cover the plane, as wide as they can be since rows lie together in the file."""
    (width, height), (tile_width, tile_height) = plane.size, plane.tile
    tiles = max(1, _BLOCK_PIXELS // (tile_width * tile_height * plane.reduction**2))
    columns = min(tiles, -(-width // tile_width))
    across, down = columns * tile_width, tiles // columns * tile_height
    for y in range(0, height, down):
        for x in range(0, width, across):
            yield x, y, min(across, width - x), min(down, height - y)
