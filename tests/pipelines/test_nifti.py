"""The NIfTI job, beside nibabel."""

import csv
import os
import shutil
from collections import Counter

import nibabel
import numpy as np
import pytest
from nibabel.processing import resample_from_to

from imaging_io.errors import StorageError
from imaging_io.nifti import onward, reading
from imaging_io.nifti.slices import Slices
from pipelines import export, nifti, preprocess, repack
from tests.jobs import logged, run_job
from tests.nifti_files import LPS, phantom, ras, write_decathlon, write_nifti
from tests.object_stores import object_store, upload
from transforms.nifti import plan


def on_record(path, record, order):
    """The file's values at the record's voxels, by nibabel. Also which voxels lie well within the file's."""
    image, shape = nibabel.load(path), record["image"].shape[:-1]
    grid = (1, *shape)[-3:], LPS @ record["affine"].reshape(4, 4)
    values, inside = (
        resample_from_to(nibabel.Nifti1Image(array, image.affine), grid, order=order).get_fdata().reshape(shape)
        for array in (image.get_fdata(), np.ones(image.shape))
    )
    return values, inside > 0.999


def rows(output):
    with (output.folder / "sources.csv").open() as stream:
        return {"/".join(row["source"].split("/")[-2:]): row for row in csv.DictReader(stream)}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = write_decathlon(tmp_path_factory.mktemp("task"))
    table = "".join(f"liver_{number},p{number // 2},{number % 2}\n" for number in range(4))
    (folder / "cases.csv").write_text(f"case,patient,grade\n{table}")
    return folder


@pytest.fixture(scope="module")
def volumes(task, tmp_path_factory):
    flags = {"unit": "volume", "spacing": 0.7, "labels_csv": task / "cases.csv", "splits": "train=0.5,test=0.5"}
    return run_job(nifti, tmp_path_factory.mktemp("volumes"), input=task, **flags)


def test_a_decathlon_task_keeps_its_values_and_its_patients_together(task, volumes):
    assert volumes.manifest["features"]["mask"]["classes"] == ["background", "liver", "cancer"]
    records = {record["series_uid"]: record for record in volumes.records}
    for number in range(4):
        record = records[f"liver_{number}"]
        labels, inside = on_record(task / f"labelsTr/liver_{number}.nii.gz", record, 0)
        np.testing.assert_array_equal(record["mask"][..., 0], labels)
        image, inside = on_record(task / f"imagesTr/liver_{number}.nii.gz", record, 1)
        assert np.abs(record["image"][..., 0] - image)[inside].max() <= 1
        assert (record["grade"], record["region"], record["group"]) == (
            number % 2,
            "liver",
            records[f"liver_{number ^ 1}"]["group"],
        )
    found = rows(volumes)
    assert Counter(row["reason"] for row in found.values()) == {
        "": 4,
        "annotation": 4,
        "not_nifti": 3,
        "no_annotations": 1,
    }
    assert found["imagesTr/liver_0.nii.gz"]["voxels_cancer"] == "32"
    assert "cancer" in (volumes.folder / "report.html").read_text()


def test_a_new_scan_is_preprocessed_alike_and_repack_joins_a_table(task, volumes, tmp_path):
    (record,) = preprocess(task / "imagesTr/liver_0.nii.gz", like=volumes.folder, workers=1)
    stored = next(one for one in volumes.records if one["id"] == record["id"])
    np.testing.assert_array_equal(record["image"], stored["image"])
    assert "mask" not in record
    (tmp_path / "new.csv").write_text("case,age\n" + "".join(f"liver_{n},{50 + n}\n" for n in range(4)))
    again = run_job(repack, tmp_path / "out", input=volumes.folder, labels_csv=tmp_path / "new.csv")
    assert {one["series_uid"]: one["age"] for one in again.records} == {f"liver_{n}": 50 + n for n in range(4)}


def test_an_object_store_gives_the_same_records(task, volumes, tmp_path):
    with object_store("s3") as store:
        upload(task, f"{store.root}/task")
        remote = run_job(
            nifti, tmp_path / "out", input=f"{store.root}/task", like=volumes.folder, limit=1, **store.options
        )
    (record,), stored = remote.records, next(one for one in volumes.records if one["id"] == "liver_0_0")
    np.testing.assert_equal([record["image"], record["mask"]], [stored["image"], stored["mask"]])


def test_an_export_for_nnunet_reads_back_the_same(volumes, tmp_path):
    run_job(export, tmp_path / "Dataset001_Liver", input=volumes.folder, to="nnunet")
    again = run_job(nifti, tmp_path / "out", input=tmp_path / "Dataset001_Liver", unit="volume")
    assert again.manifest["features"]["mask"]["classes"] == ["background", "liver", "cancer"]
    first, second = (sorted(one.records, key=lambda record: record["affine"][11]) for one in (volumes, again))
    for before, after in zip(first, second, strict=True):
        np.testing.assert_equal([after["image"], after["mask"]], [before["image"], before["mask"]])
        np.testing.assert_allclose(after["affine"], before["affine"], atol=1e-4)


def test_a_stopped_job_resumes_without_reading_what_it_wrote(task, tmp_path, monkeypatch):
    read, log = Slices.read, tmp_path / "log"

    def fails_on_the_third(slices, path, *rest):
        with log.open("a") as stream:
            stream.write(f"{path}\n")
        if len(log.read_text().splitlines()) == 3:
            raise StorageError("The network is down.")
        return read(slices, path, *rest)

    monkeypatch.setattr(Slices, "read", fails_on_the_third)
    run_job(nifti, tmp_path / "out", 1, input=task, unit="volume")
    assert len(run_job(nifti, tmp_path / "out", input=task, unit="volume").records) == 4
    assert len(log.read_text().splitlines()) == 5


def test_splits_need_a_patient_rule(task, tmp_path, capsys):
    run_job(nifti, tmp_path / "out", 2, input=task, splits="train=0.5,test=0.5")
    message = capsys.readouterr().err
    assert "is not known, so splitting could put one patient on both sides" in message and "--patient_regex" in message


def test_slices_of_a_file_stored_as_kits_are_axial_and_balanced(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_LARGE_UNIT_BYTES", 20_000)
    image, labels = phantom()
    affine = np.array([[0, 0, -0.8, 0], [0, -0.8, 0, 0], [-2.5, 0, 0, 0], [0, 0, 0, 1]])
    scan = write_nifti(tmp_path / "in/case_00000/imaging.nii.gz", image.T.astype(float), affine)
    drawn = write_nifti(tmp_path / "in/case_00000/segmentation.nii.gz", labels.T, affine)
    flags = {"roi_classes": "kidney=1|2", "balance": "region", "neighbors": 1}
    output = run_job(nifti, tmp_path / "out", input=tmp_path / "in", **flags)
    assert Counter(record["region"] for record in output.records) == {"kidney": 5, "none": 5}
    assert output.sources["imaging.nii.gz"]["dropped_thinned"] == "2"
    for record in output.records:
        np.testing.assert_allclose(record["affine"].reshape(4, 4)[:3, :3], np.diag([0.8, 0.8, 1])[:, ::-1], atol=1e-6)
        np.testing.assert_array_equal(record["mask"][..., 0], on_record(drawn, record, 0)[0] > 0)
        level = 11 - record["slice_index"]
        shown = np.clip([level + 1, level, level - 1], 0, 11)
        np.testing.assert_array_equal(record["image"], nibabel.load(scan).get_fdata()[shown].transpose(1, 2, 0))


@pytest.mark.parametrize("step", [1, -1])
def test_a_long_scan_is_inflated_once_a_pass_however_many_units_it_has(tmp_path, monkeypatch, step):
    monkeypatch.setattr(plan, "_LARGE_UNIT_BYTES", 4 * 5 * 6 * 7 * 3)  # three slices with their neighbours
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 2 * 6 * 7 * (2 + step))
    monkeypatch.setattr(onward, "read_blocks", logged(tmp_path / "log", reading.read_blocks, lambda *call: call[2]))
    image, labels = np.random.default_rng(0).integers(-999, 999, (21, 6, 7), np.int16), np.zeros((21, 6, 7), np.uint16)
    labels[4:7, 1:3], labels[15, 4, 5] = 7, 300
    affine = LPS @ ras((1, 1, step))
    write_nifti(tmp_path / "in/a.nii.gz", image[::step].T, affine)
    write_nifti(tmp_path / "in/a_seg.nii.gz", labels[::step].T, affine)
    output = run_job(nifti, tmp_path / "out", input=tmp_path / "in", neighbors=2, center="mean", dtype="float32")
    shown = image[(np.arange(21)[:, None] + np.arange(-2, 3)).clip(0, 20)].transpose(0, 2, 3, 1)
    np.testing.assert_allclose([one["image"] for one in output.records], shown - shown.mean(), atol=1e-3)
    np.testing.assert_array_equal([one["mask"][..., 0] for one in output.records], np.sign(labels) + (labels == 300))
    assert len(list((tmp_path / "out/train").iterdir())) == 7
    assert (tmp_path / "log").read_text().splitlines() == ["range(0, 21)"] * 2


@pytest.mark.parametrize(("shift", "verdict"), [(0, ("ok", "")), (1, ("failed", "changed"))])
def test_a_label_map_that_is_saved_again_during_the_job_must_be_the_same(tmp_path, monkeypatch, shift, verdict):
    image, labels = phantom()
    write_nifti(tmp_path / "in/a.nii.gz", image)
    path, cut = write_nifti(tmp_path / "in/a_seg.nii.gz", labels), plan.records_of

    def saving(*arguments):
        write_nifti(tmp_path / "in/a_seg.nii.gz", np.roll(labels, shift, 0))
        os.utime(path, (1, 1))
        return cut(*arguments)

    monkeypatch.setattr(plan, "records_of", saving)
    assert run_job(nifti, tmp_path / "out", 3 * shift, input=tmp_path / "in").verdicts["a.nii.gz"] == verdict


def test_patches_lie_where_their_affines_say_and_the_empty_ones_are_thinned(task, volumes, tmp_path):
    flags = {"input": task / "imagesTr/liver_0.nii.gz", "annotations": task / "labelsTr", "like": volumes.folder}
    every = run_job(nifti, tmp_path / "all", patch_size="16x10x32", **flags).records
    whole = next(one for one in volumes.records if one["id"] == "liver_0_0")
    assert whole["image"].shape == (40, 27, 23, 1) and len(every) == 3 * 3
    for patch in every:
        z, y, x = corner = patch["patch_corner"]
        assert patch["id"] == f"liver_0_0_{z}_{y}_{x}"
        np.testing.assert_allclose(patch["affine"][3::4], whole["affine"].reshape(4, 4) @ (*corner, 1), atol=1e-4)
        for name, padding in (("image", -1024), ("mask", 0)):
            np.testing.assert_array_equal(patch[name][:, :, :23], whole[name][z : z + 16, y : y + 10])
            assert (patch[name][:, :, 23:] == padding).all()
        assert (patch["region"] == "none") == (not patch["mask"].any())
    thinned = run_job(nifti, tmp_path / "some", patch_size="16x10x32", keep_fraction="region:none=0", **flags).records
    assert [one["id"] for one in thinned] == [one["id"] for one in every if one["mask"].any()] != []
    assert len(thinned) < len(every)


def test_each_kind_of_trouble_has_its_reason_and_spares_the_others(tmp_path):
    image, labels = phantom()
    speck = labels.copy()
    speck[0, 0, 1] = 3
    tilted = nibabel.affines.from_matvec([[1, 0, 0], [0, 1, 0.5], [0, 0, 2]])
    scans = {
        "speck": (image, speck, {}),
        "mr": (image + 1000, labels, {}),
        "times": (np.stack([image, image], -1), labels, {}),
        "nowhere": (image, labels, {"sform_code": 0}),
        "cut": (image, labels, {"dim": [3, 20, 24, 13, 1, 1, 1, 1]}),
        "aside": (image, labels, {"srow_z": [0, 0, 1, -3]}),
        "soft": (image, labels / 3, {}),
    }
    for name, (values, drawn, fields) in scans.items():
        write_nifti(tmp_path / f"in/{name}.nii.gz", values, **fields)
        write_nifti(tmp_path / f"in/{name}_seg.nii.gz", drawn)
    write_nifti(tmp_path / "in/bare.nii", image)
    write_nifti(tmp_path / "in/tilted.nii", image + np.int16(1024), tilted, scl_slope=1, scl_inter=-1024)
    write_nifti(tmp_path / "in/tilted_seg.nii", labels, tilted)
    output = run_job(nifti, tmp_path / "out", 3, input=tmp_path / "in", unit="volume", spacing="2,1,1")
    assert {name.split(".")[0]: why for name, (_, why) in output.verdicts.items() if why != "annotation"} == {
        "speck": "",
        "tilted": "",
        "mr": "not_hounsfield",
        "times": "not_3d",
        "nowhere": "no_orientation",
        "cut": "unreadable",
        "aside": "annotation_misfit",
        "soft": "bad_annotations",
        "bare": "no_annotations",
    }
    row = output.sources["speck.nii.gz"]
    assert (row["voxels_3"], row["erased_3"], row["warning"]) == ("1", "1", "Resizing erased 3")
    straight = next(record for record in output.records if record["series_uid"] == "tilted")
    expected, inside = (array[1::2] for array in on_record(tmp_path / "in/tilted.nii", straight, 0))
    np.testing.assert_array_equal(straight["image"][1::2, ..., 0][inside], expected[inside])  # moved by whole pixels
    drawn = on_record(tmp_path / "in/tilted_seg.nii", straight, 0)[0]
    np.testing.assert_array_equal(straight["mask"][1::2, ..., 0], drawn[1::2])


def test_a_file_for_each_structure_of_mr(tmp_path):
    image, labels = phantom()
    values = np.where(labels == 2, np.nan, image / -900).astype(np.float32)
    write_nifti(tmp_path / "in/s1/mri.nii", values, LPS @ ras())
    write_nifti(tmp_path / "in/s1/segmentations/liver.nii", (labels > 0).view(np.uint8), LPS @ ras())
    write_nifti(tmp_path / "in/s1/segmentations/mass.nii", labels[6:10, 8:12, 4:6], LPS @ ras(origin=(6, 8, 4)))
    output = run_job(nifti, tmp_path / "out", input=tmp_path / "in", unit="volume", modality="MR")
    (record,), row = output.records, output.sources["mri.nii"]
    np.testing.assert_array_equal(record["mask"][..., 0], labels.T)
    np.testing.assert_array_equal(record["image"][..., 0], np.nan_to_num(values.T))
    assert row["overlap_voxels"] == "32" and "NaN" in row["warning"]


def test_append_knows_moved_scans_and_refuses_a_redrawn_map(task, tmp_path, capsys):
    flags = {"unit": "volume", "patient_regex": r"_(\d+)", "center": "mean"}
    assert len(run_job(nifti, tmp_path / "out", input=task, limit=2, **flags).records) == 2
    moved = shutil.copytree(task, tmp_path / "moved")
    output = run_job(nifti, tmp_path / "out", input=moved, mode="append", **flags)
    assert sorted(record["id"] for record in output.records) == [f"liver_{number}_0" for number in range(4)]
    write_nifti(moved / "labelsTr/liver_0.nii.gz", phantom(1)[1], ras((0.8, 0.8, 2.5), (-20, -30, 100)))
    run_job(nifti, tmp_path / "out", 2, input=moved, mode="append", **flags)
    assert "its labels or label maps differ" in capsys.readouterr().err


def test_a_published_volume_and_mask(sample_data, tmp_path):
    folder = sample_data / "segmentation/ibsi_STS_019"
    (record,) = run_job(nifti, tmp_path / "out", input=f"{folder}/*.nii.gz", unit="volume").records
    np.testing.assert_array_equal(record["mask"][..., 0], on_record(folder / "mask.nii.gz", record, 0)[0])
    image, inside = on_record(folder / "image.nii.gz", record, 0)
    np.testing.assert_array_equal(record["image"][..., 0][inside], np.maximum(image, -1024)[inside])
    assert record["mask"].sum() == nibabel.load(folder / "mask.nii.gz").get_fdata().sum() > 0
