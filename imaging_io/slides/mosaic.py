"""Slides whose stored tiles lie on no common grid, as with overlapping frames or several scanned regions."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from imaging_io.slides.planes import Level, Size
from imaging_io.slides.source import RangeSource, TileSource
from imaging_io.slides.tile_codecs import shrink

_TILE = 512
_UNSCANNED = (255, 255, 255, 0)


class Inset(NamedTuple):
    """A stored image, and where its tiles go."""

    source: RangeSource
    level: int  # of that source
    boxes: np.ndarray  # each tile's (x, y, width, height) in the mosaic; a width of 0 leaves it out

    @classmethod
    def at(cls, source: RangeSource, level: int, corner: Size) -> "Inset":
        """The whole image, with its top left at this corner."""
        return cls(source, level, source.levels[level].tile_boxes() + np.array([*corner, 0, 0]))


class _Paste(NamedTuple):
    box: list[int]  # counted from the corner of the mosaic's tile
    pixels: Callable[[int, bool], np.ndarray]  # decodes it, given (reduction, rough) as a Decoder is


class MosaicSource(TileSource):
    """Serves tiles of its own, each pasted together from the stored ones under it. Later ones lie on top."""

    reader = "tiff"

    def __init__(self, size: Size, levels: Sequence[tuple[float, Sequence[Inset]]]) -> None:
        """Each level is its downsample and its insets."""
        self.levels = [
            Level((int(size[0] / factor), int(size[1] / factor)), (_TILE, _TILE), (factor, factor))
            for factor, _ in levels
        ]
        self._insets = [insets for _, insets in levels]
        self._under = [_stored_under(level, insets) for level, insets in zip(self.levels, self._insets, strict=True)]
        self._stored = [
            np.isin(np.arange(np.prod(level.grid)), list(under)).reshape(level.grid[::-1])
            for level, under in zip(self.levels, self._under, strict=True)
        ]
        self.icc_profile = self._insets[0][0].source.icc_profile

    def stored(self, level: int) -> np.ndarray:
        return self._stored[level]

    def fetch(self, level: int, tiles: list[int]) -> Iterator[list[_Paste] | None]:
        """A stored tile is read and decoded once, and kept until the last tile that needs it."""
        insets, under = self._insets[level], [self._under[level].get(tile, []) for tile in tiles]
        uses = Counter(itertools.chain.from_iterable(under))
        fetched = [
            iter(inset.source.fetch(inset.level, [stored for owner, stored in uses if owner == number]))
            for number, inset in enumerate(insets)
        ]
        decoders = {}
        for tile, needed in zip(tiles, under, strict=True):
            row, column = divmod(tile, self.levels[level].grid[0])
            pastes = []
            for number, stored in needed:
                inset, key = insets[number], (number, stored)
                if key not in decoders:
                    decoders[key] = functools.cache(
                        functools.partial(inset.source.decode, inset.level, next(fetched[number]))
                    )
                uses[key] -= 1
                box = inset.boxes[stored] - (column * _TILE, row * _TILE, 0, 0)
                pastes.append(_Paste(box.tolist(), decoders[key] if uses[key] else decoders.pop(key)))
            yield pastes or None

    def decode(self, level: int, fetched: Any, reduction: int, rough: bool) -> np.ndarray:
        # The codec may shrink only as far as each stored tile still starts on a whole pixel. An overview is laxer.
        lengths = [value for paste in fetched for value in paste.box]
        if rough:
            lengths = [side for inset in self._insets[level] for side in inset.source.levels[inset.level].tile]
        scale = math.gcd(reduction, *lengths)
        side = _TILE // scale
        canvas = np.empty((side, side, 4), np.uint8)
        canvas[:] = np.tile(np.array(_UNSCANNED, np.uint8), (side, 1))
        for box, pixels in fetched:
            x, y, width, height = (value // scale for value in box)
            left, top = max(x, 0), max(y, 0)
            window = canvas[top : max(y + height, 0), left : max(x + width, 0)]
            window[..., :3] = pixels(scale, rough)[top - y :, left - x :, :3][: len(window), : window.shape[1]]
            window[..., 3] = 255
        return shrink(canvas, reduction // scale)


def _stored_under(level: Level, insets: Iterable[Inset]) -> dict[int, list[tuple[int, int]]]:
    """For each tile of the mosaic, the stored tiles under it, as (number of the inset, number of the tile)."""
    (columns, rows), under = level.grid, defaultdict(list)
    for number, inset in enumerate(insets):
        shown = np.flatnonzero((inset.source.stored(inset.level).ravel() > 0) & (inset.boxes[:, 2] > 0))
        for stored, (x, y, width, height) in zip(shown.tolist(), inset.boxes[shown].tolist(), strict=True):
            for row in range(max(y // _TILE, 0), min((y + height - 1) // _TILE + 1, rows)):
                for column in range(max(x // _TILE, 0), min((x + width - 1) // _TILE + 1, columns)):
                    under[row * columns + column].append((number, stored))
    return dict(under)
