"""The geometry of a slide's grid of tiles and samples. Pairs are (x, y).

Three planes of coordinates meet here: output pixels, pixels of the plane that is read, and level-0 pixels.
Tiles are numbered row by row, and so are the samples within a tile. A cell is a sample's number in the whole grid.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

# A band of fewer rows than this decodes too many stored tiles twice, at its edges, so it is cut into blocks instead.
_MIN_BAND_ROWS = 4
_BLOCK_SIDE = 15  # after which the grid meets the edges of Aperio's 240 px tiles again, so a cut there is free


@dataclass(frozen=True)
class Grid:
    origin: tuple[int, int]  # in plane pixels
    extent: tuple[int, int]  # in plane pixels
    downsample: tuple[float, float]  # level-0 pixels for each plane pixel
    scale: tuple[float, float]  # plane pixels for each output pixel
    tile_size: int
    sample_size: int
    overlap: int

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The columns and rows of whole tiles."""
        spare = np.divide(self.extent, self.scale) - self.tile_size + 1e-6
        columns, rows = np.maximum(spare // (self.tile_size - self.overlap) + 1, 0).astype(int).tolist()
        return columns, rows

    @property
    def samples_per_tile(self) -> int:
        return (self.tile_size // self.sample_size) ** 2

    @property
    def tile_box_size(self) -> tuple[int, int]:
        """The plane pixels that are read for one tile."""
        width, height = np.ceil(np.multiply(self.scale, self.tile_size) - 1e-6).astype(int).tolist()
        return width, height

    def cells(self, tiles: np.ndarray) -> np.ndarray:
        return (tiles[:, None] * self.samples_per_tile + np.arange(self.samples_per_tile)).ravel()

    def tile_boxes(self, tiles: np.ndarray) -> np.ndarray:
        """(x, y, width, height) in plane pixels. Each corner is rounded on its own, so nothing drifts."""
        rows, columns = np.divmod(tiles, max(self.shape[0], 1))
        corners = self._tile_corners(np.stack([columns, rows], axis=1))
        return np.hstack([corners, np.broadcast_to(self.tile_box_size, corners.shape)])

    def sliding(self) -> "Grid":
        """The grid that has a tile at every output pixel, or at every second where those are finer than the plane's."""
        return replace(self, overlap=self.tile_size - math.ceil(1 / min(*self.scale, 1)))

    def centred_on(self, points: np.ndarray) -> np.ndarray:
        """The tile whose centre is nearest to each (x, y) in level-0 pixels."""
        corners = (points / self.downsample - self.origin) / self.scale - self.tile_size / 2
        positions = np.rint(corners / (self.tile_size - self.overlap)).astype(np.int64)
        columns, rows = positions.clip(0, np.subtract(self.shape, 1)).T
        return rows * self.shape[0] + columns

    def offsets(self, cells: np.ndarray) -> np.ndarray:
        """Where each sample starts within its tile, in output pixels."""
        rows, columns = np.divmod(cells % self.samples_per_tile, self.tile_size // self.sample_size)
        return np.stack([columns, rows], axis=1) * self.sample_size

    def level0_boxes(self, cells: np.ndarray) -> np.ndarray:
        """Each sample's (x, y, width, height) in level-0 pixels, as floats."""
        corners = self.tile_boxes(cells // self.samples_per_tile)[:, :2] + self.offsets(cells) * np.array(self.scale)
        size = np.broadcast_to(np.multiply(self.scale, self.sample_size), corners.shape)
        return np.hstack([corners, size]) * np.tile(self.downsample, 2)

    def tile_shares(self, mask: np.ndarray, mask_downsample: tuple[float, float]) -> np.ndarray:
        """For each tile, the share that a mask of the whole slide covers. Mask pixels that it cuts count in part."""
        sums = cv2.integral(mask.view(np.uint8))
        for axis, along in ((1, 0), (0, 1)):  # rows first, which is the cheaper way through memory
            to_mask = self.downsample[axis] / mask_downsample[axis]
            starts = self._tile_corners(np.arange(self.shape[axis])[:, None])[:, axis] * to_mask
            length = self.tile_size * self.scale[axis] * to_mask
            # A mask's size is rounded down, so the last tiles may reach a little past it.
            starts, ends = np.clip([starts, starts + length], 0, sums.shape[along] - 1)
            widths = np.expand_dims(np.maximum(ends - starts, 1e-9), 1 - along)
            sums = (_interpolate(sums, ends, along) - _interpolate(sums, starts, along)) / widths
        return sums.round(6).clip(0, 1).ravel()

    def to_output(self, pixels: np.ndarray) -> np.ndarray:
        """One tile as read, at the output's resolution."""
        if self.scale == (1, 1):
            return pixels
        if max(self.scale) < 1:
            method = cv2.INTER_CUBIC  # a linear enlargement would look blurred beside slides that are read as stored
        else:
            # Planes come in powers of two, so the ratio is under 2, unless the target is far coarser than any of them.
            method = cv2.INTER_LINEAR if max(self.scale) < 1.5 else cv2.INTER_AREA
        resized = cv2.resize(pixels, None, fx=1 / self.scale[0], fy=1 / self.scale[1], interpolation=method)
        return resized[: self.tile_size, : self.tile_size]

    def spread(self, cells: np.ndarray, count: int) -> np.ndarray:
        """The sorted positions in `cells` of at most `count` samples that lie evenly over all of them."""
        if len(cells) <= count:
            return np.arange(len(cells))
        boxes = self.level0_boxes(cells)
        x, y = np.rint(boxes[:, :2] / boxes[:, 2:] * self.tile_size / (self.tile_size - self.overlap)).astype(int).T
        # Even steps along a Z-order curve; along rows they could all fall in one column.
        curve = sum((x >> bit & 1) << 2 * bit | (y >> bit & 1) << 2 * bit + 1 for bit in range(24))
        steps = (2 * np.arange(count) + 1) * len(cells) // (2 * count)
        return np.sort(np.argsort(curve, kind="stable")[steps])

    def cut(
        self, cells: np.ndarray, max_tiles: int, prefer_bands: bool = False, thinnest_band: int = _MIN_BAND_ROWS
    ) -> list[np.ndarray]:
        """Cuts sorted cells into compact pieces of at most `max_tiles` whole tiles. Returns positions in `cells`.

        Blocks decode the fewest stored tiles twice. Full-width bands take the fewest reads, since rows lie together.
        """
        tiles, tile_of_cell = np.unique(cells // self.samples_per_tile, return_inverse=True)
        rows, columns = np.divmod(tiles, max(self.shape[0], 1))
        piece_of_tile, pieces, start = np.empty(len(tiles), int), 0, 0
        height = min(_BLOCK_SIDE, math.isqrt(max_tiles))
        step = 1 if prefer_bands else height  # pieces end at multiples of this many rows
        while start < len(tiles):
            end = len(tiles)
            if start + max_tiles < end:
                last = rows[start + max_tiles] // step * step
                is_thin = last - rows[start] < (thinnest_band if prefer_bands else 1)
                end = int(np.searchsorted(rows, (rows[start] + height) // step * step if is_thin else last))
            block_of_square = _packed(np.bincount(squares := columns[start:end] // height), max_tiles)
            piece_of_tile[start:end] = pieces + block_of_square[squares]
            pieces, start = pieces + int(block_of_square[-1]) + 1, end
        piece_of_cell = piece_of_tile[tile_of_cell]
        return np.split(np.argsort(piece_of_cell, kind="stable"), np.bincount(piece_of_cell).cumsum())[:-1]

    def cut_scattered(self, tiles: np.ndarray, max_tiles: int) -> list[np.ndarray]:
        """As `cut`, for sorted tiles that share no rows: pieces follow bands of the slide, from left to right."""
        x, y, _, height = self.tile_boxes(tiles).T
        side = np.clip(
            np.sqrt(np.ptp(x) * float(np.ptp(y)) * max_tiles / len(tiles)), height[0], _BLOCK_SIDE * height[0]
        )
        order = np.lexsort((x, y // side))
        return [np.sort(order[start : start + max_tiles]) for start in range(0, len(tiles), max_tiles)]

    def _tile_corners(self, positions: np.ndarray) -> np.ndarray:
        steps = np.multiply(self.scale, self.tile_size - self.overlap)
        # Never past the far edge, where rounding could put the last tile.
        last = np.subtract(self.extent, self.tile_box_size)
        return self.origin + np.minimum(np.rint(positions * steps).astype(np.int64), last)


def _packed(sizes: np.ndarray, limit: int) -> np.ndarray:
    """Each item's bin, where bins take the items in order for as long as they have room."""
    bins, number, used = [], 0, 0
    for size in sizes.tolist():
        number, used = (number, used + size) if used + size <= limit else (number + 1, size)
        bins.append(number)
    return np.array(bins)


def _interpolate(values: np.ndarray, at: np.ndarray, axis: int) -> np.ndarray:
    below = np.minimum(at.astype(int), values.shape[axis] - 2)
    low, high = values.take(below, axis), values.take(below + 1, axis)
    return low + (high - low) * np.expand_dims(at - below, 1 - axis)


def box_shares(mask: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The share of each (x, y, width, height) that a mask covers, by the whole pixels of it that the box touches."""
    sums, size = cv2.integral(mask.view(np.uint8)), np.array(mask.shape[::-1])
    left, top = np.floor(boxes[:, :2]).astype(int).clip(0, size - 1).T
    right, bottom = np.ceil(boxes[:, :2] + boxes[:, 2:]).astype(int).clip(1, size).T
    covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return covered / ((right - left) * (bottom - top))
