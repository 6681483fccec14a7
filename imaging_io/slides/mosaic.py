"""Slides whose stored tiles lie on no common grid, as with overlapping frames or several scanned regions."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from imaging_io.slides.canvas import Canvas
from imaging_io.slides.planes import Level, Size
from imaging_io.slides.source import RangeSource, TileSource
from imaging_io.slides.tile_codecs import shrink

_TILE = 512


class Inset(NamedTuple):
    """A stored image, and where its pieces go. A piece is a stored tile, or a part of one."""

    source: RangeSource
    level: int  # of that source
    pieces: np.ndarray  # each one's (x, y, width, height) in the stored image
    corners: np.ndarray  # each one's (x, y) in the mosaic, which may lie between pixels

    @classmethod
    def at(cls, source: RangeSource, level: int, corner: Size) -> "Inset":
        """The whole image, with its top left at this corner."""
        tiles = source.levels[level].tile_boxes()
        return cls(source, level, tiles, tiles[:, :2] + corner)


class _Piece(NamedTuple):
    stored: tuple[int, int]  # the numbers of its inset and its stored tile
    box: list[int]  # within that tile
    corner: tuple[float, float]  # counted from the corner of the mosaic's tile


_Paste = tuple[_Piece, Callable[[int, bool], np.ndarray]]  # with what decodes its tile, given (reduction, rough)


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
        # Of the levels that have been read so far.
        self._under: dict[int, dict[int, list[_Piece]]] = {}
        self._stored: dict[int, np.ndarray] = {}
        self.icc_profile = self._insets[0][0].source.icc_profile

    def _pieces(self, level: int) -> dict[int, list[_Piece]]:
        if level not in self._under:
            self._under[level] = _pieces_under(self.levels[level], self._insets[level])
        return self._under[level]

    def stored(self, level: int) -> np.ndarray:
        if level not in self._stored:
            columns, rows = self.levels[level].grid
            self._stored[level] = np.isin(np.arange(rows * columns), list(self._pieces(level))).reshape(rows, columns)
        return self._stored[level]

    def fetch(self, level: int, tiles: list[int]) -> Iterator[list[_Paste] | None]:
        """A stored tile is read and decoded once, and kept until the last tile that needs it."""
        insets, under = self._insets[level], [self._pieces(level).get(tile, []) for tile in tiles]
        uses = Counter(piece.stored for pieces in under for piece in pieces)
        fetched = [
            iter(inset.source.fetch(inset.level, [stored for owner, stored in uses if owner == number]))
            for number, inset in enumerate(insets)
        ]
        decoders = {}
        for pieces in under:
            pastes: list[_Paste] = []
            for piece in pieces:
                key = number, _ = piece.stored
                if key not in decoders:
                    decode = functools.partial(insets[number].source.decode, insets[number].level)
                    decoders[key] = functools.cache(functools.partial(decode, next(fetched[number])))
                uses[key] -= 1
                pastes.append((piece, decoders[key] if uses[key] else decoders.pop(key)))
            yield pastes or None

    def decode(self, level: int, fetched: Any, reduction: int, rough: bool) -> np.ndarray:
        # The codec may shrink only as far as each piece still starts on a whole pixel. An overview is laxer.
        lengths = [value for piece, _ in fetched for value in (*piece.box, *piece.corner)]
        if rough:
            lengths = [side for inset in self._insets[level] for side in inset.source.levels[inset.level].tile]
        scale = math.gcd(reduction, *(1 if length % 1 else int(length) for length in lengths))
        canvas = Canvas(_TILE // scale)
        for piece, decode in fetched:
            left, top, width, height = (value / scale for value in piece.box)
            x, y = (value / scale for value in piece.corner)
            pixels = decode(scale, rough)[int(top) :, int(left) :, :3][: math.ceil(height), : math.ceil(width)]
            canvas.paste(pixels, *((math.floor(x + 0.5), math.floor(y + 0.5)) if rough else (x, y)))
        return shrink(canvas.pixels(), reduction // scale)


def _pieces_under(level: Level, insets: Iterable[Inset]) -> dict[int, list[_Piece]]:
    """For each tile of the mosaic that has any."""
    under = defaultdict(list)
    for number, inset in enumerate(insets):
        stored = inset.source.levels[inset.level]
        places, within = np.divmod(inset.pieces[:, :2], stored.tile)
        tiles, sizes = places[:, 1] * stored.grid[0] + places[:, 0], inset.pieces[:, 2:]
        first = (inset.corners // _TILE).astype(int).clip(0)
        past = np.minimum(np.ceil((inset.corners + sizes) / _TILE).astype(int), level.grid)
        held = inset.source.stored(inset.level).ravel()[tiles] > 0
        rows = (each[held].tolist() for each in (tiles, np.hstack([within, sizes]), inset.corners, first, past))
        for tile, box, (x, y), (left, top), (right, bottom) in zip(*rows, strict=True):
            for row in range(top, bottom):
                for column in range(left, right):
                    corner = x - column * _TILE, y - row * _TILE
                    under[row * level.grid[0] + column].append(_Piece((number, tile), box, corner))
    return dict(under)
