"""Many requests at once, since each is mostly a wait."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

PARALLEL_REQUESTS = 32


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], at_once: int = PARALLEL_REQUESTS
) -> Generator[R, None, None]:
    """As `map`, on threads. It runs only a little ahead of its reader, so a million items take no more memory."""
    items = iter(items)
    first = list(itertools.islice(items, 2 * at_once))
    if len(first) < 2:
        yield from map(function, first)
        return
    pool = ThreadPoolExecutor(at_once)
    try:
        started = deque(pool.submit(copy_context().run, function, item) for item in first)
        while started:
            result = started.popleft().result()
            started.extend(pool.submit(copy_context().run, function, item) for item in itertools.islice(items, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
