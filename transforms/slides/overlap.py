"""Plans small slides in an object store side by side, since each waits for about eight requests in a row."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from imaging_io import storage
from imaging_io.guard import is_seeking_culprit
from imaging_io.slides import keeping_headers
from transforms.core.step import Holder
from transforms.slides.plan import SlidePlan
from transforms.slides.read import SlideSource

_MOST_SLIDES = 12  # each may keep 32 connections open
# Of their files together, as a stand-in for the memory that they take. A larger slide has more work than waits.
_MOST_BYTES = 256 << 20


class Planners(Holder):
    """Calls `plan` for each source. With `may_overlap` False, for one at a time."""

    def __init__(self, plan: Callable[[SlideSource], SlidePlan], may_overlap: bool) -> None:
        self._plan, self._may_overlap = plan, may_overlap
        self._started = deque[tuple[Future[SlidePlan], int]]()  # each with its bytes

    def __call__(self, source: SlideSource) -> Iterator[SlidePlan]:
        size = sum(file.size for file in source.files)
        while self._started and not self._has_room(size):
            yield self._started.popleft()[0].result()
        is_remote = source.files and storage.is_remote(source.files[0].path)
        if is_remote and self._may_overlap and self._has_room(size) and not is_seeking_culprit():
            self._started.append((_threads().submit(self._plan_and_upload, source), size))
        else:
            yield self._plan(source)

    def release(self) -> Iterator[SlidePlan]:
        while self._started:
            yield self._started.popleft()[0].result()

    def _has_room(self, size: int) -> bool:
        return len(self._started) < _MOST_SLIDES and size + sum(held for _, held in self._started) <= _MOST_BYTES

    def _plan_and_upload(self, source: SlideSource) -> SlidePlan:
        with keeping_headers():
            plan = self._plan(source)
        storage.finish_writes()  # of its preview, which only this thread can wait for
        return plan


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Kept, so that their connections stay open."""
    return ThreadPoolExecutor(_MOST_SLIDES, "planner")


os.register_at_fork(after_in_child=_threads.cache_clear)
