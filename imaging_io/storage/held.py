"""Holds a file until it is whole and uploaded."""

import bisect
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Iterable
from typing import Any, BinaryIO

from imaging_io.storage.probes import crc32c

_IN_MEMORY_BYTES = 32 << 20  # of one file
_SMALL_BYTES = 64 << 10  # a shorter write is quicker to copy than to send alone


class HeldBytes:
    """Reads as a stream does, but gives views of the buffers that were written, and at most one at a time."""

    def __init__(self, written: Iterable[bytes | memoryview], crc: int | None = None) -> None:
        self.buffers, self._crc = list[memoryview](), crc
        for is_small, run in itertools.groupby(filter(len, written), lambda data: len(data) < _SMALL_BYTES):
            buffers = list(run)
            self.buffers += map(memoryview, [b"".join(buffers)] if is_small else buffers)
        self._starts, self._position = [0, *itertools.accumulate(map(len, self.buffers))], 0
        self.size = self._starts[-1]

    def crc32c(self) -> int:
        if self._crc is None:
            self._crc = functools.reduce(lambda crc, data: crc32c(data, crc), self.buffers, 0)
        return self._crc

    def read(self, size: int) -> bytes | memoryview:
        if self._position >= self.size:
            return b""
        index = bisect.bisect_right(self._starts, self._position) - 1
        data = self.buffers[index][self._position - self._starts[index] :][:size]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self.size)[whence]

    def tell(self) -> int:
        return self._position


class HeldFile(io.RawIOBase):
    """In memory, or if large on the disk under no name, so that a kill leaves nothing. See `storage.create`."""

    def __init__(self, borrows: bool) -> None:
        self._borrows, self._written, self._size = borrows, list[bytes | memoryview](), 0
        self._on_disk: BinaryIO | None = None

    def write(self, data: Any) -> int:
        self._size += (size := memoryview(data).nbytes)
        if self._size <= _IN_MEMORY_BYTES:
            self._written.append(data if self._borrows and size >= _SMALL_BYTES else bytes(data))
        else:
            self._on_disk = self._on_disk or tempfile.TemporaryFile()  # noqa: SIM115 (`discard` closes it)
            self._on_disk.writelines([*self._written, data])
            self._written.clear()
        return size

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def close(self) -> None:
        """Writers close the stream that they are given, but the upload is still to come."""

    def in_memory(self, crc: int | None) -> HeldBytes | None:
        return None if self._on_disk else HeldBytes(self._written, crc)

    def opened(self) -> BinaryIO:
        """A stream of all of it. Clients close the one that they are given, but an upload may have to start over."""
        if not self._on_disk:
            return io.BytesIO(b"".join(self._written))
        self._on_disk.flush()
        os.lseek(self._on_disk.fileno(), 0, os.SEEK_SET)
        return open(self._on_disk.fileno(), "rb", closefd=False)

    def discard(self) -> None:
        self._written.clear()
        if self._on_disk:
            self._on_disk.close()
