"""Fits the scaling and the principal components, in one pass over the rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from imaging_io.errors import UsageError
from transforms.kernels.pca import SCREE_LENGTH, Moments, Standardized, principal_axes, standardize
from transforms.pca.model import Model
from transforms.pca.parts import Part
from transforms.pca.settings import DEFAULT_COMPONENTS, PCASettings
from transforms.step import Step

Scaling = tuple[Sequence[str], Standardized]  # with the columns' names


class Standardize(beam.PTransform):
    """From Parts to one Scaling: each column's mean and scale, and the covariance of the standardised columns."""

    def __init__(self, settings: PCASettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, parts: beam.PCollection[Part]) -> beam.PCollection[Scaling]:
        folder = self._settings.output
        names = parts | "Names" >> beam.FlatMap(lambda part: [] if part.number else [part.columns.names])
        return (
            parts
            | "Read" >> Step(folder, _fitted_batches)
            | beam.CombineGlobally(_MomentsFn())
            | "Scale" >> Step(folder, _scale, beam.pvalue.AsSingleton(names), self._settings.standardize)
        )


class FitPCA(beam.PTransform):
    """From a Scaling to the Model."""

    def __init__(self, settings: PCASettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, scaling: beam.PCollection[Scaling]) -> beam.PCollection[Model]:
        return scaling | Step(self._settings.output, _fit, self._settings.components or DEFAULT_COMPONENTS)


class _MomentsFn(beam.CombineFn):
    """None stands for no rows."""

    def create_accumulator(self) -> None:
        return None

    def add_input(self, moments: Moments | None, batch: np.ndarray) -> Moments | None:
        with np.errstate(over="ignore", invalid="ignore"):  # refused at the end, by column
            return self.merge_accumulators([moments, Moments.of(batch)])

    def merge_accumulators(self, accumulators: Iterable[Moments | None]) -> Moments | None:
        merged = None
        for moments in filter(None, accumulators):
            merged = moments.merge(merged) if merged else moments
        return merged

    def extract_output(self, moments: Moments | None) -> Any:
        return moments


def _fitted_batches(part: Part) -> Iterator[np.ndarray]:
    if part.fitted:
        yield from (batch.values for batch in part.batches(carry=False) if batch.values.size)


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
