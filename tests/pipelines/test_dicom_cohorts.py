"""The DICOM job's labels, splits, thinning, mean, append and resume."""

import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest

from imaging_io import open_dataset
from pipelines import dicom
from pipelines.demo_ct import write_ct_study
from tests.dicom_files import noise, write_series
from tests.jobs import run_job


def index(output):
    return open_dataset(str(output.folder), accept_failed=True).index.to_pylist()


def write_table(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
    return path


def test_the_demo_study_splits_by_patient_and_balances(tmp_path):
    scans, labels = write_ct_study(tmp_path)
    flags = {"splits": "train=0.67,test=0.33", "stratify": "negative_exam_for_pe", "balance": "pe_present_on_image"}
    output = run_job(dicom, tmp_path / "out", input=scans, labels_csv=labels, size=16, folds=2, **flags)
    rows = index(output)
    assert Counter((row["split"], row["pe_present_on_image"]) for row in rows) == {
        ("train", 0): 10,
        ("train", 1): 10,
        ("test", 0): 35,
        ("test", 1): 5,
    }
    places = defaultdict(set)
    for row in rows:
        places[row["group"]].add((row["split"], row["fold"]))
    assert all(len(found) == 1 for found in places.values())
    assert {row["fold"] for row in rows if row["split"] == "train"} == {0, 1}
    assert output.manifest["sources"] == {"ok": 60, "empty": 0, "skipped": 60, "failed": 0}


def test_thinned_files_are_accounted_for_and_never_decoded(tmp_path):
    files = write_series(tmp_path / "in", 1, slices=6)
    for path in files[1:4]:
        path.write_bytes(path.read_bytes()[:-9])
    labels = write_table(tmp_path / "l.csv", ["image", "pe"], [[f"1.3.1.{n}", int(n in (0, 4))] for n in range(5)])
    output = run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in", labels_csv=labels, keep_fraction="pe:0=0")
    assert [reason for _, reason in output.verdicts.values()] == ["", "thinned", "thinned", "thinned", "", "unlabelled"]
    assert [(record["slice_index"], record["pe"]) for record in output.records] == [(0, 1), (4, 1)]


def test_any_keyword_can_join_and_group(tmp_path):
    for number in range(5):
        write_series(tmp_path / "in", number, 1, StudyID=f"00{number}", InstitutionName=f"site {number % 2}")
    labels = write_table(tmp_path / "l.csv", ["study id", "grade"], [[f"00{n}", n] for n in range(4)])
    flags = {
        "label_key": "study id",
        "group_by": "InstitutionName",
        "splits": "train=0.5,test=0.5",
        "unlabelled": "keep",
    }
    rows = index(run_job(dicom, tmp_path / "out", input=tmp_path / "in", labels_csv=labels, **flags))
    rows.sort(key=lambda row: row["sop_uid"])
    assert [row["grade"] for row in rows] == [0, 1, 2, 3, None]
    splits = [row["split"] for row in rows]
    assert splits[0] == splits[2] != splits[1] == splits[3] and splits[4] == "unlabelled"


def test_a_patient_column_is_not_joined_by_accession_number_and_limit_counts_series(tmp_path):
    for number in range(3):
        write_series(tmp_path / "in", number, 2, PatientID=str(number), AccessionNumber=str(2 - number))
    labels = write_table(tmp_path / "l.csv", ["patient_id", "grade"], [[n, 10 + n] for n in range(3)])
    output = run_job(dicom, tmp_path / "out", input=tmp_path / "in", labels_csv=labels, limit=2)
    assert [record["grade"] for record in output.records] == [10, 10, 11, 11]
    assert output.verdicts["2-0.dcm"] == ("skipped", "limit")


def test_the_mean_is_the_train_splits_and_an_append_keeps_it(tmp_path):
    for number in (1, 2):
        write_series(tmp_path / "in", number, RescaleIntercept=-1024 + 500 * number)
    rows = [["1.2.1", "train", 0], ["1.2.2", "test", 1], ["1.2.3", "train", 1]]
    labels = write_table(tmp_path / "l.csv", ["StudyInstanceUID", "split", "y"], rows)
    flags = {"input": tmp_path / "in", "labels_csv": labels, "window": "-1000:3000", "center": "mean"}
    mean = np.mean([(noise(100 + n) - 524 + 1000) / 4000 for n in range(4)])
    assert np.isclose(run_job(dicom, tmp_path / "out", **flags).manifest["facts"]["mean"], mean)

    write_series(tmp_path / "in", 3, RescaleIntercept=476)
    output = run_job(dicom, tmp_path / "out", mode="append", **flags)
    assert np.isclose(output.manifest["facts"]["mean"], mean) and len(output.records) == 12
    for record in output.records:
        number, n = map(int, record["sop_uid"].split(".")[2:])
        expected = (noise(100 * number + n) - 24 + 500 * number) / 4000 - mean
        assert np.allclose(record["image"][..., 0], expected, atol=1e-6)


def test_append_adds_only_new_and_mended_files(tmp_path):
    first = write_series(tmp_path / "in", 1)
    write_series(tmp_path / "in", 2, RescaleSlope=None)
    write_series(tmp_path / "gone", 4)
    whole = first[1].read_bytes()
    first[1].write_bytes(whole[:-9])
    before = run_job(dicom, tmp_path / "out", 3, input=[tmp_path / "in", tmp_path / "gone"], neighbors=1)
    shards = {path: path.stat().st_mtime_ns for path in (before.folder / "train").iterdir()}

    first[1].write_bytes(whole)
    write_series(tmp_path / "in", 3)
    shutil.copy(first[0], tmp_path / "in" / "a copy")
    write_series(tmp_path / "late", 4, slices=5)[4].rename(tmp_path / "in" / "a stray")
    flags = {"input": tmp_path / "in", "neighbors": 1, "mode": "append"}
    after = run_job(dicom, tmp_path / "out", 3, assume_rescale="1,-1024", **flags)
    assert {name: verdict for name, verdict in after.verdicts.items() if verdict[0] != "ok"} == {
        "a copy": ("skipped", "duplicate"),
        "a stray": ("failed", "series_in_dataset"),
    }
    records = {record["sop_uid"]: record for record in after.records}
    assert len(records) == len(after.records) == 16 and records["1.3.1.1"]["slice_index"] == 1
    assert np.array_equal(records["1.3.1.1"]["image"], np.dstack([noise(100 + n) - 1024 for n in range(3)]))
    assert np.array_equal(records["1.3.1.2"]["image"], np.dstack([noise(101 + n) - 1024 for n in range(3)]))
    assert [path.stat().st_mtime_ns == written for path, written in shards.items() if path.exists()] == [True]

    first[2].write_bytes(first[2].read_bytes()[:-2] + b"..")
    run_job(dicom, tmp_path / "out", 2, **flags)


@pytest.mark.parametrize(("kept_bytes", "shards_kept"), [(-9, 1), (200, 0)], ids=["pixels", "header"])
def test_append_remakes_a_series_only_if_its_slices_move(tmp_path, kept_bytes, shards_kept):
    broken = write_series(tmp_path / "in", 1, slices=6)[1]
    whole = broken.read_bytes()
    broken.write_bytes(whole[:kept_bytes])
    labels = write_table(tmp_path / "l.csv", ["image", "pe"], [[f"1.3.1.{n}", int(n != 3)] for n in range(6)])
    flags = {"input": tmp_path / "in", "labels_csv": labels, "keep_fraction": "pe:0=0"}
    shards = set((run_job(dicom, tmp_path / "out", 3, **flags).folder / "train").iterdir())
    broken.write_bytes(whole)
    output = run_job(dicom, tmp_path / "out", mode="append", **flags)
    assert sorted((r["sop_uid"], r["slice_index"]) for r in output.records) == [
        (f"1.3.1.{n}", n) for n in (0, 1, 2, 4, 5)
    ]
    assert sum(shard.exists() for shard in shards) == shards_kept
    open_dataset(str(output.folder)).verify()


def test_an_append_keeps_every_class_balanced(tmp_path):
    grades = {1: "a", 2: "b", 3: "c", 4: "a", 5: "b"}
    labels = write_table(
        tmp_path / "l.csv", ["StudyInstanceUID", "grade"], [[f"1.2.{n}", g] for n, g in grades.items()]
    )
    flags = {"input": tmp_path / "in", "labels_csv": labels, "balance": "grade", "mode": "append"}
    for numbers in ([1, 2, 3], [4, 5]):
        for number in numbers:
            write_series(tmp_path / "in", number, 2)
        output = run_job(dicom, tmp_path / "out", **flags)
        assert Counter(row["grade"] for row in index(output)) == {"a": 2, "b": 2, "c": 2}
    assert output.verdicts["4-0.dcm"] == ("skipped", "thinned")


def test_a_limit_does_not_hide_an_earlier_failure(tmp_path):
    write_series(tmp_path / "in", 2, 1, RescaleSlope=None)
    run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in")
    write_series(tmp_path / "in", 1, 1)
    output = run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in", mode="append", limit=1, assume_rescale="1,0")
    assert output.verdicts == {"1-0.dcm": ("ok", ""), "2-0.dcm": ("failed", "no_rescale")}


def test_an_unfinished_run_resumes(tmp_path):
    for number in (1, 2):
        write_series(tmp_path / "in", number)
    output = run_job(dicom, tmp_path / "out", input=tmp_path / "in")
    records, (lost, kept) = output.records, sorted((output.folder / "train").iterdir())
    written = kept.stat().st_mtime_ns
    lost.unlink()
    (output.folder / "dataset.json").unlink()
    np.testing.assert_equal(run_job(dicom, tmp_path / "out", input=tmp_path / "in").records, records)
    assert kept.stat().st_mtime_ns == written


def test_the_report_flags_a_study_with_several_series(tmp_path):
    for number, study in ((1, "1.9"), (2, "1.9"), (3, "1.8")):
        write_series(tmp_path / "in", number, slices=2, StudyInstanceUID=study, PatientID=study)
    out = run_job(dicom, tmp_path / "out", input=tmp_path / "in")
    warning = "One of 2 series of its study"
    assert [out.sources[f"{number}-0.dcm"]["warning"] for number in (1, 2, 3)] == [warning, warning, ""]
    assert (out.folder / "report.html").read_text().count(warning) == 2
