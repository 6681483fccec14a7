"""Settles every slide's labels, group and split from names alone, before any slide is opened."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import REGION
from imaging_io.errors import UsageError
from imaging_io.tables.join import Join
from imaging_io.tables.labels import LabelTable
from transforms.cohort.boxes import with_table_boxes
from transforms.cohort.members import Subject
from transforms.cohort.placing import Cohort, place_subjects
from transforms.cohort.settings import CohortSettings
from transforms.cohort.slide_names import TCGA_BARCODE, SlideName, join_slides, patients_from_names
from transforms.cohort.splits import Placement
from transforms.core.split_names import FOLD, UNLABELLED

_TCGA_TYPES = {"01": "primary tumour", "02": "recurrent tumour", "06": "metastatic", "11": "normal tissue"}


def settle_slides(
    slides: Sequence[SlideName],
    table: LabelTable | None,
    settings: CohortSettings,
    reserved: Collection[str],
    earlier: Callable[[Join | None], Mapping[str, Placement]],
) -> tuple[Cohort, list[dict[str, Any]], list[float | None]]:
    """The cohort, each slide's labels with its `fold` and boxes, and each slide's resolution where the table gives one.

    `reserved` has the names of the records' other features. `earlier` gives the patients of a dataset to append to.
    Only a slide with no row has an `unlabelled_error`.
    """
    if not slides:
        return Cohort([], {}, {"grouped_by": "source", "notes": []}, Link()), [], []
    named = patients_from_names(slides, settings.patient_regex)
    join, rows = (
        join_slides(slides, table, settings.patient_regex, reserved) if table else (None, np.full(len(slides), -1))
    )
    origin = "--patient_regex" if settings.patient_regex else "TCGA barcode"
    subjects = [
        Subject(slide.path, [row], {"PatientID": slide.patient, origin: patient}, {"slide": slide.slide_id})
        for slide, row, patient in zip(slides, rows, named, strict=True)
    ]
    cohort = place_subjects(subjects, join, settings, earlier(join), {REGION} & {*reserved})
    placements = [
        place._replace(split=UNLABELLED, fold=None) if join and row < 0 else place._replace(unlabelled_error=None)
        for place, row in zip(cohort.placements, rows, strict=True)
    ]
    labels = with_table_boxes(join.labels(rows), join, rows) if join else [{} for _ in slides]
    if settings.folds:
        labels = [values | {FOLD: place.fold} for values, place in zip(labels, placements, strict=True)]
    taken = [slide.slide_id for slide, place in zip(slides, placements, strict=True) if not place.unlabelled_error]
    cohort.facts["notes"] += _tcga_notes(taken)
    return cohort._replace(placements=placements), labels, _resolutions(join, rows) if join else [None] * len(slides)


def _resolutions(join: Join, rows: np.ndarray) -> list[float | None]:
    column = join.table.column("mpp") or ""
    resolutions = []
    for row, cell in zip(rows, join.texts(column, rows), strict=True):
        try:
            mpp = None if cell is None else float(cell.replace(",", "."))
        except ValueError:
            mpp = 0.0
        if mpp is not None and not 0 < mpp < np.inf:
            raise UsageError(
                f"{join.table.where(column, row)}: {column} must be microns per pixel, above 0, "
                f"not {cell!r}. Mend the cell, or empty it to go by the slide's own resolution."
            )
        resolutions.append(mpp)
    return resolutions


def _tcga_notes(names: list[str]) -> list[str]:
    """A patient's label reaches all of the patient's slides, so normal and frozen ones must be noticed."""
    barcodes = [found for found in map(TCGA_BARCODE.search, names) if found and found["type"]]
    if not barcodes:
        return []
    types = Counter(found["type"] for found in barcodes)
    cuts = Counter("diagnostic" if found["cut"].upper() == "DX" else "frozen" for found in barcodes if found["cut"])
    by_type = ", ".join(
        f"{count:,} {_TCGA_TYPES.get(code, 'other')} (-{code})" for code, count in sorted(types.items())
    )
    by_cut = ", ".join(f"{count:,} {cut}" for cut, count in sorted(cuts.items()))
    return [f"TCGA sample types: {'; '.join(filter(None, [by_type, by_cut]))}."]
