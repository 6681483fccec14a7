"""gs://, s3:// and any other Beam filesystem. `imaging_io.storage` documents each function.

Only a missing object is ever the file's fault. Whatever else goes wrong ends in StorageError, after retries if it
may pass: a refused credential says nothing about the scan that was being read.
"""

import bisect
import errno
import functools
import io
import logging
import os
import posixpath
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from imaging_io.errors import StorageError, UsageError
from imaging_io.storage import cache, stores
from imaging_io.storage.local import FileInfo
from imaging_io.storage.ranges import LONGEST_REQUEST, RangeReader, coalesce

RETRY_SECONDS = (0.2, 0.5, 1, 2, 4, 8, 15, 30)
PARALLEL_REQUESTS = 8  # within the ten connections that both client libraries keep
LARGEST_OFFSET = 2**63 - 1  # S3 ignores a range that it cannot parse, and sends the whole object

T = TypeVar("T")
_options: dict[str, Any] = {}
_stores: dict[str, stores.Store] = {}
_connecting = threading.Lock()


def configure(options: Mapping[str, Any]) -> None:
    global _options
    with _connecting:
        if options != _options:
            _options = dict(options)
            _stores.clear()


def _forget_connections() -> None:
    global _connecting
    _connecting = threading.Lock()
    _stores.clear()


os.register_at_fork(after_in_child=_forget_connections)


def _store(path: str) -> stores.Store:
    scheme = path.partition("://")[0]
    with _connecting:
        if scheme not in _stores:
            try:
                _stores[scheme] = stores.connect(scheme, _options)
            except UsageError:
                raise
            except Exception as error:
                raise StorageError(f"Cannot connect to {path}: {error}. Check the pipeline's options.") from error
        return _stores[scheme]


def _request(verb: str, path: str, send: Callable[[stores.Store], T]) -> T:
    store, waits = _store(path), iter(RETRY_SECONDS)
    while True:
        try:
            return send(store)
        except Exception as error:
            status = store.status(error)
            if status == stores.NOT_FOUND:
                raise FileNotFoundError(errno.ENOENT, "No such object", path) from None
            if status == stores.PAST_THE_END:
                raise EOFError from None
            cause = f"Cannot {verb} {path}: {str(error).rstrip('.') or type(error).__name__}."
            if status is None or (status < 500 and status not in (408, 429)):
                raise StorageError(f"{cause} Check the path, the credentials and their permissions.") from error
            if (wait := next(waits, None)) is None:
                raise StorageError(f"{cause} Retries did not help. Check the network, then run again.") from error
            logging.getLogger(__name__).log(logging.WARNING if wait > 2 else logging.INFO, "%s Retrying.", cause)
        time.sleep(wait * random.uniform(0.5, 1))


def _in_parallel(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(function, items))


@contextmanager
def _needing_bucket(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"The bucket of {path} does not exist. Check its name, or create it.") from None


def _fetch(path: str, start: int, stop: int | None) -> bytes:
    if start >= LARGEST_OFFSET:
        return b""
    try:
        return _request("read", path, lambda store: store.read(path, start, stop and min(stop, LARGEST_OFFSET)))
    except EOFError:
        return b""


def _existing(path: str) -> FileInfo:
    return _request("read", path, lambda store: store.stat(path))


def stat(path: str) -> FileInfo | None:
    if path.endswith("/") or "/" not in path.partition("://")[2]:  # a folder or a bucket
        return None
    try:
        return _existing(path)
    except FileNotFoundError:
        return None


def walk(folder: str) -> Iterator[FileInfo]:
    prefix, token = folder.rstrip("/") + "/", None
    while True:
        with _needing_bucket(folder):
            files, token = _request("list", folder, lambda store: store.list_page(prefix, token))  # noqa: B023
        yield from (file for file in files if not file.path.endswith("/"))  # consoles store folders as empty objects
        if not token:
            return


def open_read(path: str) -> BinaryIO:
    return io.BufferedReader(RangeReader(path, functools.partial(_fetch, path), lambda: _existing(path).size))


def read_bytes(path: str) -> bytes:
    return _fetch(path, 0, None)


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    requests = coalesce((at, at + length) for at, length in ranges if length > 0)
    replies = _in_parallel(lambda span: _fetch(path, *span), requests)
    starts = [start for start, _ in requests]

    def cut(at: int, length: int) -> bytes:
        index = bisect.bisect_right(starts, at) - 1
        return replies[index][at - starts[index] : at - starts[index] + length]

    return [cut(at, length) if length > 0 else b"" for at, length in ranges]


def read_into(path: str, targets: Sequence[tuple[int, memoryview]]) -> list[memoryview]:
    found = read_ranges(path, [(at, len(buffer)) for at, buffer in targets])
    filled = [buffer[: len(data)] for (_, buffer), data in zip(targets, found, strict=True)]
    for buffer, data in zip(filled, found, strict=True):
        buffer[:] = data
    return filled


@contextmanager
def create(path: str) -> Iterator[BinaryIO]:
    # Held in a nameless file until it is whole, so that an upload can start over and a kill leaves nothing.
    with tempfile.TemporaryFile() as held:
        with open(held.fileno(), "wb", closefd=False) as stream:
            yield stream

        def upload(store: stores.Store) -> None:
            with open(held.fileno(), "rb", closefd=False) as whole:
                whole.seek(0)
                store.upload(path, whole, os.fstat(held.fileno()).st_size)

        with _needing_bucket(path):
            _request("write", path, upload)


def swap(path: str, expected: bytes | None, data: bytes) -> bool:
    def held() -> bytes | None:
        return read_bytes(path) if stat(path) else None

    def write(store: stores.Store) -> None:
        try:
            store.upload_if(path, data, revision)
        except Exception as error:
            if store.status(error) != stores.PRECONDITION_FAILED:
                raise

    # Take the revision before reading, so that the write fails if the object changes after the read.
    try:
        revision = _request("read", path, lambda store: store.revision(path))
    except FileNotFoundError:
        revision = None
    if held() != expected:
        return False
    _request("write", path, write)
    return held() == data  # read back: if a reply was lost, the retry fails though our write succeeded


def delete(paths: Sequence[str]) -> None:
    def delete_one(path: str) -> None:
        with suppress(FileNotFoundError):
            _request("delete", path, lambda store: store.delete(path))

    _in_parallel(delete_one, paths)


@contextmanager
def local_copy(path: str, companions: Sequence[str] = ()) -> Iterator[str]:
    folder, name = posixpath.split(path)
    files = {name: _existing(path)}
    for companion in companions:
        for file in [found] if (found := stat(companion)) else walk(companion):
            relative = file.path.removeprefix(f"{folder}/")
            # An object's name may hold anything, but its copy must stay inside the cache.
            if relative != file.path and not {"", ".."} & set(relative.split("/")):
                files[relative] = file
    with cache.downloaded(files, _download) as copies:
        yield str(copies / name)


def _download(file: FileInfo, target: Path) -> None:
    with open(target, "wb") as stream:
        for start in range(0, file.size, LONGEST_REQUEST):
            stream.write(_fetch(file.path, start, start + LONGEST_REQUEST))
        if stream.tell() != file.size:
            raise StorageError(f"{file.path} changed while it was being downloaded. Run again once it is in place.")
