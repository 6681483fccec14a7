"""Files on the local disk or on any Beam filesystem, behind one set of functions.

Beam is imported only for a URL. Disk and network faults surface as StorageError or OSError.
"""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, BinaryIO, TypeVar

from imaging_io.storage import cache, fetching, local, parallel, probes, remote, remote_listing, sending
from imaging_io.storage.behind import finish_writes, writing_behind, writing_together
from imaging_io.storage.direct import Piece, ReadAhead
from imaging_io.storage.local import FileInfo, Listed, measured, path_of
from imaging_io.storage.parallel import LARGE_REQUESTS, PARALLEL_REQUESTS, in_parallel
from imaging_io.storage.ranges import BLOCK, LONGEST_READ_AHEAD
from imaging_io.storage.remote import pieces_for

__all__ = [
    "BLOCK",
    "LARGE_REQUESTS",
    "FileInfo",
    "Listed",
    "Piece",
    "ReadAhead",
    "absolute",
    "cache_can_hold",
    "configure",
    "create",
    "delete",
    "files_at",
    "find",
    "finish_writes",
    "is_remote",
    "join",
    "listed_files",
    "local_copy",
    "map_files",
    "map_requests",
    "measured",
    "open_read",
    "open_through",
    "path_of",
    "pieces_for",
    "read_bytes",
    "read_each",
    "read_if_present",
    "read_into",
    "read_ranges",
    "reading_on",
    "stat",
    "swap",
    "together",
    "view_ranges",
    "walk",
    "walk_within",
    "write_bytes",
    "writing_behind",
    "writing_together",
]

T = TypeVar("T")
R = TypeVar("R")


def configure(options: Mapping[str, Any]) -> None:
    """Gives this process the pipeline's options, such as `s3_endpoint_url`. Connects to nothing, so call it freely."""
    sending.configure(options)


def is_remote(path: str) -> bool:
    return "://" in path


def _backend(path: str) -> ModuleType:
    return remote if is_remote(path) else local


def absolute(path: str) -> str:
    """The spelling of a path that means the same on every worker."""
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def stat(path: str) -> FileInfo | None:
    """A file's size and time, or None where there is no such file (a folder is not a file)."""
    return _backend(path).stat(path)


def listed_files(paths: Collection[str]) -> dict[str, FileInfo]:
    """A short cut for `stat` of many remote paths: those that a few listings show to be files. Ask for the others."""
    return remote_listing.listed_files([path for path in paths if is_remote(path)])


def map_requests(
    function: Callable[[T], R], items: Iterable[T], path: str, at_once: int = PARALLEL_REQUESTS
) -> Iterator[R]:
    """`map`, for a function that waits on the filesystem of `path`. An object store gets many requests at once."""
    return in_parallel(function, items, at_once) if is_remote(path) else map(function, items)


def together(path: str, *calls: Callable[[], Any]) -> list[Any]:
    """The results of calls that wait on the filesystem of `path`, and not on each other. The first's error wins."""
    return parallel.together(calls) if is_remote(path) else [call() for call in calls]


def map_files(function: Callable[[str], R], lengths: Mapping[str, int]) -> Iterator[R]:
    """`map_requests` over paths, at less cost, for a function that as a rule reads only a file's first `length` bytes.

    Those are fetched ahead of it. A length of 0 says that they are not known. `open_read` begins with `BLOCK` bytes.
    """
    if not any(map(is_remote, lengths)):
        return map(function, local.asked_ahead(lengths))
    if all(map(is_remote, lengths)) and all(lengths.values()):
        return fetching.map_files(function, lengths)
    return in_parallel(function, lengths)


def walk(folder: str, enters: Callable[[str], bool] = lambda _: True, name_start: str = "") -> Iterator[FileInfo]:
    """Every file below a folder, in no order. Nothing for a folder that does not exist.

    On a disk, whatever cannot be listed is yielded too, with the cause in `obstacle`. So is a folder for which
    `enters` is False. An object store lists only the names in the folder that have `name_start`, in any letter case.
    """
    return remote_listing.walk(folder, name_start) if is_remote(folder) else local.walk(folder, enters)


def find(folder: str, enters: Callable[[str], bool] = lambda _: True, name_start: str = "") -> Iterator[Listed]:
    """As `walk`, but a disk is not asked about each file. See `Listed`."""
    return walk(folder, enters, name_start) if is_remote(folder) else local.find(folder, enters)


def walk_within(folder: str) -> Iterator[Listed]:
    """As `find`, but a link to a folder is not followed. For a folder whose files may be deleted."""
    return find(folder, lambda path: not os.path.islink(path))


def files_at(path: str) -> Iterator[FileInfo]:
    """The file of that name, or every file below the folder."""
    return iter([file]) if (file := stat(path)) else (file for file in walk(path) if not file.obstacle)


def open_read(path: str) -> BinaryIO:
    """A seekable stream, buffered for small scattered reads such as headers."""
    return probes.probed(path, _backend(path).open_read(path))


def open_through(path: str) -> BinaryIO:
    """A stream for a file that will be read to its end. A remote one comes in a few large requests."""
    return remote.open_read(path, LONGEST_READ_AHEAD) if is_remote(path) else local.open_read(path)


def reading_on(file: FileInfo, stream: BinaryIO, start: int) -> AbstractContextManager[BinaryIO]:
    """A stream for hopping through the rest of an open file. A remote one is fetched whole, in parallel pieces."""
    return remote.open_onward(file, start) if is_remote(file.path) else nullcontext(stream)


def read_bytes(path: str) -> bytes:
    return _backend(path).read_bytes(path)


def read_each(paths: Sequence[str]) -> Iterator[bytes]:
    """`read_bytes` of small files of one filesystem. An object store gets many requests at once."""
    return remote.read_each(paths) if paths and is_remote(paths[0]) else map(local.read_bytes, paths)


def read_if_present(path: str) -> bytes | None:
    """None where `stat` would give None. It takes one request instead of two."""
    if not is_remote(path):
        return read_bytes(path) if stat(path) else None
    return remote.read_if_present(path)


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes of each (offset, length), in the order given. A range past the end of the file comes back short."""
    found = _backend(path).read_ranges(path, ranges)
    probes.note_reads(path, ranges, found)
    return found


def view_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes | memoryview]:
    """As `read_ranges`, but those that a store sent together are not copied out of its reply."""
    found = remote.read_ranges(path, ranges, memoryview) if is_remote(path) else local.read_ranges(path, ranges)
    probes.note_reads(path, ranges, found)
    return found


def read_into(path: str, targets: Sequence[tuple[int, memoryview]]) -> list[memoryview]:
    """As `read_ranges`, for each (offset, buffer). Returns the part of each buffer that was filled."""
    return _backend(path).read_into(path, targets)


def create(
    path: str, private: bool = False, borrows: bool = False, crc: Callable[[], int] | None = None
) -> AbstractContextManager[BinaryIO]:
    """A stream whose file appears whole when the block ends, or not at all. Makes the folders.

    On a disk, only its owner can read a `private` file. An object store goes by the bucket's own rules.
    A stream that `borrows` may keep the buffers that it gets, to upload them later, so nobody may ever change them.
    A writer that takes the file's CRC-32C anyway gives it by `crc`, so that an upload need not take it again.
    """
    return remote.create(path, borrows, crc) if is_remote(path) else local.create(path, private)


def write_bytes(path: str, data: bytes, private: bool = False) -> None:
    with create(path, private) as stream:
        stream.write(data)


def swap(path: str, expected: bytes | None, data: bytes, lock_path: str) -> bool:
    """Compare and swap: writes only if the file holds `expected` (None: is absent). Of two writers, one gets False."""
    return remote.swap(path, expected, data) if is_remote(path) else local.swap(path, expected, data, lock_path)


def delete(paths: Iterable[str]) -> None:
    """Removes files of one filesystem. One that is already gone is no error."""
    if paths := list(paths):
        _backend(paths[0]).delete(paths)


def cache_can_hold(files: Iterable[FileInfo]) -> bool:
    """Whether this machine could keep a `local_copy` of all these files at once."""
    return not (size := sum(file.size for file in files if is_remote(file.path))) or cache.can_hold(size)


def local_copy(path: str, companions: Sequence[str] = ()) -> AbstractContextManager[str]:
    """A local path to the file, valid within the block, with its companion files and folders beside it.

    Companions are full paths in or below the file's folder. One that does not exist is passed over.
    """
    return _backend(path).local_copy(path, companions)
