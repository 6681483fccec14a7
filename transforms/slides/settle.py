"""Settles every slide's labels, group and split from names alone, before any slide is opened."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.tables.labels import ROW_NUMBER, Join, LabelTable
from transforms.cohort.placing import CohortSettings, Subject, seat_subjects
from transforms.cohort.splits import Placement
from transforms.core.split_names import FOLD, UNLABELLED
from transforms.slides.region_settings import REGION

# TCGA-A1-A0SB-01Z-00-DX1: patient, sample type and vial, portion, then DX for a diagnostic slide.
_TCGA = re.compile(
    r"(?P<barcode>(?P<vial>(?P<sample>(?P<patient>TCGA[-_]\w\w[-_][A-Z0-9]{4})(?:-(?P<type>\d\d))?)[A-Z]?)"
    r"(?:-\d\d-(?P<cut>[A-Z]{2})[A-Z0-9]+)?)",
    re.IGNORECASE,
)
_TCGA_TYPES = {"01": "primary tumour", "02": "recurrent tumour", "06": "metastatic", "11": "normal tissue"}
PATIENT_KINDS = ("patient", "PatientID")  # every other kind of id is part of the slide's name


class SlideName(NamedTuple):
    slide_id: str
    path: str
    patient: str | None = None  # from a DICOM header


@dataclass(frozen=True)
class SettledSlide:
    slide_id: str
    path: str
    labels: dict[str, Any]  # with `fold`, if asked for; None is an absent feature
    mpp: float | None  # from the table
    group: str
    split: str
    error: SourceError | None  # it has no row, and so fails or is skipped


@dataclass(frozen=True)
class Cohort:
    slides: list[SettledSlide]
    features: dict[str, Feature]
    facts: dict[str, Any]
    link: Link


def settle_slides(
    slides: Sequence[SlideName],
    table: LabelTable | None,
    settings: CohortSettings,
    reserved: Collection[str],
    earlier: Callable[[Join | None], Mapping[str, Placement]],
) -> Cohort:
    """`reserved` has the names of the records' other features, and `earlier` gives a standing dataset's places."""
    if not slides:
        return Cohort([], {}, {"grouped_by": "source", "notes": []}, Link())
    named = patients_from_names(slides, settings.patient_regex)
    join, rows = (
        join_slides(slides, table, settings.patient_regex, reserved) if table else (None, np.full(len(slides), -1))
    )
    origin = "--patient_regex" if settings.patient_regex else "TCGA barcode"
    subjects = [
        Subject(slide.path, [row], {"PatientID": slide.patient, origin: patient}, {"slide": slide.slide_id})
        for slide, row, patient in zip(slides, rows, named, strict=True)
    ]
    seats, features, facts, link = seat_subjects(subjects, join, settings, earlier(join), {REGION} & {*reserved})
    labels = join.labels(rows) if join else [{} for _ in slides]
    mpps = _resolutions(join, rows) if join else [None] * len(slides)
    settled = []
    for slide, row, seat, values, mpp in zip(slides, rows, seats, labels, mpps, strict=True):
        unlabelled = join is not None and row < 0
        if settings.folds:
            values[FOLD] = None if unlabelled else seat.fold
        split, error = (UNLABELLED, seat.unlabelled_error) if unlabelled else (seat.split, None)
        settled.append(SettledSlide(slide.slide_id, slide.path, values, mpp, seat.group, split, error))
    facts["notes"] += _tcga_notes([slide.slide_id for slide in settled if not slide.error])
    return Cohort(settled, features, facts, link)


def join_slides(
    slides: Sequence[SlideName], table: LabelTable, patient_regex: str | None, reserved: Collection[str]
) -> tuple[Join, np.ndarray]:
    """The join on the finest key that matches, and each slide's row in it."""
    ids = slide_ids(slides, table, patient_regex)
    join = table.join(table.choose_key(table.count_matches(ids), list(ids)), reserved)
    return join, join.rows(ids[join.key.kind])


def slide_ids(slides: Sequence[SlideName], table: LabelTable, patient_regex: str | None) -> dict[str, list[str | None]]:
    """Each kind of id by which the table may know these slides, from fine to coarse."""
    if table.spec.key == ROW_NUMBER:
        return {ROW_NUMBER: _row_numbers(slides, table)}
    barcodes = [_TCGA.search(slide.slide_id) for slide in slides]
    ids: dict[str, list[str | None]] = {"slide": [slide.slide_id for slide in slides]}
    ids["file name"] = [slide.path.rpartition("/")[2] for slide in slides]
    if any(barcodes):
        for part in ("barcode", "vial", "sample"):
            ids[f"TCGA {part}"] = [found[part] if found and found["type"] else None for found in barcodes]
    ids["patient"] = _patients(slides, patient_regex)
    if any(slide.patient for slide in slides):
        ids["PatientID"] = [slide.patient for slide in slides]
    return ids


def patients_from_names(slides: Sequence[SlideName], regex: str | None) -> list[str | None]:
    patients = _patients(slides, regex)
    if regex and not any(patients):
        raise UsageError(f"--patient_regex={regex} matches no slide's name, such as that of {slides[0].path}.")
    return patients


def _patients(slides: Sequence[SlideName], regex: str | None) -> list[str | None]:
    if not regex:
        return [found["patient"] if (found := _TCGA.search(slide.slide_id)) else None for slide in slides]
    pattern = re.compile(regex)
    return [found[min(pattern.groups, 1)] if (found := pattern.search(s.slide_id)) else None for s in slides]


def numbered_alike(stored: Sequence[SlideName], listed: Sequence[SlideName]) -> list[SlideName]:
    """The stored slides that a table of row numbers is about too. A cohort that counts from 1 again has its own."""

    def cohort(slide: SlideName) -> str:
        return slide.slide_id.rstrip(string.digits)

    claims = defaultdict[int | None, set[str]](set)
    for slide in (*stored, *listed):
        claims[_row_number(slide)].add(cohort(slide))
    rivals = {name for number, names in claims.items() if number is not None and len(names) > 1 for name in names}
    others = rivals - {*map(cohort, listed)}
    return [slide for slide in stored if cohort(slide) not in others]


def _row_number(slide: SlideName) -> int | None:
    found = re.search(r"[0-9]+$", slide.slide_id)
    # TUPAC16 numbers its test slides from 1 as well, but its table is for the training slides.
    return int(found[0]) if found and not slide.slide_id.upper().startswith("TUPAC-TE") else None


def _row_numbers(slides: Sequence[SlideName], table: LabelTable) -> list[str | None]:
    claims: dict[int, str] = {}
    numbers: list[str | None] = []
    for slide in slides:
        if (number := _row_number(slide)) is None:
            numbers.append(None)
            continue
        if claims.setdefault(number, slide.path) != slide.path and 1 <= number <= len(table):
            raise UsageError(
                f"{claims[number]} and {slide.path} both claim row {number} of {table.spec.path}, as "
                "--label_key=row_number goes by the number that ends a name. Leave one out with --exclude."
            )
        numbers.append(str(number))
    return numbers


def _resolutions(join: Join, rows: np.ndarray) -> list[float | None]:
    column = join.table.column("mpp")
    resolutions = []
    for row, cell in zip(rows, join.texts(column, rows), strict=True):
        try:
            mpp = None if cell is None else float(cell.replace(",", "."))
        except ValueError:
            mpp = 0.0
        if mpp is not None and not 0 < mpp < np.inf:
            raise UsageError(
                f"{join.table.spec.path}, row {join.table.rows[row]}: {column} must be microns per pixel, above 0, "
                f"not {cell!r}. Mend the cell, or empty it to go by the slide's own resolution."
            )
        resolutions.append(mpp)
    return resolutions


def _tcga_notes(names: list[str]) -> list[str]:
    """A patient's label reaches all of the patient's slides, so normal and frozen ones must be noticed."""
    barcodes = [found for found in map(_TCGA.search, names) if found and found["type"]]
    if not barcodes:
        return []
    types = Counter(found["type"] for found in barcodes)
    cuts = Counter("diagnostic" if found["cut"].upper() == "DX" else "frozen" for found in barcodes if found["cut"])
    by_type = ", ".join(
        f"{count:,} {_TCGA_TYPES.get(code, 'other')} (-{code})" for code, count in sorted(types.items())
    )
    by_cut = ", ".join(f"{count:,} {cut}" for cut, count in sorted(cuts.items()))
    return [f"TCGA sample types: {'; '.join(filter(None, [by_type, by_cut]))}."]
