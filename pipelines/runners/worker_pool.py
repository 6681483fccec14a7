"""Local worker processes that run Beam bundles, reached over pipes."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from apache_beam.portability.api import beam_fn_api_pb2

from imaging_io.errors import SourceError
from imaging_io.guard import Trail
from pipelines.runners import worker
from pipelines.runners.inquest import Death, Inquest
from pipelines.runners.nursery import Nursery

# A bundle's end leaves its worker idle until the last upload is in. So a short bundle takes over the input of those
# that wait. A long one does not, since a worker's death loses all of its bundle.
_SHORT_SECONDS = 10


class WorkerPool:
    """Gives each bundle to the next idle process. A dead one is replaced, but the first error ends them all."""

    def __init__(self, workers: int, warm_up: Callable[[], object] | None = None) -> None:
        self._nursery = Nursery(functools.partial(worker.serve, warm_up))
        self._pipes = [self._nursery.start(number) for number in range(workers)]
        # The lowest number goes first, so one process runs all the small stages and loads what they need just once.
        self._idle: queue.PriorityQueue[int] = queue.PriorityQueue()
        for number in range(workers):
            self._idle.put(number)
        self._next_in_line = threading.Lock()
        self._waiting: dict[str, list[Any]] = {}  # the input of each bundle that has no worker yet
        self._verdicts: dict[str, SourceError] = {}  # on the files and units that kill workers
        self._failure: BaseException | None = None

    def run(self, descriptor: Any, request: Any, elements: list[Any], state: Any) -> tuple[Any, list[Any]]:
        """Runs one bundle, answering its requests for side inputs and state. Returns its response and output."""
        inquest, name = Inquest(), request.instruction_id
        self._waiting[name] = elements
        try:
            while True:
                with self._worker(alone=inquest.needs_all_memory) as number:
                    if not inquest.has_begun and self._waiting.pop(name, None) is None:  # another took it over
                        return beam_fn_api_pb2.InstructionResponse(instruction_id=name), []
                    bundle = (descriptor, request, elements, self._verdicts.copy(), inquest.has_begun)
                    result = self._attempt(number, bundle, state)
                if not isinstance(result, Death):
                    return result
                for culprit, verdict in inquest.record(result).items():
                    logging.getLogger(__name__).warning("Gave up on %s: %s", culprit, verdict)
                    self._verdicts[culprit] = verdict
        except Exception as error:
            self._failure = self._failure or error
        self.kill()
        raise self._failure

    def stop(self) -> None:
        """Lets idle workers tear down their DoFns and leave."""
        self._retire(range(len(self._pipes)))

    def kill(self) -> None:
        self._nursery.close()

    @contextmanager
    def _worker(self, alone: bool) -> Iterator[int]:
        """An idle worker's number. With `alone`, waits until all are idle and restarts them, to free their memory."""
        with self._next_in_line:
            numbers = [self._idle.get() for _ in range(len(self._pipes) if alone else 1)]
        try:
            if alone:
                self._retire(numbers)
                for number in numbers:
                    self._replace(number)
            yield numbers[0]
        finally:
            for number in numbers:
                self._idle.put(number)

    def _attempt(self, number: int, bundle: tuple[Any, ...], state: Any) -> tuple[Any, list[Any]] | Death:
        pipe, changed_state, kind = self._pipes[number], False, ""
        trail: Trail = ()
        _, request, elements, _, is_retry = bundle
        short_until = 0 if is_retry else time.monotonic() + _SHORT_SECONDS
        with suppress(EOFError, OSError):
            pipe.send(bundle)
            while (kind := (message := pipe.recv())[0]) in ("state", "trail", "more"):
                if kind == "trail":
                    trail = message[1]
                elif kind == "more":
                    more = self._take_over(request.instruction_id) if time.monotonic() < short_until else []
                    elements += more  # for a retry
                    pipe.send(more)
                else:
                    answer = getattr(state, message[1])(*message[2])
                    changed_state |= message[1] != "get_raw"
                    pipe.send(answer if message[1] == "get_raw" else None)
        if kind == "done":
            return message[1:]
        if kind == "error":
            raise message[1]
        exit_code = self._nursery.wait(number)
        self._replace(number)
        death = Death(None if kind == "out_of_memory" else exit_code, trail)
        if changed_state:  # Beam's store cannot roll back, so a second attempt would count elements twice
            raise death.job_error()
        return death

    def _take_over(self, name: str) -> list[Any]:
        """The input of a waiting bundle, as that of the one named. Beam runs one stage at a time, so it fits."""
        try:
            _, elements = self._waiting.popitem()
        except KeyError:
            return []
        for element in elements:
            element.instruction_id = name
        return elements

    def _retire(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            with suppress(OSError):
                self._pipes[number].send(None)
        for number in numbers:
            self._nursery.wait(number)

    def _replace(self, number: int) -> None:
        self._pipes[number].close()
        self._pipes[number] = self._nursery.start(number)
