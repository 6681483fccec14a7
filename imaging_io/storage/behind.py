"""Uploads that go on while their thread starts its next piece of work, or that go all at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager

from imaging_io.storage.held import HeldFile
from imaging_io.storage.parallel import in_parallel

_MOST_HELD = 16  # each upload that waits keeps a file open
_BLOCKS_AT_ONCE = 5  # that many units of uncompressed CT are made while one's shard and then its receipt are sent


class _Uploads(threading.local):
    def __init__(self) -> None:
        self.waiting: list[tuple[Callable[[], None], HeldFile]] | None = None  # None outside a block
        self.running = deque[Future[None]]()
        self.leader: Future[None] | None = None  # of the latest block that leads
        self.senders = ThreadPoolExecutor(_BLOCKS_AT_ONCE, "upload")  # kept, so that their connections stay open


_uploads = _Uploads()
os.register_at_fork(after_in_child=lambda: _Uploads.__init__(_uploads))


def upload(send: Callable[[], None], held: HeldFile) -> None:
    """Calls `send`, now or after the block that it is made in, and then discards the file."""
    if _uploads.waiting is None:
        _send_in_order([(send, held)])
        return
    _uploads.waiting.append((send, held))
    if len(_uploads.waiting) == _MOST_HELD:
        _start_waiting()
        finish_writes()  # the block's later files must not overtake these


def writing_behind(leads: bool = False) -> AbstractContextManager[None]:
    """Remote files made within the block are uploaded after it, in order and up to the first that fails.

    A few blocks may be under way at once. The same thread must call `finish_writes` before anything relies on them.
    The last file of each later block, such as a receipt, waits for a block that `leads`.
    """
    return _block(lambda: _start_waiting(leads))


def writing_together() -> AbstractContextManager[None]:
    """Remote files made within the block are uploaded at its end, all at once, so it cannot read them back."""
    return _block(lambda: list(in_parallel(_send_in_order, [[one] for one in _uploads.waiting or ()])))


@contextmanager
def _block(end: Callable[[], object]) -> Iterator[None]:
    if _uploads.waiting is not None:  # within another, which takes these files too
        yield
        return
    _uploads.waiting = []
    try:
        yield
        end()
    finally:
        for _, held in _uploads.waiting:
            held.discard()
        _uploads.waiting = None


def finish_writes() -> None:
    """Waits for this thread's uploads, and raises their error."""
    _wait_until(running=0)


def _wait_until(running: int) -> None:
    try:
        while len(_uploads.running) > running:
            _uploads.running.popleft().result()
    except BaseException:
        wait(_uploads.running)  # so that nothing is written, or raised, after the work has failed
        _uploads.running.clear()
        raise


def _start_waiting(leads: bool = False) -> None:
    if _uploads.waiting:
        _wait_until(running=_BLOCKS_AT_ONCE - 1)
        leader = _uploads.leader if _uploads.leader in _uploads.running else None
        _uploads.running.append(started := _uploads.senders.submit(_send_in_order, _uploads.waiting, leader))
        _uploads.leader = started if leads else leader
        _uploads.waiting = []


def _send_in_order(uploads: list[tuple[Callable[[], None], HeldFile]], leader: Future[None] | None = None) -> None:
    try:
        for send, held in uploads:
            if leader and held is uploads[-1][1]:
                leader.result()
            send()
            held.discard()  # a shard's memory need not wait for its receipt
    finally:
        for _, held in uploads:
            held.discard()
