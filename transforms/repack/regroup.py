"""New labels, groups and splits for a dataset's records, by the same rules as for scans."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imaging_io.dataset.copies import find_copies
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import IMAGE, PIXEL_HASH, REGION, REGION_OVERLAP, Feature, Manifest
from imaging_io.dataset.shards import arrow_schema
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import find_column, loose, require_column
from imaging_io.tables.join import Join
from imaging_io.tables.labels import LabelTable
from transforms.cohort.members import SITE, Subject
from transforms.cohort.placing import Cohort, place_subjects
from transforms.cohort.record_join import Chunks, TableRows, join_records
from transforms.cohort.settings import stratify_columns
from transforms.cohort.slide_names import SlideName, patients_from_names
from transforms.cohort.splits import Placement, Side, group_key
from transforms.cohort.strata import id_features, stratified
from transforms.core.like import job_settings
from transforms.core.split_names import FOLD, UNLABELLED
from transforms.repack.settings import ROW, RepackSettings

_ID_COLUMNS = {"slide": "slide_id", "series": "series_uid", "study": "study_uid"}


class _Identity(NamedTuple):
    """What the records of one slide or series have in common."""

    group: str
    split: str
    fold: int | None
    ids: tuple[Any, ...]


@dataclass
class _Seen:
    """What was found in the records of one slide or series."""

    source: str = ""
    table_rows: set[int] = field(default_factory=set)
    values: set[tuple] = field(default_factory=set)  # of the --stratify columns


class Regrouping:
    """Reads the index to group and place every slide or series. `apply` then rewrites its rows."""

    def __init__(
        self,
        chunks: Chunks,
        manifest: Manifest,
        link: Link,
        features: Mapping[str, Feature],
        table: LabelTable | None,
        settings: RepackSettings,
    ) -> None:
        self._settings = settings
        self._resplits = bool(settings.splits or (table and table.column("split")))
        # A DICOM record stores no barcode, but the link has the sites that the input was grouped by.
        before = next((job["group_by"] for job in reversed(job_settings(manifest)) if job.get("group_by")), "")
        same_sites = loose(settings.group_by or "") == loose(before) == SITE
        self._ties = link.ties if same_sites or not settings.group_by else {}
        # Patients who share a scan must share a side too.
        copies = [sorted(map(link.key_of, groups)) for groups in find_copies(settings.folder, manifest, ["group"])]
        self._copy_of = {key: keys[0] for keys in copies for key in keys}
        self._old_folds = len(features[FOLD].classes or ()) if FOLD in features and not features[FOLD].label else 0
        # A new table replaces every label, as it would in a new run. Folds are settled along with the splits.
        kept = {name: f for name, f in features.items() if not (table if f.label else name == FOLD and self._old_folds)}
        if REGION in features and REGION_OVERLAP in kept:  # drawn on the slide, so no table could give it back
            kept[REGION] = features[REGION]
        if settings.folds and find_column(FOLD, kept):
            raise UsageError(f"--folds stores {FOLD}, which is a label of {settings.folder}. Give a table without it.")
        self._id_columns = {kind: column for kind, column in _ID_COLUMNS.items() if column in kept}
        if (column := find_column(settings.group_by or "", kept)) and not kept[column].shape:
            self._id_columns[column] = column

        self._join: Join | None = None
        self._table_rows: TableRows = lambda rows: np.full(len(rows), -1)
        if table:
            reserved = [*kept, IMAGE, PIXEL_HASH, *([ROW] if settings.row_numbers else [])]
            self._join, self._table_rows = join_records(table, chunks, link, reserved, settings.patient_regex)
        asked = [] if table else stratify_columns(settings.stratify)
        survey = self._survey(
            chunks, [require_column(name, features, "--stratify", settings.folder) for name, _ in asked]
        )
        subjects, cuts = self._subjects(survey), list[str]()
        if settings.stratify and not table:
            values = [seen.values for seen in survey.values()]
            classed, cuts = stratified(list(subjects.values()), values, settings.stratify, id_features(features))
            subjects = dict(zip(subjects, classed, strict=True))
        placements, self._new_features, self.facts, new = self._place(subjects)
        self.facts["notes"] += cuts
        scans = (one.ids.get("slide") or one.ids.get("series") or "" for one in subjects.values())
        self.link = Link(link.groups, {**link.aliases, **new.aliases}, new.ties).naming(
            zip(scans, (place.group for place in placements), strict=True)
        )
        self._placements = dict(zip(subjects, placements, strict=True))
        self.features = kept | self._new_features
        self.unlabelled: dict[str, SourceError] = {}  # by source; filled as rows are rewritten

    def apply(self, rows: pa.Table) -> pa.Table:
        """The rows with their new labels, group, split and fold, less those that have no place."""
        places = [self._placements[identity] for identity in self._identities(rows)]
        join, found = self._join, self._table_rows(rows)
        no_row = found < 0 if join else rows["split"].to_numpy() == UNLABELLED
        columns = {name: join.values(column, found) for name, column in join.stored.items()} if join else {}
        columns["group"] = [place.group for place in places]
        columns["split"] = [UNLABELLED if lacks else place.split for place, lacks in zip(places, no_row, strict=True)]
        if self._settings.folds or self._old_folds:
            columns[FOLD] = [None if lacks else place.fold for place, lacks in zip(places, no_row, strict=True)]
        new = pa.table(columns, arrow_schema(dict.fromkeys(columns, Feature("bytes")) | self._new_features))
        placed = np.ones(len(rows), bool)
        for at, source in zip(np.flatnonzero(no_row), rows["source"].filter(no_row).to_pylist(), strict=True):
            if error := places[at].unlabelled_error:
                self.unlabelled[source], placed[at] = error, False
        return pa.table({name: part[name] for part in (rows, new) for name in part.column_names}).filter(placed)

    def _identities(self, rows: pa.Table) -> Iterator[_Identity]:
        folds = rows[FOLD].to_pylist() if self._old_folds else [None] * len(rows)
        ids = zip(*(rows[column].to_pylist() for column in self._id_columns.values()), strict=True)
        return map(_Identity, rows["group"].to_pylist(), rows["split"].to_pylist(), folds, ids)

    def _survey(self, chunks: Chunks, stratify: Sequence[str]) -> dict[_Identity, _Seen]:
        survey: dict[_Identity, _Seen] = defaultdict(_Seen)
        for rows in chunks():
            values = zip(*(rows[name].to_pylist() for name in stratify), strict=True) if stratify else [()] * len(rows)
            columns = (self._identities(rows), rows["source"].to_pylist(), self._table_rows(rows).tolist(), values)
            for identity, source, row, value in zip(*columns, strict=True):
                seen = survey[identity]
                seen.source = min(seen.source or source, source)
                seen.table_rows.add(row)
                seen.values.update(_by_slice(value))
        return survey

    def _subjects(self, survey: Mapping[_Identity, _Seen]) -> dict[_Identity, Subject]:
        ids = {
            identity: {
                kind: str(one) for kind, one in zip(self._id_columns, identity.ids, strict=True) if one is not None
            }
            for identity in survey
        }
        regex = self._settings.patient_regex
        named = "series" if self._settings.kind == "nifti" else "slide"  # a NIfTI case is called after its file
        slides = [SlideName(ids[identity].get(named, ""), seen.source) for identity, seen in survey.items()]
        sharing, subjects = Counter(identity.group for identity in survey), {}
        for (identity, seen), patient in zip(survey.items(), patients_from_names(slides, regex), strict=True):
            is_unknown = sharing[identity.group] == 1 and _stands_for_itself(identity.group, ids[identity])
            subjects[identity] = Subject(
                seen.source,
                rows=sorted(seen.table_rows),
                patients={"--patient_regex" if regex else "TCGA barcode": patient},
                ids=ids[identity],
                group=None if is_unknown else identity.group,
                ties=self._ties.get(identity.group, ()),
                copy_of=self._copy_of.get(identity.group),
                labelled=identity.split != UNLABELLED,
            )
        return subjects

    def _place(self, subjects: Mapping[_Identity, Subject]) -> Cohort:
        settings = self._settings
        # Thinning comes later and goes by the index, so it needs no table.
        rules = replace(settings, folds=settings.folds or self._old_folds or None, keep_fraction=(), balance=None)
        if not self._join:  # with no new table, the records of the split `unlabelled` stay in it
            rules = replace(rules, unlabelled="keep")
        cohort = place_subjects(list(subjects.values()), self._join, rules, {})
        if self._resplits:
            return cohort
        # No new splits were asked for. Keep the new groups, and place each again where its records already are.
        grouped = [replace(one, group=new.group) for one, new in zip(subjects.values(), cohort.placements, strict=True)]
        held = place_subjects(grouped, self._join, rules, self._old_placements(subjects, cohort))
        return held._replace(facts=cohort.facts, link=cohort.link)

    def _old_placements(self, subjects: Mapping[_Identity, Subject], cohort: Cohort) -> dict[str, Placement]:
        sides: dict[str, Side] = {}
        names: dict[str, str] = {}
        for (identity, subject), new in zip(subjects.items(), cohort.placements, strict=True):
            if UNLABELLED not in (identity.split, new.split):
                side = identity.split, None if self._settings.folds else identity.fold
                other = names.setdefault(new.block, subject.name)
                if sides.setdefault(new.block, side) != side:
                    raise split_apart(other, subject.name, self._settings.folder)
        return {new.group: Placement(new.group, *sides[new.block]) for new in cohort.placements if new.block in sides}


def _by_slice(values: tuple) -> Iterable[tuple]:
    """A record's values; or each slice's, for a volume that has a label for each."""
    if not (depths := [len(value) for value in values if isinstance(value, list)]):
        return [values]
    return zip(*(value if isinstance(value, list) else [value] * depths[0] for value in values), strict=False)


def split_apart(one: str, other: str, folder: str) -> UsageError:
    return UsageError(
        f"{one} and {other} belong to one patient or group, or hold copies of one scan, but lie in different splits or "
        f"folds of {folder}. Pass --splits to draw new ones."
    )


def _stands_for_itself(group: str, ids: Mapping[str, str]) -> bool:
    """Whether a group's key was made from the slide or series itself, because its patient was not known."""
    return any(group == group_key(kind, ids[kind]) for kind in ("slide", "series") if kind in ids)
