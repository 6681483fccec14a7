"""How scattered reads become few requests. No network here: the caller brings the function that fetches."""

import io
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from typing import Any

from imaging_io.errors import StorageError

Span = tuple[int, int]  # start, stop

SPARE_SHARE = 0.35  # of the bytes wanted, which may be fetched besides to save requests
FREE_GAP = 4 << 10  # a gap this small costs less than another request's headers
LONGEST_REQUEST = 32 << 20
BLOCK = 32 << 10  # holds nearly any DICOM header
LONGEST_READ_AHEAD = 8 << 20
KEPT_BLOCKS = 2 * LONGEST_READ_AHEAD // BLOCK


def coalesce(spans: Iterable[Span]) -> list[Span]:
    """Ordered requests, each span lying within one. Bridges the narrowest gaps first, while the spare bytes last."""
    runs: list[Span] = []
    for start, stop in sorted(spans):
        if runs and start < runs[-1][1]:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        else:
            runs.append((start, stop))

    spare = SPARE_SHARE * sum(stop - start for start, stop in runs)
    bridged = set()
    for gap, start in sorted((after[0] - before[1], after[0]) for before, after in itertools.pairwise(runs)):
        if gap > max(spare, FREE_GAP):
            break
        spare -= gap
        bridged.add(start)

    requests: list[Span] = []
    for start, stop in runs:
        if start in bridged and stop - requests[-1][0] <= LONGEST_REQUEST:
            requests[-1] = (requests[-1][0], stop)
        else:
            requests.append((start, stop))
    return requests


class OnwardReader(io.RawIOBase):
    """A file from `start` on, as a stream that never goes back past the start of its last read."""

    def __init__(self, pieces: Generator[bytes, None, None], start: int) -> None:
        self._pieces, self._held, self._held_from, self._position = pieces, b"", start, start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET or offset < self._held_from:
            raise io.UnsupportedOperation("The stream only goes on")
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        while self._position + size > self._held_from + len(self._held) and (piece := next(self._pieces, b"")):
            passed = min(self._position - self._held_from, len(self._held))
            self._held, self._held_from = self._held[passed:] + piece, self._held_from + passed
        data = self._held[(within := self._position - self._held_from) : within + size]
        self._position += len(data)
        return data

    def close(self) -> None:
        super().close()
        self._pieces.close()


class RangeReader(io.RawIOBase):
    """A remote file as a stream. Fetches small blocks and keeps them, and reads ever further ahead of a steady reader.

    Parsers catch broadly and carry on, which would turn a lost connection into a file with a part missing.
    So a StorageError is raised again by every later read, and by closing.
    """

    def __init__(
        self, name: str, fetch: Callable[[int, int | None], bytes], size: Callable[[], int], read_ahead: int = 0
    ) -> None:
        self.name, self._fetch, self._ask_size = name, fetch, size
        self._blocks: dict[int, bytes] = {}
        self._position, self._fetched_to, self._streak = 0, 0, read_ahead
        self._size: int | None = None
        self._fault: StorageError | None = None
        self._load(0, 1)  # a missing file fails on opening, as a local one does

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._size is None:
            self._size = self._guarded(self._ask_size)
        position = offset + (0, self._position, self._size or 0)[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._size is not None and self._position >= self._size:
            return 0
        index, within = divmod(self._position, BLOCK)
        if index not in self._blocks:
            self._load(index, within + len(buffer))
        data = self._blocks.get(index, b"")[within : within + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = self._guarded(self._fetch, self._position, None)
        self._position += len(data)
        return data

    def close(self) -> None:
        super().close()
        if self._fault:
            raise self._fault

    def _load(self, index: int, needed: int) -> None:
        start = index * BLOCK
        self._streak = self._streak if start == self._fetched_to else 0
        length = min(max(needed + -needed % BLOCK, self._streak), LONGEST_READ_AHEAD)
        data = self._guarded(self._fetch, start, start + length)
        self._fetched_to, self._streak = start + length, self._streak + length
        if len(data) < length and (data or not start):
            self._size = start + len(data)
        for old in list(self._blocks)[: max(0, len(self._blocks) + length // BLOCK - KEPT_BLOCKS)]:
            del self._blocks[old]
        self._blocks.update((index + at // BLOCK, data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))

    def _guarded(self, request: Callable[..., Any], *arguments: Any) -> Any:
        if self._fault:
            raise self._fault
        try:
            return request(*arguments)
        except StorageError as error:
            self._fault = error
            raise
