"""Gets pieces of objects in the cheapest way that is open: from what was fetched ahead, directly, or by the client."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from imaging_io.storage import direct
from imaging_io.storage.direct import Piece
from imaging_io.storage.parallel import PARALLEL_REQUESTS, in_parallel
from imaging_io.storage.sending import request
from imaging_io.storage.stores import CONNECTIONS, missing
from imaging_io.storage.versions import note_version

R = TypeVar("R")
LARGEST_OFFSET = 2**63 - 1  # S3 ignores a range that it cannot parse, and sends the whole object


@dataclass
class _Ahead:
    """The start of a file, fetched before it was asked for."""

    path: str
    asked: int  # bytes
    data: bytes
    fell_short: bool = False

    def holds(self, piece: Piece) -> bool:
        has_end = len(self.data) < self.asked
        found = piece.path == self.path and (has_end or (piece.stop is not None and piece.stop <= self.asked))
        self.fell_short |= not found
        return found


_ahead: ContextVar[_Ahead | None] = ContextVar("ahead", default=None)


def fetch(path: str, start: int, stop: int | None) -> bytes:
    [data] = fetch_each([Piece(path, start, stop)])
    return data


def fetch_each(pieces: Sequence[Piece], at_once: int = PARALLEL_REQUESTS) -> Generator[bytes, None, None]:
    """The bytes of each piece, in order. One that ends past its object comes back short."""
    if (ahead := _ahead.get()) and all(map(ahead.holds, pieces)):
        yield from (ahead.data[start:stop] for _, start, stop in pieces)
        return
    done = 0
    if all((stop or start) < LARGEST_OFFSET for _, start, stop in pieces):
        with closing(direct.read_each(pieces, at_once)) as found:
            for data in found:
                if data is None:
                    raise missing(pieces[done].path)
                yield data
                done += 1
    # Once the client has had one answer, the others may be able to go directly.
    yield from in_parallel(lambda piece: (fetch if len(pieces) > 1 else _by_client)(*piece), pieces[done:], at_once)


def map_files(function: Callable[[str], R], lengths: Mapping[str, int]) -> Iterator[R]:
    """The calls take turns on this thread while each needs only what was fetched ahead. The rest get threads."""

    def call(ahead: _Ahead) -> R:
        token = _ahead.set(ahead)
        try:
            return function(ahead.path)
        finally:
            _ahead.reset(token)

    pieces = [Piece(path, 0, length) for path, length in lengths.items()]
    with closing(direct.read_each(pieces, CONNECTIONS)) as found:
        starts = (next(found, None) for _ in lengths)
        files = (
            _Ahead(path, 0, b"", fell_short=True) if data is None else _Ahead(path, lengths[path], data)
            for path, data in zip(lengths, starts, strict=True)
        )
        for file in files:
            if file.fell_short:
                yield from in_parallel(call, itertools.chain([file], files))
                return
            yield call(file)
            if file.fell_short:
                yield from in_parallel(call, files)


def _by_client(path: str, start: int, stop: int | None) -> bytes:
    note_version(path)
    if start >= LARGEST_OFFSET:
        return b""
    try:
        return request("read", path, lambda store: store.read(path, start, stop and min(stop, LARGEST_OFFSET)))
    except EOFError:
        return b""
