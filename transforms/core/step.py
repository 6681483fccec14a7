"""The one way in which our code runs on a worker, whatever the runner."""

import functools
import gc
import os
import pickle
import resource
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.window import GlobalWindows

from imaging_io import storage
from imaging_io.dataset.manifest import WORK_FOLDER
from imaging_io.errors import UsageError
from transforms.core import bucket_options  # noqa: F401 (Beam finds its options by their class)
from transforms.core.allocator import keep_freed_memory, share_one_heap
from transforms.core.batch import Batch
from transforms.core.notebooks import keep_interactive_beam_optional

_OPEN_FILES = 4096  # a worker keeps hundreds of connections to a bucket, and macOS starts with a limit of 256

_given: weakref.WeakKeyDictionary[PipelineOptions, dict[str, Any]] = weakref.WeakKeyDictionary()
_launchers: set[int] = set()  # ids of the processes that built a graph; a forked worker's own is not among them

keep_interactive_beam_optional()


def refusal_path(output: str) -> str:
    """Where a worker leaves a UsageError's message, for a user whose launcher did not wait for the job."""
    return storage.join(output, WORK_FOLDER, "refusal.txt")


def storage_options(options: PipelineOptions) -> dict[str, Any]:
    if options not in _given:  # Beam builds its whole parser each time it is asked
        given = options.get_all_options(drop_default=True)
        _given[options] = {name: value for name, value in given.items() if isinstance(value, str | int | float)}
    return _given[options]


class Holder(ABC):
    """A Step's function that may give an element's results along with those of a later one."""

    @abstractmethod
    def __call__(self, element: Any) -> Iterable[Any]: ...

    @abstractmethod
    def release(self) -> Iterable[Any]:
        """What is still held when a bundle ends."""


class Step(beam.PTransform):
    """FlatMap(fn, *args) for a job that writes to `output`: sets up the worker, and leaves a refusal in that folder.

    Give `yields=Batch` when `fn` does, or Beam pickles pixels just to estimate their size.
    """

    def __init__(self, output: str | None, fn: Callable[..., Iterable[Any]], *args: Any, yields: Any = Any) -> None:
        super().__init__()
        self._output, self._fn, self._args, self._yields = output, fn, args, yields

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        _launchers.add(os.getpid())
        kind = _HoldingFn if isinstance(self._fn, Holder) else _StepFn
        dofn = kind(self._output, self._fn, storage_options(elements.pipeline.options))
        return elements | "Run" >> beam.ParDo(dofn, *self._args).with_output_types(self._yields)


class Gather(Step):
    """Calls `fn(elements, *args)` once, with a list of all the elements, even if there are none."""

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        # A side input makes one step where ToList would make six.
        once = functools.partial(_without_impulse, self._fn)
        step = Step(self._output, once, beam.pvalue.AsList(elements), *self._args, yields=self._yields)
        return elements.pipeline | beam.Impulse() | step


def _without_impulse(fn: Callable[..., Iterable[Any]], _: bytes, *args: Any) -> Iterable[Any]:
    return fn(*args)


class _StepFn(beam.DoFn):
    def __init__(self, output: str | None, fn: Callable[..., Iterable[Any]], options: Mapping[str, Any]) -> None:
        self._output, self._fn, self._options = output, fn, options

    def __dir__(self) -> list[str]:
        return ["finish_bundle", "process", "setup"]  # Beam inspects each of these, eight times a step, for state

    def setup(self) -> None:
        storage.configure(self._options)
        if os.getpid() not in _launchers:  # some runners work in the caller's process, which is not ours to change
            _tune_process()

    def process(self, element: Any, *args: Any) -> Iterator[Any]:
        return self._results(self._fn, element, *args)

    def finish_bundle(self) -> Iterator[Any]:
        storage.finish_writes()  # the next stage starts only after this, so it finds them
        return iter(())

    def _results(self, fn: Callable[..., Iterable[Any]], *args: Any) -> Iterator[Any]:
        try:
            yield from fn(*args)
        except UsageError as error:
            if self._output:
                storage.write_bytes(refusal_path(self._output), str(error).encode(errors="backslashreplace"))
            raise


class _HoldingFn(_StepFn):
    _fn: Holder

    def finish_bundle(self) -> Iterator[Any]:
        yield from map(GlobalWindows.windowed_value, self._results(self._fn.release))
        storage.finish_writes()


@functools.cache
def _tune_process() -> None:
    import cv2
    import threadpoolctl

    # The runner supplies the parallelism; libraries' own threads would only compete with it.
    cv2.setNumThreads(1)
    threadpoolctl.threadpool_limits(1)
    gc.set_threshold(20_000)  # a batch makes many small objects, and no cycles
    keep_freed_memory()
    share_one_heap()  # or each thread that reads from a bucket would grow its own
    _allow_open_files()


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _BatchCoder(beam.coders.Coder):
    """Pickles, but estimates a size without doing so: Beam samples sizes even within a fused stage."""

    def encode(self, value: Batch) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Batch:
        return pickle.loads(encoded)

    def estimate_size(self, value: Batch) -> int:
        return 1000 + value.pixel_bytes

    def to_type_hint(self) -> type:
        return Batch


beam.coders.registry.register_coder(Batch, _BatchCoder)
