"""The export of volumes, as NIfTI files and for nnU-Net."""

import json

import nibabel
import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.errors import UsageError
from imaging_io.nifti.writing import write_nifti
from pipelines import dicom, export, nifti
from tests.dicom_files import noise, write_series
from tests.jobs import run_job
from tests.nifti_files import write_decathlon
from tests.pipelines.test_arrays import CLASSES, add_arrays, check_loaders, write
from tests.pipelines.test_export import contents, edited, rows
from transforms.export.file_names import case_names

SPLITS = ["train", "train", "train", "train", "val", "test"]
PATIENTS = [0, 0, 2, 3, 4, 5]
# Prone and turned by 37 degrees, with oblong pixels.
ALONG_ROW, ALONG_COLUMN, SPACING, SHAPE = np.array([-0.8, -0.6, 0]), np.array([0.6, -0.8, 0]), (0.5, 0.75), (6, 10)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    table = ["SeriesInstanceUID,split,grade"]
    for number, (split, patient) in enumerate(zip(SPLITS, PATIENTS, strict=True)):
        geometry = {"ImageOrientationPatient": [*ALONG_ROW, *ALONG_COLUMN], "PixelSpacing": list(SPACING)}
        write_series(folder / "ct", number, 3, SHAPE, PatientID=f"p{patient}", **geometry)
        table.append(f"1.2.{number}.1,{split},{['low', '=high'][number % 2]}")
    (folder / "labels.csv").write_text("\n".join(table))
    return folder


def volumes_of(inputs, output, step=add_arrays, **flags):
    return write(inputs, output, "volume", step, labels_csv=inputs / "labels.csv", **flags)


@pytest.fixture(scope="module")
def volumes(inputs):
    return volumes_of(inputs, inputs / "volumes", folds=2)


def voxels(path):
    return np.asanyarray(nibabel.load(path).dataobj)


def test_each_voxel_lies_where_its_dicom_file_put_it(volumes, tmp_path):
    run_job(export, tmp_path, input=volumes, to="nifti")
    image, mask = (nibabel.load(tmp_path / f"{array}/1.2.2.1_0.nii.gz") for array in ("image", "mask"))
    plane, row, column = np.indices((3, *SHAPE)).reshape(3, -1, 1)
    lps = column * SPACING[1] * ALONG_ROW + row * SPACING[0] * ALONG_COLUMN + plane * [0, 0, 2]
    hounsfield = np.ravel([noise(200 + n, SHAPE) for n in range(3)]) - 1024
    for file, expected in ((image, hounsfield), (mask, np.uint8(hounsfield % 3))):
        for affine, code in (file.get_sform(coded=True), file.get_qform(coded=True)):
            index = nibabel.affines.apply_affine(np.linalg.inv(affine), lps * [-1, -1, 1])
            np.testing.assert_allclose(index, index.round(), atol=1e-4)
            found = np.asanyarray(file.dataobj)[tuple(index.round().astype(int).T)]
            np.testing.assert_array_equal(found, expected, strict=True)
            assert code == 1 and index.round().min() == 0
    heat = open_dataset(volumes).series("1.2.2.1")[0]["heat"]
    np.testing.assert_array_equal(voxels(tmp_path / "heat/1.2.2.1_0.nii.gz"), heat.transpose(2, 1, 0, 3))
    table = rows(tmp_path / "volumes.csv")
    assert [(one["case"], one["split"]) for one in table] == [(f"1.2.{n}.1_0", one) for n, one in enumerate(SPLITS)]
    assert [one["grade"] for one in table[:2]] == ["low", "'=high"] and table[0]["patient"] == table[1]["patient"]
    assert [(one["value"], one["class"]) for one in rows(tmp_path / "classes.csv")] == [
        *zip("012", CLASSES, strict=True)
    ]


def test_nnunet_trains_on_the_train_split_alone_by_its_folds(volumes, tmp_path, capsys):
    out = run_job(export, tmp_path / "Dataset001_A", input=volumes, to="nnunet", workers=2).folder
    endings = ["Tr"] * 4 + ["_val", "Ts"]
    assert {name for name in contents(out) if "/" in name} == {
        name
        for n, ending in enumerate(endings)
        for name in (f"images{ending}/1.2.{n}.1_0_0000.nii.gz", f"labels{ending}/1.2.{n}.1_0.nii.gz")
    }
    assert json.loads((out / "dataset.json").read_text()) == {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "one": 1, "two": 2},
        "numTraining": 4,
        "file_ending": ".nii.gz",
    }
    training = sorted(open_dataset(volumes).split("train"), key=lambda record: record["id"])
    assert json.loads((out / "splits_final.json").read_text()) == [
        {"train": [r["id"] for r in training if r["fold"] != k], "val": [r["id"] for r in training if r["fold"] == k]}
        for k in (0, 1)
    ]
    np.testing.assert_array_equal(voxels(out / "labelsTr/1.2.0.1_0.nii.gz").T, training[0]["mask"][..., 0], strict=True)
    said = capsys.readouterr().out
    assert "only folds 0 to 1" in said and "Dataset001_Name" not in said


def test_nnunet_gets_a_file_for_each_window_and_folds_by_patient_where_there_are_none(inputs, tmp_path):
    flags = {"window": "lung,bone", "dtype": "float16", "layout": "chw", "format": "webdataset"}
    windowed = volumes_of(inputs, tmp_path / "in", **flags)
    out = run_job(export, tmp_path / "out", input=windowed, to="nnunet").folder
    for channel, expected in enumerate(open_dataset(windowed).series("1.2.3.1")[0]["image"]):
        found = voxels(out / f"imagesTr/1.2.3.1_0_000{channel}.nii.gz")
        np.testing.assert_array_equal(found.T, expected.astype(np.float32), strict=True)
    held_out = sorted(split["val"] for split in json.loads((out / "splits_final.json").read_text()))
    assert held_out == [["1.2.0.1_0", "1.2.1.1_0"], ["1.2.2.1_0"], ["1.2.3.1_0"]]


@pytest.mark.parametrize(
    ("change", "to", "message"),
    [
        (lambda m: m["features"].pop("depth"), "nifti", "--unit=volume"),
        (lambda m: m["features"].pop("affine"), "nifti", "no usable affine"),
        (lambda m: m["features"].pop("mask"), "nnunet", "needs an image and a mask"),
        (lambda m: m["features"]["mask"].pop("classes"), "nnunet", "names no class"),
        (lambda m: m["features"]["mask"].update(classes=["no", "ignore", "a"]), "nnunet", "must be the last"),
        (lambda m: m["features"]["mask"].update(classes=["no", "background", "a"]), "nnunet", "none may repeat"),
        (lambda m: m["splits"].update(other=m["splits"].pop("train")), "nnunet", "no split named train"),
        (lambda m: None, "stamp", "--to=nifti or nnunet"),
    ],
)
def test_refusals_write_nothing(volumes, tmp_path, capsys, change, to, message):
    run_job(export, tmp_path / "out", expect=2, input=edited(volumes, tmp_path / "in", change), to=to)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.with_image(s.image[:, 1:]), "no usable affine"),
        (lambda s: s.with_features(affine=np.triu(np.ones((4, 4))).ravel().tolist()), "sheared"),
        (lambda s: s.with_image(np.where(s.image > 0, np.nan, s.image)), "NaN"),
    ],
)
def test_volumes_that_a_step_has_spoilt_are_refused(inputs, tmp_path, capsys, step, message):
    def spoil(sample):
        return (sample := step(sample)).with_array("mask", sample.image > 0, classes=["no", "yes"])

    run_job(export, tmp_path / "out", expect=2, input=volumes_of(inputs, tmp_path / "in", spoil), to="nnunet")
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out/dataset.json").exists()


def test_a_shear_is_kept_in_the_sform_alone(tmp_path):
    write_nifti(str(tmp_path / "a.nii.gz"), np.ones((2, 3, 4), bool), np.triu(np.ones((4, 4))))
    file = nibabel.load(tmp_path / "a.nii.gz")
    assert file.shape == (4, 3, 2) and file.header["qform_code"] == 0
    assert file.affine[:3].tolist() == [[-1, -1, -1, -1], [-1, -1, 0, -1], [1, 0, 0, 1]]


def test_any_id_gets_a_file_name_of_its_own():
    ids = ["1.2.3_0", "a/b", "a_b", "../up", "=sum", "one", "ONE", "x" * 300, "x" * 301, "liver_seg", "é", ""]
    names = case_names(ids, "in")
    assert (names[0], names[2]) == ("1.2.3_0", "a_b") and len({name.lower() for name in names}) == len(ids)
    for name in names:
        assert name.isascii() and "/" not in name and name[0] not in ".=-" and len(name) < 200 and name[-4:] != "_seg"
    with pytest.raises(UsageError, match="have the id 'a'"):
        case_names(["a", "a"], "in")


def test_a_real_series_and_its_structure_set_match_their_published_nifti_files(sample_data, tmp_path):
    case = sample_data / "segmentation/ibsi_STS_019"
    flags = {"annotations": case / "dicom", "roi_classes": "tumour=GTV*", "unit": "volume"}
    run_job(dicom, tmp_path / "in", input=case / "dicom", **flags)
    run_job(export, tmp_path / "out", input=tmp_path / "in", to="nnunet")
    for folder, name in (("imagesTr", "image.nii.gz"), ("labelsTr", "mask.nii.gz")):
        (path,) = (tmp_path / "out" / folder).iterdir()
        np.testing.assert_allclose(nibabel.load(path).affine, nibabel.load(case / name).affine, atol=1e-4)
        np.testing.assert_array_equal(voxels(path), voxels(case / name))


@pytest.mark.frameworks
def test_each_patch_is_a_pair_in_the_loaders_and_a_file_that_lies_where_it_was_cut(tmp_path):
    write_decathlon(tmp_path / "task", cases=1)
    run_job(nifti, tmp_path / "in", input=tmp_path / "task", unit="volume", patch_size=4)
    run_job(export, tmp_path / "out", input=tmp_path / "in", to="nifti")
    (whole,) = map(nibabel.load, (tmp_path / "task/labelsTr").glob("[!.]*"))
    patches = list(map(nibabel.load, (tmp_path / "out/mask").iterdir()))
    found = np.zeros(whole.shape, np.uint8)
    for patch in patches:
        drawn = np.argwhere(labels := np.asanyarray(patch.dataobj))
        index = nibabel.affines.apply_affine(np.linalg.inv(whole.affine) @ patch.affine, drawn)
        found[tuple(index.round().astype(int).T)] = labels[labels > 0]
    np.testing.assert_array_equal(found, whole.dataobj)
    assert len(patches) > 1 and found.any()
    dataset = open_dataset(tmp_path / "in")
    check_loaders(dataset, [{"image": record["image"], "mask": record["mask"]} for record in dataset])
