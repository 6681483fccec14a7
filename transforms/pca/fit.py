"""Fits the scaling and the principal components, in one pass over the rows."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.core.step import Step
from transforms.kernels.pca import SCREE_LENGTH, Moments, Standardized, principal_axes, standardize
from transforms.pca import output
from transforms.pca.chunks import Chunk
from transforms.pca.model import Model
from transforms.pca.settings import DEFAULT_COMPONENTS, PCASettings

_SHUFFLED_BYTES = 2**20

Scaling = tuple[Sequence[str], Standardized]  # with the columns' names


class Standardize(beam.PTransform):
    """From Chunks to one Scaling: each column's mean and scale, and the covariance of the standardised columns."""

    def __init__(self, settings: PCASettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, chunks: beam.PCollection[Chunk]) -> beam.PCollection[Scaling]:
        folder = self._settings.output
        names = chunks | "Names" >> beam.FlatMap(lambda chunk: [] if chunk.number else [chunk.columns.names])
        return (
            chunks
            | "Read" >> Step(folder, _fitted_batches)
            | beam.CombineGlobally(_MomentsFn(folder))
            | "Scale" >> Step(folder, _scale, beam.pvalue.AsSingleton(names), self._settings.standardize)
        )


class FitPCA(beam.PTransform):
    """From a Scaling to the Model."""

    def __init__(self, settings: PCASettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, scaling: beam.PCollection[Scaling]) -> beam.PCollection[Model]:
        return scaling | Step(self._settings.output, _fit, self._settings.components or DEFAULT_COMPONENTS)


class _Spilled(NamedTuple):
    rows: int
    path: str

    def load(self) -> Moments:
        stacked = np.load(io.BytesIO(storage.read_bytes(self.path)))
        return Moments(self.rows, stacked[0].copy(), stacked[1].copy(), stacked[2:])


_Accumulator = Moments | _Spilled | None  # None stands for no rows


class _MomentsFn(beam.CombineFn):
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def create_accumulator(self) -> _Accumulator:
        return None

    def add_input(self, moments: _Accumulator, batch: np.ndarray) -> _Accumulator:
        with np.errstate(over="ignore", invalid="ignore"):  # refused at the end, by column
            return self.merge_accumulators([moments, Moments.of(batch)])

    def compact(self, moments: _Accumulator) -> _Accumulator:
        """Writes a large accumulator to a file, since a runner holds those of all bundles in memory at once."""
        if not isinstance(moments, Moments) or moments.products.nbytes <= _SHUFFLED_BYTES:
            return moments
        with storage.create(path := output.new_spill_path(self._folder)) as stream:
            np.save(stream, np.vstack([moments.origin, moments.offset, moments.products]))
        return _Spilled(moments.count, path)

    def merge_accumulators(self, accumulators: Iterable[_Accumulator]) -> Moments | None:
        merged = None
        for accumulator in filter(None, accumulators):
            moments = accumulator.load() if isinstance(accumulator, _Spilled) else accumulator
            merged = moments.merge(merged) if merged else moments
        return merged

    def extract_output(self, moments: _Accumulator) -> Any:
        return self.merge_accumulators([moments])


def _fitted_batches(chunk: Chunk) -> Iterator[np.ndarray]:
    if chunk.fitted:
        yield from (batch.values for batch in chunk.batches(carry=False) if batch.values.size)


def _scale(moments: Moments | None, names: Sequence[str], unit_variance: bool) -> Iterator[Scaling]:
    if moments is None or moments.count < 2:
        raise UsageError(f"PCA needs at least two complete rows to fit on, and --input has {int(bool(moments))}.")
    if not (finite := np.isfinite(moments.products.diagonal())).all():
        raise UsageError(f"Column {names[finite.argmin()]} has numbers too large to square. Rescale it.")
    yield names, standardize(moments, unit_variance)


def _fit(scaling: Scaling, components: int) -> Iterator[Model]:
    names, (rows, mean, scale, covariance) = scaling
    if components > rows:
        raise UsageError(f"--components={components} is more than the {rows} rows. Ask for {rows} or fewer.")
    if not covariance.trace():
        raise UsageError("Every column is constant, so there is no variance to analyse. Choose other --columns.")
    axes, shares = principal_axes(covariance, max(components, SCREE_LENGTH))
    yield Model(tuple(names), mean, scale, axes[:components], shares, rows)
