"""A user's own function as a step."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.utils.shared import Shared

from imaging_io.errors import SourceError, UsageError
from imaging_io.guard import within_memory
from transforms.core.batch import Batch
from transforms.core.chain import Chain, OwnStep
from transforms.core.deferred import streaming
from transforms.core.sample import Sample
from transforms.core.step import Step

Result = Sample | np.ndarray | None


class MapBatches(OwnStep):
    """Calls `fn` on lists of up to `size` copies of samples. It returns a result for each, as that of MapSamples does.

    With `setup`, each worker process calls that once before its first samples, and then `fn(samples, setup's result)`.
    """

    def __init__(
        self, fn: Callable[..., Iterable[Result]], *, setup: Callable[[], Any] | None = None, size: int | None = None
    ) -> None:
        super().__init__()
        if size is not None and size < 1:
            raise UsageError(f"The size in MapBatches must be at least 1, not {size}.")
        self._name, self._mapper = _name_of(fn), _Mapper(fn, setup, size)

    def default_label(self) -> str:
        return f"{type(self).__name__}({self._name})"

    def code(self) -> Any:
        return self._mapper.fn, self._mapper.setup, self._mapper.size

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        chain = Chain.before(batches)
        return batches | Step(chain.run.folder if chain else None, self._mapper, yields=Batch)


class MapSamples(MapBatches):
    """Calls `fn` on a copy of each sample. It returns a Sample, just a new image, or None to drop the sample.

    A SourceError from `fn` fails the sources of that batch. Any other error fails the job.
    """

    def __init__(self, fn: Callable[[Sample], Result]) -> None:
        super().__init__(lambda samples: map(fn, samples), size=1)
        self._name = _name_of(fn)


class _Mapper:
    def __init__(self, fn: Callable[..., Iterable[Result]], setup: Callable[[], Any] | None, size: int | None) -> None:
        self.fn, self.setup, self.size = fn, setup, size
        self._shared = Shared()  # some runners copy this object for each thread of a process
        self._prepared: _Prepared | None = None

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        samples = streaming(batch.samples)  # so that only their copies are kept
        try:
            with within_memory():
                runs = iter(lambda: list(itertools.islice(samples, self.size)), [])
                batch = replace(batch, samples=tuple(sample for run in runs for sample in self._map(run)))
        except SourceError as error:
            batch = batch.stopped(error)
        yield batch

    def _map(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        if (setup := self.setup) and not self._prepared:
            self._prepared = self._shared.acquire(lambda: _Prepared(value=setup()))
        results = self.fn([_copy(sample) for sample in samples], *([self._prepared.value] if self._prepared else []))
        results = list(map(_kept, results)) if isinstance(results, Iterable) else []
        if len(results) != len(samples):
            raise UsageError(
                f"The function in MapBatches got {len(samples)} samples and returned {len(results)} results. "
                "Return one for each, with None for a sample to drop."
            )
        return (_checked(result, sample) for result, sample in zip(results, samples, strict=True) if result is not None)


class _Prepared(SimpleNamespace):
    """Shared keeps weak references, which not every value allows."""


def _name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _copy(sample: Sample) -> Sample:
    """Neighbouring samples may share memory, and so do the branches of a pipeline."""
    arrays = {name: array._replace(values=array.values.copy()) for name, array in sample.arrays.items()}
    return sample._replace(image=sample.image.copy(), features=dict(sample.features), arrays=arrays)


def _kept(result: Result) -> Result:
    """A function may give the same buffer each time, and a result is read until its shard has been uploaded."""
    if isinstance(result, Sample) and isinstance(result.image, np.ndarray):
        return _copy(result)
    return result.copy() if isinstance(result, np.ndarray) else result


def _checked(result: Sample | np.ndarray, given: Sample) -> Sample:
    result = given.with_image(result) if isinstance(result, np.ndarray) else result
    if not isinstance(result, Sample) or not isinstance(result.image, np.ndarray):
        raise UsageError(f"A step's function must return a Sample, a NumPy array or None, not {result!r:.80}.")
    if result.image.ndim < 2:
        raise UsageError("A step returned a vector as the image. Return sample.with_array('embedding', vector).")
    if "id" not in result.features:
        raise UsageError("A step returned a Sample with no id. Keep the features of the sample that it was given.")
    image = result.image[..., None] if result.image.ndim == 2 else result.image
    return result._replace(image=image, source=given.source, scan=result.scan or given.scan).without_stale_affine()
