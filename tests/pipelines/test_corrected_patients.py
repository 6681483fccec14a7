"""An append follows patient ids that were corrected for sources which it does not list."""

import os
import shutil

import pytest

from tests.cohorts import Series, Slides
from tests.commands import contents
from tests.slide_files import picture, write_svs


@pytest.fixture(params=[(Slides, "slide", "{}"), (Series, "SeriesInstanceUID", "1.2.{}.1")], ids=["slides", "dicom"])
def append(request, tmp_path):
    """Makes a dataset of sources 1 and 2, and gives the function that appends 3 under a new table."""
    kind, key, source_id = request.param
    cohort, table = kind(tmp_path).add(1, 2), tmp_path / "labels.csv"

    def run(patients, expect=0, rescan_of=None):
        ids = {number: source_id.format(old) for number, old in (rescan_of or {}).items()}
        rows = (f"{source_id.format(n)},{patient},{n},{ids.get(n, '')}\n" for n, patient in patients.items())
        table.write_text(f"{key},patient,number,rescan_id\n{''.join(rows)}")
        flags = "--splits=train=0.5,test=0.5", "--mode=append", "--label_columns=number"
        cohort.run(f"--labels_csv={table}", *flags, expect=expect)
        return {record["number"]: (record["split"], record["group"]) for record in contents(cohort.output)}

    run({1: "7", 2: "8"})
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
    places = append({3: "8"})
    assert places[3] == places[2]


@pytest.mark.parametrize("relative", [1, 2])
def test_corrections_are_followed_beside_a_column_that_has_the_old_ids_too(append, relative):
    """Only the new slide tells which of the two columns is the key."""
    places = append({1: "x", 2: "y", 3: "xy"[relative - 1]}, rescan_of={1: 2, 2: 1})
    assert places[3] == places[relative]


@pytest.mark.parametrize("append", [(Slides, "slide", "{}")], indirect=True)
def test_slide_8_is_not_taken_for_patient_8(append):
    places = append({3: "z", 8: "z", 4: "8"})
    assert places[3][1] not in (places[1][1], places[2][1])


@pytest.fixture
def by_row_number(tmp_path):
    """Appends these slides alone, under a table that has these patients in its rows."""
    cohort, table = Slides(tmp_path), tmp_path / "labels.csv"

    def run(names, patients):
        paths = [write_svs(cohort.scans / f"{name}.svs", picture(256, 256, seed=int(name, 16))) for name in names]
        table.write_text("patient,grade\n" + "".join(f"{patient},1\n" for patient in patients))
        flags = "--splits=train=0.5,test=0.5", "--mode=append", "--label_key=row_number"
        cohort.run(f"--labels_csv={table}", *flags)
        for path in paths:
            os.remove(path)
        return {record["slide_id"]: (record["split"], record["group"]) for record in contents(cohort.output)}

    run(["a1", "a2"], "pq")
    return run


def test_cohorts_that_each_count_from_one_keep_their_own_patients(by_row_number):
    by_row_number(["b1", "b2"], "qr")
    places = by_row_number(["c1", "c2"], "rs")
    assert (places["b1"], places["c1"]) == (places["a2"], places["b2"])
    assert len({group for _, group in places.values()}) == 4


@pytest.mark.parametrize("newcomer", ["a3", "b3"])
@pytest.mark.parametrize("relative", [1, 2])
def test_corrections_are_followed_where_the_numbering_goes_on(by_row_number, newcomer, relative):
    places = by_row_number([newcomer], ["x", "y", "xy"[relative - 1]])
    assert places[newcomer] == places[f"a{relative}"]
