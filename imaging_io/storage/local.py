"""The local disk. `imaging_io.storage` documents each function."""

import errno
import fcntl
import itertools
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO, NamedTuple

TEMPORARY_SUFFIX = ".partial"
FORBIDDEN, NOT_A_FILE, CIRCLE, PASSED_OVER = "forbidden", "not a file", "circle", "passed over"
WRITE_BYTES = 2**19  # writes of this size take the kernel half the time of one for each record

_READ_BYTES = 2**15  # a parser can go back and forth in most headers with one request to the kernel
_LARGE_BYTES = 2**19
_FILES_AHEAD, _BYTES_AHEAD = 32, 2**20  # the second is of each file
_large_files: deque[str] = deque(maxlen=4)


class FileInfo(NamedTuple):
    path: str
    size: int
    modified: float
    checksum: str = ""  # an object store's own
    obstacle: str = ""  # why a listed path is no readable file: FORBIDDEN, NOT_A_FILE, CIRCLE or PASSED_OVER


# A plain path is a file on a disk that has only been seen in its folder. Asking for its size takes most of a listing's
# time, so `measured` can do that later, on any worker.
Listed = FileInfo | str


def stat(path: str) -> FileInfo | None:
    try:
        found = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        # A link that leads nowhere is still an input that must be accounted for.
        return FileInfo(path, 0, 0.0) if os.path.islink(path) else None
    return FileInfo(path, found.st_size, found.st_mtime) if S_ISREG(found.st_mode) else None


def walk(folder: str, enters: Callable[[str], bool]) -> Iterator[FileInfo]:
    return filter(None, (_listed(file) if isinstance(file, str) else file for file in find(folder, enters)))


def find(folder: str, enters: Callable[[str], bool]) -> Iterator[Listed]:
    return _find(folder, os.path.realpath(folder), enters, ())


def _find(folder: str, real: str, enters: Callable[[str], bool], ancestors: tuple[str, ...]) -> Iterator[Listed]:
    if real in ancestors:
        yield FileInfo(folder, 0, 0.0, obstacle=CIRCLE)
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    yield entry.path
                elif not entry.is_dir(follow_symlinks=False) and (file := _listed(entry.path)):
                    yield file
                elif not entry.is_dir():
                    if os.path.lexists(entry.path):
                        yield FileInfo(entry.path, 0, 0.0, obstacle=NOT_A_FILE)
                elif enters(entry.path):
                    # realpath would look at every folder above it again.
                    inner = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(real, entry.name)
                    yield from _find(entry.path, inner, enters, (*ancestors, real))
                else:
                    yield FileInfo(entry.path, 0, 0.0, obstacle=PASSED_OVER)
    except PermissionError:
        yield FileInfo(folder, 0, 0.0, obstacle=FORBIDDEN)
    except (FileNotFoundError, NotADirectoryError):
        return


def path_of(file: Listed) -> str:
    return file if isinstance(file, str) else file.path


def measured(file: Listed) -> FileInfo:
    """With its size and time. One that has gone since it was listed fails when it is opened."""
    return _listed(file) or FileInfo(file, 0, 0.0) if isinstance(file, str) else file


def _listed(path: str) -> FileInfo | None:
    try:
        return stat(path)
    except PermissionError:
        return FileInfo(path, 0, 0.0, obstacle=FORBIDDEN)


def asked_ahead(lengths: Mapping[str, int]) -> Iterator[str]:
    """The paths, while the disk fetches the first bytes of those to come. It is much faster at many at once."""
    coming = iter(lengths.items())
    for number, path in enumerate(lengths):
        for later, length in itertools.islice(coming, 1 if number else _FILES_AHEAD):
            if length:
                _advise(later, "WILLNEED", min(length, _BYTES_AHEAD))
        yield path


def open_read(path: str) -> BinaryIO:
    return open(path, "rb", _READ_BYTES)


def read_bytes(path: str) -> bytes:
    return Path(path).read_bytes()


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    with open(path, "rb", buffering=0) as stream:
        size = os.fstat(stream.fileno()).st_size
        # Clamped, since a corrupt header can claim any length.
        return [os.pread(stream.fileno(), max(0, min(n, size - at)), min(at, size)) for at, n in ranges]


def read_into(path: str, targets: Sequence[tuple[int, memoryview]]) -> list[memoryview]:
    file = os.open(path, os.O_RDONLY)  # quicker than a file object, and a shuffling loader opens one for each image
    try:
        return [buffer[: os.preadv(file, [buffer], at)] for at, buffer in targets]
    finally:
        os.close(file)


@contextmanager
def create(path: str, private: bool = False) -> Iterator[BinaryIO]:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    temporary = f"{path}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}"
    try:
        with open(temporary, "wb", WRITE_BYTES, opener=_open_private if private else None) as stream:
            yield stream
        os.replace(temporary, path)
    except BaseException:
        delete([temporary])
        raise
    _spare_page_cache(path)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def swap(path: str, expected: bytes | None, data: bytes, lock_path: str) -> bool:
    with locked(lock_path, lambda lock: fcntl.flock(lock, fcntl.LOCK_EX)):
        if (read_bytes(path) if stat(path) else None) != expected:
            return False
        with create(path) as stream:
            stream.write(data)
        return True


@contextmanager
def locked(path: str, take: Callable[[int], object]) -> Iterator[None]:
    """Holds the lock that `take` puts on a file. The system lifts it when the process ends, however that happens."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            take(lock)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # a filesystem with no locks
                raise
        yield
    finally:
        os.close(lock)


def _spare_page_cache(path: str) -> None:
    """Has each large file written out in the background and then forgotten, so that the next reuses its memory.

    Terabytes of output would otherwise evict everything else, and fresh pages cost more than the writing itself.
    """
    if os.path.getsize(path) < _LARGE_BYTES:
        return
    _large_files.append(path)
    for recent in list(_large_files):
        _advise(recent, "DONTNEED")  # starts the write-back, and drops the pages already written


def _advise(path: str, advice: str, length: int = 0) -> None:
    """A hint to the page cache about a file's first bytes, or all. macOS takes none, and a fault shows in the read."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(file, 0, length, getattr(os, f"POSIX_FADV_{advice}"))
            finally:
                os.close(file)


def delete(paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.remove(path)


@contextmanager
def local_copy(path: str, companions: Sequence[str] = ()) -> Iterator[str]:
    yield path
