"""--center=mean: a pass of its own over the train split, since a side input made of pixels would break fusion."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import apache_beam as beam
import numpy as np

from imaging_io import storage
from imaging_io.errors import SourceError, UsageError
from transforms.core.batch import Unit
from transforms.core.dispatch import working_on_unit
from transforms.core.run import Run
from transforms.core.split_names import TRAIN
from transforms.dicom.decode import decode_unit
from transforms.dicom.pixels import rescale_batch, resize_batch, window_batch
from transforms.dicom.settings import DicomSettings
from transforms.output.append.earlier import Earlier


class MeasureMean(beam.PTransform):
    """Gives every unit the train split's mean as its context. An append keeps the mean that the dataset has."""

    def __init__(self, settings: DicomSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, units: beam.PCollection[Unit]) -> beam.PCollection[Unit]:
        run = Run.of(units.pipeline, self._settings)
        standing = Earlier(run).manifest
        mean = standing.facts.get("mean") if standing else None
        if mean is None:
            measured = (
                units
                | beam.Filter(lambda unit: unit.work is not None and unit.batch.split == TRAIN)
                | beam.Reshuffle()
                | "Sum" >> run.step(_sum_unit)
                | "Mean" >> run.gather(_mean)
            )
            mean = beam.pvalue.AsSingleton(measured)
        return units | "Attach" >> run.step(_attach, mean)


def _sum_unit(run: Run, unit: Unit) -> Iterator[tuple[str, float, int]]:
    """The sum is kept, so that a resumed run decodes no unit for it again."""
    path = run.work_path("sums", unit.batch.unit)
    if storage.stat(path):
        total, count = json.loads(storage.read_bytes(path))
    else:
        uncentred = replace(run.settings, center="0", dtype="float32", channels=1)
        try:
            with working_on_unit(unit.batch):
                batch = decode_unit(run, unit.batch, unit.work)
                for change in (rescale_batch, resize_batch, window_batch):
                    batch = change(batch, uncentred)
        except SourceError as error:  # decoding meets it again, and accounts for it
            batch = unit.batch.stopped(error)
        total = math.fsum(sample.image.sum(dtype=np.float64) for sample in batch.samples)
        count = sum(sample.image.size for sample in batch.samples)
        if all(outcome.status == "ok" for outcome in batch.outcomes):
            storage.write_bytes(path, json.dumps([total, count]).encode())
    yield unit.batch.unit, total, count


def _mean(run: Run, sums: Sequence[tuple[str, float, int]]) -> Iterator[float]:
    units = set(sums)
    if not (count := sum(count for _, _, count in units)):
        raise UsageError(
            "--center=mean needs images in the train split, but there are none. Run with --center=0 to see why."
        )
    mean = math.fsum(total for _, total, _ in units) / count  # exact, so the same in any order
    run.note("mean", {"mean": mean, "notes": [f"The train split's mean, {mean:.6g}, was subtracted."]})
    yield mean


def _attach(run: Run, unit: Unit, mean: float) -> Iterator[Unit]:
    name = unit.batch.unit and run.unit_name(unit.batch.unit, mean)
    yield replace(unit, batch=replace(unit.batch, unit=name, context=mean))
