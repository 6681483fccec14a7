"""What every reader of scans is given."""

from typing import Generic, TypeVar

import apache_beam as beam

from transforms.cohort.labels import Labels, ReadLabels
from transforms.cohort.settings import CohortSettings

S = TypeVar("S", bound=CohortSettings)


class CohortReader(beam.PTransform, Generic[S]):
    """`labels` comes from ReadLabels; without it, the table that the settings name is read."""

    def __init__(self, settings: S, labels: beam.PCollection[Labels] | None = None) -> None:
        super().__init__()
        self._settings, self._labels = settings, labels

    def _labels_in(self, pipeline: beam.Pipeline) -> beam.pvalue.AsSingleton:
        return beam.pvalue.AsSingleton(self._labels or pipeline | ReadLabels(self._settings))
