"""Keeps a source that exhausts the memory, or that kills its worker, from stopping the job.

A process cannot report its own death. So when a local worker dies, the launcher runs its bundle again under `watch`,
hears which source is in hand, and hands a verdict on the one that keeps killing to the next worker.
"""

import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from imaging_io.errors import JobError, SourceError, is_out_of_memory, refused_bytes

# Enough for ordinary work: a batch's pixels and a few copies. A worker with less says nothing about its files.
ORDINARY_BYTES = 256 * 2**20
OUT_OF_MEMORY = SourceError(
    "out_of_memory",
    "It takes more memory than a worker can get. If the size in its header is wrong, copy or export it again; "
    "otherwise allow the job more memory, and run with --mode=append.",
)
SHORT_OF_MEMORY = "The job has too little memory for ordinary work. Allow it more, or try fewer --workers."

Trail = tuple[str, ...]  # what a worker has in hand, from the outside in: a unit, then one of its files


class _Watch(NamedTuple):
    verdicts: Mapping[str, SourceError]
    report: Callable[[Trail], None] | None


_watch: _Watch | None = None
_trail: Trail = ()
_one_reader = threading.RLock()


def watch(verdicts: Mapping[str, SourceError], report: Callable[[Trail], None] | None) -> None:
    """For a worker whose launcher retries bundles. `report` is told each change of what is in hand."""
    global _watch, _trail
    _watch, _trail = _Watch(verdicts, report), ()


def is_seeking_culprit() -> bool:
    """Whether a worker has died on this bundle, so that each unit must be finished before the next is begun."""
    return bool(_watch and _watch.report)


def is_first_attempt() -> bool:
    """Whether this bundle is known not to have run before. Other runners than ours do not tell."""
    return bool(_watch and not _watch.report)


@contextmanager
def working_on(name: str) -> Iterator[None]:
    """Wraps all parsing and decoding of one file or unit. Raises SourceError if it cannot be done in safety."""
    if _watch and name in _watch.verdicts:
        verdict = _watch.verdicts[name]
        if verdict.reason == OUT_OF_MEMORY.reason and not _started_with_room():
            raise JobError(SHORT_OF_MEMORY)
        raise SourceError(*verdict.args)
    with _reported(name, _watch.report) if _watch and _watch.report else nullcontext(), within_memory():
        yield


@contextmanager
def within_memory() -> Iterator[None]:
    """Turns a failed allocation into a SourceError where the source, and not the machine, is the cause."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if refused_bytes(error) <= ORDINARY_BYTES:
            traceback.clear_frames(error.__traceback__)  # frees what the failed attempt had taken
            if _watch or not _has_room():  # a launcher finds out more, by trying again in a fresh process
                raise
        raise SourceError(*OUT_OF_MEMORY.args) from None


@contextmanager
def _reported(name: str, report: Callable[[Trail], None]) -> Iterator[None]:
    global _trail
    # Threads that read remote files take turns, so that a death has one suspect.
    with nullcontext() if threading.current_thread() is threading.main_thread() else _one_reader:
        outer = _trail
        report(_trail := (*outer, name))
        # After any other error the bundle ends, and the launcher must still see what was in hand.
        try:
            yield
        except SourceError:
            report(_trail := outer)
            raise
        report(_trail := outer)


def _has_room() -> bool:
    try:
        return bool(b"\1" * ORDINARY_BYTES)  # written to, since a container counts only the pages that are used
    except MemoryError:
        return False


_started_with_room = functools.cache(_has_room)
