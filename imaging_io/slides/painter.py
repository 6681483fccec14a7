"""Assembles boxes of pixels from stored tiles, decoding each tile once."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import cv2
import numpy as np

from imaging_io.errors import SourceError, is_environment_fault
from imaging_io.slides.planes import MAX_TILE_PIXELS, Plane
from imaging_io.slides.source import TileSource
from imaging_io.slides.tile_codecs import shrink

Window = tuple[slice, slice]
# Where a box and a tile overlap: the box's number, the window within the box, and the same window within the tile.
_Overlap = tuple[int, Window, Window]
_WHOLE = (slice(None), slice(None))


@dataclass(slots=True)
class Patch:
    """RGB pixels, with masks of those that are only fill for an absent or a damaged tile. None marks nothing."""

    pixels: np.ndarray
    absent: np.ndarray | None = None
    damaged: np.ndarray | None = None

    def paste(self, window: Window, other: "Patch", part: Window = _WHOLE) -> None:
        self.pixels[window] = other.pixels[part]
        if other.absent is not None:
            self.absent = self._marked(self.absent, window, other.absent[part])
        if other.damaged is not None:
            self.damaged = self._marked(self.damaged, window, other.damaged[part])

    def _marked(self, mask: np.ndarray | None, window: Window, marks: np.ndarray) -> np.ndarray | None:
        if marks.any():
            mask = np.zeros(self.pixels.shape[:2], bool) if mask is None else mask
            mask[window] = marks
        return mask

    def resized(self, resize: Callable[[np.ndarray], np.ndarray]) -> "Patch":
        """A new pixel is marked as fill if any of the pixels that it averages was."""
        masks = (None if mask is None else resize(mask.astype(np.float32)) > 0 for mask in (self.absent, self.damaged))
        return Patch(resize(self.pixels), *masks)


class Painter:
    """A small level's absent tile is drawn from a finer level. For an `overview`, so is a damaged one."""

    def __init__(self, source: TileSource, recolour: Callable[[np.ndarray], np.ndarray] | None, overview: bool) -> None:
        self._source, self._recolour, self._overview = source, recolour, overview
        self._background = np.array(source.background, np.uint8)
        self.damage = ""  # what the codec said of the last damaged tile

    def paint(self, plane: Plane, boxes: list[list[int]]) -> Iterator[Patch]:
        """The pixels of each (x, y, width, height), as soon as they are whole."""
        touching, tiles_needed = _touching(plane, boxes)
        tiles = zip(touching.values(), self._plane_tiles(plane, list(touching)), strict=True)
        started: dict[int, Patch] = {}
        for number, count in enumerate(tiles_needed):
            for pieces, tile in islice(tiles, count):
                for box, window, part in pieces:
                    if box not in started:
                        started[box] = self._new_patch(plane, *boxes[box])
                    started[box].paste(window, tile, part)
            yield started.pop(number) if number in started else self._new_patch(plane, *boxes[number])

    def _new_patch(self, plane: Plane, x: int, y: int, width: int, height: int) -> Patch:
        is_inside = 0 <= x <= plane.size[0] - width and 0 <= y <= plane.size[1] - height
        return Patch(np.empty((height, width, 3), np.uint8) if is_inside else self._blank(width, height))

    def _plane_tiles(self, plane: Plane, cells: list[tuple[int, int]]) -> Iterator[Patch]:
        """The plane's tiles at each (row, column), decoded as they are asked for."""
        level = self._source.levels[plane.level]
        (columns, rows), (across, down) = level.grid, level.span(plane.reduction)
        # The codec shrinks as far as the seams between tiles stay on whole pixels, and averaging does the rest.
        seams = (side for side, count in zip(level.tile, level.grid, strict=True) if count > 1)
        scale = math.gcd(plane.reduction, 8, *seams)
        scaled = level.plane(plane.level, scale)
        if scale == plane.reduction:  # as it nearly always is
            stored = self._source.fetch(plane.level, [row * columns + column for row, column in cells])
            yield from (self._stored_tile(scaled, *cell, data) for cell, data in zip(cells, stored, strict=True))
            return
        groups = [
            [
                (row, column)
                for row in range(top * down, min(top * down + down, rows))
                for column in range(left * across, min(left * across + across, columns))
            ]
            for top, left in cells
        ]
        numbers = [row * columns + column for group in groups for row, column in group]
        fetched = iter(self._source.fetch(plane.level, numbers))
        for group in groups:
            tiles = [self._stored_tile(scaled, row, column, next(fetched)) for row, column in group]
            joined = _join(tiles, group[-1][1] - group[0][1] + 1)
            yield joined.resized(lambda pixels: shrink(pixels, plane.reduction // scale))

    def _stored_tile(self, plane: Plane, row: int, column: int, fetched: Any) -> Patch:
        """One stored tile, cropped to the plane."""
        x, y = column * plane.tile[0], row * plane.tile[1]
        width, height = min(plane.tile[0], plane.size[0] - x), min(plane.tile[1], plane.size[1] - y)
        if fetched is not None:
            try:
                pixels = self._source.decode(plane.level, fetched, plane.reduction, self._overview)
                pixels = pixels[:height, :width]
                if pixels.shape[:2] != (height, width) or pixels.dtype != np.uint8:
                    raise ValueError("A tile holds other pixels than the header says")
                return self._as_rgb(pixels)
            except Exception as error:
                if isinstance(error, SourceError) or is_environment_fault(error):
                    raise
                self.damage = str(error).rstrip(".") or type(error).__name__
        box = (x, y, width, height)
        redraw = self._overview if fetched is not None else self._scanned(plane, box)
        if redraw and plane.level and width and height and (patch := self._from_finer_level(plane, box)):
            return patch
        blank, everywhere = self._blank(width, height), np.broadcast_to(True, (height, width))
        return Patch(blank, absent=everywhere) if fetched is None else Patch(blank, damaged=everywhere)

    def _as_rgb(self, pixels: np.ndarray) -> Patch:
        if pixels.shape[2] == 3 and not self._recolour:
            return Patch(pixels)
        if not pixels.size:
            return Patch(np.empty((*pixels.shape[:2], 3), np.uint8))
        alpha = None
        if pixels.shape[2] == 4:
            alpha = cv2.extractChannel(pixels, 3)
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
        elif pixels.shape[2] != 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        if self._recolour:
            pixels = self._recolour(pixels)
        if alpha is None or alpha.min() == 255:
            return Patch(pixels)
        shown = cv2.copyTo(pixels, alpha, self._blank(*alpha.shape[::-1]))
        if (rim := cv2.inRange(alpha, 1, 254) > 0).any():
            opacity = alpha[rim, None] / np.float32(255)
            shown[rim] = np.rint(pixels[rim] * opacity + self._background * (1 - opacity))
        return Patch(shown, absent=alpha < 128)

    def _blank(self, width: int, height: int) -> np.ndarray:
        blank = np.empty((height, width, 3), np.uint8)
        blank[:] = np.tile(self._background, (width, 1))  # row by row is many times faster than pixel by pixel
        return blank

    def _scanned(self, plane: Plane, box: tuple[int, int, int, int]) -> bool:
        """Whether level 0 holds a tile there. Aperio's scanners now and then lose a tile of one level alone."""
        x, y, w, h = box
        across, down = (d / side for d, side in zip(plane.downsample, self._source.levels[0].tile, strict=True))
        rows, columns = (
            slice(int(y * down), math.ceil((y + h) * down)),
            slice(int(x * across), math.ceil((x + w) * across)),
        )
        return bool(self._source.stored(0)[rows, columns].any())

    def _from_finer_level(self, plane: Plane, box: tuple[int, int, int, int]) -> Patch | None:
        level = self._source.levels[plane.level - 1]
        reduction = 2 ** max(0, int(math.log2(plane.downsample[0] / level.downsample[0])))
        finer = level.plane(plane.level - 1, reduction)
        across, down = (mine / theirs for mine, theirs in zip(plane.downsample, finer.downsample, strict=True))
        x, y, w, h = (round(value * ratio) for value, ratio in zip(box, (across, down) * 2, strict=True))
        if w * h * reduction**2 > 4 * MAX_TILE_PIXELS:
            return None
        [patch] = self.paint(finer, [[x, y, max(w, 1), max(h, 1)]])
        return patch.resized(lambda pixels: cv2.resize(pixels, box[2:], interpolation=cv2.INTER_AREA))


def _touching(plane: Plane, boxes: list[list[int]]) -> tuple[dict[tuple[int, int], list[_Overlap]], list[int]]:
    """The overlaps of each tile (row, column), in order of first use; and how many new tiles each box needs."""
    (width, height), (tile_width, tile_height) = plane.size, plane.tile
    touching, added = defaultdict[tuple[int, int], list[_Overlap]](list), []
    cuts = functools.cache(_cuts)  # boxes share their rows and columns
    for number, (x, y, w, h) in enumerate(boxes):
        before, columns = len(touching), cuts(x, w, tile_width, width)
        for row, rows_in_box, rows_in_tile in cuts(y, h, tile_height, height):
            for column, in_box, in_tile in columns:
                touching[row, column].append((number, (rows_in_box, in_box), (rows_in_tile, in_tile)))
        added.append(len(touching) - before)
    return touching, added


def _cuts(origin: int, extent: int, side: int, edge: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each tile under a box, with their overlap as a slice of the box and a slice of the tile."""
    cuts, start, stop = [], max(origin, 0), min(origin + extent, edge)
    while start < stop:
        number, within = divmod(start, side)
        length = min(side - within, stop - start)
        cuts.append((number, slice(start - origin, start - origin + length), slice(within, within + length)))
        start += length
    return cuts


def _join(tiles: list[Patch], columns: int) -> Patch:
    if len(tiles) == 1:
        return tiles[0]
    height, width = tiles[0].pixels.shape[:2]
    rows, last = len(tiles) // columns, tiles[-1].pixels.shape
    joined = Patch(np.empty(((rows - 1) * height + last[0], (columns - 1) * width + last[1], 3), np.uint8))
    for number, tile in enumerate(tiles):
        y, x = number // columns * height, number % columns * width
        joined.paste((slice(y, y + height), slice(x, x + width)), tile)
    return joined
