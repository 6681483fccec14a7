"""Joins a label table to a dataset's records, by the ids that the dataset stored."""

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from imaging_io.dataset.index import CHUNK_ROWS, index_chunks, recoded
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import Manifest
from imaging_io.names import find_column
from imaging_io.tables.join import Join, join_ids
from imaging_io.tables.keys import FILE_NAME, FOLDER, path_ids
from imaging_io.tables.labels import LabelTable
from transforms.cohort.slide_names import SlideName, join_slides
from transforms.cohort.splits import group_key

Chunks = Callable[[], Iterator[pa.Table]]  # index rows, from the start at each call
TableRows = Callable[[pa.Table], np.ndarray]  # each record's row in the table, or -1

_UID_COLUMNS = {"SOPInstanceUID": "sop_uid", "SeriesInstanceUID": "series_uid", "StudyInstanceUID": "study_uid"}


def keyed_chunks(folder: str, manifest: Manifest, link: Link) -> Iterator[pa.Table]:
    """The index, with each patient's key in place of the group."""
    return (recoded(rows, "group", link.key_of) for rows in index_chunks(folder, manifest, CHUNK_ROWS))


def join_records(
    table: LabelTable, chunks: Chunks, link: Link, reserved: Collection[str], patient_regex: str | None
) -> tuple[Join, TableRows]:
    """The join on the finest key that matches. `reserved` has the names of the features that stay."""
    patients = patients_by_group(table, link)
    if "slide_id" in reserved:
        slides = stored_slides(chunks, patients)
        join, found = join_slides(slides, table, patient_regex, reserved)
        return join, rows_by_slide(slides, found)
    # A keyword that --tags stored serves only where --label_key names it: accession 7 is not patient 7.
    tags = filter(None, (find_column(column, reserved) for column in table.spec.key_columns))
    kinds = [*(kind for kind, column in _UID_COLUMNS.items() if column in reserved), *tags]
    if len(table.spec.key_columns) > 1:
        kinds += ["PatientID", *([FILE_NAME] if "sop_uid" in reserved else [])]  # a volume keeps one file's name
    elif not any(find_column(column, reserved) for column in table.spec.key_columns):
        kinds.append("PatientID")
    join = join_ids(table, (record_ids(rows, [*kinds, FOLDER], patients) for rows in chunks()), reserved)
    return join, lambda rows: join.rows(record_ids(rows, join.key.kinds, patients))


def stored_slides(chunks: Chunks, patients: dict[str, str]) -> list[SlideName]:
    slides = {
        row["slide_id"]: SlideName(row["slide_id"], row["source"], patients.get(row["group"]))
        for rows in chunks()
        for row in rows.group_by(["slide_id", "source", "group"], use_threads=False).aggregate([]).to_pylist()
    }
    return list(slides.values())


def rows_by_slide(slides: list[SlideName], found: np.ndarray) -> TableRows:
    """Gives each record the row that was found for its slide."""
    row_of = {slide.slide_id: row for slide, row in zip(slides, found, strict=True)}
    return lambda rows: np.array([row_of.get(slide, -1) for slide in rows["slide_id"].to_pylist()])


def record_ids(rows: pa.Table, kinds: Iterable[str], patients: dict[str, str]) -> dict[str, list[str | None]]:
    """The ids of DICOM records by kind; None where the dataset did not store one."""
    return {kind: _ids_of_kind(rows, kind, patients) for kind in kinds}


def _ids_of_kind(rows: pa.Table, kind: str, patients: dict[str, str]) -> list[str | None]:
    if kind in (FOLDER, FILE_NAME):
        return path_ids(rows["source"].to_pylist(), kind)
    if (column := _UID_COLUMNS.get(kind, kind)) in rows.column_names:
        return rows[column].cast(pa.string()).to_pylist()
    return [patients.get(group) if kind == "PatientID" else None for group in rows["group"].to_pylist()]


def patients_by_group(table: LabelTable, link: Link) -> dict[str, str]:
    """The table's patient ids by their keys. A dataset stores no patient id, so this is how a record gets one."""
    cells = (cell for name in table.patient_columns()[:1] for cell in table.text[name].values.drop_null().to_pylist())
    return {link.aliases.get(key := group_key("patient", cell), key): cell for cell in cells}
