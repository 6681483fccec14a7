"""Choosing among the series of a study."""

import shutil

import numpy as np
import pytest

from pipelines import dicom, preprocess
from tests.dicom_files import item, noise, write_dicom
from tests.jobs import run_job
from tests.scan_annotations import square, write_rtstruct
from transforms.dicom import series as series_stage
from transforms.dicom.kinds import StackKind, kinds_note

AXIAL, CORONAL = [1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, -1]


def write_stack(ct, study, series, slices, name="", orientation=AXIAL, **elements):
    """Files STUDY-SERIES-n.dcm of the series 1.2.STUDY.SERIES, 2 mm apart. `slices` is a count, or their numbers."""
    ids = {"StudyInstanceUID": f"1.2.{study}", "SeriesInstanceUID": f"1.2.{study}.{series}", "PatientID": f"P{study}"}
    for n in range(slices) if isinstance(slices, int) else slices:
        place = {"ImageOrientationPatient": orientation, "FrameOfReferenceUID": f"1.4.{study}"}
        place["ImagePositionPatient"] = [0, 0, 2 * n] if orientation == AXIAL else [0, 2 * n, 0]
        own = {**ids, **place, "SeriesNumber": series, "SliceThickness": 2, **elements}
        write_dicom(ct / f"study{study}/{series}/{study}-{series}{name}-{n}.dcm", noise(100 * series + n), **own)


def taken(output):
    """The stacks, by their files' names."""
    return sorted({name.rpartition("-")[0] for name, row in output.sources.items() if row["status"] == "ok"} - {""})


def why(output, stack):
    return output.sources[f"{stack}-0.dcm"]["detail"]


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    ct = tmp_path_factory.mktemp("ct")
    write_stack(ct, 1, 1, 2, SliceThickness=5, SeriesDescription="Thick")
    write_stack(ct, 1, 2, 4, ConvolutionKernel="B30f", SeriesDescription="Soft")
    write_stack(ct, 1, 3, 4, ConvolutionKernel="B70f", SeriesDescription="Lung\x1b[2J")
    write_stack(ct, 1, 4, 6, orientation=CORONAL)
    write_stack(ct, 2, 1, 5, "cor", CORONAL, InstanceNumber=1)  # two stacks of one series
    write_stack(ct, 2, 1, 3, "ax", InstanceNumber=2)
    write_stack(ct, 3, 1, [0, 1, 2, 9, 10])
    write_stack(ct, 3, 2, 3)
    return ct


@pytest.fixture(scope="module")
def best(ct, tmp_path_factory):
    return run_job(dicom, tmp_path_factory.mktemp("out"), input=ct, best_series=True, unit="volume")


def test_each_study_gives_one_stack_and_each_other_is_told_why(best):
    assert taken(best) == ["1-2", "2-1ax", "3-2"]
    assert sorted(record["id"] for record in best.records) == ["1.2.1.2_0", "1.2.2.1_0", "1.2.3.2_0"]
    assert why(best, "1-1").endswith("takes series 1.2.1.2: that one has more slices than these 2.")
    assert why(best, "1-3").endswith("the lower SeriesNumber.")
    assert why(best, "1-4").endswith("is axial.")
    assert why(best, "2-1cor").endswith("another stack of this series: that one is axial.")
    assert why(best, "3-1").endswith("no record (missing_slices).")
    assert set(best.verdicts.values()) == {("ok", ""), ("skipped", "not_best_series")}
    assert len(best.sources) == 32
    assert not any(row.get("warning") for row in best.sources.values())


def test_a_new_study_is_chosen_from_as_the_dataset_was(ct, best):
    assert [record["id"] for record in preprocess(ct / "study1", like=best.folder, workers=1)] == ["1.2.1.2_0"]


def test_plane_slices_and_comparisons_choose_stacks(ct, tmp_path):
    output = run_job(dicom, tmp_path, input=ct, plane="axial", min_slices=4, series_filter="SliceThickness<=3")
    assert taken(output) == ["1-2", "1-3", "3-1"]
    reasons = [output.sources[f"{stack}-0.dcm"]["reason"] for stack in ("1-1", "1-4", "2-1cor", "2-1ax")]
    assert reasons == ["filtered_out", "other_plane", "other_plane", "too_few_slices"]


def test_a_labelled_series_wins_and_a_trial_sees_whole_studies(ct, tmp_path, monkeypatch):
    monkeypatch.setattr(series_stage, "_TRIAL_FILES_PER_SERIES", 1)
    (table := tmp_path / "labels.csv").write_text("SeriesInstanceUID,sick\n1.2.1.4,1\n1.2.2.1,0\n1.2.3.2,0\n")
    output = run_job(dicom, tmp_path / "out", input=ct, best_series=True, labels_csv=table, limit=2)
    assert taken(output) == ["1-4", "2-1ax"]
    assert why(output, "1-2").endswith("has a row in the label table.")
    assert output.verdicts["3-2-0.dcm"] == ("skipped", "limit")


def test_an_annotated_stack_wins_and_keeps_its_mask(ct, tmp_path):
    drawn = tmp_path / "drawn"
    drawn.mkdir()
    write_rtstruct(drawn / "named.dcm", 1, {"GTV": [square(2)]}, PatientID="P1")  # on the thick series
    write_rtstruct(drawn / "second_stack.dcm", 2, {"GTV": [square(2)]}, PatientID="P2")
    write_rtstruct(drawn / "fits_both.dcm", 3, {"GTV": [square(2)]}, series=False, PatientID="P3")
    output = run_job(dicom, tmp_path / "out", input=ct, best_series=True, annotations=drawn, unit="volume")
    assert taken(output) == ["1-1", "2-1ax", "3-2"]
    assert why(output, "1-2").endswith("more annotations.")
    assert [np.argwhere(record["mask"])[:, 0].tolist() for record in output.records] == [[1] * 16] * 3


def test_an_append_keeps_a_studys_series_whether_it_is_listed_or_not(ct, best, tmp_path):
    output = shutil.copytree(best.folder, tmp_path / "out")
    write_stack(new := tmp_path / "new", 1, 5, 9)
    write_stack(new, 4, 1, 4)
    write_stack(new, 4, 2, 5)
    for listed in ([new], [ct, new]):
        flags = {"best_series": True, "unit": "volume", "min_slices": 4}  # which two stored series fall short of
        grown = run_job(dicom, output, input=listed, mode="append", **flags)
        assert taken(grown) == ["1-2", "2-1ax", "3-2", "4-2"]
        assert why(grown, "1-5").endswith("takes series 1.2.1.2: an earlier run took that one.")
        assert len(grown.records) == 4


def test_a_file_of_two_stacks_gives_the_frames_of_one(tmp_path):
    places = [(AXIAL, [0, 0, z]) for z in (0, 2)] + [(CORONAL, [0, y, 0]) for y in (0, 2, 4)]
    groups = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=orientation)],
            PlanePositionSequence=[item(ImagePositionPatient=position)],
        )
        for orientation, position in places
    ]
    path = write_dicom(tmp_path / "both.dcm", noise(0, (5, 16, 16)), PerFrameFunctionalGroupsSequence=groups)
    output = run_job(dicom, tmp_path / "out", input=path, plane="coronal")
    assert output.verdicts == {"both.dcm": ("ok", "")}
    assert [record["frame"] for record in output.records] == [2, 3, 4]


def test_the_plan_shows_the_kinds_of_series(ct, tmp_path, capsys):
    run_job(dicom, tmp_path / "out", input=ct, plan_only=True)
    rows = [line.split() for line in capsys.readouterr().out.partition("Kinds of series")[2].splitlines()[2:7]]
    assert rows == [
        ["3", "3-5", "axial", "2", "-", "-"],
        ["2", "5-6", "coronal", "2", "-", "-"],
        ["1", "4", "axial", "2", "B30f", "Soft"],
        ["1", "4", "axial", "2", "B70f", r"Lung\x1b[2J"],
        ["1", "2", "axial", "5", "-", "Thick"],
    ]


def test_the_table_of_kinds_is_bounded():
    lines = kinds_note((StackKind("axial", "1", "\n" * 99, f"{n}" * 99), 5) for n in range(1000)).splitlines()
    assert (len(lines), lines[-1]) == (33, "and 970 more, of 970 other kinds")
    assert max(map(len, lines)) < 125


def test_a_label_that_the_scanner_predicts_is_flagged_without_tags(tmp_path):
    for study in range(20):
        write_stack(tmp_path / "ct", study, 1, 1, Manufacturer="Maker", ManufacturerModelName=f"Model {study % 2}")
    (table := tmp_path / "labels.csv").write_text(
        "PatientID,sick,old\n" + "".join(f"P{study},{study % 2},{study // 10}\n" for study in range(20))
    )
    output = run_job(dicom, tmp_path / "out", input=tmp_path / "ct", labels_csv=table)
    assert output.sources["3-1-0.dcm"]["scanner"] == "Maker Model 1"
    (sentence,) = output.manifest["facts"]["shortcuts"]
    assert sentence.startswith("Label sick is nearly predicted by the scanner (its maker and model)")
