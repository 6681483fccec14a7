"""The DICOM job under --annotations."""

import shutil
from collections import Counter

import nibabel
import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.errors import SourceError
from pipelines import dicom, preprocess
from tests.dicom_files import frames_of
from tests.jobs import run_job
from tests.scan_annotations import placed_series, square, write_rtstruct, write_seg

CLASSES = "organ=liver|1,tumour=GTV*"
TUMOUR = {"GTV": [square(2)]}


def tumour_of(depth=4):
    mask = np.zeros((depth, 16, 16), np.uint8)
    mask[1, 2:6, 2:6] = 1
    return mask


def write_map(path, mask):
    """On the grid of a series of tests/dicom_files.py."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(mask.T, np.diag([-1, -1, 2, 1])), path)


def volumes(output):
    return {record["series_uid"]: record["mask"][..., 0] for record in output.records}


def centres(record):
    """Of the mask's voxels, in the patient."""
    voxels = np.argwhere(record["mask"][..., 0])
    return (np.column_stack([voxels, np.ones(len(voxels))]) @ np.reshape(record["affine"], (4, 4)).T)[:, :3]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Each series meets its annotations in another way. They lie among the scans."""
    ct = tmp_path_factory.mktemp("ct")
    images = {number: placed_series(ct, number) for number in range(1, 15)}
    write_rtstruct(ct / "by_uid.dcm", 1, {"GTV_1": [square(2)], "Liver": [square(2, 3.5, 3.5)], "Couch": [square(0)]})
    shutil.copy(ct / "by_uid.dcm", ct / "copy.dcm")
    write_rtstruct(ct / "by_place.dcm", 2, TUMOUR, series=False)
    placed_series(ct / "other", 2, SeriesInstanceUID="1.2.2.2", SOPInstanceUID=None, z=90, slices=1)
    write_seg(ct / "tumour.seg", images[3], tumour_of(), ["gtv"])
    write_seg(ct / "liver.seg", images[3], tumour_of()[::-1], ["liver"])
    write_map(ct / "series4_seg.nii.gz", tumour_of())
    write_rtstruct(ct / "first_reader.dcm", 5, TUMOUR)
    write_rtstruct(ct / "second_reader.dcm", 5, {"GTV_b": [square(4)]})
    write_rtstruct(ct / "two_series.dcm", 6, TUMOUR, series=False)
    placed_series(ct / "kernel", 6, SeriesInstanceUID="1.2.6.2", SOPInstanceUID=None)
    write_rtstruct(ct / "no_series.dcm", 99, TUMOUR)
    write_rtstruct(ct / "off.dcm", 7, {"GTV": [square(50)]})
    cut = write_rtstruct(ct / "cut.dcm", 8, TUMOUR)
    cut.write_bytes(cut.read_bytes()[:-30])
    write_rtstruct(ct / "spelling.dcm", 9, {"Tumor": [square(2)]})
    write_map(ct / "SECRET-10" / "liver.nii.gz", tumour_of())
    write_map(ct / "SECRET-10" / "gtv.nii.gz", tumour_of()[::-1])
    write_map(ct / "a" / "series11.nii.gz", tumour_of())
    write_map(ct / "b" / "series11.nii", tumour_of())
    write_rtstruct(ct / "blank.dcm", 12, {})
    write_rtstruct(ct / "other_patient.dcm", 13, TUMOUR, series=False, PatientID="SOMEONE")
    return ct


@pytest.fixture(scope="module")
def output(cohort, tmp_path_factory):
    flags = {"input": cohort, "annotations": cohort, "roi_classes": CLASSES, "unit": "volume"}
    return run_job(dicom, tmp_path_factory.mktemp("out"), 3, **flags)


def test_each_series_gets_its_own_mask(output):
    masks, tumour = volumes(output), tumour_of()
    assert sorted(masks) == [f"1.2.{number}.1" for number in (1, 10, 12, 2, 3, 4)]
    assert np.array_equal(masks["1.2.1.1"], np.maximum(2 * tumour, np.roll(tumour, (2, 2), (1, 2))))
    assert np.array_equal(masks["1.2.2.1"], 2 * tumour)
    assert np.array_equal(masks["1.2.3.1"], 2 * tumour + tumour[::-1])
    assert np.array_equal(masks["1.2.4.1"], tumour)
    assert np.array_equal(masks["1.2.10.1"], tumour + 2 * tumour[::-1])
    assert not masks["1.2.12.1"].any()
    assert open_dataset(str(output.folder), accept_failed=True).features["mask"].classes == (
        "background",
        "organ",
        "tumour",
    )


def test_every_annotation_has_one_row_and_its_series_shares_its_fate(output, cohort):
    rows = (output.folder / "sources.csv").read_text().splitlines()[1:]
    assert len(rows) == sum(path.is_file() for path in cohort.rglob("*"))
    expected = {
        ("ok", ""): ["by_uid.dcm", "by_place.dcm", "tumour.seg", "liver.seg", "series4_seg.nii.gz", "blank.dcm"],
        ("skipped", "duplicate"): ["copy.dcm"],
        ("skipped", "no_series"): ["no_series.dcm", "other_patient.dcm"],
        ("skipped", "no_class"): ["spelling.dcm"],
        ("failed", "two_annotations"): ["first_reader.dcm", "second_reader.dcm", "5-0.dcm"],
        ("failed", "ambiguous_annotation"): ["two_series.dcm", "6-0.dcm"],
        ("failed", "ambiguous_file"): ["series11.nii.gz", "series11.nii", "11-0.dcm"],
        ("failed", "annotation_misfit"): ["off.dcm", "7-0.dcm"],
        ("failed", "bad_annotations"): ["cut.dcm", "8-0.dcm"],
        ("failed", "no_annotations"): ["9-0.dcm", "13-0.dcm", "14-0.dcm"],
    }
    verdicts = output.verdicts
    assert {name: verdicts[name] for names in expected.values() for name in names} == {
        name: verdict for verdict, names in expected.items() for name in names
    }
    sources = output.sources
    assert [sources[name]["matched_by"] for name in ("by_uid.dcm", "by_place.dcm", "liver.seg", "gtv.nii.gz")] == [
        "series UID",
        "frame of reference",
        "image UIDs",
        "name",
    ]
    assert "Tumor" in sources["9-0.dcm"]["detail"]
    assert [sources["1-0.dcm"][name] for name in ("voxels_organ", "voxels_tumour", "overlap_voxels")] == [
        "12",
        "16",
        "4",
    ]


def test_the_report_has_a_legend(output):
    assert '<i style="background:#e69f00"></i>tumour' in (output.folder / "report.html").read_text()


def test_keeping_the_unannotated_does_not_pass_a_bad_file_for_an_empty_one(cohort, tmp_path):
    flags = {"input": cohort, "annotations": cohort, "roi_classes": CLASSES, "roi": "label", "unannotated": "keep"}
    records = run_job(dicom, tmp_path, 3, **flags).records
    assert {int(record["series_uid"].split(".")[2]) for record in records} == {1, 2, 3, 4, 9, 10, 12, 13, 14}
    assert Counter(record["region"] for record in records) == {"none": 30, "tumour": 4, "organ": 3}
    assert "mask" not in records[0]


def test_a_plan_lists_the_names_and_a_misspelt_class_is_refused(cohort, tmp_path, capsys):
    run_job(dicom, tmp_path, input=cohort, annotations=cohort, roi_classes="tumour=GTV,x=Lever", plan_only=True)
    assert "'GTV' 6 -> tumour" in (printed := capsys.readouterr().out) and "'Couch' 2 -> left out" in printed
    run_job(dicom, tmp_path, 2, input=cohort, annotations=cohort, roi_classes="Lever")
    assert "Did you mean Liver?" in capsys.readouterr().err


def test_without_the_flag_an_annotation_is_skipped_with_a_hint(cohort):
    for name in ("by_uid.dcm", "liver.seg"):
        with pytest.raises(SourceError, match="as --annotations") as raised:
            frames_of(cohort / name)
        assert raised.value.status == "skipped"


@pytest.fixture
def one(tmp_path):
    placed_series(tmp_path / "ct", 1)
    write_rtstruct(tmp_path / "drawn" / "rs.dcm", 1, TUMOUR)
    return {"input": tmp_path / "ct", "annotations": tmp_path / "drawn"}


@pytest.mark.parametrize(
    ("flags", "regions"),
    [
        ({"roi": "inside", "neighbors": 1}, ["GTV"]),
        ({"roi": "outside"}, ["none"] * 3),
        ({"balance": "region"}, ["GTV", "none"]),
        ({"keep_fraction": "region:none=0"}, ["GTV"]),
        ({"balance": "region", "unit": "volume", "patch_size": "2x8x8"}, ["GTV", "none"]),
    ],
)
def test_records_are_chosen_by_their_region(one, tmp_path, flags, regions):
    records = run_job(dicom, tmp_path / "out", **one, **flags).records
    assert sorted(record["region"] for record in records) == regions
    for record in records:
        size = record["image"][..., 0].size
        assert record["region_overlap"] * size == (16 if record["region"] == "GTV" else 0)
        assert flags == {"roi": "outside"} or record["mask"].sum() == record["region_overlap"] * size


@pytest.mark.parametrize(
    ("flags", "regions"), [({"balance": "region"}, ["GTV", "none"]), ({"keep_fraction": "region:none=0"}, ["GTV"])]
)
def test_a_volume_that_an_append_makes_again_stays_thinned(one, tmp_path, flags, regions):
    flags = {**one, **flags, "unit": "volume", "patch_size": "2x8x8"}
    first = one["input"] / "series1" / "1-0.dcm"
    late = first.rename(tmp_path / "late")
    run_job(dicom, tmp_path / "out", **flags)
    late.rename(first)
    output = run_job(dicom, tmp_path / "out", mode="append", **flags)
    assert output.verdicts["1-0.dcm"] == ("ok", "")
    assert sorted(record["region"] for record in output.records) == regions


def test_beside_a_tables_boxes_the_region_is_the_masks(one, tmp_path):
    (tmp_path / "t.csv").write_text("SOPInstanceUID,x,y,w,h\n1.3.1.3,1,2,3,4\n")
    flags = {"labels_csv": tmp_path / "t.csv", "box_columns": "x,y,w,h", "unlabelled": "zero"}
    records = run_job(dicom, tmp_path / "out", **one, **flags, keep_fraction="region:GTV=1").records
    assert [record["region"] for record in records] == ["none", "GTV", "none", "none"]
    assert [record["boxes"].tolist() for record in records] == [[], [], [], [[1, 2, 4, 6]]]


def test_what_is_thinned_is_not_decoded(one, tmp_path):
    empty = one["input"] / "series1" / "1-3.dcm"
    empty.write_bytes(empty.read_bytes()[:-20])
    assert run_job(dicom, tmp_path / "out", **one, keep_fraction="region:none=0").verdicts["1-3.dcm"][1] == "thinned"


@pytest.mark.parametrize("flags", [{}, {"orientation": "native"}, {"spacing": "2,0.5,0.5", "size": 40}])
def test_the_mask_stays_on_its_pixels_however_the_series_lies(tmp_path, flags):
    lying = {"ImageOrientationPatient": [0, -1, 0, -1, 0, 0], "PixelSpacing": [1, 1], "slices": 1}
    for level in range(4):  # transposed, turned, and sheared by a pixel a slice
        place = {"ImagePositionPatient": [12, 12 + level, 2 * level], "SOPInstanceUID": f"1.3.{level}"}
        placed_series(tmp_path / "ct" / str(level), 1, **lying, **place)
    write_rtstruct(tmp_path / "ct" / "rs.dcm", 1, {"GTV": [square(2), square(6)]})
    ct = tmp_path / "ct"
    (record,) = run_job(dicom, tmp_path / "out", input=ct, annotations=ct, unit="volume", **flags).records
    found = centres(record)
    assert len(found) * np.prod(record["spacing"]) == pytest.approx(2 * 16 * 2)
    assert found.mean(axis=0) == pytest.approx((3.5, 3.5, 4), abs=0.26)
    assert set(found[:, 2].round(3)) == {2, 6}


def test_append_adds_a_class_follows_a_move_and_refuses_a_change(one, tmp_path, capsys):
    out, drawn = tmp_path / "out", one["annotations"]
    run_job(dicom, out, **one, unit="volume")
    placed_series(tmp_path / "more", 2)
    write_rtstruct(drawn / "second.dcm", 2, {"Artery": [square(2)]})
    (drawn / "rs.dcm").rename(drawn / "first.dcm")
    output = run_job(dicom, out, input=tmp_path / "more", annotations=drawn, unit="volume", mode="append")
    assert output.manifest["features"]["mask"]["classes"] == ["background", "GTV", "Artery"]
    assert [int(mask.max()) for mask in volumes(output).values()] == [1, 2]
    assert set(output.verdicts.values()) == {("ok", "")} and len(output.verdicts) == 10
    assert len(run_job(dicom, out, **one, unit="volume", mode="append").records) == 2
    write_rtstruct(drawn / "added.dcm", 1, {"Artery": [square(4)]})
    run_job(dicom, out, 2, **one, unit="volume", mode="append")
    assert "its series has other annotations" in capsys.readouterr().err
    write_rtstruct(drawn / "second.dcm", 2, {"Artery": [square(4)]})
    run_job(dicom, out, 2, **one, unit="volume", mode="append")
    assert "second.dcm is in the dataset, but has changed" in capsys.readouterr().err


def test_a_resumed_job_makes_a_changed_mask_again(one, tmp_path):
    out = run_job(dicom, tmp_path / "out", **one, unit="volume").folder
    (out / "dataset.json").unlink()
    write_rtstruct(one["annotations"] / "rs.dcm", 1, {"GTV": [square(4)]})
    assert np.array_equal(volumes(run_job(dicom, out, **one, unit="volume"))["1.2.1.1"], tumour_of()[::-1])


def test_like_needs_no_annotations_and_keeps_the_values_where_it_has_some(one, tmp_path):
    write_rtstruct(one["annotations"] / "rs.dcm", 1, {"Artery": [square(0)], **TUMOUR})
    out = run_job(dicom, tmp_path / "out", **one, unit="volume", store="image,mask")
    (record,) = preprocess(one["input"], like=out.folder, workers=1)
    assert "mask" not in record and np.array_equal(record["image"], out.records[0]["image"])
    write_rtstruct(one["annotations"] / "rs.dcm", 1, TUMOUR)
    (record,) = preprocess(one["input"], like=out.folder, annotations=one["annotations"], workers=1)
    assert np.array_equal(record["mask"][..., 0], 2 * tumour_of())


@pytest.mark.parametrize("name", ["ibsi_STS_019", "ibsi_STS_025"])
def test_real_contours_give_the_published_mask(sample_data, tmp_path, name):
    folder = sample_data / "segmentation" / name
    (record,) = run_job(dicom, tmp_path, input=folder / "dicom", annotations=folder / "dicom", unit="volume").records
    published = nibabel.load(folder / "mask.nii.gz")
    voxels = nibabel.affines.apply_affine(np.linalg.inv(published.affine), centres(record) * (-1, -1, 1))
    assert sorted(np.rint(voxels).astype(int).tolist()) == np.argwhere(published.get_fdata()).tolist()


@pytest.mark.parametrize(
    ("series", "seg", "truth"),
    [("ct-3slice", "liver.dcm", "liver_seg.nrrd"), ("23x38x3/image", "23x38x3/seg", "23x38x3/nrrd/label.nrrd")],
)
def test_a_real_seg_and_the_label_map_that_it_was_made_from_agree(sample_data, tmp_path, series, seg, truth):
    folder = sample_data / "segmentation" / "dcmqi"
    shutil.copy(folder / truth, named := tmp_path / f"{(folder / series).name}_seg.nrrd")
    from_seg, from_map = (
        run_job(dicom, tmp_path / name, input=folder / series, annotations=drawn, unit="volume").records[0]["mask"]
        for name, drawn in (("seg", folder / seg), ("map", named))
    )
    assert from_seg.any() and np.array_equal(from_seg, from_map)


def test_real_segments_that_overlap_are_those_that_highdicom_reads(sample_data, tmp_path):
    import highdicom

    ct, path = (sample_data / "segmentation" / "dcmqi" / name for name in ("ct-3slice", "partial_overlaps.dcm"))
    seg, classes = highdicom.seg.segread(path), "GREEN,ORANGE,PURPLE,LIGHT_BLUE,DARK_BLUE"
    output = run_job(dicom, tmp_path, input=ct, annotations=path, roi_classes=classes)
    images = [record["sop_uid"] for record in output.records]
    truth = seg.get_pixels_by_source_instance(images, ignore_spatial_locations=True).astype(int)
    assert np.array_equal([record["mask"][..., 0] for record in output.records], (truth * np.arange(1, 6)).max(axis=-1))
    assert sum(int(row["overlap_voxels"] or 0) for row in output.sources.values()) == (truth.sum(axis=-1) > 1).sum() > 0
