"""A user's own step."""

from collections.abc import Callable
from dataclasses import replace

import apache_beam as beam
import numpy as np

import transforms.core.step  # noqa: F401  (registers the coder of Batch)
from imaging_io.errors import SourceError, UsageError
from transforms.core.batch import Batch
from transforms.core.sample import Sample

SampleFn = Callable[[Sample], Sample | np.ndarray | None]


class MapSamples(beam.PTransform):
    """Calls `fn` on a copy of each sample. It returns a Sample, just a new image, or None to drop the sample.

    A SourceError from `fn` fails the sources of that batch. Any other error fails the job.
    """

    def __init__(self, fn: SampleFn) -> None:
        super().__init__()
        self.fn = fn

    def default_label(self) -> str:
        return f"MapSamples({getattr(self.fn, '__name__', type(self.fn).__name__)})"

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        return batches | beam.Map(_map_batch, self.fn)


def _map_batch(batch: Batch, fn: SampleFn) -> Batch:
    try:
        results = [_map_sample(sample, fn) for sample in batch.samples]
    except SourceError as error:
        return batch.stopped(error)
    return replace(batch, samples=tuple(sample for sample in results if sample is not None))


def _map_sample(sample: Sample, fn: SampleFn) -> Sample | None:
    # A copy, since neighbouring samples may share memory.
    result = fn(sample._replace(image=sample.image.copy(), features=dict(sample.features)))
    if result is None:
        return None
    result = sample.with_image(result) if isinstance(result, np.ndarray) else result
    if not isinstance(result, Sample) or not isinstance(result.image, np.ndarray):
        raise UsageError(f"The function in MapSamples must return a Sample, a NumPy array or None, not {result!r:.80}.")
    return result.with_image(result.image[..., None]) if result.image.ndim == 2 else result
