"""--box_columns: a bright rectangle is painted in the source, and must lie under the stored box."""

import base64
import functools
import itertools
import re

import cv2
import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.errors import UsageError
from imaging_io.volumes.orientation import Turn
from imaging_io.volumes.scan import Scan
from pipelines import dicom, repack, wsi
from tests.dicom_files import write_dicom, write_series
from tests.jobs import run_job
from tests.slide_files import write_svs
from transforms.cohort.boxes import declare_marks
from transforms.core.batch import Batch
from transforms.core.sample import BoxList, Sample
from transforms.dicom.settings import DicomSettings
from transforms.kernels.boxes import cut_boxes, turn_boxes
from transforms.nifti.settings import NiftiSettings
from transforms.output.records import to_records
from transforms.repack.settings import RepackSettings
from transforms.slides.settings import SlideSettings
from transforms.volumes.resize import Resize

COLUMNS = "x,y,width,height"
PAINTED = [(40, 20, 24, 16), (2, 60, 10, 14)]  # x, y, width and height on 80 rows of 120 columns
# Along a row, then down a column: as is standard, upside down and mirrored, and a quarter turn.
ORIENTATIONS = {"a": [1, 0, 0, 0, 1, 0], "b": [-1, 0, 0, 0, -1, 0], "c": [0, 1, 0, -1, 0, 0]}


def painted(shape, boxes, dtype=np.int16, value=250):
    pixels = np.zeros(shape, dtype)
    for x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = value
    return pixels


def bright_boxes(image):
    """The boxes around the bright patches."""
    plane = image[..., 0].astype(float)
    background = plane[plane > -1000].min()  # padding is air
    found = cv2.connectedComponentsWithStats(np.uint8(plane > (background + plane.max()) / 2))[2][1:, :4]
    return sorted([x, y, x + width, y + height] for x, y, width, height in found.tolist())


def check_on_pixels(record, tolerance):
    stored = sorted(np.reshape(record["boxes"], (-1, 4)).tolist())
    assert len(stored) == len(record["box_classes"])
    np.testing.assert_allclose(stored, bright_boxes(record["image"]), atol=tolerance)


def write_image(folder, name, pixels, **elements):
    number = ord(name)
    ids = {"PatientID": name, "StudyInstanceUID": f"1.2.{number}", "SeriesInstanceUID": f"1.2.{number}.1"}
    write_dicom(folder / f"{name}.dcm", pixels, **ids, **elements)


def write_table(path, boxed, empty="", boxes=PAINTED):
    """As RSNA's table of pneumonia."""
    rows = [f"{name},{x}.0,{y}.0,{w}.0,{h}.0,1" for name in boxed for x, y, w, h in boxes]
    path.write_text("\n".join([f"patientId,{COLUMNS},Target", *rows, *(f"{name},,,,,0" for name in empty)]))
    return path


@pytest.fixture
def scans(tmp_path):
    for name, orientation in ORIENTATIONS.items():
        pixels = painted((80, 120), PAINTED) + ord(name)
        write_image(tmp_path / "in", name, pixels, ImageOrientationPatient=orientation, PixelSpacing=[1, 0.5])
    for name in "defg":
        write_image(tmp_path / "in", name, painted((80, 120), []) + ord(name))
    table = write_table(tmp_path / "t.csv", "abc", "defg")
    return functools.partial(run_job, dicom, tmp_path / "out", input=tmp_path / "in", labels_csv=table)


@pytest.mark.parametrize("turn", list(itertools.starmap(Turn, itertools.product([False, True], repeat=3))))
def test_every_turn(turn):
    turned = np.zeros((120, 80) if turn.transposed else (80, 120))
    turn.as_stored(turned)[:] = painted((80, 120), PAINTED[:1])
    assert turn_boxes(np.array([[40, 20, 64, 36]]), turn, turned.shape).tolist() == bright_boxes(turned[..., None])


def test_a_box_that_only_touches_the_image_is_dropped_and_a_point_on_its_edge_is_kept():
    boxes = np.array([[-5, 1, 3, 20], [-5, 1, 0, 4], [8, 2, 8, 2], [9, 2, 9, 2], [8, 1, 9, 2]])
    cut, is_kept = cut_boxes(boxes, (6, 8))
    assert cut[is_kept].tolist() == [[0, 1, 3, 6], [8, 2, 8, 2]]


@pytest.mark.parametrize(
    "flags",
    [
        {"size": "64x96", "format": "parquet"},
        {"preset": "rsna", "format": "webdataset"},
        {"spacing": 0.7, "size": 150},
    ],
)
def test_boxes_lie_on_their_pixels(scans, flags):
    output = scans(box_columns=COLUMNS, **flags)
    assert [record["region"] for record in output.records] == ["object"] * 3 + ["none"] * 4
    for record in output.records:
        assert record["Target"] == len(record["box_classes"]) / 2
        check_on_pixels(record, 0.6)
    assert open_dataset(output.folder).features["box_classes"].classes == ("object",)


def test_a_crop_cuts_drops_and_counts_and_images_with_no_box_are_thinned(scans, capsys):
    output = scans(box_columns=COLUMNS, spacing=0.5, size=60, balance="region")
    assert sorted(record["region"] for record in output.records) == ["none"] * 3 + ["object"] * 3
    assert output.records[0]["boxes"].tolist() == [[10, 0, 34, 22]]
    for record in output.records:
        check_on_pixels(record, 0.6)
    assert output.sources["a.dcm"]["left_out_boxes_cropped_away"] == "1"
    assert "boxes cropped away 3" in capsys.readouterr().out


def test_an_image_whose_boxes_are_all_cropped_away_has_no_region(scans):
    records = scans(box_columns=COLUMNS, spacing=0.5, size=4).records
    assert {(record["region"], len(record["boxes"])) for record in records} == {("none", 0)}


def test_a_negative_radiograph_with_classes_and_the_report(tmp_path):
    plain = {"Modality": "CR", "ImagePositionPatient": None, "ImageOrientationPatient": None, "PixelSpacing": None}
    plain |= {
        "SOPClassUID": "1.2.840.10008.5.1.4.1.1.1",
        "PhotometricInterpretation": "MONOCHROME1",
        "RescaleIntercept": 0,
    }
    for name in "abc":
        write_image(tmp_path / "in", name, 255 - painted((80, 120), PAINTED, np.uint8, 100 + ord(name)), **plain)
    rows = ["a,40,20,64,36,mass", "a,2,60,12,74,nodule", "a,200,0,210,9,mass", "b,500,0,510,9,mass"]
    (tmp_path / "t.csv").write_text("\n".join(["patient_id,x_min,y_min,x_max,y_max,finding", *rows]))
    flags = {
        "input": tmp_path / "in",
        "labels_csv": tmp_path / "t.csv",
        "modality": "CR",
        "size": 60,
        "max_failed": 0.5,
    }
    output = run_job(dicom, tmp_path / "out", box_columns="x_min,y_min,x_max,y_max,finding", unlabelled="zero", **flags)
    boxed, unlisted = output.records
    check_on_pixels(boxed, 0)
    assert (list(boxed["box_classes"]), boxed["region"], unlisted["region"]) == (["mass", "nodule"], "nodule", "none")
    assert output.sources["a.dcm"]["left_out_boxes_off_the_image"] == "1"
    assert output.verdicts["b.dcm"] == ("failed", "bad_boxes")
    pictures = re.findall(r"image/jpeg;base64,([^\"']+)", (output.folder / "report.html").read_text())
    shown = [cv2.imdecode(np.frombuffer(base64.b64decode(one), np.uint8), 1).astype(int) for one in pictures]
    greenness = np.max([one[..., 1] - one[..., 2] for one in shown], axis=0)
    assert greenness[21, 45:65].min() > 30 > greenness[30, 50:60].max()


def test_an_append_refuses_changed_boxes_and_a_repack_keeps_them(scans, tmp_path, capsys):
    old = scans(box_columns=COLUMNS, size=32)
    boxes = {record["id"]: record["boxes"].tolist() for record in old.records}
    new = run_job(repack, tmp_path / "new", input=old.folder, labels_csv=tmp_path / "t.csv", format="parquet")
    assert {record["id"]: record["boxes"].tolist() for record in new.records} == boxes
    write_image(tmp_path / "in", "h", painted((80, 120), PAINTED))
    write_table(tmp_path / "t.csv", "abch", "defg", [PAINTED[0], (3, 60, 10, 14)])
    scans(2, box_columns=COLUMNS, size=32, mode="append")
    assert "its labels differ" in capsys.readouterr().err
    write_table(tmp_path / "t.csv", "abch", "defg")
    assert sum(len(one["box_classes"]) for one in scans(box_columns=COLUMNS, size=32, mode="append").records) == 8


def test_a_box_on_a_whole_series_is_refused(tmp_path, capsys):
    write_series(tmp_path / "in", 1)
    table = write_table(tmp_path / "t.csv", ["SECRET-1"])
    run_job(dicom, tmp_path / "out", 2, input=tmp_path / "in", labels_csv=table, box_columns=COLUMNS)
    assert "row 2: its patientId matches 4 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "is_stored", "note"),
    [
        ({}, False, "Left out, since they seem to count the source's pixels"),
        ({"label_columns": "x,y"}, True, "x, y stay in the source's pixels"),
        ({"orientation": "native"}, True, "Stored labels: x, y, Target."),
    ],
)
def test_places_are_not_stored_stale_unasked(scans, tmp_path, capsys, flags, is_stored, note):
    (tmp_path / "t.csv").write_text("patientId,x,y,Target\na,4,5,1\n")
    (record,) = scans(unlabelled="skip", **flags).records
    assert ("x" in record) == is_stored
    assert note in capsys.readouterr().out


@pytest.mark.parametrize("flags", [{"mpp": 1}, {"sample_at": "objects"}])
def test_slides(tmp_path, flags):
    boxes = [(100, 40, 60, 30), (300, 200, 20, 36)]
    (tmp_path / "in").mkdir()
    write_svs(tmp_path / "in/a.svs", painted((384, 512, 3), boxes, np.uint8, 200) + 20)
    cv2.imwrite(str(tmp_path / "in/b.png"), painted((384, 512, 3), boxes, np.uint8, 190) + 20)
    (tmp_path / "t.csv").write_text(
        write_table(tmp_path / "t.csv", "ab", boxes=boxes).read_text().replace("patient", "slide_")
    )
    flags = flags | {"tissue_filter": "none", "sample_size": 64, "stain": "none", "encoding": "png", "assume_mpp": 0.5}
    flags |= {"input": tmp_path / "in", "labels_csv": tmp_path / "t.csv", "keep_fraction": "region:none=0"}
    records = run_job(wsi, tmp_path / "out", box_columns=COLUMNS, **flags).records
    assert [record["slide_id"] for record in records] == sorted("ab" * (2 if "sample_at" in flags else 3))
    for record in records:
        check_on_pixels(record, 0.6)


@pytest.mark.parametrize("is_resized", [False, True])
def test_a_step_that_crops_must_move_the_boxes(is_resized):
    settings = DicomSettings(input=("in",), output="out", size="12" if is_resized else "native")

    def stored(sample):
        batch = Batch((), samples=(sample,), features=declare_marks(["none", "a"], ["a"]))
        return to_records(Resize.change(batch, settings), settings)[0][0].values["boxes"]

    features = {"id": "a", "boxes": BoxList.of(np.array([[2, 2, 4, 4]]), (8, 8)), "box_classes": ["a"]}
    cropped = Sample(np.zeros((6, 6, 1), np.int16), features, scan=Scan([None], None, None, (8, 8), air=0))
    with pytest.raises(UsageError, match=r"boxes of a lie on the grid \(8, 8\)"):
        stored(cropped)
    with pytest.raises(UsageError, match="four numbers"):
        stored(cropped.with_features(boxes=[]))
    assert stored(cropped.with_features(boxes=np.array([[0, 0, 2, 2]]))) == [0, 0, *[4 if is_resized else 2] * 2]


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (DicomSettings, {"unit": "volume"}, "Use --unit=slice"),
        (NiftiSettings, {}, "label maps"),
        (RepackSettings, {}, "cannot place new ones"),
        (SlideSettings, {"annotations": "drawn"}, "Leave out --annotations"),
    ],
)
def test_refusals(kind, flags, message):
    with pytest.raises(UsageError, match=message):
        kind(input=("in",), output="out", labels_csv=("t.csv",), box_columns=tuple(COLUMNS.split(",")), **flags)
