"""A new label table's join to records, which have only the ids that the dataset stored."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow as pa

from imaging_io.column_names import find_column
from imaging_io.labels import Join, Key, LabelTable
from imaging_io.manifest import Manifest
from transforms.slides.cohort import SlideName, join_slides
from transforms.splits import group_key

Chunks = Callable[[], Iterator[pa.Table]]  # index rows, from the start at each call
TableRows = Callable[[pa.Table], np.ndarray]  # each record's row in the table, or -1

_UID_COLUMNS = {"SOPInstanceUID": "sop_uid", "SeriesInstanceUID": "series_uid", "StudyInstanceUID": "study_uid"}


def join_records(
    table: LabelTable, chunks: Chunks, manifest: Manifest, reserved: Collection[str], patient_regex: str | None
) -> tuple[Join, TableRows]:
    """The join on the finest key that matches. `reserved` has the names of the features that stay."""
    patients = _patients_by_group(table, manifest)
    if "slide_id" not in reserved:
        return _join_dicom(table, chunks, patients, reserved)
    slides = {
        row["slide_id"]: SlideName(row["slide_id"], row["source"], patients.get(row["group"]))
        for rows in chunks()
        for row in rows.group_by(["slide_id", "source", "group"], use_threads=False).aggregate([]).to_pylist()
    }
    join, found = join_slides(list(slides.values()), table, patient_regex, reserved)
    row_of = dict(zip(slides, found, strict=True))
    return join, lambda rows: np.array([row_of[slide] for slide in rows["slide_id"].to_pylist()])


def _join_dicom(
    table: LabelTable, chunks: Chunks, patients: dict[str, str], reserved: Collection[str]
) -> tuple[Join, TableRows]:
    # A keyword that --tags stored serves only where --label_key names it: accession 7 is not patient 7.
    tag = find_column(table.spec.key or "", reserved)
    columns = {kind: column for kind, column in _UID_COLUMNS.items() if column in reserved}
    columns |= {tag: tag} if tag else {"PatientID": "group"}

    def ids(rows: pa.Table, kind: str) -> list[str | None]:
        values = rows[columns[kind]].cast(pa.string()).to_pylist()
        return [patients.get(group) for group in values] if columns[kind] == "group" else values

    counts = Counter[Key]()
    for rows in chunks():
        counts += table.count_matches({kind: ids(rows, kind) for kind in columns})
    join = table.join(table.choose_key(counts, list(columns)), reserved)
    return join, lambda rows: join.rows(ids(rows, join.key.kind))


def _patients_by_group(table: LabelTable, manifest: Manifest) -> dict[str, str]:
    """A dataset keeps no patient id, but a table's patient ids hash to the groups that it does keep."""
    aliases = manifest.facts.get("group_aliases", {})
    cells = (cell for name in table.patient_columns()[:1] for cell in table.text[name].values.drop_null().to_pylist())
    return {aliases.get(key := group_key("patient", cell), key): cell for cell in cells}
