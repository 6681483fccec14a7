"""New labels, groups and splits for a dataset's records, by the rules that settle scans."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imaging_io.errors import SourceError, UsageError
from imaging_io.labels import Join, Key, LabelTable
from imaging_io.manifest import Feature, Manifest
from imaging_io.shards import arrow_schema
from imaging_io.tables import find_column
from transforms.cohort import FOLD, Seating, Subject, seat_subjects
from transforms.label_settings import UNLABELLED
from transforms.repack.settings import RepackSettings
from transforms.slide_cohort import SlideName, _patients_from_names, join_slides
from transforms.splits import Placement, group_key

Chunks = Callable[[], Iterator[pa.Table]]  # index rows, from the start at each call

_ID_COLUMNS = {"slide": "slide_id", "series": "series_uid", "study": "study_uid"}
# What a table may be keyed by, from fine to coarse. AccessionNumber is there only if --tags stored it.
_DICOM_KEYS = {
    "SOPInstanceUID": "sop_uid",
    "SeriesInstanceUID": "series_uid",
    "StudyInstanceUID": "study_uid",
    "AccessionNumber": "AccessionNumber",
    "PatientID": "group",
}


class _Identity(NamedTuple):
    """What the records of one slide or series have in common."""

    group: str
    split: str
    fold: int | None
    ids: tuple[Any, ...]


class Reseating:
    """Reads the index to group and place every slide or series. `apply` then rewrites its rows."""

    def __init__(
        self,
        chunks: Chunks,
        manifest: Manifest,
        features: Mapping[str, Feature],
        table: LabelTable | None,
        settings: RepackSettings,
    ) -> None:
        self._table = table
        self._has_folds = FOLD in features and not features[FOLD].label
        # A new table replaces every label, as it would in a new run.
        kept = {name: feature for name, feature in features.items() if not (table and feature.label)}
        if self._has_folds:
            del kept[FOLD]
        elif settings.folds and find_column(FOLD, kept):
            raise UsageError(
                f"--folds stores {FOLD}, but {settings.folder} has a label of that name. Give a table without it."
            )
        self._id_columns = {kind: column for kind, column in _ID_COLUMNS.items() if column in kept}
        if (column := find_column(settings.group_by or "", kept)) and not kept[column].shape:
            self._id_columns[column] = column
        self._patients = _patients_by_group(table, manifest) if table else {}
        self._slide_rows: dict[str, int] = {}
        self._join = (
            self._join_table(table, chunks, [*kept, *["row"] * bool(settings.row_numbers)], settings) if table else None
        )
        subjects = self._subjects(chunks, settings)
        folds = settings.folds or (len(features[FOLD].classes or ()) if self._has_folds else None)
        seating = self._seat(subjects, settings, folds)
        self._seats = dict(zip(subjects, seating.seats, strict=True))
        self._new = seating.features
        self.features, self.facts = kept | seating.features, seating.facts
        self.unlabelled: dict[str, SourceError] = {}  # by source; filled as rows are rewritten

    def apply(self, rows: pa.Table) -> pa.Table:
        """The rows with their new labels, group, split and fold, less those that have no place."""
        seats, found = [self._seats[identity] for identity in self._identities(rows)], self._table_rows(rows)
        lost = (found < 0) & (self._join is not None)
        columns = (
            {name: self._join.values(column, found) for name, column in self._join.stored.items()} if self._join else {}
        )
        columns["group"] = [seat.group for seat in seats]
        columns["split"] = [UNLABELLED if gone else seat.split for seat, gone in zip(seats, lost, strict=True)]
        if FOLD in self._new.keys() - columns.keys():
            columns[FOLD] = [None if gone else seat.fold for seat, gone in zip(seats, lost, strict=True)]
        new = pa.table(columns, arrow_schema(dict.fromkeys(columns, Feature("bytes")) | self._new))
        placed = np.ones(len(rows), bool)
        for at, source in zip(np.flatnonzero(lost), rows["source"].filter(lost).to_pylist(), strict=True):
            if error := seats[at].unlabelled_error:
                self.unlabelled[source], placed[at] = error, False
        return pa.table({name: part[name] for part in (rows, new) for name in part.column_names}).filter(placed)

    def _identities(self, rows: pa.Table) -> Iterator[_Identity]:
        folds = rows[FOLD].to_pylist() if self._has_folds else [None] * len(rows)
        ids = zip(*(rows[column].to_pylist() for column in self._id_columns.values()), strict=True)
        return map(_Identity, rows["group"].to_pylist(), rows["split"].to_pylist(), folds, ids)

    def _join_table(self, table: LabelTable, chunks: Chunks, reserved: Sequence[str], settings: RepackSettings) -> Join:
        if "slide" in self._id_columns:
            slides = {
                row["slide_id"]: SlideName(row["slide_id"], row["source"], self._patients.get(row["group"]))
                for rows in chunks()
                for row in rows.group_by(["slide_id", "source", "group"], use_threads=False).aggregate([]).to_pylist()
            }
            join, found = join_slides(list(slides.values()), table, settings.patient_regex, reserved)
            self._slide_rows = dict(zip(slides, found, strict=True))
            return join
        kinds, counts = [kind for kind, column in _DICOM_KEYS.items() if column in reserved], Counter[Key]()
        for rows in chunks():
            counts += table.count_matches({kind: self._dicom_ids(rows, kind) for kind in kinds})
        return table.join(table.choose_key(counts, kinds), reserved)

    def _dicom_ids(self, rows: pa.Table, kind: str) -> list[str | None]:
        ids = rows[_DICOM_KEYS[kind]].cast(pa.string()).to_pylist()
        return [self._patients.get(group) for group in ids] if kind == "PatientID" else ids

    def _table_rows(self, rows: pa.Table) -> np.ndarray:
        if self._join is None:
            return np.full(len(rows), -1)
        if self._slide_rows:
            return np.array([self._slide_rows[slide] for slide in rows["slide_id"].to_pylist()])
        return self._join.rows(self._dicom_ids(rows, self._join.key.kind))

    def _subjects(self, chunks: Chunks, settings: RepackSettings) -> dict[_Identity, Subject]:
        names: dict[_Identity, str] = {}
        table_rows, classes = defaultdict[_Identity, set[int]](set), defaultdict[_Identity, set[Any]](set)
        for rows in chunks():
            stratify = None if self._join else find_column(settings.stratify or "", rows.column_names)
            values = rows[stratify].to_pylist() if stratify else [None] * len(rows)
            found = self._table_rows(rows).tolist()
            for identity, source, row, value in zip(
                self._identities(rows), rows["source"].to_pylist(), found, values, strict=True
            ):
                names[identity] = min(names.get(identity, source), source)
                table_rows[identity].add(row)
                classes[identity].update(value if isinstance(value, list) else [value])
        ids = [
            {kind: str(value) for kind, value in zip(self._id_columns, one.ids, strict=True) if value is not None}
            for one in names
        ]
        slides = [SlideName(own.get("slide", ""), name) for own, name in zip(ids, names.values(), strict=True)]
        origin = "--patient_regex" if settings.patient_regex else "TCGA barcode"
        sharing = Counter(identity.group for identity in names)
        return {
            identity: Subject(
                name,
                sorted(table_rows[identity]),
                {origin: patient},
                own,
                None if sharing[identity.group] == 1 and _stands_for_itself(identity.group, own) else identity.group,
                None if self._join else classes[identity],
            )
            for (identity, name), own, patient in zip(
                names.items(), ids, _patients_from_names(slides, settings.patient_regex), strict=True
            )
        }

    def _seat(self, subjects: Mapping[_Identity, Subject], settings: RepackSettings, folds: int | None) -> Seating:
        # Thinning comes later and goes by the index, so it needs no table.
        rules = replace(settings, folds=folds, keep_fraction=(), balance=None)
        seating = seat_subjects(list(subjects.values()), self._join, rules, {})
        if settings.splits or (self._table and self._table.column("split")):
            return seating
        # No new splits were asked for. Hold each group, as it is now known, where its records are.
        places: dict[str, tuple[Placement, str]] = {}
        for (identity, subject), seat in zip(subjects.items(), seating.seats, strict=True):
            if UNLABELLED not in (identity.split, seat.split):
                place = Placement(identity.split, None if settings.folds else identity.fold)
                first, other = places.setdefault(seat.group, (place, subject.name))
                if first != place:
                    raise UsageError(
                        f"{other} and {subject.name} belong to one patient or group, but lie in different splits or "
                        f"folds of {settings.folder}. Pass --splits to draw new ones."
                    )
        grouped = [
            replace(subject, group=seat.group) for subject, seat in zip(subjects.values(), seating.seats, strict=True)
        ]
        held = seat_subjects(grouped, self._join, rules, {group: place for group, (place, _) in places.items()})
        return held._replace(facts=seating.facts)


def _stands_for_itself(group: str, ids: Mapping[str, str]) -> bool:
    """Whether a group is the stand-in of a slide or series whose patient was not known."""
    return any(group == group_key(kind, ids[kind]) for kind in ("slide", "series") if kind in ids)


def _patients_by_group(table: LabelTable, manifest: Manifest) -> dict[str, str]:
    """A dataset keeps no patient id, but a table's ids hash to the groups that it does keep."""
    aliases = manifest.facts.get("group_aliases", {})
    columns = [column for column in (table.column(table.spec.key), *table.patient_columns()[:1]) if column]
    cells = (cell for column in columns for cell in table.text[column].values.drop_null().to_pylist())
    return {aliases.get(key := group_key("patient", cell), key): cell for cell in cells}
