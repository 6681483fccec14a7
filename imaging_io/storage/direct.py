"""Requests that go past a store's own client, which spends as long on two as it takes to decode a CT slice.

The store only says what to send. Whatever is out of the ordinary is left to its client, which retries and explains.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

from imaging_io.storage import sending
from imaging_io.storage.held import HeldBytes
from imaging_io.storage.stores import (
    NOT_FOUND,
    OK,
    PARTIAL_CONTENT,
    PAST_THE_END,
    Request,
    Store,
    bucket_and_key,
    range_header,
)
from imaging_io.storage.transfers import Reply, give_up, send_each, send_early, upload
from imaging_io.storage.versions import note_version

T = TypeVar("T")

PAUSE_SECONDS = 10  # after a request that the client had to repeat, so that this stays rare
_LONGEST_ERROR = 64 << 10
_EARLY_BYTES, _EARLY_PIECES = 32 << 20, 64  # of one ReadAhead, at most

_paused_until: dict[tuple[Store, str], float] = {}  # by store and bucket


class Piece(NamedTuple):
    path: str
    start: int
    stop: int | None  # None for the object's end


class ReadAhead:
    """Asks now for the first of these pieces, which the same thread will read later. A fault shows only then."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        first = list(itertools.islice(pieces, _EARLY_PIECES))
        totals = itertools.accumulate(stop - start if stop else math.inf for _, start, stop in first)
        fitting = (piece for piece, total in zip(first, totals, strict=True) if total <= _EARLY_BYTES)
        self._replies = dict(zip(first, send_early(_while_given(map(_read_request, fitting))), strict=False))

    def __bool__(self) -> bool:
        return bool(self._replies)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block, the first read of just such a piece takes its reply. The rest are then dropped."""
        outer, _early.replies = _early.replies, self._replies
        try:
            yield
        finally:
            _early.replies = outer
            give_up(self._replies.values())
            self._replies.clear()


class _Early(threading.local):
    def __init__(self) -> None:
        self.replies: dict[Piece, Reply] = {}


_early = _Early()
os.register_at_fork(after_in_child=lambda: _Early.__init__(_early))


def read_each(pieces: Sequence[Piece], at_once: int) -> Generator[bytes | None, None, None]:
    """The bytes of each, or None where there is no such object. It ends early, at the first that needs the client."""
    requests = _while_given(_early.replies.pop(piece, None) or _read_request(piece) for piece in pieces)
    with closing(send_each(requests, at_once)) as replies:
        for piece, reply in zip(pieces, replies, strict=False):
            headers = b"".join(reply.headers)
            is_zipped = b"\ncontent-encoding: gzip" in headers.lower()  # which GcsStore undoes
            note_version(piece.path, headers)
            if reply.status == (PARTIAL_CONTENT if piece.start or piece.stop else OK) and not is_zipped:
                yield b"".join(reply.pieces)
            elif reply.status == NOT_FOUND:
                yield None
            else:
                if reply.status != PAST_THE_END:
                    _pause("read", piece.path)
                return


def write(path: str, data: HeldBytes) -> bool:
    """False where the client must do it."""
    if not (request := _request("write", path, lambda store: store.direct_write(path, data))):
        return False
    if (status := upload(request)) != OK:
        _pause("write", path)
    return status == OK


def _while_given(items: Iterable[T | None]) -> Iterator[T]:
    return filter(None, itertools.takewhile(bool, items))


def _read_request(piece: Piece) -> Request | None:
    path, start, stop = piece
    request = _request("read", path, lambda store: store.direct_read(path, range_header(start, stop)))
    # A server that ignores the range would send the whole object.
    return request._replace(longest_reply=max(stop - start, _LONGEST_ERROR)) if request and stop else request


def _request(verb: str, path: str, describe: Callable[[Store], Request | None]) -> Request | None:
    store = sending.first_store(verb, path)
    if time.monotonic() >= _paused_until.get((store, bucket_and_key(path)[0]), 0):
        with suppress(Exception):  # such as a login that has expired
            return describe(store)
    return None


def _pause(verb: str, path: str) -> None:
    _paused_until[sending.first_store(verb, path), bucket_and_key(path)[0]] = time.monotonic() + PAUSE_SECONDS
