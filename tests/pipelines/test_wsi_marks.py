"""Masks and boxes, through the slide job."""

import numpy as np
import pytest
import shapely

from imaging_io import open_dataset, storage
from imaging_io.annotations import outlines
from pipelines import repack, wsi
from tests.annotation_files import feature, points, square, write_aperio, write_geojson, write_label_tiff
from tests.jobs import logged, run_job
from tests.slide_files import picture, write_scn, write_svs
from transforms.slides import parked, parked_shapes, regions
from transforms.slides.settings import SlideSettings

RING, HOLE = [[30.317, 20.1], [400.2, 60.731], [350.913, 330.4], [60.6, 280.279]], square(150.2, 120.3, 90)
SPOT = [[300.4, 100.1], [480.3, 90.6], [390.8, 200.2]]
OUTLINES = feature("Tumor", RING, HOLE), feature("Necrosis", SPOT), feature("Fat", square(0, 0, 9))
DOTS = [[128, 100], [301.5, 222.25], [3, 380]]
OBJECTS = points("mitosis", *DOTS), feature("cell", square(240, 30, 30), kind="cell")
CLASSES = "tumour=tum*|1,dead=Necrosis|2"


def truth(x, y):
    return np.maximum(
        shapely.contains_xy(shapely.Polygon(RING, [HOLE]), x, y), 2 * shapely.contains_xy(shapely.Polygon(SPOT), x, y)
    ).astype(np.uint8)


LABELS = truth(*np.meshgrid(np.arange(512) + 0.5, np.arange(384) + 0.5))
PIXELS = np.dstack([LABELS > 0, LABELS == 2, 0 * LABELS]).astype(np.uint8) * 200 + 20  # shows where its classes are


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(parked, "_CARRIED_BYTES", 100)
    monkeypatch.setattr(parked_shapes, "_PARSED_AGAIN_BYTES", 0)
    (tmp_path / "in").mkdir()
    write_svs(tmp_path / "in/a.svs", PIXELS)
    write_geojson(tmp_path / "drawn/a.geojson", *OUTLINES, *OBJECTS)
    write_geojson(tmp_path / "objects/a.geojson", *OBJECTS)
    write_label_tiff(tmp_path / "labels/a_mask.tiff", LABELS)

    def run(annotations="drawn", expect=0, output="out", **flags):
        given = {"input": tmp_path / "in", "tissue_filter": "none", "sample_size": 64, "stain": "none"} | flags
        return run_job(wsi, tmp_path / output, expect, annotations=tmp_path / annotations, **given)

    return run


def found_boxes(record):
    return list(zip(record["box_classes"], np.reshape(record["boxes"], (-1, 4)).tolist(), strict=True))


@pytest.mark.parametrize("annotations", ["drawn", "labels"])
@pytest.mark.parametrize(
    "flags",
    [{"mpp": 1, "overlap": 24, "format": "parquet"}, {"mpp": 0.65, "tile_size": 128, "format": "webdataset"}],
)
def test_masks_lie_on_their_pixels(run, annotations, flags):
    records = run(annotations, roi="mask", roi_classes=CLASSES, encoding="png", **flags).records
    image, mask = (np.stack([record[name] for record in records]) for name in ("image", "mask"))
    shown = (image[..., :2] > 120).sum(axis=-1)
    assert set(np.unique(mask)) == {0, 1, 2}
    errors = [
        (np.roll(mask[..., 0], shift, (1, 2)) != shown)[:, 1:-1, 1:-1].mean()
        for shift in [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]
    ]
    assert errors[0] < 0.005
    assert errors[0] < 0.6 * min(errors[1:])


def test_masks_are_exact_counted_and_outlive_a_repack(run, tmp_path, capsys):
    output = run(roi="mask", roi_classes=CLASSES)
    assert "detections 1, points 3, shapes of other classes 1." in capsys.readouterr().out
    assert [int(output.sources["a.svs"][f"pixels_{name}"]) for name in ("tumour", "dead")] == [
        (value == LABELS).sum() for value in (1, 2)
    ]
    assert "With masks" in (output.folder / "report.html").read_text()
    packed = run_job(repack, tmp_path / "packed", input=output.folder, format="parquet")
    assert open_dataset(packed.folder).features["mask"].classes == ("background", "tumour", "dead")
    assert len(packed.records) == 48
    for record in packed.records:
        expected = LABELS[record["y"] :, record["x"] :][:64, :64]
        assert np.array_equal(record["mask"][..., 0], expected)
        assert (record["region"] == "none") == (not expected.any())


def test_a_label_image_keeps_its_values_at_its_own_scale_and_thins(run, tmp_path):
    small = 5 * LABELS[::4, ::4]
    write_label_tiff(tmp_path / "labels/a_mask.tiff", small)
    records = run("labels", roi="mask", keep_fraction="region:none=0").records
    assert len(records) == small.reshape(6, 16, 8, 16).any(axis=(1, 3)).sum()
    assert {record["region"] for record in records} == {"5", "10"}
    for record in records:
        assert np.array_equal(
            record["mask"][..., 0], small.repeat(4, 0).repeat(4, 1)[record["y"] :, record["x"] :][:64, :64]
        )


def test_masks_count_from_the_bounds_and_keep_their_values_in_an_append(run, tmp_path, capsys):
    write_geojson(tmp_path / "drawn/a.geojson", feature("B", RING), feature("A", square(200, 200, 9)))
    assert "hides some A" in run(roi="mask").sources["a.svs"]["warning"]
    write_scn(tmp_path / "in/b.scn", corner=(512, 256))
    write_geojson(tmp_path / "more/b.geojson", feature("C", square(0, 0, 10)))
    run("more", 2, roi="mask", mode="append")
    assert "now has C too" in capsys.readouterr().err
    write_geojson(tmp_path / "more/b.geojson", feature("B", square(0, 0, 10)))
    records = run("more", roi="mask", mode="append").records
    [marked] = (record for record in records if record["slide_id"] == "b" and record["mask"].any())
    assert (marked["x"], marked["y"]) == (512, 256)
    assert np.array_equal(marked["mask"][..., 0], np.pad(np.full((10, 10), 2), (0, 54)))


def test_an_encoder_keeps_the_mask():
    settings = SlideSettings(input="in", output="out", annotations="drawn", roi="mask", encoder="resnet50")
    assert settings.store == ("embedding", "mask")


@pytest.mark.parametrize("format", ["tfrecord", "parquet", "webdataset"])
def test_boxes_are_in_each_records_pixels(run, tmp_path, format):
    output = run("objects", roi="boxes", mpp=1, format=format)
    expected = {
        (128, 0): [("mitosis", [0, 50, 0, 50]), ("cell", [56, 15, 64, 30])],
        (256, 0): [("cell", [0, 15, 7, 30])],
        (256, 128): [("mitosis", [22.75, 47.125] * 2)],
        (0, 256): [("mitosis", [1.5, 62] * 2)],
    }
    for dataset in output, run_job(repack, tmp_path / "packed", input=output.folder):
        assert len(dataset.records) == 12
        assert {(r["x"], r["y"]): found_boxes(r) for r in dataset.records if r["region"] != "none"} == expected
        assert not any(found_boxes(r) for r in dataset.records if r["region"] == "none")
        assert dataset.manifest["features"]["box_classes"]["classes"] == ["cell", "mitosis"]


@pytest.mark.parametrize("mpp", [0.47, 0.7])
def test_a_sample_is_centred_on_each_object(run, tmp_path, mpp):
    pixels = np.full((384, 512, 3), 255, np.uint8)
    pixels[97:103, 125:131] = 0
    write_svs(tmp_path / "in/a.svs", pixels)
    write_svs(tmp_path / "in/b.svs", picture(512, 384))
    flags = {"mpp": mpp, "roi_classes": "mitosis", "unannotated": "keep", "tissue_filter": "mask"}
    output = run("objects", sample_at="objects", **flags)
    assert output.verdicts == {"a.svs": ("ok", ""), "b.svs": ("empty", "no_objects")}
    first, second, in_corner = output.records
    assert np.allclose([first["boxes"], second["boxes"]], 32, atol=1.1)
    dark = np.argwhere(first["image"][..., 1] < 128).mean(axis=0)[::-1] + 0.5
    assert np.allclose(dark, np.ravel(first["boxes"])[:2], atol=0.5)
    assert (in_corner["x"], in_corner["region"], len(found_boxes(in_corner))) == (0, "mitosis", 1)


def test_boxes_that_no_sample_holds_are_counted_and_too_many_refused(run, monkeypatch):
    assert run("objects", roi="boxes", sample_size=300).sources["a.svs"]["left_out_objects_on_no_sample"] == "2"
    monkeypatch.setattr(regions, "MAX_STORED_BOXES", 3)
    assert run("objects", 3, "many", roi="boxes").verdicts["a.svs"] == ("failed", "too_many_boxes")


def test_an_outline_that_no_sample_meets_is_counted(run):
    row = run(roi="mask", roi_classes=CLASSES, sample_size=290).sources["a.svs"]
    assert row["left_out_outlines_on_no_sample"] == "1"


def test_a_plan_lists_the_names_and_patterns_merge_regions(run, capsys):
    run(plan_only=True, roi_classes="lesion=tum*|necrosis")
    assert "'mitosis' 3 -> left out, 'Fat' 1 -> left out, 'Necrosis' 1 -> lesion" in capsys.readouterr().out
    output = run(roi="label", roi_classes="lesion=tum*|necrosis,fat")
    assert output.manifest["features"]["region"]["classes"] == ["Fat", "lesion", "none"]


def test_a_file_is_parsed_once_for_the_classes_and_the_plan(run, tmp_path, monkeypatch):
    reading = logged(tmp_path / "log", outlines.geojson_shapes, lambda stream, path: "parsed")
    monkeypatch.setattr(outlines, "geojson_shapes", reading)
    assert {name for record in run(roi="boxes").records for name in record["box_classes"]} >= {"mitosis", "cell"}
    assert (tmp_path / "log").read_text().split() == ["parsed"]


def test_parked_shapes_come_back_as_they_were_unless_the_file_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(parked_shapes, "_PARSED_AGAIN_BYTES", 0)
    regions = ('Type="0"', RING), ('Type="5"', DOTS), ('Type="4"', SPOT), ('Type="0" NegativeROA="1"', HOLE)
    for path in (
        write_geojson(tmp_path / "a.json", *OBJECTS, *OUTLINES),
        write_geojson(tmp_path / "b.json"),
        write_aperio(tmp_path / "c.xml", ("\xe9", *regions)),
    ):
        shapes = outlines.Drawing(file := storage.stat(str(path))).shapes
        parked_shapes.park_shapes(shapes, file, str(tmp_path))
        assert parked_shapes.parked_shapes(file, str(tmp_path)) == shapes
        assert parked_shapes.parked_shapes(file._replace(modified=0), str(tmp_path)) is None


def test_an_append_parses_only_the_new_slides_file_and_keeps_the_classes(run, tmp_path, monkeypatch):
    classes = run(roi="mask").manifest["features"]["mask"]["classes"]
    write_svs(tmp_path / "in/b.svs", PIXELS[::-1])
    write_geojson(tmp_path / "drawn/b.geojson", feature("Tumor", RING))
    reading = logged(tmp_path / "log", outlines.geojson_shapes, lambda stream, path: path)
    monkeypatch.setattr(outlines, "geojson_shapes", reading)
    output = run(roi="mask", mode="append")
    assert (tmp_path / "log").read_text().splitlines() == [str(tmp_path / "drawn/b.geojson")]
    assert output.manifest["features"]["mask"]["classes"] == classes
    assert {one["mask"].max() for one in output.records if one["slide_id"] == "b"} == {0, classes.index("Tumor")}
