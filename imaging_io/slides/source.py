"""What a format must provide: its facts, and its tiles one at a time."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from imaging_io import storage
from imaging_io.slides.planes import Level
from imaging_io.slides.tile_codecs import Decoder, shrink, to_8_bits

COPY_AGAIN = "Copy or export the slide again."
CONVERT = "Export the slide as OME-TIFF, SVS or DICOM."
_LOCAL_RUN = 64  # tiles


class TileSource(ABC):
    """One slide's header. Threads share it and it is cached, so it must not keep a file open."""

    reader: str
    levels: Sequence[Level]
    mpp: tuple[float, float] | None = None
    objective_power: float | None = None
    bounds: tuple[int, int, int, int] | None = None
    background: tuple[int, int, int] = (255, 255, 255)
    icc_profile: bytes | None = None
    read_profile: Callable[[], bytes | None] | None = None  # gives it again, at less cost than the whole header

    @abstractmethod
    def fetch(self, level: int, tiles: list[int]) -> Iterable[Any]:
        """What `decode` needs for each of these tiles; None for one that the file leaves out."""

    @abstractmethod
    def decode(self, level: int, fetched: Any, reduction: int, rough: bool) -> np.ndarray:
        """A tile's uint8 pixels, as a Decoder lays them out. Raises if the tile is damaged."""

    def stored(self, level: int) -> np.ndarray:
        """Which tiles the file holds, by row and column."""
        return np.broadcast_to(True, self.levels[level].grid[::-1])


@dataclass(frozen=True)
class TileTable:
    """Where one level's tiles lie. A tile has several parts if its channels, or bands of its rows, lie apart."""

    paths: Sequence[str]
    ranges: np.ndarray  # (tiles, parts, 2) of offset and length; a length of 0 is an absent tile
    decoders: Sequence[Decoder]  # one for each part, or one for all the parts end to end
    file_numbers: np.ndarray | None = None  # which of the paths holds each tile, if there are several


class RangeSource(TileSource):
    """Reads tiles without OpenSlide: each is a range of bytes in the file, and a codec."""

    def __init__(self, levels: Sequence[Level], tables: Sequence[TileTable], bits: int | None = None) -> None:
        """`bits` is how many bits of a 16-bit sample are used."""
        self.levels, self.tables, self.bits = levels, tables, bits

    def fetch(self, level: int, tiles: list[int]) -> Iterable[Any]:
        # An object store wants few, long requests. From a disk, a short run is still in the CPU's cache when decoded.
        if storage.is_remote(self.tables[level].paths[0]):
            return self._read(level, tiles)
        runs = (tiles[start : start + _LOCAL_RUN] for start in range(0, len(tiles), _LOCAL_RUN))
        return (tile for run in runs for tile in self._read(level, run))

    def _read(self, level: int, tiles: list[int]) -> list[Any]:
        table = self.tables[level]
        # No codec needs this much, so a corrupt length cannot fill the memory.
        most = 16 * math.prod(self.levels[level].tile) + 2**24
        files = np.zeros(len(tiles), int) if table.file_numbers is None else table.file_numbers[tiles]
        listed = list(zip(files.tolist(), table.ranges[tiles].tolist(), strict=True))
        wanted: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for file, parts in listed:
            wanted[file] += [(at, n) for at, n in parts if 0 < n <= most]
        data = {file: iter(storage.read_ranges(table.paths[file], ranges)) for file, ranges in wanted.items() if ranges}
        return [
            [(next(data[file]) if 0 < n <= most else b"", n) for _, n in parts] if any(n for _, n in parts) else None
            for file, parts in listed
        ]

    def decode(self, level: int, fetched: Any, reduction: int, rough: bool) -> np.ndarray:
        if self.bits:
            return shrink(to_8_bits(self._samples(level, fetched, 1, False), self.bits), reduction)
        return self._samples(level, fetched, reduction, rough)

    def _samples(self, level: int, fetched: Any, reduction: int, rough: bool) -> np.ndarray:
        for data, length in fetched:
            if len(data) != length:
                raise ValueError("A tile lies past the end of the file")
        decoders = self.tables[level].decoders
        if len(decoders) == 1:
            return decoders[0](b"".join([data for data, _ in fetched]), reduction, rough)
        parts = zip(fetched, decoders, strict=True)
        return np.dstack([decoder(data, reduction, rough)[..., 0] for (data, _), decoder in parts])

    def stored(self, level: int) -> np.ndarray:
        return self.tables[level].ranges[:, 0, 1].reshape(self.levels[level].grid[::-1])


def positive_number(value: object) -> float | None:
    """A header's number, with a decimal point or comma, if it is finite and above 0."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def positive_pair(x: object, y: object) -> tuple[float, float] | None:
    first, second = positive_number(x), positive_number(y)
    return (first, second) if first and second else None
