"""gs://, s3:// and any other Beam filesystem. `imaging_io.storage` documents each function."""

import bisect
import functools
import io
import posixpath
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from imaging_io.errors import StorageError
from imaging_io.storage import behind, cache, direct, stores
from imaging_io.storage.direct import Piece
from imaging_io.storage.fetching import fetch, fetch_each
from imaging_io.storage.held import HeldFile
from imaging_io.storage.local import FileInfo
from imaging_io.storage.parallel import in_parallel
from imaging_io.storage.ranges import BLOCK, OnwardReader, RangeReader, coalesce
from imaging_io.storage.remote_listing import existing, needing_bucket, stat, walk
from imaging_io.storage.sending import request

_PIECE_BYTES, _PIECES_AT_ONCE = 4 << 20, 8  # of a file that is read through

_copies = threading.local()  # `held`: the local copies that this thread is within, by path


def open_read(path: str, read_ahead: int = 0) -> BinaryIO:
    reader = RangeReader(path, functools.partial(fetch, path), lambda: existing(path).size, read_ahead)
    return io.BufferedReader(reader, BLOCK)


def open_onward(file: FileInfo, start: int) -> Any:
    pieces = [Piece(file.path, at, at + _PIECE_BYTES) for at in range(start, file.size, _PIECE_BYTES)]
    return OnwardReader(fetch_each(pieces, _PIECES_AT_ONCE), start)


def read_bytes(path: str) -> bytes:
    return fetch(path, 0, None)


def read_each(paths: Sequence[str]) -> Iterator[bytes]:
    return fetch_each([Piece(path, 0, None) for path in paths], stores.CONNECTIONS)


def read_if_present(path: str) -> bytes | None:
    try:
        return read_bytes(path)
    except FileNotFoundError:
        return None


def pieces_for(path: str, ranges: Sequence[tuple[int, int]]) -> list[Piece]:
    """What `read_ranges` asks for."""
    return [Piece(path, *span) for span in coalesce((at, at + length) for at, length in ranges if length > 0)]


def read_ranges(path: str, ranges: Sequence[tuple[int, int]], kind: Callable[[bytes], Any] = bytes) -> list[Any]:
    pieces = pieces_for(path, ranges)
    replies, starts = list(map(kind, fetch_each(pieces))), [piece.start for piece in pieces]

    def cut(at: int, length: int) -> Any:
        index = bisect.bisect_right(starts, at) - 1
        return replies[index][at - starts[index] : at - starts[index] + length]

    return [cut(at, length) if length > 0 else b"" for at, length in ranges]


def read_into(path: str, targets: Sequence[tuple[int, memoryview]]) -> list[memoryview]:
    found = read_ranges(path, [(at, len(buffer)) for at, buffer in targets], memoryview)
    filled = [buffer[: len(data)] for (_, buffer), data in zip(targets, found, strict=True)]
    for buffer, data in zip(filled, found, strict=True):
        buffer[:] = data
    return filled


@contextmanager
def create(path: str, borrows: bool, crc: Callable[[], int] | None) -> Iterator[BinaryIO]:
    held: Any = HeldFile(borrows)
    try:
        yield held
    except BaseException:
        held.discard()
        raise

    def upload(store: stores.Store) -> None:
        with held.opened() as stream:
            store.upload(path, stream, held.tell())

    def send() -> None:
        if (data := held.in_memory(crc() if crc else None)) is None or not direct.write(path, data):
            with needing_bucket(path):
                request("write", path, upload)

    behind.upload(send, held)


def swap(path: str, expected: bytes | None, data: bytes) -> bool:
    def write(store: stores.Store) -> None:
        try:
            store.upload_if(path, data, revision)
        except Exception as error:
            if store.status(error) != stores.PRECONDITION_FAILED:
                raise

    # Take the revision before reading, so that the write fails if the object changes after the read.
    try:
        revision = request("read", path, lambda store: store.revision(path))
        before = read_if_present(path)
    except FileNotFoundError:
        revision = before = None
    if before != expected:
        return False
    request("write", path, write)
    return read_if_present(path) == data  # if a reply was lost, the retry fails though our write succeeded


def delete(paths: Sequence[str]) -> None:
    def delete_one(path: str) -> None:
        with suppress(FileNotFoundError):
            request("delete", path, lambda store: store.delete(path))

    list(in_parallel(delete_one, paths))


@contextmanager
def local_copy(path: str, companions: Sequence[str] = ()) -> Iterator[str]:
    held = vars(_copies).setdefault("held", {})
    if path in held:
        yield held[path]
        return
    folder, name = posixpath.split(path)
    files = {name: existing(path)}
    for companion in companions:
        for file in [found] if (found := stat(companion)) else walk(companion):
            relative = file.path.removeprefix(f"{folder}/")
            # An object's name may hold anything, but its copy must stay inside the cache.
            if relative != file.path and not {"", ".."} & set(relative.split("/")):
                files[relative] = file
    with cache.downloaded(files, _download) as copies:
        held[path] = str(copies / name)
        try:
            yield held[path]
        finally:
            del held[path]


def _download(files: Mapping[Path, FileInfo]) -> None:
    """Each copy grows from its start, so that one which has its full size is whole."""
    pieces = [(target, file, at) for target, file in files.items() for at in range(0, file.size, _PIECE_BYTES)]
    found = fetch_each([Piece(file.path, at, at + _PIECE_BYTES) for _, file, at in pieces], _PIECES_AT_ONCE)
    with closing(found):
        for (target, file, at), data in zip(pieces, found, strict=True):
            is_last = at + _PIECE_BYTES >= file.size
            # Another version of the same size shows only in the object's description.
            if len(data) != min(_PIECE_BYTES, file.size - at) or (at and is_last and existing(file.path) != file):
                raise StorageError(f"{file.path} changed while it was being downloaded. Run again once it is in place.")
            with open(target, "ab") as stream:
                stream.write(data)
