"""Settles slides that are only names, against a table given as text."""

from types import SimpleNamespace

import openpyxl

from imaging_io.tables.merge import read_table
from transforms.cohort.labels import label_spec
from transforms.cohort.settings import CohortSettings
from transforms.cohort.slide_names import SlideName
from transforms.slides.settle import settle_slides

RESERVED = ("id", "image", "height", "width", "group", "slide_id", "mpp", "x", "y")


def cohort_settings(**flags):
    return CohortSettings(input="/slides", output="/out", **flags)


def write_workbook(path, **sheets):
    """Each sheet is a list of rows, whose cells keep their Python types."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def settle(folder, text, names, earlier=None, **flags):
    """The cohort of these slides. `text` is the table, as str or bytes, or None for no table or that of the flags."""
    if text is not None:
        (folder / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        flags["labels_csv"] = folder / "labels.csv"
    settings = cohort_settings(**flags)
    table = read_table(label_spec(settings)) if settings.labels_csv else None
    slides = [SlideName(name.rpartition("/")[2], f"/slides/{name}.svs") for name in names]
    cohort, labels, mpps = settle_slides(slides, table, settings, RESERVED, lambda _: earlier or {})
    settled = [
        SimpleNamespace(slide_id=name, labels=values, mpp=mpp, error=place.unlabelled_error, **place._asdict())
        for name, place, values, mpp in zip(names, cohort.placements, labels, mpps, strict=True)
    ]
    return SimpleNamespace(slides=settled, **cohort._asdict())


def labels_of(cohort):
    return {slide.slide_id: slide.labels for slide in cohort.slides if not slide.error}


def splits_of(cohort):
    return {slide.slide_id: slide.split for slide in cohort.slides if not slide.error}
