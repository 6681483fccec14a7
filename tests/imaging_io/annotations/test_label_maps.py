import nibabel
import nrrd
import numpy as np
import pytest
from nibabel.processing import resample_from_to

from imaging_io.annotations.label_files import LabelFiles
from imaging_io.annotations.label_maps import planes_of, read_label_map
from imaging_io.errors import SourceError
from imaging_io.storage import FileInfo
from tests.nifti_files import LPS, ras, write_nifti

LABELS = np.pad(np.random.default_rng(0).choice([0, 3, 200], (8, 9, 10)), 1).astype(np.uint8)
AFFINE = ras((1, 1.5, 2), (5, 6, 7))


def planes(affine, count):
    return planes_of((LPS @ affine)[:, [2, 1, 0, 3]], count)


@pytest.mark.parametrize(
    "steps",
    [
        np.diag([1, 1.5, 2]),
        np.diag([-1, -1.5, 2]),
        np.diag([0.43, 2.1, -0.9]),
        np.diag([1, 1.5, 2])[:, [2, 0, 1]],
        nibabel.eulerangles.euler2mat(0.3, 0.2, 0.1),
    ],
)
def test_placing_agrees_with_nibabel(tmp_path, steps):
    path = write_nifti(tmp_path / "a.nii.gz", LABELS, AFFINE)
    target = nibabel.affines.from_matvec(steps, (9.03, 12.07, 17.11) - steps @ (7, 7, 7))
    expected = np.asarray(resample_from_to(nibabel.load(path), ((14, 15, 16), target), order=0).dataobj)
    placed = read_label_map(path).on_planes(planes(target, 16), (15, 14))
    assert expected.any() and (expected != placed.T).mean() < 0.002  # but for centres on a voxel's very face


@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("float64", 1), ("int32", 100)])
def test_values_are_counted(tmp_path, dtype, factor):
    found = read_label_map(write_nifti(tmp_path / "a.nii", LABELS.astype(dtype) * factor))
    assert found.counts == {value * factor: (value == LABELS).sum() for value in (3, 200)}
    assert found.names({3 * factor: "liver"}) == {3 * factor: "liver", 200 * factor: str(200 * factor)}


@pytest.mark.parametrize(
    "values", [LABELS / 7, -LABELS.astype("i2"), LABELS * np.nan, np.arange(343.0).reshape(7, 7, 7)]
)
def test_what_holds_no_classes_is_refused(tmp_path, values):
    with pytest.raises(SourceError, match=r"a\.nii cannot be used"):
        read_label_map(write_nifti(tmp_path / "a.nii", values))


def test_slicers_names(tmp_path):
    fields = {"space": "LPS", "space directions": np.eye(3), "Segment0_Name": "Liver", "Segment0_LabelValue": "3"}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), LABELS, fields)
    assert read_label_map(str(tmp_path / "a.seg.nrrd")).names() == {3: "Liver", 200: "200"}


@pytest.mark.parametrize("values", [LABELS, 0 * LABELS])
def test_fit(tmp_path, values):
    found = read_label_map(write_nifti(tmp_path / "a.nii", values, AFFINE))
    found.check_fit(planes(AFFINE, 12), (11, 10))
    with pytest.raises(SourceError, match="100% of it lies outside"):
        found.check_fit(planes(LPS @ AFFINE, 12), (11, 10))
    unplaced = read_label_map(write_nifti(tmp_path / "b.nii", values, AFFINE, sform_code=0))
    with pytest.raises(SourceError, match="does not say where it lies"):
        unplaced.check_fit(planes(AFFINE, 12), (11, 10))


def test_finding_by_name():
    paths = (
        "A.nii ._A.nii b_seg.nii.gz c/imaging.nii c/segmentation.nii c/x.nii d/ct.nii d/masks/liver.nii e.nii e.nrrd"
    )
    files = LabelFiles(FileInfo(f"/in/{path}", 1, 0) for path in paths.split())

    def find(*names):
        return [(one.file.path[4:], one.structure) for one in files.find(names)]

    assert find("z", "a", "b") == [("A.nii", "")]
    assert find("b") == [("b_seg.nii.gz", "")]
    assert find("c") == [("c/segmentation.nii", "")]
    assert find("d") == [("d/masks/liver.nii", "liver")]
    assert find("z") == []
    with pytest.raises(SourceError, match="Both"):
        find("e")
