"""Keys, zeros, strata and sites through the DICOM job, an append and a repack."""

from collections import Counter

import pytest

from pipelines import dicom, repack
from tests.dicom_files import noise, write_dicom
from tests.jobs import run_job
from tests.label_tables import write_workbook

SITES = ("A1", "B6", "C8", "D2")


def write_scan(folder, number):
    """As Kaggle lays them out: no header holds the series' id, which names the folder."""
    uids = {"StudyInstanceUID": f"1.2.{number}", "SeriesInstanceUID": f"1.2.{number}.1"}
    (own := folder / f"{number:03}").mkdir(parents=True)
    for n in (1, 2):
        patient = f"TCGA-{SITES[number % 4]}-{number:04}"
        write_dicom(own / f"{n}.dcm", noise(10 * number + n), z=n, InstanceNumber=n + 10, PatientID=patient, **uids)


def series_number(record):
    return int(record["study_uid"].rpartition(".")[2])


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for number in range(1, 13):
        write_scan(folder, number)
    return folder


@pytest.fixture(scope="module")
def by_slice(scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_slice")
    (folder / "t.csv").write_text("SeriesInstanceUID,InstanceNumber,bleed\n1.2.1.1,12,1\n1.2.2.1,11,1\n")
    flags = {"labels_csv": folder / "t.csv", "label_key": "SeriesInstanceUID,InstanceNumber", "unlabelled": "zero"}
    return run_job(dicom, folder / "out", input=scans, **flags)


def positives(output):
    assert Counter(record["bleed"] for record in output.records) == {0: 22, 1: 2}
    return {(series_number(record), record["slice_index"]) for record in output.records if record["bleed"]}


def test_a_table_of_positive_slices_is_keyed_by_two_keywords(by_slice):
    assert positives(by_slice) == {(1, 1), (2, 0)}


def test_repack_finds_slices_by_folder_and_file_name(by_slice, tmp_path):
    table = write_workbook(tmp_path / "t.xlsx", s=[["series_id", "slice", "bleed"], [2, 1, 1], [7, 2, 1]])
    flags = {"labels_csv": table, "label_key": "series_id,slice", "unlabelled": "zero"}
    assert positives(run_job(repack, tmp_path / "out", input=by_slice.folder, **flags)) == {(2, 0), (7, 1)}


def test_repack_cuts_stored_numbers_into_quantiles(scans, tmp_path):
    rows = [["series_id", "age"], *([number, 40.1 + number] for number in range(1, 13))]
    flags = {"stratify": "age", "folds": 3}
    first = run_job(dicom, tmp_path / "a", input=scans, labels_csv=write_workbook(tmp_path / "t.xlsx", s=rows), **flags)
    again = run_job(repack, tmp_path / "b", input=first.folder, seed=1, **flags)
    for output in (first, again):
        assert set(Counter((r["fold"], (series_number(r) - 1) // 3) for r in output.records).values()) == {2}
    third = run_job(repack, tmp_path / "c", input=first.folder, stratify="age", fraction=0.34)
    assert Counter((series_number(record) - 1) // 3 for record in third.records) == dict.fromkeys(range(4), 2)


def test_a_site_from_barcodes_stays_together_under_append_and_repack(scans, tmp_path):
    flags = {"group_by": "site", "folds": 4}
    run_job(dicom, tmp_path / "out", input=scans, **flags)
    for number in (13, 17):
        write_scan(tmp_path / "more", number)
    grown = run_job(dicom, tmp_path / "out", input=tmp_path / "more", mode="append", **flags)
    for output in (grown, run_job(repack, tmp_path / "again", input=grown.folder, seed=3, **flags)):
        sides = {(series_number(record) % 4, record["fold"]) for record in output.records}
        assert len(output.records) == 28 and len(sides) == len({fold for _, fold in sides}) == 4
