"""Many HTTP requests at once from one thread, by libcurl. A thread for each would cost four times the CPU."""

import functools
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from imaging_io.errors import StorageError
from imaging_io.storage.parallel import is_one_of_many
from imaging_io.storage.stores import CONNECT_SECONDS, CONNECTIONS, READ_SECONDS, Request

_BUFFER_BYTES, _UPLOAD_BYTES = 256 << 10, 1 << 20
_MOVE_SECONDS = 0.003  # libcurl looks at every transfer each time, which takes longer than to parse a header
_MOST_FOR_ONE_OF_MANY = 12  # or 32 threads, which keep their connections, would pass the usual limit of 1,024 files


@dataclass(eq=False)
class Reply:
    status: int | None = None  # None while it is awaited, and 0 where it did not arrive whole
    headers: list[bytes] = field(default_factory=list)  # lines
    pieces: list[bytes] = field(default_factory=list)  # of the body


class _Session:
    """One thread's open connections."""

    def __init__(self) -> None:
        import pycurl  # not for jobs on a disk

        try:
            self._multi = pycurl.CurlMulti()
        except pycurl.error as error:  # it names no cause, but it must open a file
            raise StorageError(f"Too many files are open ({error}). Raise the limit, as by `ulimit -n 4096`.") from None
        self._curl, self._awaited = pycurl, dict[Any, Reply]()
        self._multi.setopt(pycurl.M_MAXCONNECTS, CONNECTIONS)
        # Handles, which take long to set up. Those that sign are kept apart, since they hold a secret.
        self._idle: dict[bool, list[Any]] = {False: [], True: []}
        self._moved = 0.0

    def start(self, request: Request) -> Reply:
        idle = self._idle[bool(request.signer)]
        handle = idle.pop() if idle else self._new_handle()
        handle.signs = bool(request.signer)
        self._awaited[handle] = reply = self._aim(handle, request)
        self._multi.add_handle(handle)
        return reply

    def upload(self, request: Request) -> int:
        """Outside the loop of the other transfers, since libcurl then waits for the socket without Python's lock."""
        curl, handle, body = self._curl, self._uploader, request.body
        assert body
        self._aim(handle, request)
        handle.setopt(curl.INFILESIZE_LARGE, body.size)
        handle.setopt(curl.READFUNCTION, body.read)
        handle.setopt(curl.SEEKFUNCTION, body.seek)  # to start over, where the server had closed the connection
        try:
            handle.perform()
            return handle.getinfo(curl.RESPONSE_CODE)
        except curl.error:
            return 0
        finally:
            handle.unsetopt(curl.READFUNCTION)  # or the handle would keep the body
            handle.unsetopt(curl.SEEKFUNCTION)

    @functools.cached_property
    def _uploader(self) -> Any:
        curl, handle = self._curl, self._new_handle()
        handle.setopt(curl.UPLOAD, True)
        handle.setopt(curl.UPLOAD_BUFFERSIZE, _UPLOAD_BYTES)
        if threading.current_thread() is threading.main_thread():  # Ctrl-C takes effect only when Python code runs
            handle.setopt(curl.NOPROGRESS, False)
            handle.setopt(curl.XFERINFOFUNCTION, lambda *_: None)
        return handle

    def _new_handle(self) -> Any:
        curl = self._curl
        settings = {
            curl.PATH_AS_IS: True,  # an object's name may hold /../
            curl.HTTP_VERSION: curl.CURL_HTTP_VERSION_1_1,  # version 2 would put all requests on one connection
            curl.PROXY: "",
            curl.NOSIGNAL: True,
            curl.CONNECTTIMEOUT: CONNECT_SECONDS,
            curl.LOW_SPEED_LIMIT: 1,
            curl.LOW_SPEED_TIME: READ_SECONDS,
            curl.BUFFERSIZE: _BUFFER_BYTES,
        }
        handle = curl.Curl()
        for setting in settings.items():
            handle.setopt(*setting)
        return handle

    def _aim(self, handle: Any, request: Request) -> Reply:
        curl, reply = self._curl, Reply()
        handle.setopt(curl.URL, request.url)
        headers = [f"{name}: {value}" for name, value in request.headers.items()]
        handle.setopt(curl.HTTPHEADER, [*headers, "Expect:"])  # without a value, libcurl's own is left out
        if request.signer:
            handle.setopt(curl.PATH_AS_IS, False)  # or libcurl refuses to sign
            handle.setopt(curl.AWS_SIGV4, f"aws:amz:{request.signer.region}:s3")
            handle.setopt(curl.USERNAME, request.signer.key_id)
            handle.setopt(curl.PASSWORD, request.signer.secret)
        handle.setopt(curl.CAINFO, request.certificates)
        handle.setopt(curl.MAXFILESIZE_LARGE, request.longest_reply)
        handle.setopt(curl.HEADERFUNCTION, reply.headers.append)
        handle.setopt(curl.WRITEFUNCTION, reply.pieces.append)
        return reply

    def move_on(self) -> None:
        """Sends and receives all that it can without waiting."""
        self._multi.perform()
        _, whole, broken = self._multi.info_read()
        for handle in whole:
            self._end(handle, handle.getinfo(self._curl.RESPONSE_CODE))
        for handle, *_ in broken:
            self._end(handle, 0)
        self._moved = time.monotonic()

    def wait_for(self, reply: Reply) -> None:
        """Now and then moves the other transfers on, even if this one is complete."""
        if reply.status is not None and time.monotonic() < self._moved + _MOVE_SECONDS:
            return
        while True:
            self.move_on()
            if reply.status is not None:
                return
            # This does not see libcurl's timers, nor sockets numbered past 1,023, and then may not wait at all.
            if not self._multi.select(0.01):
                time.sleep(0.001)

    def give_up(self, replies: Collection[Reply]) -> None:
        for handle in [handle for handle, reply in self._awaited.items() if reply in replies]:
            self._end(handle, 0)

    def _end(self, handle: Any, status: int) -> None:
        self._multi.remove_handle(handle)
        self._awaited.pop(handle).status = status
        handle.unsetopt(self._curl.WRITEFUNCTION)  # or the handle would keep the body
        self._idle[handle.signs].append(handle)


_own = threading.local()  # `session`
_sessions = weakref.WeakSet[_Session]()
_of_parent: list[_Session] = []  # a forked child must neither use nor close these, as it shares their sockets
os.register_at_fork(
    before=lambda: _of_parent.extend(_sessions),
    after_in_parent=_of_parent.clear,
    after_in_child=lambda: vars(_own).clear(),
)


def send_each(requests: Iterable[Request | Reply], at_once: int) -> Generator[Reply, None, None]:
    """The replies in order, with `at_once` requests under way meanwhile. For one thread, which must close it.

    A reply from `send_early` takes the place of its request.
    """
    requests, started = iter(requests), deque[Reply]()

    def start(count: int) -> None:
        some = itertools.islice(requests, count)
        started.extend(one if isinstance(one, Reply) else _own_session().start(one) for one in some)

    try:
        start(min(at_once, _MOST_FOR_ONE_OF_MANY) if is_one_of_many() else at_once)
        while started:
            _own_session().wait_for(started[0])
            start(1)
            yield started.popleft()
    finally:
        give_up(started)


def send_early(requests: Iterable[Request]) -> list[Reply]:
    """Does not wait. The replies gather in the sockets' buffers until this thread next turns to any transfer."""
    if replies := [_own_session().start(request) for request in requests]:
        _own_session().move_on()
    return replies


def upload(request: Request) -> int:
    """The reply's status, or 0 where there was none."""
    return _own_session().upload(request)


def give_up(replies: Collection[Reply]) -> None:
    if replies:
        _own_session().give_up(replies)


def _own_session() -> _Session:
    if not hasattr(_own, "session"):
        _own.session = _Session()
        _sessions.add(_own.session)
    return _own.session
