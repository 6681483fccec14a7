"""What a local worker process does: runs the Beam bundles that come down its pipe."""

import logging
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from apache_beam.metrics.monitoring_infos import is_user_monitoring_info
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.worker import statecache, statesampler
from google.protobuf import descriptor_pool, message_factory

from imaging_io import guard
from imaging_io.errors import is_out_of_memory

_CACHED_VALUES = 10_000  # side inputs, or their keys and those of state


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


def serve(warm_up: Callable[[], object] | None, number: int, pipe: Connection) -> None:
    logging.getLogger("apache_beam.runners.common").disabled = True  # the launcher reports errors
    # Beam times each step from a sampling thread, and ends each bundle by waiting up to 0.2 s for that thread to wake.
    # Nobody reads those timings here.
    statesampler.StateSampler.run = lambda _: None
    # Beam weighs what it caches by visiting each object in it. Nothing in this cache is of use after its bundle.
    cache = statecache.StateCache(_CACHED_VALUES)
    worker_handlers.StateCache, statecache.get_deep_size = lambda _: cache, lambda *_: 1
    manager = worker_handlers.WorkerHandlerManager({}, None)
    handler = worker_handlers.EmbeddedWorkerHandler(None, _RemoteState(pipe), None, manager)
    with suppress(EOFError, ConnectionError):
        if warm_up and number == 0:
            warm_up()
        while bundle := pipe.recv():
            descriptor, request, elements, verdicts, is_watched = bundle
            guard.watch(verdicts, (lambda trail: pipe.send(("trail", trail))) if is_watched else None)
            manager.register_process_bundle_descriptor(descriptor)
            try:
                reply: tuple[Any, ...] = ("done", *_process(handler, request, _with_more(elements, pipe)))
            except Exception as error:
                if is_out_of_memory(error):  # libraries are not to be trusted after that, so a new process goes on
                    pipe.send(("out_of_memory",))
                    return
                reply = ("error", _portable(error))
            del bundle, elements  # these and the reply can each be the whole of a job's plan
            pipe.send(reply)
            del reply
            cache.invalidate_all()
    handler.stop_worker()


def _with_more(elements: list[Any], pipe: Connection) -> Iterator[Any]:
    """A bundle's input, and all that the launcher adds to it."""
    while elements:
        yield from elements
        pipe.send(("more",))
        elements = pipe.recv()


def _process(handler: Any, request: Any, elements: Iterator[Any]) -> tuple[Any, list[Any]]:
    handler.data_conn.inverse()._inputs = elements
    response = handler.push(request).get()
    if response.process_bundle.requires_finalization:  # now, since the next request may go to another process
        finalize = beam_fn_api_pb2.FinalizeBundleRequest(instruction_id=request.instruction_id)
        handler.push(beam_fn_api_pb2.InstructionRequest(finalize_bundle=finalize)).get()
    # The launcher would merge some hundred metrics of Beam's own for each bundle.
    metrics = list(filter(is_user_monitoring_info, response.process_bundle.monitoring_infos))
    result = beam_fn_api_pb2.ProcessBundleResponse(
        residual_roots=response.process_bundle.residual_roots, monitoring_infos=metrics
    )
    response.process_bundle.CopyFrom(result)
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
