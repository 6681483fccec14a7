"""Annotations and masks, through the slide job."""

import numpy as np
import pytest
from PIL import Image

from imaging_io import open_dataset
from pipelines import repack, wsi
from tests.annotation_files import feature, square, write_asap, write_geojson
from tests.jobs import run_job
from tests.slide_files import picture, write_scn, write_svs

# A slide is 4 x 3 samples. The tumour covers 3 x 3 of them, less the middle one, and a quarter of the next column.
TUMOUR = feature("Tumor", [[0, 0], [416, 0], [416, 384], [0, 384]], square(128, 128, 128))
EVERY = {(x, y) for x in range(4) for y in range(3)}
INSIDE = {(x, y) for x in range(3) for y in range(3)} - {(1, 1)}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "in").mkdir()
    write_svs(tmp_path / "in/a.svs", picture(512, 384))
    write_geojson(tmp_path / "drawn/a.geojson", TUMOUR, feature("Necrosis", square(0, 0, 128)))

    def run(expect=0, **flags):
        given = {"input": tmp_path / "in", "annotations": tmp_path / "drawn", "tissue_filter": "none"} | flags
        given = {name: value for name, value in given.items() if value is not None}
        return run_job(wsi, tmp_path / "out", expect, sample_size=128, stain="none", **given)

    return run


def cells(output, slide="a"):
    return {(r["x"] // 128, r["y"] // 128): r for r in output.records if r["slide_id"] == slide}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, INSIDE),
        ({"roi": "outside"}, EVERY - INSIDE),
        ({"roi": "outside", "roi_threshold": 1}, {(1, 1)}),
        ({"roi_threshold": 0.25}, EVERY - {(1, 1)}),
        ({"roi_classes": "necrosis"}, {(0, 0)}),
    ],
)
def test_samples_are_chosen_by_region(run, flags, expected):
    assert cells(run(**flags)).keys() == expected


def test_region_has_classes_to_thin_by_and_outlives_a_new_table(run, tmp_path, capsys):
    run(2, roi="label", keep_fraction="region:tumour=0.5")
    assert "are Necrosis, Tumor, none" in capsys.readouterr().err
    run(roi="label", balance="region")
    (tmp_path / "t.csv").write_text("slide,grade\na,1\n")
    flags = {"input": "out", "output": "new", "labels_csv": "t.csv"}
    assert repack.main([*(f"--{flag}={tmp_path / name}" for flag, name in flags.items()), "--workers=1"]) == 0
    dataset = open_dataset(tmp_path / "new")
    assert sorted(record["region"] for record in dataset) == ["Necrosis", "Tumor", "none"]
    assert dataset.features["region"].classes == ("Necrosis", "Tumor", "none")


def test_samples_are_labelled_by_region(run):
    found = {cell: (record["region"], record["region_overlap"]) for cell, record in cells(run(roi="label")).items()}
    assert found == dict.fromkeys(EVERY, ("none", 0.25)) | dict.fromkeys(INSIDE, ("Tumor", 1)) | {
        (1, 1): ("none", 0),
        (0, 0): ("Necrosis", 1),
    }


@pytest.mark.parametrize(
    ("unannotated", "status", "verdict", "expected"),
    [
        ("fail", 3, ("failed", "no_annotations"), set()),
        ("skip", 0, ("skipped", "no_annotations"), set()),
        ("keep", 0, ("ok", ""), EVERY),
    ],
)
def test_a_slide_without_a_file_is_accounted_for(run, tmp_path, unannotated, status, verdict, expected):
    write_svs(tmp_path / "in/b.svs", picture(512, 384))
    output = run(status, roi="outside", unannotated=unannotated)
    assert output.verdicts == {"a.svs": ("ok", ""), "b.svs": verdict}
    assert cells(output, "b").keys() == expected


def test_qupath_counts_from_the_bounds_and_asap_from_the_slide(run, tmp_path):
    for name in "q", "asap", "off":
        write_scn(tmp_path / f"in/{name}.scn", corner=(512, 256))
    write_geojson(tmp_path / "drawn/q.geojson", feature("T", square(128, 0, 128)))
    write_asap(tmp_path / "drawn/asap.xml", ("T", square(640, 256, 128)))
    write_asap(tmp_path / "drawn/off.xml", ("T", square(128, 0, 128)))
    output = run(3)
    assert cells(output, "q").keys() == cells(output, "asap").keys() == {(5, 2)}
    assert output.verdicts["off.scn"] == ("failed", "bad_annotations")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"roi_classes": "Tumour"}, "Did you mean Tumor?"),
        ({"annotations": "/nowhere"}, "/nowhere"),
        ({"annotations": None, "roi": "label"}, "--roi needs --annotations"),
    ],
)
def test_mistakes_stop_the_job(run, capsys, flags, words):
    run(2, **flags)
    assert words in capsys.readouterr().err


def test_a_mask_replaces_the_tissue_filter(run, tmp_path):
    for name in "bc":
        write_svs(tmp_path / f"in/{name}.svs", picture(512, 384))
    mask = np.zeros((30, 40), bool)
    mask[10:20, 10:37] = True
    Image.fromarray(mask).save(tmp_path / "drawn/a_mask.png")
    Image.fromarray(mask.T).save(tmp_path / "drawn/b.png")
    output = run(3, annotations=None, tissue_filter=None, masks=tmp_path / "drawn")
    found = {cell: record["tissue"] for cell, record in cells(output).items()}
    assert found == pytest.approx({(1, 1): 1, (2, 1): 1, (3, 1): 0.7}, abs=0.01)
    assert output.verdicts == {"a.svs": ("ok", ""), "b.svs": ("failed", "bad_mask"), "c.svs": ("failed", "no_mask")}
