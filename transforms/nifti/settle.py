"""Settles the classes of the masks, and every scan's labels, group and split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from imaging_io.dataset.manifest import REGION
from imaging_io.errors import UsageError
from imaging_io.tables.join import join_ids
from imaging_io.tables.keys import FILE_NAME, FOLDER, IdsByKind, path_ids
from imaging_io.tables.labels import LabelTable
from transforms.cohort.append import stored_placements
from transforms.cohort.labels import Labels
from transforms.cohort.members import Subject
from transforms.cohort.placing import Cohort, place_subjects
from transforms.cohort.slide_names import SlideName, patients_from_names
from transforms.core.batch import Batch, Outcome, Stamp
from transforms.core.like import model_manifest
from transforms.core.run import Run, digest
from transforms.core.split_names import FOLD
from transforms.nifti.plan import ScanPlan
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.survey import Survey
from transforms.output.append.earlier import Earlier, Settled
from transforms.output.records import COMMON_FEATURES
from transforms.volumes.features import CHANNEL_NAMES, PATCH_CORNER, PLACE_FEATURES, SERIES_FEATURES
from transforms.volumes.masks import choose_classes, declare_regions, describe_regions

_SCANS_PER_PART, _OTHER_FILES_PER_PART = 4, 10_000


def settle(run: Run[NiftiSettings], found: Sequence[Survey | Outcome], labels: Labels) -> Iterator[ScanPlan]:
    settings, earlier = run.settings, Earlier(run)
    # A runner that retries a bundle may deliver an element twice.
    surveys = [one for _, one in sorted({s.scan.file.path: s for s in found if isinstance(s, Survey)}.items())]
    others = {one.source: one for one in found if isinstance(one, Outcome)}
    # A failed scan may be mended and appended, so it has its share of a split. One that is skipped has none.
    skipped = {s.scan.file.path: e for s in surveys if (e := s.scan.error) and e.status == "skipped"}
    others |= {path: Outcome(path).stopped(error) for path, error in skipped.items()}
    surveys = [survey for survey in surveys if survey.scan.file.path not in skipped]

    classes, notes = _classes(surveys, settings, earlier)
    own = SERIES_FEATURES | PLACE_FEATURES[settings.unit] | (declare_regions(classes) if classes else {})
    cohort, values = _place(surveys, labels.table(), settings, [*COMMON_FEATURES, *own, PATCH_CORNER], earlier)
    features = own | cohort.features
    earlier.check_features(features)
    placed = list(zip(surveys, cohort.placements, values, strict=True))
    link = earlier.link.updated(cohort.link).naming((survey.scan.name, place.group) for survey, place, _ in placed)
    run.note("cohort", cohort.facts | {"notes": cohort.facts["notes"] + notes})
    run.note_link(link)
    if len(channels := {survey.channel_names for survey in surveys}) == 1 and len(names := channels.pop()) > 1:
        run.note("channels", {CHANNEL_NAMES: names})

    stored = {one.stamp.id: one for one in sorted(earlier.settled.values(), key=lambda one: one.in_dataset)}
    taken, cases = 0, dict[str, list[ScanPlan]]()
    for survey, place, own_labels in placed:
        scan, path = survey.scan, survey.scan.file.path
        maps = [(one.digest, sorted(one.names.items())) for one in survey.maps]
        stamp = Stamp(scan.id, (survey.content,) if survey.content else (), digest(own_labels, maps))
        if (done := stored.get(scan.id)) and _is_same(done, survey, stamp):
            others |= {path: moved} if (moved := done.seen_at([scan.file])) else {}
            continue
        if not done and (other := earlier.settled.get(path)):
            other.allows(path, f"it is now the case {scan.name!r}")
        if len(cases) == settings.limit and scan.name not in cases:
            others[path] = Outcome(path, "skipped", "limit", "It lies beyond --limit.")
            continue
        outcome = Outcome(path, stamp=stamp, facts={"series_uid": scan.name, "split": place.split})
        batch = Batch((outcome,), taken // _SCANS_PER_PART, (taken,), "", place.split, link.groups[place.group])
        batch, taken = replace(batch, features=features), taken + 1
        error = scan.error or place.unlabelled_error
        plan = ScanPlan(batch.stopped(error)) if error else ScanPlan(batch, survey, own_labels, classes)
        cases.setdefault(scan.name, []).append(plan)
    for first, *channels_left in cases.values():
        yield replace(first, twins=[plan for plan in channels_left if plan.is_twin_of(first)])
        yield from (plan for plan in channels_left if not plan.is_twin_of(first))
    rest = [others[path] for path in sorted(others)]
    for part, start in enumerate(range(0, len(rest), _OTHER_FILES_PER_PART), taken // _SCANS_PER_PART + 1):
        yield ScanPlan(Batch(tuple(rest[start : start + _OTHER_FILES_PER_PART]), part))


def _classes(surveys: Sequence[Survey], settings: NiftiSettings, earlier: Earlier) -> tuple[tuple[str, ...], list[str]]:
    """Of the masks' values, with notes. There are none for a cohort without label maps."""
    model = earlier.manifest or (model_manifest(settings.like) if settings.like else None)
    if not settings.annotations and not any(survey.scan.maps for survey in surveys):
        if not settings.like and (settings.roi_classes or settings.roi != "mask"):
            raise UsageError("--roi and --roi_classes need label maps, and --input has none. Add --annotations.")
        return (), []
    named = sorted({pair for s in surveys for names in (s.known, *(m.names for m in s.maps)) for pair in names.items()})
    files = Counter(name for survey in surveys for one in survey.maps for name in {*one.names.values()})
    classes = choose_classes(settings, {name for _, name in named}, model)
    if not model and not settings.roi_classes:  # the maps' own order, so that a published cohort keeps its values
        classes = (classes[0], *dict.fromkeys(name for _, name in named if name in classes[1:]))
    return classes, describe_regions(settings, files, classes)


def _place(
    surveys: Sequence[Survey], table: LabelTable | None, settings: NiftiSettings, reserved: list[str], earlier: Earlier
) -> tuple[Cohort, list[dict[str, Any]]]:
    """The cohort, and each scan's labels with its `fold`. Only a scan with no row has an `unlabelled_error`."""
    names = [SlideName(survey.scan.name, survey.scan.file.path) for survey in surveys]
    patients = patients_from_names(names, settings.patient_regex) if names else []
    join, rows = None, np.full(len(names), -1)
    if table and names:
        # These kinds are those that repack and append find again in the records.
        paths = [name.path for name in names]
        ids: IdsByKind = {
            "series_uid": [name.slide_id for name in names],
            FILE_NAME: path_ids(paths, FILE_NAME),
            "PatientID": patients,
            FOLDER: path_ids(paths, FOLDER),
        }
        join = join_ids(table, [ids], reserved)
        rows = join.rows(ids)
    origin = "--patient_regex" if settings.patient_regex else "TCGA barcode"
    subjects = [
        Subject(name.path, [row], {origin: patient}, {"series": name.slide_id})
        for name, row, patient in zip(names, rows, patients, strict=True)
    ]
    cohort = place_subjects(
        subjects, join, settings, stored_placements(earlier, join, settings), {REGION} & {*reserved}
    )
    placements = [
        place if join and row < 0 else place._replace(unlabelled_error=None)
        for place, row in zip(cohort.placements, rows, strict=True)
    ]
    values = join.labels(rows) if join else [{} for _ in names]
    if settings.folds:
        values = [own | {FOLD: place.fold} for own, place in zip(values, placements, strict=True)]
    return cohort._replace(placements=placements), values


def _is_same(done: Settled, survey: Survey, stamp: Stamp) -> bool:
    """Whether an earlier run dealt with this very scan. Raises UsageError if the dataset holds another of its name."""
    file, content = survey.scan.file, done.stamp.files[0]
    if not done.allows(file.path, None if content.is_untouched(file) else content.difference(file)):
        return False
    if survey.scan.error:
        return done.allows(file.path, survey.scan.error.detail.rstrip("."))
    return done.allows(file.path, None if done.stamp.labels == stamp.labels else "its labels or label maps differ")
