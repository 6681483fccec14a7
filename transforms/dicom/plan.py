"""The records that a series will give, and the units that will make them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import geometry_warnings
from imaging_io.errors import SourceError
from imaging_io.manifest import Feature
from transforms.batch import BATCH_BYTES, Batch, Outcome, Unit
from transforms.cohort import FOLD
from transforms.dicom.cohort import Cohort, Place, SeriesLabels
from transforms.dicom.geometry import check_stack, record_shape
from transforms.dicom.preview import describe_stack
from transforms.dicom.series import Packed, Series, keywords
from transforms.dicom.settings import DicomSettings
from transforms.earlier import stamp
from transforms.labels import Labels
from transforms.run import Run

_UNIT_BYTES = 15e6
_BEYOND_LIMIT = SourceError("limit", "Its series lies beyond --limit.", "skipped")
_THINNED = SourceError("thinned", "Left out of the train split by --keep_fraction or --balance.", "skipped")
_PART_LISTED = SourceError(
    "series_in_dataset",
    "The dataset holds files of its series that are not among the inputs, so it cannot be ordered or told from a "
    "copy. List the whole series in --input, or leave this file out.",
)
_VOLUME_WRITTEN = SourceError(
    "volume_in_dataset",
    "The dataset holds its volume already, made without it. Use --mode=overwrite, or leave the file out.",
)


class Record(NamedTuple):
    id: str
    stack: int
    level: int | None  # its slice index; None for a volume
    labels: dict[str, Any]


class Work(NamedTuple):
    """What a unit decodes."""

    records: Sequence[Record]
    frames: dict[int, Frame]  # by index within the stack; neighbours too
    depth: int  # of the stack
    keywords: tuple[str, ...]
    preview: Mapping[str, str] | None  # facts, if this unit pictures its stack for the report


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
        return {frame.path: None for record in records for frame in self.frames(record)}

    def frames(self, record: Record) -> list[Frame]:
        stack = self.stacks[record.stack]
        return stack if record.level is None else [stack[record.level]]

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
    stamps = {path: stamp(frame.instance.file, labels_of[path]) for path, frame in files.items()}
    done = {path for path, earlier in series.settled.items() if path in files and earlier.is_done(path, stamps[path])}
    if place.earlier_records > sum(earlier.records for earlier in series.settled.values()):
        stopped = dict.fromkeys(files, _PART_LISTED) | stopped

    plan = SeriesPlan(series.key, series.stacks, [], place, (), stamps, cohort.features, keywords(settings, table))
    refusals = [check_stack(stack, settings) for stack in series.stacks]
    fold = {FOLD: place.seat.fold} if settings.folds else {}
    records, left_out = [], list(series.left_out)
    for record in _records(series.stacks, settings.unit):
        paths = plan.paths([record])
        new = [path for path in paths if path not in done]
        errors = (stopped[path] for path in paths if path in stopped)
        error = _VOLUME_WRITTEN if len(new) < len(paths) else refusals[record.stack] or next(errors, None)
        if error:
            left_out += [Outcome(path).stopped(error) for path in new]
        else:
            records.append(record._replace(labels=_record_labels(plan, record, labels_of) | fold))
    yield replace(plan, records=records, left_out=left_out)


def _records(stacks: Sequence[Sequence[Frame]], unit: str) -> Iterator[Record]:
    """With ids that do not depend on where the files lie. Images that share a UID are numbered."""
    seen = Counter[str]()
    for number, stack in enumerate(stacks):
        series_uid = stack[0].instance.series_uid
        if unit == "volume":
            yield Record(f"{series_uid}_{number}", number, None, {})
            continue
        for index, frame in enumerate(stack):
            name = f"{series_uid}_{frame.instance.sop_uid}_{frame.number}"
            seen[name] += 1
            yield Record(name if seen[name] == 1 else f"{name}_{seen[name]}", number, index, {})


def _record_labels(plan: SeriesPlan, record: Record, labels_of: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    each = [labels_of[frame.path] for frame in plan.frames(record)]
    if record.level is not None:
        return each[0]
    lists = {name for name, feature in (plan.features or {}).items() if feature.shape}
    return {name: [values[name] for values in each] if name in lists else first for name, first in each[0].items()}


def cut_units(run: Run, plan: SeriesPlan) -> Iterator[Unit]:
    """Units of about 15 MB, each of one stack."""
    if plan.left_out:
        yield Unit(Batch(tuple(plan.left_out), plan.place.part if plan.place else 0, split=plan.split))
    if plan.place is None:
        return
    settings: DicomSettings = run.settings
    by_stack = {number: list(group) for number, group in itertools.groupby(plan.records, lambda record: record.stack)}
    sizes = {number: _record_bytes(plan.stacks[number], settings) for number in by_stack}
    cuts = {number: list(_cut(plan, records, settings, sizes[number])) for number, records in by_stack.items()}
    units_of = Counter(path for chunks in cuts.values() for chunk in chunks for path in plan.paths(chunk))
    for number, chunks in cuts.items():
        stack = plan.stacks[number]
        facts = {"warning": "; ".join(warnings)} if (warnings := geometry_warnings(stack)) else {}
        facts |= {"volume": chunks[0][0].id} if settings.unit == "volume" else {}
        for position, records in enumerate(chunks):
            frames = {index: stack[index] for record in records for index in _needed(record, stack, settings)}
            outcomes = tuple(
                plan.outcome(path, units=units_of[path], facts=facts, merged=settings.unit == "volume" and order > 0)
                for order, path in enumerate(plan.paths(records))
            )
            inputs = [(index, frame.instance.file, frame.number) for index, frame in frames.items()]
            name = run.unit_name(inputs, records, plan.split, plan.place.seat.group, len(stack), facts)
            batch = Batch(
                outcomes,
                plan.place.part,
                (plan.place.rank, number, position),
                name,
                plan.split,
                plan.place.seat.group,
                features=plan.features or {},
            )
            preview = describe_stack(stack) if position == len(chunks) // 2 else None
            work = Work(records, frames, len(stack), plan.keywords, preview)
            yield Unit(batch, Packed(work), len(records), len(records) * sizes[number])


def _record_bytes(stack: Sequence[Frame], settings: DicomSettings) -> int:
    return math.prod(record_shape(stack, settings)) * np.dtype(settings.dtype).itemsize


def _needed(record: Record, stack: Sequence[Frame], settings: DicomSettings) -> range:
    if record.level is None:
        return range(len(stack))
    return range(max(record.level - settings.neighbors, 0), min(record.level + settings.neighbors + 1, len(stack)))


def _cut(plan: SeriesPlan, records: list[Record], settings: DicomSettings, size: int) -> Iterator[Sequence[Record]]:
    stack = plan.stacks[records[0].stack]
    format, span = stack[0].instance.format, 2 * settings.neighbors + 1
    # Neighbours at a unit's edges are decoded twice, so such units are longer.
    by_output = min(_UNIT_BYTES * span / size, BATCH_BYTES / (size * 4 / np.dtype(settings.dtype).itemsize))
    frames_held = BATCH_BYTES / (4 * format.rows * format.columns)
    by_input = frames_held - span + 1 if len(records) == len(stack) else frames_held / span
    most = max(1, int(min(by_output, by_input)))

    def own_file(record: Record) -> str | None:
        """A multi-frame file that fails takes its shards with it, so it shares none."""
        frame = plan.frames(record)[0]
        return frame.path if frame.instance.frames > 1 else None

    for _, group in itertools.groupby(records, own_file):
        alike = list(group)
        count = math.ceil(len(alike) / most)
        yield from (alike[len(alike) * at // count : len(alike) * (at + 1) // count] for at in range(count))
