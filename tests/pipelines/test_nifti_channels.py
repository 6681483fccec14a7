"""Cases of several channels, in one file or in a file each, from the NIfTI job to nnU-Net."""

import json
from collections import Counter

import nibabel
import numpy as np
import pytest

from pipelines import export, nifti, repack
from tests.jobs import run_job
from tests.nifti_files import LPS, phantom, write_nifti

NAMES = {"1": "ADC", "0": "T2"}
MR = {"modality": "mr", "unit": "volume"}


def channels(number):
    """The second is the first plus a half."""
    image = phantom(number)[0].astype(np.float32) + 1000
    return np.stack([image, image + 0.5], -1)


def write_task(folder, is_4d):
    for number in range(3):
        write_nifti(folder / f"labelsTr/p_{number}.nii.gz", phantom(number)[1], LPS)
        files = {"": channels(number)} if is_4d else {f"_{at:04}": channels(number)[..., at] for at in range(2)}
        for ending, values in files.items():
            write_nifti(folder / f"imagesTr/p_{number}{ending}.nii.gz", values, LPS)
    (folder / "dataset.json").write_text(json.dumps({"modality" if is_4d else "channel_names": NAMES}))
    return folder


@pytest.fixture(scope="module", params=[True, False], ids=["4-D", "a file each"])
def task(request, tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"), request.param)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_a_case_reaches_nnunet_whole_and_limit_counts_cases(task, tmp_path):
    volumes = run_job(nifti, tmp_path / "volumes", input=task, limit=2, **MR)
    assert sorted(record["id"] for record in volumes.records) == ["p_0_0", "p_0_1", "p_1_0", "p_1_1"]
    assert {row["voxels_2"] for row in volumes.sources.values()} <= {"32", ""}
    raw = run_job(export, tmp_path / "Dataset001_P", input=volumes.folder, to="nnunet")
    assert (raw.manifest["channel_names"], raw.manifest["numTraining"]) == (NAMES, 2)
    for number in range(2):
        found = [voxels(raw.folder / f"imagesTr/p_{number}_0_{at:04}.nii.gz") for at in range(2)]
        np.testing.assert_array_equal(np.stack(found, -1), channels(number))
        np.testing.assert_array_equal(voxels(raw.folder / f"labelsTr/p_{number}_0.nii.gz"), phantom(number)[1])


def test_all_channels_keep_the_same_patches(task, tmp_path):
    flags = {"patch_size": 6, "keep_fraction": "region:none=0.5", "balance": "region", "roi_classes": "gland=1|2"}
    patches = run_job(nifti, tmp_path / "patches", input=task, folds=3, group_by="series", **flags, **MR)
    assert len(set(Counter((one["stack"], one["region"]) for one in patches.records).values())) == 1
    raw = run_job(export, tmp_path / "Dataset001_P", input=patches.folder, to="nnunet").folder
    firsts = list(raw.glob("imagesTr/*_0000.nii.gz"))
    assert 2 * len(firsts) == len(patches.records)
    for first in firsts:
        np.testing.assert_array_equal(voxels(first) + 0.5, voxels(str(first).replace("_0000.", "_0001.")))
    for fold in json.loads((raw / "splits_final.json").read_text()):
        assert {case[:3] for case in fold["train"]}.isdisjoint(case[:3] for case in fold["val"])


def test_slices_come_from_their_own_channel_and_an_unnamed_axis_is_refused(tmp_path):
    task = write_task(tmp_path / "task", True)
    write_nifti(task / "imagesTr/p_1.nii.gz", channels(1)[..., [0, 1, 1]], LPS)
    output = run_job(nifti, tmp_path / "out", 3, input=task, modality="mr", exclude="*/labelsTr/*")
    assert output.verdicts["p_1.nii.gz"] == ("failed", "not_3d")
    assert len({record["id"] for record in output.records}) == 2 * 2 * 12
    for one in output.records:
        expected = channels(int(one["series_uid"][-1]))[:, :, one["slice_index"], one["stack"]]
        np.testing.assert_array_equal(one["image"][..., 0], expected.T)


def test_repack_takes_patients_from_the_cases_names(tmp_path):
    volumes = run_job(nifti, tmp_path / "volumes", input=write_task(tmp_path / "task", True), **MR)
    again = run_job(repack, tmp_path / "out", input=volumes.folder, patient_regex="^(p)_")
    assert [len({record["group"] for record in one.records}) for one in (volumes, again)] == [3, 1]


def test_a_case_that_lacks_a_channel_is_not_exported(tmp_path, capsys):
    task = write_task(tmp_path / "task", False)
    (task / "imagesTr/p_1_0001.nii.gz").unlink()
    volumes = run_job(nifti, tmp_path / "volumes", input=task, **MR)
    run_job(export, tmp_path / "raw", 2, input=volumes.folder, to="nnunet")
    assert "a case with the channels [0], but the dataset has [0, 1]" in capsys.readouterr().err
