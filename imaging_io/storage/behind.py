"""Uploads that go on while their thread starts its next piece of work."""

import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

_MOST_HELD = 16  # each upload that waits keeps a file open
_IN_MEMORY_BYTES = 32 << 20  # of one file


class HeldFile(tempfile.SpooledTemporaryFile[bytes]):
    """Holds a file until it is whole and uploaded: in memory, or if large under no name, so a kill leaves nothing."""

    def __init__(self) -> None:
        super().__init__(_IN_MEMORY_BYTES)

    def close(self) -> None:
        """Writers and clients close the stream that they are given, but an upload may have to start over."""

    def __exit__(self, *_: object) -> None:
        """As `close`."""

    def in_memory(self) -> bytes | None:
        """All of it, with no copy made."""
        return self._file.getvalue() if isinstance(self._file, io.BytesIO) else None

    def discard(self) -> None:
        super().close()


class _Uploads(threading.local):
    waiting: list[tuple[Callable[[], None], HeldFile]] | None = None  # None outside `writing_behind`
    running: Future[None] | None = None
    sender: ThreadPoolExecutor | None = None  # always the same thread, so that its connection stays open


_uploads = _Uploads()
os.register_at_fork(after_in_child=lambda: vars(_uploads).clear())


def upload(send: Callable[[], None], held: HeldFile) -> None:
    """Calls `send`, now or after the block of `writing_behind`, and then discards the file."""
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
            held.discard()
        _uploads.waiting = None


def finish_writes() -> None:
    """Waits for this thread's uploads, and raises their error."""
    running, _uploads.running = _uploads.running, None
    if running:
        running.result()


def _start_waiting() -> None:
    if _uploads.waiting:
        finish_writes()
        _uploads.sender = _uploads.sender or ThreadPoolExecutor(1, "upload")
        _uploads.running, _uploads.waiting = _uploads.sender.submit(_send_in_order, _uploads.waiting), []


def _send_in_order(uploads: list[tuple[Callable[[], None], HeldFile]]) -> None:
    try:
        for send, _ in uploads:
            send()
    finally:
        for _, held in uploads:
            held.discard()
