"""An image that holds a class for each pixel of a slide, such as PANDA's and CAMELYON's pyramidal TIFFs."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from imaging_io import storage
from imaging_io.annotations.masks import MAX_MASK_PIXELS, check_mask_size, read_picture
from imaging_io.errors import blame_source
from imaging_io.storage import FileInfo

LABEL_EXTENSIONS = (".tif", ".tiff", ".png")
_READ_AHEAD_BYTES = 32 * 2**20
_CACHED_PIXELS = 32 * 2**20
_JPEG = (6, 7)  # TIFF's codes of compression


class LabelImage:
    """Only the full resolution is read: the smaller levels of a pyramid may be averages, which are other classes."""

    def __init__(self, file: FileInfo) -> None:
        self.file = file
        with self._blame(), ExitStack() as stack:
            self._page: Any = None
            if file.path.lower().endswith(".png"):
                self._tile = self.size = _whole_png(file).shape[::-1]
                return
            import tifffile

            stream = stack.enter_context(storage.open_read(file.path))
            self._page = page = stack.enter_context(tifffile.TiffFile(stream, name="labels")).pages.first
            self.size = page.imagewidth, page.imagelength
            self._tile = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
            check_mask_size(self._tile[0] * self._tile[1] * max(1, page.samplesperpixel // 4))
            if page.compression in _JPEG:
                raise ValueError("The image is JPEG, which blurs classes into others")
            self._decode = page.decode  # made while the file is open

    def at(self, grids: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
        """For each pair of ascending columns and rows, the values there: uint8 of shape (rows, columns)."""
        with self._blame():
            if self._page is None:
                yield from (_whole_png(self.file)[rows][:, columns] for columns, rows in grids)
                return
            # Most tiles of a mask are alike, so they are known by their bytes.
            decode = functools.lru_cache(max(1, _CACHED_PIXELS // (self._tile[0] * self._tile[1])))(self._decoded)
            pieces = [self._pieces(*grid) for grid in grids]
            numbers = sorted({piece[0] for some in pieces for piece in some})
            is_small = sum(self._page.databytecounts[number] for number in numbers) <= _READ_AHEAD_BYTES
            ahead = dict(zip(numbers, self._read(numbers), strict=True)) if is_small else {}
            for (columns, rows), some in zip(grids, pieces, strict=True):
                values = np.empty((len(rows), len(columns)), np.uint8)
                for number, down, across in some:
                    is_last = not self._page.is_tiled and number == (self.size[1] - 1) // self._tile[1]
                    tile = decode(ahead[number] if is_small else self._read([number])[0], number if is_last else 0)
                    if tile.ndim:
                        tile = tile.take(rows[down] % self._tile[1], 0).take(columns[across] % self._tile[0], 1)
                    values[down, across] = tile
                yield values

    def _pieces(self, columns: np.ndarray, rows: np.ndarray) -> list[tuple[int, slice, slice]]:
        """Each tile that holds some of these pixels, and which."""
        per_row = -(-self.size[0] // self._tile[0])
        runs = itertools.product(_runs(rows // self._tile[1]), _runs(columns // self._tile[0]))
        return [(row * per_row + column, down, across) for (row, down), (column, across) in runs]

    def _read(self, numbers: Sequence[int]) -> list[bytes]:
        ranges = [(self._page.dataoffsets[number], self._page.databytecounts[number]) for number in numbers]
        found = storage.read_ranges(self.file.path, ranges)
        if any(len(data) < length for data, (_, length) in zip(found, ranges, strict=True)):
            raise ValueError("The file is cut short")
        return found

    def _decoded(self, data: bytes, number: int) -> np.ndarray:
        """A single number, for a tile of one class. `number` only tells the decoder the size of a last strip."""
        if not data:
            return np.zeros((), np.uint8)
        values = _classes(self._decode(data, number)[0][0])
        return np.array(values[0, 0]) if values.min() == values.max() else values

    def _blame(self) -> AbstractContextManager[None]:
        return blame_source(
            "bad_annotations",
            f"Save {self.file.path} again with a class from 0 to 255 in its first channel, as a lossless tiled TIFF or "
            f"a PNG of at most {MAX_MASK_PIXELS:,} pixels.",
        )


def _runs(numbers: np.ndarray) -> list[tuple[int, slice]]:
    if numbers[0] == numbers[-1]:
        return [(int(numbers[0]), slice(None))]
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return [(int(numbers[start]), slice(start, end)) for start, end in itertools.pairwise(edges)]


@functools.lru_cache(maxsize=1)  # a slide's units often follow one another
def _whole_png(file: FileInfo) -> np.ndarray:
    with storage.open_read(file.path) as stream:
        pixels, lossy = read_picture(stream, keep_indices=True)
    if lossy:
        raise ValueError("The image is JPEG, which blurs classes into others")
    return _classes(np.atleast_3d(pixels))


def _classes(pixels: np.ndarray) -> np.ndarray:
    """PANDA has the class in the red channel, and nothing in the others. A grey picture has it in all three."""
    first = np.ascontiguousarray(pixels[..., 0])
    if pixels.shape[2] >= 3 and np.count_nonzero(pixels) != np.count_nonzero(first):
        others = pixels[..., 1:3]
        if others.any() and (others != first[..., None]).any():
            raise ValueError("The image holds colours, not the numbers of classes")
    if first.dtype != np.uint8 and (first != first.clip(0, 255).round()).any():
        raise ValueError("The image holds values that are not whole numbers from 0 to 255")
    return first.astype(np.uint8, copy=False)
