"""Who a slide or series belongs to: from its ids and its rows in the label table to the keys that splitting goes by."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imaging_io.errors import UsageError
from imaging_io.names import caseless, find_column, loose
from imaging_io.tables.join import Join
from transforms.cohort.settings import CohortSettings, split_name
from transforms.cohort.slide_names import tcga_site
from transforms.cohort.splits import Member, group_key
from transforms.core.split_names import UNLABELLED

# What anonymisers write for every patient alike.
_NO_PATIENT = {"", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "na", "n/a", "removed"}
SITE = "site"  # as a value of --group_by, it may come from a TCGA barcode


@dataclass(frozen=True)
class Subject:
    """A slide or a series, as its reader knows it. All but `name` may be left out."""

    name: str  # for messages: a path
    rows: Sequence[int] | np.ndarray = ()  # its rows in the label table; -1 and repeats are fine
    patients: Mapping[str, str | None] = field(default_factory=dict)  # by origin, as in {"PatientID": "123"}
    # What --group_by may name besides a column, as in {"study": uid, "series": uid}. A study stands in for its patient.
    ids: Mapping[str, str | None] = field(default_factory=dict)
    # The rest is for repack, and comes from the input dataset.
    group: str | None = None  # its patient's key
    classes: Collection[Any] | None = None  # its classes under --stratify, where there is no new table
    ties: Sequence[str] = ()  # the keys of its --group_by values, such as its site
    copy_of: str | None = None  # the key of a patient with whom it shares a scan
    labelled: bool = True  # False in the split `unlabelled`; a new table overrules it


class MemberBuilder:
    """Turns each Subject into a Member, and notes in `origins` where the keys came from."""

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
        name = "" if self.group_column or self.group_kind else loose(settings.group_by or "")
        self.by_barcode = name == SITE
        sites = (one.ties or self._site(one, np.unique(one.rows)) for one in subjects)
        if self.by_barcode and subjects and not any(sites):
            raise UsageError(
                "--group_by=site finds no column named site, and no TCGA barcode among the slides' names or the "
                "patients' ids. Give a label table with a site column."
            )
        if subjects and name not in ("", "patient", SITE):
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
            is_named = kind == "slide" or getattr(self.settings, "kind", "") == "nifti"
            by_name = " take the patient from the name with --patient_regex," if is_named else ""
            raise UsageError(
                f"The patient of {subject.name} is not known, so splitting could put one patient on both sides. Fill "
                f"in a patient column, name one with --group_by,{by_name} "
                f"or pass --group_by={kind} if every such {kind} is from a different patient."
            )
        if not keys:  # with no patient id, the --group_by value stands in for it, or else the scan itself
            keys, ties = ties or [group_key(kind, subject.ids.get(kind) or subject.name)], []
        ties += [subject.copy_of] if subject.copy_of else []
        return Member(subject.name, tuple(keys), tuple(ties), frozenset(subject.classes or ()), split, labelled)

    def _site(self, subject: Subject, rows: np.ndarray) -> str | None:
        cells = (cell for column in self.patient_columns for cell in self._cells(column, rows.astype(np.int64)))
        return tcga_site([subject.ids.get("slide"), *subject.patients.values(), *cells])

    def _cells(self, column: str | None, rows: np.ndarray) -> list[str]:
        return sorted({*filter(None, self.join.texts(column, rows))}) if self.join and column else []

    def patient_keys(self, subject: Subject, rows: np.ndarray) -> list[str]:
        if self.settings.ignore_patients:
            return []
        # Only the first patient column is matched with PatientID and slide names: case 7 need not be patient 7.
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
        by_column = self.group_column and (
            self.settings.ignore_patients or self.group_column not in self.patient_columns
        )
        if by_column and self._has_only_zeros(rows):
            by_column = False
            if self.divides and subject.name and not self.group_kind:  # stored records have no name, and a split
                raise UsageError(
                    f"{subject.name} has no row in the label table, and so no {self.group_column} for --group_by. "
                    "List every source in a first table with that column, and the positives in a second."
                )
        if self.group_column and by_column:
            self.origins.add(f"column {self.group_column}")
            return [group_key(loose(self.group_column), cell) for cell in self._cells(self.group_column, rows)]
        if self.group_kind and (identifier := subject.ids.get(self.group_kind)):
            self.origins.add(self.group_kind)
            return [group_key(self.group_kind, identifier)]
        if self.by_barcode and (site := self._site(subject, rows)):
            self.origins.add("TCGA site")
            return [group_key(SITE, site)]
        if subject.ties:
            self.origins.add("the input's --group_by")
        return list(subject.ties)

    def _has_only_zeros(self, rows: np.ndarray) -> bool:
        """Whether a subject's rows all come from --unlabelled=zero, and so have no --group_by cell."""
        assert self.join and self.group_column
        return self.join.table.spec.zero and len(rows) > 0 and not len(self.join.listed(self.group_column, rows))

    def _split(self, subject: Subject, rows: np.ndarray) -> str | None:
        if not (self.join and self.split_column and len(rows)):
            return None
        table, names = self.join.table, {}
        if not len(rows := self.join.listed(self.split_column, rows)):
            raise UsageError(f"{subject.name} has no row in {table.spec.path}, and so no split. Pass --splits.")
        for cell, row in dict(zip(self.join.texts(self.split_column, rows), rows, strict=True)).items():
            where = table.where(self.split_column, row)
            if cell is None:
                raise UsageError(f"{where}, has no split. Fill it in, delete the row, or pass --splits.")
            names[split_name(cell, where)] = row
        if len(names) > 1:
            raise UsageError(
                f"{table.spec.path} puts the series of {subject.name} in both {' and '.join(sorted(names)[:2])}. "
                "Mend the split column, or pass --splits to draw new splits."
            )
        return next(iter(names))
