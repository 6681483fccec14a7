"""Local worker processes that run Beam bundles, reached over pipes."""

import gc
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.worker import statesampler
from google.protobuf import descriptor_pool, message_factory

from imaging_io.errors import JobError


def _pickle_message(message: Any) -> tuple[Any, tuple[str, bytes]]:
    return _parse_message, (message.DESCRIPTOR.full_name, message.SerializeToString())


def _parse_message(name: str, data: bytes) -> Any:
    return message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(name)).FromString(data)


# Beam's messages name a module that cannot be imported, so they do not pickle by themselves.
for _message_class in (
    beam_fn_api_pb2.ProcessBundleDescriptor,
    beam_fn_api_pb2.InstructionRequest,
    beam_fn_api_pb2.InstructionResponse,
    beam_fn_api_pb2.Elements.Data,
    beam_fn_api_pb2.Elements.Timers,
    beam_fn_api_pb2.StateKey,
):
    ForkingPickler.register(_message_class, _pickle_message)


class WorkerPool:
    """Gives each bundle to the next idle process. The first failure ends them all."""

    def __init__(self, workers: int, warm_up: Callable[[], object] | None = None) -> None:
        # A forked worker skips Beam's import, which costs seconds. Forking is unsafe on macOS.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._processes: list[Any] = []
        # The lowest number goes first, so one process runs all the small stages and loads what they need just once.
        self._idle: queue.PriorityQueue[tuple[int, Connection]] = queue.PriorityQueue()
        self._failure: BaseException | None = None
        _end_opencv_threads()
        gc.freeze()  # or the workers' collections would copy every page that they share with us
        for number in range(workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, None if number else warm_up), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._idle.put((number, ours))
        gc.unfreeze()

    def run(self, descriptor: Any, request: Any, elements: list[Any], state: Any) -> tuple[Any, list[Any]]:
        """Runs one bundle, answering its requests for side inputs and state. Returns its response and output."""
        number, pipe = self._idle.get()
        process = self._processes[number]
        try:
            pipe.send((descriptor, request, elements))
            while (message := pipe.recv())[0] == "state":
                answer = getattr(state, message[1])(*message[2])
                pipe.send(answer if message[1] == "get_raw" else None)
            if message[0] == "done":
                return message[1:]
            raise self._fail(message[1])
        except (EOFError, ConnectionError):
            process.join(1)
            raise self._fail(JobError(_obituary(process.exitcode))) from None
        finally:
            self._idle.put((number, pipe))

    def stop(self) -> None:
        """Lets idle workers tear down their DoFns and leave."""
        for _ in self._processes:
            with suppress(OSError):
                self._idle.get()[1].send(None)
        for process in self._processes:
            process.join(10)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def _fail(self, error: BaseException) -> BaseException:
        self._failure = self._failure or error
        for process in self._processes:
            process.kill()
        return self._failure


def _end_opencv_threads() -> None:
    """A forked worker would wait for ever on threads that it does not have. OpenCV starts them again when needed."""
    if cv2 := sys.modules.get("cv2"):
        threads = cv2.getNumThreads()
        cv2.setNumThreads(1)
        cv2.setNumThreads(threads)


def _obituary(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "A worker was killed, most likely for want of memory. Try fewer --workers."
    how = signal.Signals(-exit_code).name if exit_code and exit_code < 0 else f"exit status {exit_code}"
    return f"A worker died ({how})."


class _RemoteState:
    """The runner's store of side inputs and state, as a worker sees it."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def get_raw(self, *args: Any) -> Any:
        return self._ask("get_raw", args)

    def append_raw(self, *args: Any) -> Any:
        self._ask("append_raw", args)
        return worker_handlers._Future.done()

    def clear(self, *args: Any) -> Any:
        self._ask("clear", args)
        return worker_handlers._Future.done()

    @contextmanager
    def process_instruction_id(self, _: str) -> Iterator[None]:
        yield

    def done(self) -> None:
        """Nothing is buffered."""

    def _ask(self, method: str, args: tuple[Any, ...]) -> Any:
        self._pipe.send(("state", method, args))
        return self._pipe.recv()


def _serve(pipe: Connection, warm_up: Callable[[], object] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher decides when to stop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    logging.getLogger("apache_beam.runners.common").disabled = True  # the launcher reports errors
    # Nobody reads this thread's timings here, and every bundle would end by waiting up to 0.2 s for it to wake.
    statesampler.StateSampler.run = lambda _: None
    manager = worker_handlers.WorkerHandlerManager({}, None)
    handler = worker_handlers.EmbeddedWorkerHandler(None, _RemoteState(pipe), None, manager)
    if warm_up:
        warm_up()
    with suppress(EOFError, ConnectionError):
        while bundle := pipe.recv():
            descriptor, request, elements = bundle
            manager.register_process_bundle_descriptor(descriptor)
            try:
                reply: tuple[Any, ...] = ("done", *_process(handler, request, elements))
            except Exception as error:
                reply = ("error", _portable(error))
            pipe.send(reply)
    handler.stop_worker()


def _process(handler: Any, request: Any, elements: list[Any]) -> tuple[Any, list[Any]]:
    handler.data_conn.inverse()._inputs = elements
    response = handler.push(request).get()
    if response.process_bundle.requires_finalization:  # now, since the next request may go to another process
        finalize = beam_fn_api_pb2.FinalizeBundleRequest(instruction_id=request.instruction_id)
        handler.push(beam_fn_api_pb2.InstructionRequest(finalize_bundle=finalize)).get()
        response.process_bundle.requires_finalization = False
    output, handler.data_conn._inputs = handler.data_conn._inputs, []
    return response, output


def _portable(error: BaseException) -> BaseException:
    """The error as first raised, before Beam reworded it, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    while getattr(error, "_tagged_with_step", False) and error.__context__:
        error = error.__context__
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"In the worker:\n{trace}")
    return error


def _exit_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)
