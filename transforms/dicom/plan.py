"""The records that a series will give, with their labels; and which ones an append must make again."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from imaging_io.manifest import Feature
from transforms.batch import Outcome
from transforms.cohort import FOLD
from transforms.dicom.cohort import Cohort, Place, SeriesLabels
from transforms.dicom.geometry import check_stack
from transforms.dicom.records import Record, list_records
from transforms.dicom.series import Packed, Series, keywords
from transforms.earlier import stamp
from transforms.labels import Labels
from transforms.run import Run

_BEYOND_LIMIT = SourceError("limit", "Its series lies beyond --limit.", "skipped")
_THINNED = SourceError("thinned", "Left out of the train split by --keep_fraction or --balance.", "skipped")
_PART_LISTED = SourceError(
    "series_in_dataset",
    "The dataset holds files of its series that are not among the inputs, so it cannot be ordered or told from a "
    "copy. List the whole series in --input, or leave this file out.",
)


@dataclass(frozen=True)
class SeriesPlan:
    """Follows the protocol of `transforms.thin.Plan`."""

    key: str
    stacks: list[list[Frame]]
    left_out: list[Outcome]
    place: Place | None = None
    records: Sequence[Record] = ()
    stamps: Mapping[str, str] | None = None  # of the files that were to give records, by path
    features: Mapping[str, Feature] | None = None
    keywords: tuple[str, ...] = ()
    remade: Sequence[Record] = ()  # in the dataset already, so not to be thinned again

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans wait in a shuffle while --balance counts them."""
        return _unpack_plan, (Packed(vars(self)),)

    @property
    def split(self) -> str:
        return self.place.seat.split if self.place else ""

    def record_ids(self) -> list[str]:
        return [record.id for record in self.records]

    def record_labels(self) -> list[dict[str, Any]]:
        return [record.labels for record in self.records]

    def keep(self, mask: np.ndarray) -> Self:
        kept = replace(self, records=list(itertools.compress(self.records, mask)))
        gone = sorted(self.paths(self.records).keys() - self.paths(kept.records).keys())
        return replace(kept, left_out=[*self.left_out, *(self.outcome(path).stopped(_THINNED) for path in gone)])

    def paths(self, records: Sequence[Record]) -> dict[str, None]:
        """The files that these records account for, in order."""
        return {path: None for record in records for path in record.paths(self.stacks)}

    def outcome(self, path: str, **details: Any) -> Outcome:
        return Outcome(path, stamp=(self.stamps or {})[path], **details)


def _unpack_plan(fields: Packed[dict[str, Any]]) -> SeriesPlan:
    return SeriesPlan(**fields.unpack())


def plan_series(run: Run, packed: Packed[Series], labels: Labels, cohort: Cohort) -> Iterator[SeriesPlan]:
    series, settings, table = packed.unpack(), run.settings, labels.table()
    files, place = series.files(), cohort.places.get(series.key)
    if place is None:
        beyond = [Outcome(path).stopped(_BEYOND_LIMIT) for path in files if path not in series.settled]
        yield SeriesPlan(series.key, [], series.left_out + beyond)
        return
    values: list[dict[str, Any]] = [{} for _ in files]
    stopped: dict[str, SourceError] = {}
    if table and cohort.key:
        joined = SeriesLabels(settings, table, cohort.key)
        rows = joined.rows(files.values())
        values = joined.labels(rows)
        if error := place.seat.unlabelled_error:
            stopped = dict.fromkeys(itertools.compress(files, rows < 0), error)
    labels_of = dict(zip(files, values, strict=True))
    records = list(list_records(series.stacks, settings.unit))
    stamps = _stamps(series, records, labels_of, settings.neighbors)
    done = {path: old for path, old in series.settled.items() if path in files and old.is_done(path, stamps[path])}
    new = files.keys() - done.keys()
    if place.earlier_records > sum(earlier.records for earlier in done.values()):
        stopped = dict.fromkeys(new, _PART_LISTED) | stopped
    refusals = [check_stack(stack, settings) for stack in series.stacks]

    def error_of(record: Record) -> SourceError | None:
        errors = (stopped[path] for path in record.paths(series.stacks) if path in stopped)
        return refusals[record.stack] or next(errors, None)

    held = [r for r in records if any(path in done and done[path].in_dataset for path in r.paths(series.stacks))]
    if error := next(filter(None, map(error_of, held)), None):  # what the dataset holds must not be lost
        stopped = dict.fromkeys(new, error) | stopped
    moved = any(old.in_dataset and old.stamp != stamps[path] for path, old in done.items())
    shown = {path for record in held for path in record.paths(series.stacks, settings.neighbors)}
    added = new - stopped.keys()
    remade = held if added and (moved or added & shown) else []

    plan = SeriesPlan(series.key, series.stacks, [], place, (), stamps, cohort.features, keywords(settings, table))
    fold = {FOLD: place.seat.fold} if settings.folds else {}
    fresh, left_out, held_ids = [], list(series.left_out), {record.id for record in held}
    for record in records:
        if paths := [path for path in record.paths(series.stacks) if path in new]:
            if error := error_of(record):
                left_out += [Outcome(path).stopped(error) for path in paths]
            elif record.id not in held_ids:
                fresh.append(record)
    fresh, remade = ([r._replace(labels=_labels(plan, r, labels_of) | fold) for r in some] for some in (fresh, remade))
    yield replace(plan, records=fresh, remade=remade, left_out=left_out)


def _stamps(
    series: Series, records: Sequence[Record], labels_of: Mapping[str, dict[str, Any]], neighbors: int
) -> dict[str, str]:
    places = defaultdict(list)
    for record in records:
        place = (record.id, record.stack, record.level, len(record.frames(series.stacks, neighbors)))
        for path in record.paths(series.stacks):
            places[path].append(place)
    return {path: stamp(f.instance.file, labels_of[path], place=places[path]) for path, f in series.files().items()}


def _labels(plan: SeriesPlan, record: Record, labels_of: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    each = [labels_of[frame.path] for frame in record.frames(plan.stacks).values()]
    if record.level is not None:
        return each[0]
    lists = {name for name, feature in (plan.features or {}).items() if feature.shape}
    return {name: [values[name] for values in each] if name in lists else first for name, first in each[0].items()}
