import itertools

import nibabel
import numpy as np
import pytest

from imaging_io.errors import UsageError
from imaging_io.nifti import reading
from imaging_io.nifti.slices import Slices
from imaging_io.storage import FileInfo
from tests.nifti_files import LPS, ras, write_nifti
from transforms.nifti.layouts import find_scans
from transforms.nifti.task_file import read_task_file


def files(paths):
    return [FileInfo(f"/in/{path}.nii.gz", 1, 0) for path in paths.split()]


@pytest.mark.parametrize(
    ("listed", "given", "expected"),
    [
        ("imagesTr/a_1_0000 imagesTr/a_1_0001 labelsTr/a_1", "", {"a_1_0": "labelsTr/a_1", "a_1_1": "labelsTr/a_1"}),
        ("images_val/a_1_0000 labels_val/a_1", "", {"a_1_0": "labels_val/a_1"}),
        ("A/imagesTr/c1 B/imagesTr/c2 B/labelsTr/c1 B/labelsTr/c2", "", {"c1_0": "", "c2_0": "B/labelsTr/c2"}),
        ("imagesTs/a_1_0000", "", {"a_1_0": ""}),
        ("imagesTr/a_0000 imagesTr/a_0001 labelsTr/a_0001", "", {"a_0000_0": "", "a_0001_0": "labelsTr/a_0001"}),
        ("c0/imaging c0/segmentation c0/instances/k c1/imaging", "", {"c0_0": "c0/segmentation", "c1_0": ""}),
        ("s1/ct s1/segmentations/a s1/segmentations/b", "", {"s1_0": "s1/segmentations/a s1/segmentations/b"}),
        ("x/ct x/b x/b_seg", "", {"ct_0": "", "b_0": "x/b_seg"}),
        (
            "volume-7 segmentation-7 img/img02 label/label02",
            "",
            {"volume-7_0": "segmentation-7", "img02_0": "label/label02"},
        ),
        ("x/a x/b_ct x/b_seg", "", {"a_0": "", "b_ct_0": "x/b_seg"}),
        ("x/a x/a_seg drawn/a", "drawn/a", {"a_0": "drawn/a"}),
        ("x/a x/a_seg", "x/a x/a_seg", {"a_0": "x/a_seg"}),
    ],
)
def test_scans_find_their_maps_and_every_file_is_accounted_for(listed, given, expected):
    scans, others = find_scans(files(listed), files(given))
    assert {scan.id: " ".join(one.file.path[4:-7] for one in scan.maps) for scan in scans} == expected
    assert sorted([scan.file for scan in scans] + [file for file, _ in others]) == sorted(files(listed))


def test_names_of_values(tmp_path):
    (tmp_path / "dataset.json").write_text(
        '\ufeff{"labels": {"background": 0, "whole": [1, 2], "rein é": "2"}}', "utf-8"
    )
    assert read_task_file(str(tmp_path / "labelsTr")).value_names == {2: "rein é"}
    for text in '{"labels": ', '{"labels": {"liver": Infinity}}':
        (tmp_path / "dataset.json").write_text(text)
        with pytest.raises(UsageError, match=r"dataset\.json cannot be read"):
            read_task_file(str(tmp_path))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_every_stored_orientation_gives_nibabels_lps(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 300)
    values = np.arange(3 * 40 * 7.0).reshape(3, 40, 7)
    values[1, 35, 5] = 0.5  # found late, after whole numbers
    lps = nibabel.Nifti1Image(values, LPS @ ras((1, 2, 3), (4, 5, 6)))
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        stored = lps.as_reoriented(np.column_stack([order, signs]))
        path = write_nifti(tmp_path / name, np.asarray(stored.dataobj), stored.affine)
        slices = Slices.standard(reading.read_header(path))
        np.testing.assert_allclose(slices.affine[:, [2, 1, 0, 3]], LPS @ lps.affine)
        for levels in (list(range(7)), [1, 2, 5]):
            np.testing.assert_array_equal(slices.read(path, levels, False, 0)[0], values.T[levels])
