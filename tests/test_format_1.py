"""Datasets that release 2ae4685 wrote from drawn data, and the records that it read back from them."""

import json
import shutil
from pathlib import Path

import pytest

from imaging_io import open_dataset
from pipelines import dicom, repack
from tests.commands import contents
from tests.dicom_files import write_series
from tests.jobs import run_job

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
RECORDS = json.loads((FIXTURES / "records.json").read_text())


@pytest.mark.parametrize("name", RECORDS)
def test_opens_whole_and_repacks(tmp_path, name):
    assert contents(FIXTURES / name) == RECORDS[name]
    copy = contents(run_job(repack, tmp_path / "copy", input=FIXTURES / name, format="parquet").folder)
    assert [record | {"group": ""} for record in copy] == [record | {"group": ""} for record in RECORDS[name]]
    renamed = {(old["group"], new["group"]) for old, new in zip(RECORDS[name], copy, strict=True)}
    assert len(renamed) == len(dict(renamed)) == len({new for _, new in renamed}) == 3
    public = (tmp_path / "copy" / "dataset.json").read_text() + str(copy)
    assert not [old for old, _ in renamed if old in public]


def test_its_patients_and_sites_are_still_known(tmp_path):
    (tmp_path / "patients.csv").write_text("patient,grade\n1001,1\n1002,2\n1003,3\n")
    copy = run_job(repack, tmp_path / "copy", input=FIXTURES / "slides-tfrecord").folder
    for number, folder in enumerate((FIXTURES / "slides-tfrecord", copy)):
        flags = {"labels_csv": tmp_path / "patients.csv", "splits": "train=0.5,test=0.5", "seed": number}
        found = {
            r["slide_id"]: r for r in contents(run_job(repack, tmp_path / str(number), input=folder, **flags).folder)
        }
        assert {slide: record["grade"] for slide, record in found.items()} == {"s1": 1, "s2": 2, "s3": 3, "s4": 1}
        assert found["s1"]["split"] == found["s3"]["split"] == found["s4"]["split"] != found["s2"]["split"]


def test_an_append_of_todays_pixels_is_refused_and_an_overwrite_leaves_nothing_old(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "slices-tfrecord", tmp_path / "out")
    for number in (4, 5):
        write_series(tmp_path / "in", number)
    flags = {"input": tmp_path / "in", "splits": "train=0.67,test=0.33"}
    run_job(dicom, folder, 2, mode="append", **flags)
    assert "gives other pixels" in capsys.readouterr().err
    assert contents(folder) == RECORDS["slices-tfrecord"]
    run_job(dicom, folder, mode="overwrite", **flags)
    present = {str(path.relative_to(folder)) for path in folder.glob("[!_]*/*")}
    assert present == open_dataset(folder).manifest.files()
