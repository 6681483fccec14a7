"""Checksums of the bytes that a reader reads anyway. They tell later whether a file is still the same."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO, NamedTuple

import fastcrc

SHORT_BYTES = 4096

_taken: ContextVar[dict[str, list["Probe"]] | None] = ContextVar("probes", default=None)


def crc32c(data: bytes | memoryview, crc: int = 0) -> int:
    return fastcrc.crc32.iscsi(data, crc)  # CRC-32C, under its other name


class Probe(NamedTuple):
    """One range of a file, and the checksum of its bytes."""

    offset: int
    length: int
    crc: int

    @classmethod
    def of(cls, offset: int, data: bytes | memoryview) -> "Probe":
        return cls(offset, len(data), crc32c(data))


@contextmanager
def taking_probes() -> Iterator[dict[str, list[Probe]]]:
    """Collects, by path, probes of what this thread reads through `open_read` and `read_ranges` within the block."""
    taken = defaultdict[str, list[Probe]](list)
    token = _taken.set(taken)
    try:
        yield taken
    finally:
        _taken.reset(token)


def note_reads(path: str, ranges: Sequence[tuple[int, int]], found: Sequence[bytes | memoryview]) -> None:
    if (taken := _taken.get()) is None:
        return
    for (offset, _), data in zip(ranges, found, strict=True):
        taken[path].append(Probe.of(offset, data))
        if len(data) > 2 * SHORT_BYTES:  # a short probe of a long range allows a quick check too
            middle = len(data) // 2
            taken[path].append(Probe.of(offset + middle, data[middle : middle + SHORT_BYTES]))


def note_probes(probes: Mapping[str, Sequence[Probe]]) -> None:
    """Adds earlier probes to those being collected. A cache calls it on a hit, when nothing is read."""
    if (taken := _taken.get()) is not None:
        for path, own in probes.items():
            taken[path] += own


def probed(path: str, stream: BinaryIO) -> BinaryIO:
    return stream if _taken.get() is None else _ProbedStream(path, stream)  # type: ignore[return-value]


class _ProbedStream(io.BufferedIOBase):
    def __init__(self, path: str, stream: BinaryIO) -> None:
        self.name, self._stream = path, stream

    def read(self, size: int | None = -1) -> bytes:
        offset = self._stream.tell()
        data = self._stream.read(-1 if size is None else size)
        taken = (_taken.get() or {}).get(self.name)
        if taken and (last := taken[-1]).offset + last.length == offset and last.length + len(data) <= SHORT_BYTES:
            taken[-1] = Probe(
                last.offset, last.length + len(data), crc32c(data, last.crc)
            )  # merge a parser's small reads
        else:
            note_reads(self.name, [(offset, len(data))], [data])
        return data

    def seek(self, *where: Any) -> int:
        return self._stream.seek(*where)

    def tell(self) -> int:
        return self._stream.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._stream.close()
