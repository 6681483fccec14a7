"""A folder served as an S3 bucket, with a delay before each reply.

The tests' server checks the protocol, but spends more time on a request than a job does, so it cannot be timed.
This one shares the job's cores, so it does as little as it can: it has one thread, and of a shard keeps only the size.
"""

import functools
import os
import re
import selectors
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import formatdate
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

_PAGE = 1000
_REPLIES_IN_A_ROW = 16  # a request that comes meanwhile lies unread, and that wait would add to its delay
_SHARD = re.compile(r"-\d+\.(tfrecord|parquet|tar)$")
_LENGTH = re.compile(rb"\ncontent-length: (\d+)", re.IGNORECASE)
_RANGE = re.compile(rb"\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)
_DISCARD = socket.MSG_TRUNC if sys.platform == "linux" else 0  # there, the bytes are then not even copied
_discarded = bytearray(4 << 20)
_DELAY, _READ, _WRITE = 0, selectors.EVENT_READ, selectors.EVENT_WRITE

T = TypeVar("T")
Steps = Generator[int, None, T]  # of one connection. It yields what it waits for: _DELAY, _READ or _WRITE


class Request(NamedTuple):
    method: str
    key: str
    sent: int  # bytes
    started: float


class Bucket:
    """Has any name, and asks for no credentials."""

    def __init__(self, folder: Path, address: str, delay: float) -> None:
        self._listener = socket.create_server((address, 0), backlog=1024)
        self.folder, self._delay, self.url = folder, delay, f"http://{address}:{self._listener.getsockname()[1]}"
        self.log: list[Request] = []
        self._listings: dict[tuple[str, bool], list[str]] = {}  # for the pages after the first

    @contextmanager
    def serving(self) -> Iterator["Bucket"]:
        thread = threading.Thread(target=self._serve, args=[stop := threading.Event()])
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def _serve(self, stop: threading.Event) -> None:
        selector, delayed = selectors.DefaultSelector(), deque[tuple[float, socket.socket, Steps[None]]]()

        def advance(connection: socket.socket, steps: Steps[None]) -> None:
            with suppress(StopIteration, ConnectionError):
                if (event := next(steps)) == _DELAY:
                    delayed.append((time.monotonic() + self._delay, connection, steps))
                else:
                    selector.register(connection, event, steps)

        with self._listener, selector:
            selector.register(self._listener, _READ)
            while not stop.is_set():
                for key, _ in selector.select(delayed[0][0] - time.monotonic() if delayed else 0.1):
                    if key.data:
                        advance(selector.unregister(key.fileobj).fileobj, key.data)
                    else:
                        advance(connection := self._listener.accept()[0], self._converse(connection))
                for _ in range(_REPLIES_IN_A_ROW):
                    if delayed and delayed[0][0] <= time.monotonic():
                        advance(*delayed.popleft()[1:])

    def _converse(self, connection: socket.socket) -> Steps[None]:
        with connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                head = b""
                while b"\r\n\r\n" not in head:
                    head += yield from _moved(_READ, connection.recv, 8192)
                yield from self._answer(connection, *head.split(b"\r\n\r\n", 1))

    def _answer(self, connection: socket.socket, head: bytes, body_start: bytes) -> Steps[None]:
        started, sent = time.monotonic(), 0
        method, target, _ = head.decode().split(" ", 2)
        name, _, query = target.partition("?")
        key, asked = unquote(name[1:].partition("/")[2]), dict(parse_qsl(query)) if query else {}
        path = f"{self.folder}/{key}"
        if ".." in key.split("/") or ".." in asked.get("prefix", "") or asked.get("prefix", "").startswith("/"):
            raise ConnectionRefusedError(f"{target} leads out of the bucket.")
        if method == "PUT":
            if b"100-continue" in head:
                yield _DELAY
                connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            yield from self._receive(connection, path, body_start, int(n[1]) if (n := _LENGTH.search(head)) else 0)
        yield _DELAY
        if not key:
            page = self._page(asked)
            yield from _send(connection, _reply(200, sent := len(page)) + page)
        elif method == "PUT":
            yield from _send(connection, _reply(200))
        elif method == "DELETE":
            Path(path).unlink(missing_ok=True)
            yield from _send(connection, _reply(204))
        elif os.path.isfile(path):
            sent = yield from _send_file(connection, path, _RANGE.search(head), has_body=method == "GET")
        else:
            yield from _send(connection, _reply(404))
        self.log.append(Request(method, key or asked.get("prefix", ""), sent, started))

    def _receive(self, connection: socket.socket, path: str, start: bytes, size: int) -> Steps[None]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(held := f"{self.folder}/.{id(connection)}", "wb") as stream:
            stream.truncate(size)
            stream.write(start)
            left, is_shard = size - len(start), _SHARD.search(path)
            while left:
                most = min(left, len(_discarded))
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, most)  # so as to be woken less often
                if is_shard:
                    left -= yield from _moved(_READ, connection.recv_into, _discarded, most, _DISCARD)
                else:
                    left -= stream.write((yield from _moved(_READ, connection.recv, most)))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        os.replace(held, path)

    def _page(self, query: dict[str, str]) -> bytes:
        prefix, start = query.get("prefix", ""), int(query.get("continuation-token", 0))
        name = prefix, "delimiter" in query
        if not start:
            self._listings[name] = sorted(self._keys(*name))
        keys, stop = self._listings[name], start + int(query.get("max-keys", _PAGE))
        items = "".join(map(self._item, keys[start:stop]))
        more = f"<NextContinuationToken>{stop}</NextContinuationToken>" if stop < len(keys) else ""
        return f"<ListBucketResult>{items}{more}</ListBucketResult>".encode()

    def _keys(self, prefix: str, stops_at_folders: bool) -> Iterator[str]:
        folder = prefix[: prefix.rfind("/") + 1]
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{self.folder}/{folder}") as entries:
            for key, is_folder in [(folder + entry.name, entry.is_dir()) for entry in entries]:
                if key.startswith(prefix):
                    key += "/" * is_folder
                    yield from self._keys(key, False) if is_folder and not stops_at_folders else [key]

    def _item(self, key: str) -> str:
        if key.endswith("/"):
            return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
        found = os.stat(f"{self.folder}/{key}")
        return (
            f"<Contents><Key>{escape(key)}</Key><Size>{found.st_size}</Size><ETag>{_etag(found)}</ETag>"
            f"<LastModified>{_iso_date(int(found.st_mtime))}</LastModified></Contents>"
        )


def _moved(event: int, move: Callable[..., T], *arguments: object) -> Steps[T]:
    """What a socket's call gives, once it need not wait."""
    if event == _READ:
        yield event
    while True:
        with suppress(BlockingIOError):
            if not (result := move(*arguments)):
                raise ConnectionResetError
            return result
        yield event


def _reply(status: int, length: int = 0, headers: str = "") -> bytes:
    return f"HTTP/1.1 {status} -\r\nContent-Length: {length}\r\n{headers}\r\n".encode()


def _send(connection: socket.socket, data: bytes, flags: int = 0) -> Steps[None]:
    while data:
        data = data[(yield from _moved(_WRITE, connection.send, data, flags)) :]


def _send_file(connection: socket.socket, path: str, span: re.Match[bytes] | None, has_body: bool) -> Steps[int]:
    with open(path, "rb", buffering=0) as stream:
        found = os.fstat(stream.fileno())
        start, stop = (int(span[1]), min(int(span[2] or 2**63) + 1, found.st_size)) if span else (0, found.st_size)
        if span and start >= stop:
            yield from _send(connection, _reply(416))
            return 0
        headers = f"ETag: {_etag(found)}\r\nLast-Modified: {_date(int(found.st_mtime))}\r\n"
        at = start if has_body else stop
        more = getattr(socket, "MSG_MORE", 0) * (at < stop)
        yield from _send(connection, _reply(206 if span else 200, stop - start, headers), more)
        while at < stop:
            at += yield from _moved(_WRITE, os.sendfile, connection.fileno(), stream.fileno(), at, stop - at)
    return (stop - start) * has_body


_date = functools.cache(functools.partial(formatdate, usegmt=True))
_iso_date = functools.cache(lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat())


def _etag(found: os.stat_result) -> str:
    return f'"{found.st_ino:016x}{found.st_mtime_ns:016x}"'
