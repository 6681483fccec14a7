"""Requests that go past a store's own client, which spends as long on two as it takes to decode a CT slice.

The store only says what to send. Whatever is out of the ordinary is left to its client, which retries and explains.
"""

import itertools
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from imaging_io.storage import sending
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
from imaging_io.storage.transfers import send_each

PAUSE_SECONDS = 10  # after a request that the client had to repeat, so that this stays rare
_LONGEST_ERROR = 64 << 10

_paused_until: dict[tuple[Store, str], float] = {}  # by store and bucket


class Piece(NamedTuple):
    path: str
    start: int
    stop: int | None  # None for the object's end


def read_each(pieces: Sequence[Piece], at_once: int) -> Generator[bytes | None, None, None]:
    """The bytes of each, or None where there is no such object. It ends early, at the first that needs the client."""
    requests = filter(None, itertools.takewhile(bool, map(_read_request, pieces)))
    with closing(send_each(requests, at_once)) as replies:
        for piece, reply in zip(pieces, replies, strict=False):
            is_zipped = b"\ncontent-encoding: gzip" in b"".join(reply.headers).lower()  # which GcsStore undoes
            if reply.status == (PARTIAL_CONTENT if piece.start or piece.stop else OK) and not is_zipped:
                yield b"".join(reply.pieces)
            elif reply.status == NOT_FOUND:
                yield None
            else:
                if reply.status != PAST_THE_END:
                    _pause("read", piece.path)
                return


def write(path: str, data: bytes) -> bool:
    """False where the client must do it."""
    if not (request := _request("write", path, lambda store: store.direct_write(path, data))):
        return False
    [reply] = send_each([request], 1)
    if reply.status != OK:
        _pause("write", path)
    return reply.status == OK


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
