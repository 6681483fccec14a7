"""From sources' ids and rows to their groups and splits: the rules that slides, DICOM and repack share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import caseless, find_column, loose, require_column
from imaging_io.tables.columns import MAX_CLASSES
from imaging_io.tables.labels import Join
from transforms.cohort.settings import KeepRule, split_name
from transforms.cohort.splits import Member, Placement, assign, draw, group_key
from transforms.core.split_names import FOLD, TRAIN, UNLABELLED

# What anonymisers write for every patient alike.
_NO_PATIENT = {"", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "na", "n/a", "removed"}


class CohortSettings(Protocol):
    """LabelSettings and SplitSettings together, with a seed."""

    @property
    def seed(self) -> int: ...
    @property
    def labels_csv(self) -> str | None: ...
    @property
    def patient_regex(self) -> str | None: ...
    @property
    def unlabelled(self) -> str: ...
    @property
    def splits(self) -> tuple[str, ...]: ...
    @property
    def group_by(self) -> str | None: ...
    @property
    def ignore_patients(self) -> bool: ...
    @property
    def stratify(self) -> str | None: ...
    @property
    def folds(self) -> int | None: ...
    @property
    def balance(self) -> str | None: ...
    def shares(self) -> dict[str, float]: ...
    def keep_rules(self) -> list[KeepRule]: ...


@dataclass(frozen=True)
class Subject:
    """A slide or a series. All but `name` may be left out."""

    name: str  # for messages: a path
    rows: Sequence[int] | np.ndarray = ()  # its rows in the join; -1 and repeats are fine
    patients: Mapping[str, str | None] = field(default_factory=dict)  # by origin, as in {"PatientID": "123"}
    # What --group_by may name besides a column, as in {"study": uid, "series": uid}. A study stands in for its patient.
    ids: Mapping[str, str | None] = field(default_factory=dict)
    group: str | None = None  # its key in the dataset that it comes from, when repacking
    classes: Collection[Any] | None = None  # its values of --stratify, where these are not in the table
    ties: Sequence[str] = ()  # what --group_by made of it in that dataset
    copy_of: str | None = None  # the key of a patient with whom it shares a scan
    labelled: bool = True  # where there is no table to tell


class Seat(NamedTuple):
    """Where a subject's records go."""

    group: str  # the patient's key, which `Link.naming` turns into what records store
    split: str  # for records that have a row; and for all, with no table
    fold: int | None
    # Why its records that have no row are left out. Where this is None, they go to the split `unlabelled`.
    unlabelled_error: SourceError | None
    block: str  # shared by the groups that --group_by holds together


class Seating(NamedTuple):
    seats: list[Seat]
    features: dict[str, Feature]  # the labels, and `fold`
    facts: dict[str, Any]  # for dataset.json: grouped_by and notes
    link: Link  # its groups are not named yet


def seat_subjects(
    subjects: Sequence[Subject],
    join: Join | None,
    settings: CohortSettings,
    earlier: Mapping[str, Placement],
    own_labels: Collection[str] = (),
) -> Seating:
    """Groups and places the whole listing. Raises UsageError where that cannot be done safely.

    `own_labels` are those that records get from elsewhere than the table, and that thinning may go by.
    """
    features = dict(join.features) if join else {}
    _check_columns(subjects, join, settings, own_labels)
    rows = [np.unique(np.asarray(subject.rows, np.int64)) for subject in subjects]
    builder = _MemberBuilder(subjects, join, settings, {place.split for place in earlier.values()})
    members = [builder.member(subject, found[found >= 0]) for subject, found in zip(subjects, rows, strict=True)]
    if builder.split_column and (settings.balance or settings.keep_rules()) and all(m.split != TRAIN for m in members):
        raise UsageError("--keep_fraction and --balance thin the split named train, but the split column has none.")
    anchored = list(map(_anchored, members, subjects))
    groups, placements, aliases, blocks = assign(anchored, settings.shares(), settings.folds, settings.seed, earlier)
    seats = [
        Seat(group, *placements[group], _unlabelled_error(settings, placements[group]), blocks[group])
        for group in groups
    ]

    grouped_by = " and ".join(sorted(builder.origins)) or "source"
    notes = join.notes(np.concatenate([np.empty(0, np.int64), *rows])) if join else []
    if builder.split_column or builder.divides:
        notes.append(f"Sources were grouped by {grouped_by}, into {len(set(blocks.values())):,} groups.")
    if join and join.table.column("split"):
        notes.append(f"The table's split column was {'followed' if builder.split_column else 'overruled by --splits'}.")
    if settings.folds:
        if find_column(FOLD, features):
            raise UsageError("--folds stores fold, and so would a label column. Leave that out of --label_columns.")
        features[FOLD] = Feature("int64", classes=tuple(range(settings.folds)))
    facts: dict[str, Any] = {"grouped_by": grouped_by, "notes": notes}
    if join and join.withheld:  # an append leaves them out too, whatever the grown table holds
        facts["withheld_columns"] = sorted(join.withheld)
    # `group` is only the patient, so an append or a repack needs to be told what else held patients together.
    ties = {} if builder.group_kind in ("slide", "series", "study") else _ties_by_group(members, seats)
    # With one split and no folds there is nothing for an append to keep apart.
    link = Link({}, aliases if builder.split_column or builder.divides else {}, ties)
    return Seating(seats, features, facts, link)


def keys_in_table(join: Join, settings: CohortSettings, row_sets: Iterable[np.ndarray]) -> Iterator[list[str]]:
    """For each set of rows, the keys of the patients and of the --group_by values in it."""
    builder, nobody = _MemberBuilder((), join, settings), Subject("")
    for rows in row_sets:
        yield [*builder.patient_keys(nobody, rows), *builder.ties(nobody, rows)]


def _anchored(member: Member, subject: Subject) -> Member:
    """Lets an append know a slide again though the table now gives it another patient. A series has its study."""
    slide = subject.ids.get("slide")
    return replace(member, ties=(*member.ties, _slide_key(slide))) if slide else member


def _slide_key(slide: str) -> str:
    """Exact, unlike a patient's key: the slides a_1 and A-1 are two."""
    return f"{draw(0, 'slide', slide):016x}"


def _ties_by_group(members: Sequence[Member], seats: Sequence[Seat]) -> dict[str, list[str]]:
    ties: dict[str, list[str]] = {}
    for member, seat in zip(members, seats, strict=True):
        if member.ties and seat.split != UNLABELLED:
            ties[seat.group] = sorted({*ties.get(seat.group, ()), *member.ties})
    return dict(sorted(ties.items()))


class _MemberBuilder:
    def __init__(
        self,
        subjects: Sequence[Subject],
        join: Join | None,
        settings: CohortSettings,
        held_splits: Collection[str] = (),
    ) -> None:
        self.join, self.settings = join, settings
        self.origins: set[str] = set()
        self.split_column = join.table.column("split") if join and not settings.splits else None
        named = join.table.text[self.split_column].values.drop_null().to_pylist() if join and self.split_column else []
        splits = {*map(caseless, named), *held_splits} - {UNLABELLED} if named else settings.shares()
        self.divides = len(splits) > 1 or bool(settings.folds)
        self.patient_columns = join.table.patient_columns() if join else []
        self.group_column = join.table.spec.group_by if join else None
        kinds = {kind for subject in subjects for kind in subject.ids}
        self.group_kind = find_column(settings.group_by or "", kinds)
        if (
            settings.group_by
            and subjects
            and not (self.group_column or self.group_kind or loose(settings.group_by) == "patient")
        ):
            raise UsageError(
                f"--group_by={settings.group_by} is neither a column of the label table nor one of "
                f"{', '.join(['patient', *sorted(kinds)])}. Check its spelling."
            )

    def member(self, subject: Subject, rows: np.ndarray) -> Member:
        labelled = len(rows) > 0 if self.join else subject.labelled
        keys = self.patient_keys(subject, rows)
        ties = self.ties(subject, rows)
        split = self._split(subject, rows)
        kind = "series" if "series" in subject.ids else "slide"
        if not keys and not ties and labelled and self.divides:
            by_name = " take the patient from the name with --patient_regex," if kind == "slide" else ""
            raise UsageError(
                f"The patient of {subject.name} is not known, so splitting could put one patient on both sides. Fill "
                f"in a patient column, name one with --group_by,{by_name} "
                f"or pass --group_by={kind} if every such {kind} is from a different patient."
            )
        if not keys:  # then the column named is the patient
            keys, ties = ties or [group_key(kind, subject.ids.get(kind) or subject.name)], []
        ties += [subject.copy_of] if subject.copy_of else []
        classes = subject.classes
        if classes is None and self.join and self.join.table.spec.stratify:
            classes = self.join.values(self.join.table.spec.stratify, rows)
        return Member(subject.name, tuple(keys), tuple(ties), frozenset(classes or ()), split, labelled)

    def _cells(self, column: str | None, rows: np.ndarray) -> list[str]:
        return sorted({*filter(None, self.join.texts(column, rows))}) if self.join and column else []

    def patient_keys(self, subject: Subject, rows: np.ndarray) -> list[str]:
        if self.settings.ignore_patients:
            return []
        # Further columns have ids of their own kind: case 7 need not be patient 7.
        found = [
            (f"column {column}", loose(column) if number else "patient", cell)
            for number, column in enumerate(self.patient_columns)
            for cell in self._cells(column, rows)
        ]
        found += [(origin, "patient", patient) for origin, patient in subject.patients.items() if patient]
        found = [entry for entry in found if loose(entry[2]) not in _NO_PATIENT]
        if not found and not subject.group and (study := subject.ids.get("study")):
            found = [("study", "study", study)]
        self.origins.update(origin for origin, _, _ in found)
        keys = [group_key(kind, identifier) for _, kind, identifier in found]
        if subject.group:
            self.origins.add("the dataset's groups")
            keys.insert(0, subject.group)
        if study := subject.ids.get("study"):  # some of a study's series may lack the patient id
            keys.append(group_key("study", study))
        return list(dict.fromkeys(keys))

    def ties(self, subject: Subject, rows: np.ndarray) -> list[str]:
        if self.group_column and (self.settings.ignore_patients or self.group_column not in self.patient_columns):
            self.origins.add(f"column {self.group_column}")
            return [group_key(loose(self.group_column), cell) for cell in self._cells(self.group_column, rows)]
        if self.group_kind and (identifier := subject.ids.get(self.group_kind)):
            self.origins.add(self.group_kind)
            return [group_key(self.group_kind, identifier)]
        if subject.ties:
            self.origins.add("the input's --group_by")
        return list(subject.ties)

    def _split(self, subject: Subject, rows: np.ndarray) -> str | None:
        if not (self.join and self.split_column and len(rows)):
            return None
        table, names = self.join.table, {}
        for cell, row in dict(zip(self.join.texts(self.split_column, rows), rows, strict=True)).items():
            where = f"{table.spec.path}, row {table.rows[row]}"
            if cell is None:
                raise UsageError(f"{where}, has no split. Fill it in, delete the row, or pass --splits.")
            names[split_name(cell, where)] = row
        if len(names) > 1:
            raise UsageError(
                f"{table.spec.path} puts the series of {subject.name} in both {' and '.join(sorted(names)[:2])}. "
                "Mend the split column, or pass --splits to draw new splits."
            )
        return next(iter(names))


def _unlabelled_error(settings: CohortSettings, place: Placement) -> SourceError | None:
    if settings.unlabelled == "keep":
        if place.split == UNLABELLED:
            return None
        detail = f"It has no row in the label table, and its patient is in {place.split}, so it cannot be kept in "
        return SourceError("unlabelled", f"{detail}the split {UNLABELLED}. Add a row for it.", "skipped")
    if settings.unlabelled == "skip":
        return SourceError("unlabelled", "It has no row in the label table. Add one to include it.", "skipped")
    return SourceError("unlabelled", "It has no row in the label table. Add one, or pass --unlabelled=skip or keep.")


def is_class(value: Any, spelling: str) -> bool:
    """Whether a label's value is the class that a flag spells."""
    if value is None or isinstance(value, str):
        return value is not None and caseless(value) == caseless(spelling)
    try:
        return bool(value == float(spelling))
    except ValueError:
        return False


def _check_columns(
    subjects: Sequence[Subject], join: Join | None, settings: CohortSettings, own_labels: Collection[str]
) -> None:
    """A misspelt column or class must not pass for one that needs no stratifying or thinning."""
    thinned = [("--keep_fraction", rule.column, rule.value) for rule in settings.keep_rules()]
    asked: list[tuple[str, str, str | None]] = [*thinned]
    if settings.balance:
        asked.append(("--balance", settings.balance, None))
    asked = [entry for entry in asked if not find_column(entry[1], own_labels)]
    if settings.stratify and all(subject.classes is None for subject in subjects):
        asked.append(("--stratify", settings.stratify, None))
    for flag, name, wanted in asked:
        if join is None:
            raise UsageError(f"{flag} needs a label table. Add --labels_csv.")
        table = join.table
        if flag == "--stratify":
            column = table.spec.stratify or require_column(name, table.text, flag, table.spec.path)
        elif table.column(name) and not find_column(name, join.stored):
            raise UsageError(f"{flag} goes by a stored label. Add {name} to --label_columns.")
        else:
            column = join.stored[require_column(name, join.stored, flag, table.spec.path)]
        classes = join.distinct(column, MAX_CLASSES + 1)
        if len(classes) > MAX_CLASSES:
            raise UsageError(f"{flag} needs classes, but {name} has over {MAX_CLASSES} values. Bin it in a new column.")
        if wanted is not None and not any(is_class(value, wanted) for value in classes):
            known = ", ".join(map(str, sorted(classes)[:10]))
            raise UsageError(f"{flag} names the class {wanted}, but those of {name} are {known}.")
