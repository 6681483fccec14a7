"""The records that a series will give, with their labels."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from imaging_io.dataset.manifest import REGION, Feature
from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from transforms.cohort.boxes import declared_box_classes, with_table_boxes
from transforms.cohort.labels import Labels
from transforms.cohort.thin import keep_fraction, keep_quota
from transforms.core.batch import Outcome, Stamp
from transforms.core.packed import Packed, PicklesPacked
from transforms.core.run import Run, digest
from transforms.core.split_names import FOLD, TRAIN
from transforms.dicom.annotations.matching import NO_MARKS, CohortMarks, StackMarks
from transforms.dicom.annotations.regions import StackRegions
from transforms.dicom.append import choose_records, stamp_files
from transforms.dicom.boxes import boxes_error, planned_region
from transforms.dicom.geometry import check_stack
from transforms.dicom.records import Record, Stacks, list_records
from transforms.dicom.series import Series, keywords
from transforms.dicom.settings import DicomSettings
from transforms.dicom.settle import SeriesCatalogue, SeriesEntry, SeriesLabels
from transforms.output.append.earlier import Earlier

_BEYOND_LIMIT = SourceError("limit", "Its series lies beyond --limit.", "skipped")
_NO_RECORDS = SourceError("series_left_out", "Its series gives no records. Its files' rows say why.", "skipped")
_THINNED = SourceError("thinned", "Left out of the train split by --keep_fraction or --balance.", "skipped")


@dataclass(frozen=True)
class SeriesPlan(PicklesPacked):
    """Follows the protocol of `transforms.cohort.thin.Thinnable`."""

    key: str
    stacks: list[list[Frame]]
    left_out: list[Outcome]
    place: SeriesEntry | None = None
    records: Sequence[Record] = ()
    stamps: Mapping[str, Stamp] = field(default_factory=dict)  # by path
    features: Mapping[str, Feature] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    remade: Sequence[Record] = ()  # in the dataset already, so left alone by Thin
    classes: tuple[str, ...] = ()  # of the masks, under --annotations
    marks: Sequence[StackMarks] = ()  # of each stack

    @property
    def split(self) -> str:
        return self.place.placement.split if self.place else ""

    def record_ids(self) -> list[str]:
        return [record.id for record in self.records]

    def record_labels(self) -> list[dict[str, Any]]:
        return [record.labels for record in self.records]

    def keep(self, mask: np.ndarray) -> Self:
        kept = replace(self, records=list(itertools.compress(self.records, mask)))
        gone = sorted(self.paths(self.records).keys() - self.paths([*kept.records, *self.remade]).keys())
        thinned = (Outcome(path, stamp=self.stamps[path]).stopped(_THINNED) for path in gone)
        return replace(kept, left_out=[*self.left_out, *thinned])

    def paths(self, records: Sequence[Record]) -> dict[str, None]:
        """The files that these records account for, in order."""
        return {path: None for record in records for path in record.paths(self.stacks)}


def plan_series(
    run: Run[DicomSettings],
    packed: Packed[Series],
    labels: Labels,
    cohort: SeriesCatalogue,
    matches: CohortMarks = NO_MARKS,
) -> Iterator[SeriesPlan]:
    series, settings, table = packed.unpack(), run.settings, labels.table()
    stacks, place = series.stacks, cohort.entries.get(series.key)
    left_out = [outcome for outcome in series.left_out if outcome.source not in matches.paths]
    marks = [matches.of(series.key, number) for number in range(len(stacks))]
    annotations = {outcome.source: outcome for own in marks for outcome in own.outcomes}
    if place is None:
        beyond = (path for path in (*series.files(), *annotations) if path not in series.settled)
        yield SeriesPlan(series.key, [], left_out + [Outcome(path).stopped(_BEYOND_LIMIT) for path in beyond])
        return
    joined = SeriesLabels(settings, table, cohort.key) if table and cohort.key else None
    labels_of, unlabelled = _join(series.files(), joined)
    refusals = [check_stack(stack, settings) for stack in stacks]
    regions = [StackRegions(*own, matches.classes, settings) for own in zip(stacks, marks, strict=True)]

    def error_of(record: Record) -> SourceError | None:
        lacks_row = not unlabelled.isdisjoint(record.paths(stacks))
        error = refusals[record.stack] or (place.placement.unlabelled_error if lacks_row else None)
        if settings.box_columns and not error:
            frame = stacks[record.stack][record.level or 0]
            error = boxes_error(labels_of[frame.path], frame)
        return error or regions[record.stack].error_of(record)

    def labelled(records: Sequence[Record]) -> list[Record]:
        fold = {FOLD: place.placement.fold} if settings.folds else {}
        records = [r._replace(labels=_labels(r, stacks, labels_of, cohort.features) | fold) for r in records]
        if settings.annotations:
            return [one for r in records for one in regions[r.stack].labelled(r)]
        return list(map(with_region_of_boxes, records)) if settings.box_columns else records

    def with_region_of_boxes(record: Record) -> Record:
        frame, classes = stacks[record.stack][record.level or 0], declared_box_classes(cohort.features)
        return record._replace(labels=record.labels | planned_region(record.labels, frame, classes, settings))

    records = list(list_records(stacks, settings.unit, place.name))
    layers = sorted({digest(layer.identity) for own in marks for layer in own.layers})
    stamps = stamp_files(series, records, labels_of, settings.neighbors, digest(layers) if layers else "")
    to_do = choose_records(series, records, stamps, error_of, place.is_part_listed, settings.neighbors)
    is_used = to_do.fresh or any(old.in_dataset for old in series.settled.values())
    left_out += [outcome if is_used else outcome.stopped(_NO_RECORDS) for outcome in annotations.values()]
    plan = SeriesPlan(
        series.key,
        stacks,
        left_out + to_do.left_out,
        place,
        labelled(to_do.fresh),
        stamps,
        cohort.features,
        keywords(settings, table),
        labelled(to_do.remade),
        matches.classes,
        marks,
    )
    are_patches_chosen = plan.remade and plan.remade[0].patch and plan.split == TRAIN
    yield replace(plan, remade=_thinned_as_before(run, plan, place.name)) if are_patches_chosen else plan


def _thinned_as_before(run: Run[DicomSettings], plan: SeriesPlan, name: str) -> list[Record]:
    """The patches to keep of volumes that are made again. New slices move them, so the old choice cannot stand.

    Under --balance each region keeps as many as the dataset has now. No volume loses all of its patches.
    """
    settings = run.settings
    thinned = keep_fraction(replace(plan, records=plan.remade), settings.keep_rules(), settings.seed)
    if settings.balance:
        held = Counter(region for id, region in Earlier(run).count_records("id", REGION) if id.startswith(f"{name}_"))
        thinned = keep_quota(thinned, REGION, settings.seed, {plan.key: held})
    spare = {record.stack: record for record in plan.remade}
    return [*thinned.records, *map(spare.__getitem__, sorted(spare.keys() - {one.stack for one in thinned.records}))]


def plan_unused(_: Run[DicomSettings], matches: CohortMarks) -> Iterator[SeriesPlan]:
    """For the rows of the annotations that no series takes."""
    yield SeriesPlan("", [], list(matches.unused))


def _join(files: Mapping[str, Frame], joined: SeriesLabels | None) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """Each file's labels, and the files that have no row."""
    if joined is None:
        return {path: {} for path in files}, set()
    rows = joined.rows(files.values())
    labels = with_table_boxes(joined.labels(rows), joined.join, rows)
    return dict(zip(files, labels, strict=True)), set(itertools.compress(files, rows < 0))


def _labels(
    record: Record, stacks: Stacks, labels_of: Mapping[str, dict[str, Any]], features: Mapping[str, Feature]
) -> dict[str, Any]:
    each = [labels_of[frame.path] for frame in record.frames(stacks).values()]
    if record.level is not None:
        return each[0]
    lists = {name for name, feature in features.items() if feature.shape}
    return {name: [values[name] for values in each] if name in lists else first for name, first in each[0].items()}
