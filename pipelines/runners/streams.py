"""Keeps a reader that has gone, as `head` does, from changing what a job does or its exit status."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


class _Tolerant:
    """A text stream that discards what it is given once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_closed():
            self._stream.flush()

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.EIO:  # EIO: the terminal has hung up
                raise
            # Python flushes what is left when it exits, and would turn that failure into status 120.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Within it, writing to stdout or stderr succeeds with or without a reader. Also a decorator."""
    with _tolerating("stdout"), _tolerating("stderr"):
        yield


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream:
            _Tolerant(stream).flush()


@contextmanager
def _tolerating(name: str) -> Iterator[None]:
    stream = getattr(sys, name)
    if isinstance(stream, _Tolerant):
        yield
        return
    tolerant = _Tolerant(stream or open(os.devnull, "w"))  # noqa: SIM115  (None after a shell's `>&-`)
    setattr(sys, name, tolerant)
    try:
        yield
    finally:
        if getattr(sys, name) is tolerant:
            setattr(sys, name, stream)
        tolerant.flush()
