"""Places a job's slides or series in groups, splits and folds, by the rules that slides, DICOM and repack share."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import REGION, Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import find_column, require_column
from imaging_io.tables.columns import MAX_CLASSES
from imaging_io.tables.join import Join
from transforms.cohort.boxes import declare_table_boxes
from transforms.cohort.members import MemberBuilder, Subject
from transforms.cohort.settings import CohortSettings, is_class
from transforms.cohort.splits import Member, Placement, assign, draw
from transforms.cohort.strata import stratified
from transforms.core.split_names import FOLD, TRAIN, UNLABELLED


class Cohort(NamedTuple):
    """All the subjects of a job, placed."""

    placements: list[Placement]  # in the subjects' order
    features: dict[str, Feature]  # the labels, those of the table's boxes, and `fold`
    facts: dict[str, Any]  # for dataset.json: grouped_by and notes
    link: Link  # its groups are not named yet


def place_subjects(
    subjects: Sequence[Subject],
    join: Join | None,
    settings: CohortSettings,
    earlier: Mapping[str, Placement],
    own_labels: Collection[str] = (),
) -> Cohort:
    """Groups and places the whole listing. Raises UsageError where that cannot be done safely.

    `earlier` has the patients of the dataset that is appended to. `own_labels` names the labels that do not come from
    the table, such as `region`, since thinning may go by those too.
    """
    features = dict(join.features) if join else {}
    _check_columns(join, settings, own_labels)
    if join and settings.box_columns:
        features |= declare_table_boxes(join, np.concatenate([subject.rows for subject in subjects]), settings)
    rows = [np.unique(np.asarray(subject.rows, np.int64)) for subject in subjects]
    all_rows = np.concatenate([np.empty(0, np.int64), *rows])
    notes = join.notes(all_rows) if join else []
    if join and settings.unlabelled == "zero" and (lost := join.lost_ids(all_rows)):
        raise UsageError(f"{lost[0]} Under --unlabelled=zero their sources would get 0.")
    if settings.stratify and all(subject.classes is None for subject in subjects):
        subjects, cuts = stratified(subjects, _stratify_values(join, rows), settings.stratify)
        notes += cuts
    builder = MemberBuilder(subjects, join, settings, {place.split for place in earlier.values()})
    members = [builder.member(subject, found[found >= 0]) for subject, found in zip(subjects, rows, strict=True)]
    keyed = list(map(_with_slide_key, members, subjects))
    with _missing_rows_first(members, join, all_rows):
        if (
            builder.split_column
            and (settings.balance or settings.keep_rules())
            and all(m.split != TRAIN for m in members)
        ):
            raise UsageError("--keep_fraction and --balance thin the split named train, but the split column has none.")
        placements, aliases = assign(keyed, settings.shares(), settings.folds, settings.seed, earlier)
    placements = [place._replace(unlabelled_error=_unlabelled_error(settings, place)) for place in placements]

    grouped_by = " and ".join(sorted(builder.origins)) or "source"
    if builder.split_column or builder.divides:
        notes.append(
            f"Sources were grouped by {grouped_by}, into {len({place.block for place in placements}):,} groups."
        )
    if join and join.table.column("split"):
        notes.append(f"The table's split column was {'followed' if builder.split_column else 'overruled by --splits'}.")
    if settings.folds:
        if find_column(FOLD, features):
            raise UsageError("--folds stores fold, and so would a label column. Leave that out of --label_columns.")
        features[FOLD] = Feature("int64", classes=tuple(range(settings.folds)))
    facts: dict[str, Any] = {"grouped_by": grouped_by, "notes": notes}
    if join and join.withheld:  # an append leaves them out too, whatever the grown table holds
        facts["withheld_columns"] = sorted(join.withheld)
    # Records store the patient's group but not the site or batch, so the link keeps those for append and repack.
    ties = {} if builder.group_kind in ("slide", "series", "study") else _ties_by_group(members, placements)
    # With one split and no folds there is nothing for an append to keep apart.
    link = Link({}, aliases if builder.split_column or builder.divides else {}, ties)
    return Cohort(placements, features, facts, link)


@contextlib.contextmanager
def _missing_rows_first(members: Sequence[Member], join: Join | None, rows: np.ndarray) -> Iterator[None]:
    """Where sources have no row, that is the likely cause of a refusal such as too few groups."""
    try:
        yield
    except UsageError as error:
        if not join or not (names := [member.name for member in members if not member.labelled]):
            raise
        first = (
            f"{len(names):,} of the {len(members):,} slides or series have no row in {join.table.spec.path}, such as "
            f"{min(names)}. Check their ids in {join.key.column}, or name another column with --label_key."
        )
        raise UsageError(
            " ".join([first, *join.table.notes, *join.lost_ids(rows), f"With the rest: {error}"])
        ) from None


def _stratify_values(join: Join | None, rows: Sequence[np.ndarray]) -> list[set[tuple]]:
    if join is None:
        raise UsageError("--stratify needs a label table. Add --labels_csv.")
    spec = join.table.spec
    known = {*join.table.text, *join.stored.values()}
    columns = [require_column(name, known, "--stratify", spec.path) for name in spec.stratify]
    return [{*zip(*(join.values(column, own[own >= 0]) for column in columns), strict=True)} for own in rows]


def _with_slide_key(member: Member, subject: Subject) -> Member:
    """Lets an append recognise a slide whose patient id was corrected. For a series, its study's key does that."""
    slide = subject.ids.get("slide")
    return replace(member, ties=(*member.ties, _slide_key(slide))) if slide else member


def _slide_key(slide: str) -> str:
    """Unlike a patient's key, it keeps the spelling: a_1 and A-1 are different slides."""
    return f"{draw(0, 'slide', slide):016x}"


def _ties_by_group(members: Sequence[Member], placements: Sequence[Placement]) -> dict[str, list[str]]:
    ties: dict[str, list[str]] = {}
    for member, place in zip(members, placements, strict=True):
        if member.ties and place.split != UNLABELLED:
            ties[place.group] = sorted({*ties.get(place.group, ()), *member.ties})
    return dict(sorted(ties.items()))


def _unlabelled_error(settings: CohortSettings, place: Placement) -> SourceError | None:
    if settings.unlabelled == "keep":
        if place.split == UNLABELLED:
            return None
        detail = f"It has no row in the label table, and its patient is in {place.split}, so it cannot be kept in "
        return SourceError("unlabelled", f"{detail}the split {UNLABELLED}. Add a row for it.", "skipped")
    if settings.unlabelled == "skip":
        return SourceError("unlabelled", "It has no row in the label table. Add one to include it.", "skipped")
    return SourceError("unlabelled", "It has no row in the label table. Add one, or pass --unlabelled=skip or keep.")


def _check_columns(join: Join | None, settings: CohortSettings, own_labels: Collection[str]) -> None:
    """A misspelt column or class must not pass for one that needs no thinning."""
    thinned = [("--keep_fraction", rule.column, rule.value) for rule in settings.keep_rules()]
    asked: list[tuple[str, str, str | None]] = [*thinned]
    if settings.balance:
        asked.append(("--balance", settings.balance, None))
    asked = [entry for entry in asked if not find_column(entry[1], own_labels)]
    for flag, name, wanted in asked:
        if join is None:
            raise UsageError(f"{flag} needs a label table. Add --labels_csv.")
        table = join.table
        if table.column(name) in table.spec.box_columns:
            raise UsageError(f"{name} belongs to boxes, not to images. Give {flag} {REGION}, their commonest class.")
        if table.column(name) and not find_column(name, join.stored):
            raise UsageError(f"{flag} goes by a stored label. Add {name} to --label_columns.")
        column = join.stored[require_column(name, join.stored, flag, table.spec.path)]
        classes = join.distinct(column, MAX_CLASSES + 1)
        if len(classes) > MAX_CLASSES:
            raise UsageError(f"{flag} needs classes, but {name} has over {MAX_CLASSES} values. Bin it in a new column.")
        if wanted is not None and not any(is_class(value, wanted) for value in classes):
            known = ", ".join(map(str, sorted(classes)[:10]))
            raise UsageError(f"{flag} names the class {wanted}, but those of {name} are {known}.")
