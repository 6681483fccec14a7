"""Masks that come from several files, or that are painted by several units."""

import nibabel
import numpy as np
import pydicom
import pytest

from imaging_io.annotations import label_maps, seg
from imaging_io.nifti import plane_copy
from pipelines import dicom, nifti
from tests.jobs import logged, run_job
from tests.nifti_files import LPS, phantom, ras, write_nifti
from tests.scan_annotations import placed_series, square, write_rtstruct, write_seg
from transforms.dicom import units
from transforms.dicom.annotations import painting

ON_SERIES = LPS @ ras((1, 1, 2))


def slab(first, end, value=1):
    mask = np.zeros((12, 16, 16), np.uint8)
    mask[first:end, 3:9, 2:7] = value
    return mask


def masks(output):
    return np.stack([one["mask"][..., 0] for one in sorted(output.records, key=lambda one: one["slice_index"])])


@pytest.fixture
def images(tmp_path, monkeypatch):
    """A series, each of whose slices is a unit."""
    monkeypatch.setattr(units, "_UNIT_BYTES", 1)
    return placed_series(tmp_path / "ct", 1, 12, SliceThickness=5)


def dicom_job(tmp_path, expect=0, **flags):
    return run_job(dicom, tmp_path / "out", expect, input=tmp_path / "ct", annotations=tmp_path / "drawn", **flags)


def test_a_class_joins_structures_files_and_units_do_not_each_inflate_them(images, tmp_path, monkeypatch):
    write_nifti(tmp_path / "drawn/series1/kidney_left.nii.gz", slab(1, 3).T, ON_SERIES)
    upside_down = LPS @ ras((1, 1, -2), (0, 0, 22))
    right = nibabel.Nifti1Image(slab(9, 11)[::-1].T.astype(">i2"), upside_down, nibabel.Nifti1Header(endianness=">"))
    right.to_filename(tmp_path / "drawn/series1/kidney_right.nii.gz")
    monkeypatch.setattr(plane_copy, "_FEWEST_VOXELS", 0)
    for module in (label_maps, plane_copy):
        monkeypatch.setattr(module, "read_blocks", logged(tmp_path / "log", module.read_blocks, lambda *_: "read"))
    np.testing.assert_array_equal(masks(dicom_job(tmp_path, roi_classes="kidney=kidney_*")), slab(1, 3) + slab(9, 11))
    assert len((tmp_path / "log").read_text().split()) == 4  # each to fit it, and for its copy


@pytest.mark.parametrize("syntax", [pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.DeflatedExplicitVRLittleEndian])
def test_a_seg_is_not_parsed_for_each_unit_and_a_lone_frame_stays_on_its_slice(images, tmp_path, monkeypatch, syntax):
    """The slices are thicker than their gap, so a unit that knew only its own would take the frame for a slab."""
    drawn = pydicom.dcmread(path := write_seg(tmp_path / "drawn/seg.dcm", images, slab(5, 6), ["node"]))
    drawn.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    drawn.file_meta.TransferSyntaxUID = syntax
    drawn.save_as(path)
    monkeypatch.setattr(painting, "_opened", painting._opened.__wrapped__)  # as when units of many series alternate
    monkeypatch.setattr(seg.Segmentation, "__init__", logged(tmp_path / "log", seg.Segmentation.__init__, lambda *_: 1))
    output = dicom_job(tmp_path)
    np.testing.assert_array_equal(masks(output), slab(5, 6))
    assert "The values of masks are: 1 for 'node'." in output.manifest["facts"]["notes"]
    assert len((tmp_path / "log").read_text().split()) == 3  # to survey it, to fit it, and to cut the units


def test_a_map_that_counts_past_nine_keeps_its_values(images, tmp_path):
    drawn = sum(slab(at, at + 1, at + 1) for at in range(12))
    write_nifti(tmp_path / "drawn/series1.nii.gz", drawn.T, ON_SERIES)
    np.testing.assert_array_equal(masks(dicom_job(tmp_path)), drawn)


def test_two_annotators_files_for_one_structure_fail_a_nifti_scan(tmp_path):
    image, labels = phantom()
    for case in ("s1", "s2"):
        write_nifti(tmp_path / f"in/{case}.nii.gz", image)
    for case, value in (("first/s1", 1), ("second/s1", 2), ("first/s2", 1)):
        write_nifti(tmp_path / f"drawn/{case}/liver.nii.gz", (labels == value).astype(np.uint8))
    output = run_job(nifti, tmp_path / "out", 3, input=tmp_path / "in", annotations=tmp_path / "drawn")
    assert [output.verdicts[f"{case}.nii.gz"] for case in ("s1", "s2")] == [("failed", "two_annotations"), ("ok", "")]


def test_a_regions_name_cannot_steer_the_terminal(images, tmp_path, capsys):
    write_rtstruct(tmp_path / "drawn/rs.dcm", 1, {"a\x07\rb": [square(2)]})
    dicom_job(tmp_path, 2, roi_classes="tumour")
    assert r"'a\x07\rb'" in capsys.readouterr().err


def test_a_region_called_none_does_not_pass_for_an_empty_record(images, tmp_path, capsys):
    write_rtstruct(tmp_path / "drawn/rs.dcm", 1, {"none": [square(2)]})
    dicom_job(tmp_path, 2, roi="inside")
    assert "--roi_classes=other=none" in capsys.readouterr().err
    assert len(dicom_job(tmp_path, roi="inside", roi_classes="other=none").records) == 1


@pytest.mark.parametrize(
    ("values", "names"),
    [([1, 2], ["kidney", "kidney 2"]), ([1], ["kidney"]), ([2], ["kidney 2"]), ([255], ["kidney"])],
)
def test_a_values_name_does_not_depend_on_which_others_a_scan_has(tmp_path, values, names):
    path = write_nifti(tmp_path / "kidney.nii", np.resize(np.uint8(values), (2, 2, 2)))
    assert list(label_maps.read_label_map(path).names(None, "kidney").values()) == names
