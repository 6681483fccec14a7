"""Uploads that go on while their thread starts its next piece of work."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import BinaryIO

_MOST_HELD = 16  # each upload that waits keeps a file open


class _Uploads(threading.local):
    waiting: list[tuple[Callable[[], None], BinaryIO]] | None = None  # None outside `writing_behind`
    running: Future[None] | None = None


_uploads = _Uploads()


def upload(send: Callable[[], None], held: BinaryIO) -> None:
    """Calls `send`, now or after the block of `writing_behind`, and then closes the file."""
    if _uploads.waiting is None:
        _send_in_order([(send, held)])
        return
    _uploads.waiting.append((send, held))
    if len(_uploads.waiting) == _MOST_HELD:
        _start_waiting()


@contextmanager
def writing_behind() -> Iterator[None]:
    """Remote files made within the block are uploaded after it, in order and up to the first that fails.

    The same thread must call `finish_writes` before anything relies on them.
    """
    _uploads.waiting = []
    try:
        yield
        _start_waiting()
    finally:
        for _, held in _uploads.waiting:
            held.close()
        _uploads.waiting = None


def finish_writes() -> None:
    """Waits for this thread's uploads, and raises their error."""
    running, _uploads.running = _uploads.running, None
    if running:
        running.result()


def _start_waiting() -> None:
    if _uploads.waiting:
        finish_writes()
        thread = ThreadPoolExecutor(1)
        _uploads.running, _uploads.waiting = thread.submit(_send_in_order, _uploads.waiting), []
        thread.shutdown(wait=False)


def _send_in_order(uploads: list[tuple[Callable[[], None], BinaryIO]]) -> None:
    try:
        for send, _ in uploads:
            send()
    finally:
        for _, held in uploads:
            held.close()
