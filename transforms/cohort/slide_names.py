"""The ids in a slide's name: a TCGA barcode, a patient, or a row number. Stored records have that name too."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.errors import UsageError
from imaging_io.tables.join import Join, join_ids
from imaging_io.tables.keys import FILE_NAME, FOLDER, path_ids
from imaging_io.tables.labels import LabelTable
from imaging_io.tables.spec import ROW_NUMBER

# TCGA-A1-A0SB-01Z-00-DX1: patient, sample type and vial, portion, then DX for a diagnostic slide.
TCGA_BARCODE = re.compile(
    r"(?P<barcode>(?P<vial>(?P<sample>(?P<patient>TCGA[-_](?P<site>\w\w)[-_][A-Z0-9]{4})(?:-(?P<type>\d\d))?)[A-Z]?)"
    r"(?:-\d\d-(?P<cut>[A-Z]{2})[A-Z0-9]+)?)",
    re.IGNORECASE,
)
PATIENT_KINDS = ("patient", "PatientID")  # every other kind of id is part of the slide's name


class SlideName(NamedTuple):
    slide_id: str
    path: str
    patient: str | None = None  # from a DICOM header


def join_slides(
    slides: Sequence[SlideName], table: LabelTable, patient_regex: str | None, reserved: Collection[str]
) -> tuple[Join, np.ndarray]:
    """The join on the finest key that matches, and each slide's row in it."""
    ids = slide_ids(slides, table, patient_regex)
    join = join_ids(table, [ids], reserved)
    return join, join.rows(ids)


def slide_ids(slides: Sequence[SlideName], table: LabelTable, patient_regex: str | None) -> dict[str, list[str | None]]:
    """Each kind of id by which the table may know these slides, from fine to coarse."""
    if table.spec.key == ROW_NUMBER:
        return {ROW_NUMBER: _row_numbers(slides, table)}
    barcodes = [TCGA_BARCODE.search(slide.slide_id) for slide in slides]
    ids: dict[str, list[str | None]] = {"slide": [slide.slide_id for slide in slides]}
    ids[FILE_NAME] = path_ids((slide.path for slide in slides), FILE_NAME)
    if any(barcodes):
        for part in ("barcode", "vial", "sample"):
            ids[f"TCGA {part}"] = [found[part] if found and found["type"] else None for found in barcodes]
    ids["patient"] = _patients(slides, patient_regex)
    if any(slide.patient for slide in slides):
        ids["PatientID"] = [slide.patient for slide in slides]
    ids[FOLDER] = path_ids((slide.path for slide in slides), FOLDER)
    return ids


def tcga_site(names: Iterable[str | None]) -> str | None:
    """The tissue source site in the first of these that holds a barcode: A1 of TCGA-A1-A0SB."""
    return next((found["site"] for name in names if (found := TCGA_BARCODE.search(name or ""))), None)


def patients_from_names(slides: Sequence[SlideName], regex: str | None) -> list[str | None]:
    patients = _patients(slides, regex)
    if regex and not any(patients):
        raise UsageError(f"--patient_regex={regex} matches no slide's name, such as that of {slides[0].path}.")
    return patients


def _patients(slides: Sequence[SlideName], regex: str | None) -> list[str | None]:
    if not regex:
        return [found["patient"] if (found := TCGA_BARCODE.search(slide.slide_id)) else None for slide in slides]
    pattern = re.compile(regex)
    return [found[min(pattern.groups, 1)] if (found := pattern.search(s.slide_id)) else None for s in slides]


def row_number(slide: SlideName) -> int | None:
    found = re.search(r"[0-9]+$", slide.slide_id)
    # TUPAC16 numbers its test slides from 1 as well, but its table is for the training slides.
    return int(found[0]) if found and not slide.slide_id.upper().startswith("TUPAC-TE") else None


def _row_numbers(slides: Sequence[SlideName], table: LabelTable) -> list[str | None]:
    claims: dict[int, str] = {}
    numbers: list[str | None] = []
    for slide in slides:
        if (number := row_number(slide)) is None:
            numbers.append(None)
            continue
        if claims.setdefault(number, slide.path) != slide.path and 1 <= number <= len(table):
            raise UsageError(
                f"{claims[number]} and {slide.path} both claim row {number} of {table.spec.path}, as "
                "--label_key=row_number goes by the number that ends a name. Leave one out with --exclude."
            )
        numbers.append(str(number))
    return numbers
