"""An append follows patient ids that were corrected for sources which it does not list."""

import shutil

import pytest

from tests.cohorts import Series, Slides
from tests.commands import contents


@pytest.fixture(params=[(Slides, "slide", "{}"), (Series, "SeriesInstanceUID", "1.2.{}.1")], ids=["slides", "dicom"])
def append(request, tmp_path):
    """Makes a dataset of sources 1 and 2, and gives the function that appends 3 under a new table."""
    kind, key, source_id = request.param
    cohort, table = kind(tmp_path).add(1, 2), tmp_path / "labels.csv"

    def run(patients, expect=0):
        rows = (f"{source_id.format(number)},{patient},{number}\n" for number, patient in patients.items())
        table.write_text(f"{key},patient,number\n{''.join(rows)}")
        cohort.run(f"--labels_csv={table}", "--splits=train=0.5,test=0.5", "--mode=append", expect=expect)
        return {record["number"]: (record["split"], record["group"]) for record in contents(cohort.output)}

    run({1: "p", 2: "q"})
    shutil.rmtree(cohort.scans)
    cohort.scans.mkdir()
    cohort.add(3)
    return run


@pytest.mark.parametrize("relative", [1, 2])
def test_a_newcomer_joins_its_patient(append, relative):
    places = append({1: "x", 2: "y", 3: "xy"[relative - 1]})
    assert places[3] == places[relative]
    assert places[1][0] != places[2][0]


def test_one_patient_in_two_splits_is_refused(append, capsys):
    assert append({1: "x", 2: "x", 3: "z"}, expect=2).keys() == {1, 2}
    assert "re-split the dataset with repack" in capsys.readouterr().err


def test_a_table_of_the_newcomers_alone_will_do(append):
    places = append({3: "q"})
    assert places[3] == places[2]
