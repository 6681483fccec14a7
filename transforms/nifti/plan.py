"""The records that a scan will give, and the units of work that make them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, product
from typing import Any, NamedTuple, Self

import numpy as np

from imaging_io.dataset.manifest import REGION
from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from transforms.core.batch import BATCH_BYTES, Batch, Unit
from transforms.core.packed import PicklesPacked
from transforms.core.run import Run, digest
from transforms.nifti.masks import read_mask
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.survey import Survey, scan_of_slices
from transforms.volumes.masks import count_voxels, left_out_by_roi, region_of
from transforms.volumes.patches import Corner, patch_corners, patch_id, patch_of
from transforms.volumes.plan import plan_volume
from transforms.volumes.sizes import records_of

_THINNED = SourceError("thinned", "--keep_fraction or --balance kept none of its records.", "skipped")
# Label maps, and scans that are not stored slice by slice, are read from their start for each unit. So units are few.
_LARGE_UNIT_BYTES = 4 * BATCH_BYTES


class Work(NamedTuple):
    """What a unit decodes."""

    survey: Survey
    labels: Mapping[str, Any]
    classes: tuple[str, ...]
    places: Sequence[Corner]  # as a plan's
    channel: int  # within its file
    to_end: bool  # it reads up to the file's checksum
    is_middle: bool  # of its channel's units


@dataclass(frozen=True)
class ScanPlan(PicklesPacked):
    """Follows the protocol of `transforms.cohort.thin.Thinnable`. With no survey, its batch says why not."""

    batch: Batch
    survey: Survey | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    classes: tuple[str, ...] = ()  # of its mask, if the cohort has any
    places: Sequence[Corner] = ()  # of each record: a slice's index, a patch's corner, or nothing for the volume
    regions: Sequence[str] = ()  # of each record, where records are chosen by them
    twins: Sequence[Self] = ()  # the files of its case's other channels, which keep the records that it keeps

    @property
    def key(self) -> str:
        return self.survey.scan.id if self.survey else ""

    @property
    def split(self) -> str:
        return self.batch.split

    @property
    def channels(self) -> int:
        """Of its file. Each gives a record at each place."""
        return self.survey.slices.header.channels if self.survey and self.survey.slices else 1

    def record_ids(self) -> list[str]:
        return [patch_id(self.key, place) for place in self.places]

    def record_labels(self) -> list[Mapping[str, Any]]:
        return [{**self.labels, REGION: region} for region in self.regions] or [self.labels] * len(self.places)

    def is_twin_of(self, other: Self) -> bool:
        """Whether both are channels of one case, whose records lie in the same places."""
        if not (self.survey and other.survey):
            return False
        own, theirs = (
            (survey.scan.name, survey.shape, survey.slices and survey.slices.shape, survey.maps)
            for survey in (self.survey, other.survey)
        )
        return own == theirs and (self.split, digest(self.labels)) == (other.split, digest(other.labels))

    def keep(self, mask: np.ndarray) -> Self:
        return self.without(~mask, _THINNED)

    def without(self, dropped: np.ndarray, cause: SourceError) -> Self:
        outcome, column = self.batch.outcomes[0], f"dropped_{cause.reason}"
        counts = {**outcome.counts, column: outcome.counts.get(column, 0) + int(dropped.sum()) * self.channels}
        batch = replace(self.batch, outcomes=(replace(outcome, counts=counts),))
        places, regions = list(compress(self.places, ~dropped)), list(compress(self.regions, ~dropped))
        batch, twins = batch if places else batch.stopped(cause), [one.without(dropped, cause) for one in self.twins]
        return replace(self, batch=batch, places=places, regions=regions, twins=twins)


def plan_scan(run: Run[NiftiSettings], plan: ScanPlan) -> Iterator[ScanPlan]:
    settings, survey = run.settings, plan.survey
    if survey and survey.slices:
        size, levels = settings.patch_shape(), [(level,) for level in range(survey.slices.shape[0])]
        places = levels if settings.unit == "slice" else patch_corners(survey.shape[:3], size) if size else [()]
        plan = replace(plan, places=places, twins=[replace(twin, places=places) for twin in plan.twins])
    if survey and plan.classes and settings.chooses_by_region():
        try:
            with working_on(survey.scan.file.path):
                plan = replace(plan, regions=_regions(plan, survey, settings))
        except SourceError as error:
            plan = ScanPlan(plan.batch.stopped(error), twins=[ScanPlan(one.batch.stopped(error)) for one in plan.twins])
        causes = [left_out_by_roi(region, settings) for region in plan.regions]
        if cause := next(filter(None, causes), None):
            plan = plan.without(np.array([one is not None for one in causes]), cause)
    yield plan


def cut_units(run: Run[NiftiSettings], plan: ScanPlan) -> Iterator[Unit]:
    for twin in plan.twins:
        yield from cut_units(run, twin)
    settings, survey, (outcome, *_) = run.settings, plan.survey, plan.batch.outcomes
    if not (survey and survey.slices and plan.places):
        yield Unit(plan.batch)
        return
    size = records_of(survey.shape, settings)[1]
    most = len(plan.places)
    if settings.unit == "slice":
        can_seek = not survey.slices.header.compression and survey.slices.order[0] == 0
        held = max(math.prod(survey.slices.shape[1:]) * (2 * settings.neighbors + 1), math.prod(survey.shape))
        most = max(1, (BATCH_BYTES if can_seek else _LARGE_UNIT_BYTES) // (4 * held))
    count, units = math.ceil(len(plan.places) / most), []
    for number, (channel, at) in enumerate(product(range(plan.channels), range(count))):
        places = plan.places[len(plan.places) * at // count : len(plan.places) * (at + 1) // count]
        to_end = (channel, at) == (plan.channels - 1, 0 if 0 in survey.slices.flips else count - 1)
        identity = survey.scan.file, outcome.stamp, outcome.counts, plan.classes, plan.split, plan.batch.group
        name = run.unit_name(identity, places, number, count)
        own = replace(outcome, units=count * plan.channels, counts={} if number else outcome.counts)
        batch = replace(plan.batch, outcomes=(own,), order=(*plan.batch.order, number), unit=name)
        work = Work(survey, plan.labels, plan.classes, places, channel, to_end, at == count // 2)
        units.append(Unit(batch, work, len(places), len(places) * size))
    if not survey.slices.is_streamed:
        yield from units
        return
    for start in range(0, len(units), count):  # one worker reads each channel through, in the file's order
        first, *followers = units[start : start + count][:: -1 if 0 in survey.slices.flips else 1]
        yield replace(first, followers=followers)


def _regions(plan: ScanPlan, survey: Survey, settings: NiftiSettings) -> list[str]:
    """As the records will store them."""
    assert survey.slices
    mask = read_mask(survey, range(survey.slices.shape[0]), plan.classes, settings)[0]
    if size := settings.patch_shape():
        mask = plan_volume(scan_of_slices(survey.slices, settings), settings).apply_to_labels(mask, overwrite=True)
    parts = (patch_of(mask, place, size) if size else mask[place] for place in plan.places)
    return [region_of(count_voxels(part), plan.classes)[REGION] for part in parts]
