"""--center=mean. The train split passes all steps before Window once for its mean, and then every unit does.

The mean rides on the units of the second pass, since a side input to Window would send pixels through a shuffle.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import apache_beam as beam
import numpy as np

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.core.batch import Batch, Unit
from transforms.core.chain import Chain, Reading
from transforms.core.dispatch import DecodeUnits, DispatchUnits
from transforms.core.run import Run
from transforms.core.split_names import TRAIN
from transforms.output.append.earlier import Earlier
from transforms.volumes.on_demand import on_demand
from transforms.volumes.settings import VolumeSettings

Batches: TypeAlias = beam.PCollection[Batch]


def decode_scans(
    units: beam.PCollection[Unit], settings: VolumeSettings, decode: Callable[[Batch, Any], Batch], reading: Reading
) -> Batches:
    """A reader's last step. Where a mean must be measured, it gives the first pass, and Window adds the second."""
    run = Run.of(units.pipeline, settings)
    decode = functools.partial(on_demand, decode) if settings.unit == "volume" else decode
    if settings.fixed_center() is None and not settings.plan_only:
        standing = Earlier(run).manifest
        if not standing or "mean" not in standing.facts:
            train = units | beam.Filter(lambda unit: unit.work is not None and unit.batch.split == TRAIN)
            return train | "SpreadTrain" >> beam.Reshuffle() | _FirstPass(settings, decode, reading, units)
        units |= "Attach" >> run.step(_attach, standing.facts["mean"])
    return units | DispatchUnits(settings) | DecodeUnits(settings, decode, reading)


def with_mean(chain: Chain, batches: Batches, uncentred: Callable[[Batches], Batches]) -> Batches:
    """All batches as the chain gives them, each with the mean of what `uncentred` makes of the train split's."""
    first, run = chain.start, chain.run
    if not isinstance(first, _FirstPass):
        return batches
    if first.units is None:
        raise UsageError("--center=mean serves one Window. Make each centred dataset in a pipeline of its own.")
    mean = uncentred(batches) | "Sum" >> run.step(_sum_batch) | "Mean" >> run.gather(_mean)
    units, first.units = first.units | "Attach" >> run.step(_attach, beam.pvalue.AsSingleton(mean)), None
    batches = units | DispatchUnits(run.settings) | DecodeUnits(run.settings, first.decode, first.reading)
    for number, transform in enumerate(chain.transforms):
        batches |= f"Again{number}" >> transform
    return batches


class _FirstPass(DecodeUnits):
    def __init__(
        self, settings: VolumeSettings, decode: Callable[[Batch, Any], Batch], reading: Reading, units: beam.PCollection
    ) -> None:
        super().__init__(settings, decode, reading, is_done=_has_sum)
        self.units: beam.PCollection[Unit] | None = units  # all of them, until Window has made the second pass

    def check_finished(self, chain: Chain) -> None:
        if any("center" in step.applies for step in chain.steps):
            return
        raise UsageError("The reader has --center=mean, but no step applies it. Add Window before each writer.")


def _sum_path(run: Run[VolumeSettings], unit: str) -> str:
    return run.work_path("sums", run.unit_name(unit, [branch.unit_name("") for branch in run.branches()]))


def _has_sum(run: Run[VolumeSettings], unit: str) -> bool:
    return storage.stat(_sum_path(run, unit)) is not None


def _sum_batch(run: Run[VolumeSettings], batch: Batch) -> Iterator[tuple[str, float, int]]:
    """The sum is kept, so that a resumed run decodes no unit for it again."""
    if batch.replayed:
        total, count = json.loads(storage.read_bytes(_sum_path(run, batch.unit)))
    else:
        total = math.fsum(sample.image.sum(dtype=np.float64) for sample in batch.samples)
        count = sum(sample.image.size for sample in batch.samples)
        if all(outcome.status == "ok" for outcome in batch.outcomes):
            storage.write_bytes(_sum_path(run, batch.unit), json.dumps([total, count]).encode())
    yield batch.unit, total, count


def _mean(run: Run[VolumeSettings], sums: Sequence[tuple[str, float, int]]) -> Iterator[float]:
    units = set(sums)
    if not (count := sum(count for _, _, count in units)):
        raise UsageError(
            "--center=mean needs images in the train split, but there are none. Run with --center=0 to see why."
        )
    mean = math.fsum(total for _, total, _ in units) / count  # exact, so the same in any order
    run.note("mean", {"mean": mean, "notes": [f"The train split's mean, {mean:.6g}, was subtracted."]})
    yield mean


def _attach(run: Run[VolumeSettings], unit: Unit, mean: float) -> Iterator[Unit]:
    name = unit.batch.unit and run.unit_name(unit.batch.unit, mean)
    followers = [one for follower in unit.followers for one in _attach(run, follower, mean)]
    yield replace(unit, batch=replace(unit.batch, unit=name, mean=mean), followers=followers)
