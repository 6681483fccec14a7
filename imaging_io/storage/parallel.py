"""Many requests at once, since each is mostly a wait."""

import functools
import itertools
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

PARALLEL_REQUESTS = 32
LARGE_REQUESTS = 4  # at once, where each result may take tens of megabytes
_MANY, _FEW = "storage-request", "storage-call"  # the names of two sets of threads
_NO_LIMIT = 2**20  # a thread starts only where none is idle, and a limit could deadlock calls within calls


@functools.cache
def _threads(name: str) -> ThreadPoolExecutor:
    """Kept for the process's life, since each thread has its own open connections."""
    return ThreadPoolExecutor(_NO_LIMIT, name)


os.register_at_fork(after_in_child=_threads.cache_clear)


def is_one_of_many() -> bool:
    """Whether this is a thread of `in_parallel`, and so must be sparing with connections."""
    return threading.current_thread().name.startswith(_MANY)


def together(calls: Sequence[Callable[[], R]]) -> list[R]:
    """For a few calls, each of which may make many requests at once."""
    return list(in_parallel(operator.call, calls, threads=_FEW))


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], at_once: int = PARALLEL_REQUESTS, threads: str = _MANY
) -> Generator[R, None, None]:
    """As `map`, on threads. It runs only `at_once` ahead of its reader, so a million items take no more memory."""
    items = iter(items)
    first = list(itertools.islice(items, max(at_once, 2)))
    if len(first) < 2 or at_once < 2:
        yield from map(function, itertools.chain(first, items))
        return
    started = deque[Future[R]]()

    def start(some: Iterable[T]) -> None:
        started.extend(_threads(threads).submit(copy_context().run, function, item) for item in some)

    try:
        start(first)
        while started:
            result = started[0].result()
            started.popleft()
            start(itertools.islice(items, 1))
            yield result
    finally:
        wait([future for future in started if not future.cancel()])
