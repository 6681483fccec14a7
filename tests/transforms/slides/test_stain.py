from pathlib import Path

import numpy as np
import openslide
import pytest
from PIL import Image

from imaging_io.errors import UsageError
from pipelines import wsi
from tests.annotation_files import feature, square, write_geojson
from tests.jobs import run_job
from tests.slide_files import write_svs
from tests.stained import (
    DAB,
    PENS,
    counterstained,
    difference,
    line,
    marked,
    noisy,
    pixel_noise,
    section,
    texture,
    two_stains,
)
from transforms.kernels.normalizer import Normalizer
from transforms.slides.stain import check_stain_target
from transforms.slides.stain_settings import StainSettings


def run_on(image, folder, name="out", **flags):
    Image.fromarray(image).save(folder / "slide.png", compress_level=1)
    return run_job(wsi, folder / name, input=folder / "slide.png", **{"assume_mpp": 0.5, "encoding": "raw"} | flags)


def scanned(image, record, side=256):
    return image[record["y"] :, record["x"] :][:side, :side]


@pytest.mark.parametrize(
    "flags", [{}, {"stain": "reinhard", "grayscale": True}, {"stain": "vahadane", "stain_fit": "sample"}]
)
def test_sources_csv_gives_back_the_pixels_that_were_written(tmp_path, flags):
    Image.fromarray(two_stains()).save(tmp_path / "target.png")
    output = run_on(section(), tmp_path, stain_target=tmp_path / "target.png", **flags)
    (tmp_path / "target.png").unlink()
    normalizer = Normalizer.from_json(output.sources["slide.png"]["normalizer"])
    assert len(output.records) >= 4
    for record in output.records:
        assert np.array_equal(record["image"], normalizer.apply(scanned(section(), record)))
        assert difference(record["image"], scanned(section(), record)).mean() > 2


@pytest.mark.parametrize(
    "image",
    [
        np.tile(two_stains((0.72, 0.64, 0.27), DAB), (3, 3, 1)),
        noisy(np.multiply.outer(np.pad(0.2 + texture((512, 512), 6), 128), (150, 0, 0)) + 3, 0.5),
    ],
    ids=["dab", "fluorescence"],
)
def test_another_stain_fails_until_normalising_is_off(tmp_path, image):
    row = run_on(image, tmp_path, expect=3).sources["slide.png"]
    assert (row["status"], row["reason"]) == ("failed", "not_he")
    assert "--stain=none" in row["detail"]
    assert run_on(image, tmp_path, "plain", stain="none").records


@pytest.fixture
def mixed_cohort(tmp_path):
    (tmp_path / "slides").mkdir()
    Image.fromarray(section()).save(tmp_path / "slides/he.png", compress_level=1)
    Image.fromarray(counterstained(dab=1.2)).save(tmp_path / "slides/ki67.png", compress_level=1)
    return {"input": tmp_path / "slides", "assume_mpp": 0.5, "encoding": "raw"}


@pytest.mark.parametrize(
    ("flags", "status"),
    [({"expect": 3}, "failed"), ({"not_he": "skip"}, "skipped"), ({"not_he": "skip", "stain": "none"}, "skipped")],
)
def test_a_slide_with_a_little_dab_fails_or_is_skipped(mixed_cohort, tmp_path, flags, status):
    output = run_job(wsi, tmp_path / "out", **mixed_cohort, **flags)
    assert output.verdicts == {"he.png": ("ok", ""), "ki67.png": (status, "not_he")}
    assert "not_he" not in output.manifest["features"]


def test_keep_leaves_other_stains_their_colours_and_marks_them(mixed_cohort, tmp_path):
    output = run_job(wsi, tmp_path / "out", **mixed_cohort, not_he="keep")
    assert {(record["slide_id"], record["not_he"]) for record in output.records} == {("he", 0), ("ki67", 1)}
    assert [row["not_he"] for row in output.sources.values()] == ["0", "1"]
    for record in output.records:
        scan = scanned(counterstained(dab=1.2) if record["not_he"] else section(), record)
        assert np.array_equal(record["image"], scan) == record["not_he"]


def test_kept_slides_are_made_grey_like_the_rest(mixed_cohort, tmp_path):
    records = run_job(wsi, tmp_path / "out", **mixed_cohort, not_he="keep", grayscale=True).records
    assert {(record["not_he"], record["channels"]) for record in records} == {(0, 1), (1, 1)}


@pytest.mark.parametrize("format", ["tfrecord", "parquet", "webdataset"])
def test_an_append_can_keep_what_failed(mixed_cohort, tmp_path, format):
    run_job(wsi, tmp_path / "out", expect=3, **mixed_cohort, format=format)
    records = run_job(wsi, tmp_path / "out", **mixed_cohort, format=format, not_he="keep", mode="append").records
    assert {(record["slide_id"], record["not_he"]) for record in records} == {("he", None), ("ki67", 1)}


def check_one_fit(path, folder):
    with openslide.OpenSlide(path) as slide:
        width, height = slide.dimensions
    (folder / "masks").mkdir()
    mask = np.zeros((height // 8, width // 8), np.uint8)
    mask[height // 16 :] = 255
    Image.fromarray(mask).save(folder / f"masks/{path.stem}.png")
    write_geojson(folder / f"drawn/{path.stem}.geojson", feature("Tumor", square(width // 3, height // 3, 700)))
    grids = [
        {},
        {"masks": folder / "masks", "overlap": 64},
        {"sample_size": 16, "max_samples_per_slide": 5},
        {"sample_size": 128, "tile_size": 512, "tissue_filter": "edges", "tissue_threshold": 0.2},
        {"tissue_filter": "none", "annotations": folder / "drawn"},
    ]
    rows = [run_job(wsi, folder / f"{n}", input=path, **flags).sources[path.name] for n, flags in enumerate(grids)]
    assert len({row["normalizer"] for row in rows}) == 1


def test_the_fit_is_the_same_on_every_grid(tmp_path):
    check_one_fit(Path(write_svs(tmp_path / "a.svs", section())), tmp_path)


def test_a_real_slide_has_one_fit_on_every_grid(sample_data, tmp_path):
    check_one_fit(sample_data / "slides/CMU-1-Small-Region.svs", tmp_path)


def test_the_fit_is_the_same_however_the_pixels_are_tiled(tmp_path):
    paths = [write_svs(tmp_path / f"{tile}.svs", section(), codec="deflate", tile=tile) for tile in (128, 240)]
    one, other = run_job(wsi, tmp_path / "out", input=paths).sources.values()
    assert one["normalizer"] == other["normalizer"]


def test_ink_is_neither_sampled_nor_left_uncounted(tmp_path):
    stroke = line((1024, 1024), (500, 0), (520, 1023), 70)
    output = run_on(marked(section(), stroke, PENS["green"]), tmp_path, assume_mpp=2, mpp=2, sample_size=64)
    assert len(output.records) > 30
    assert not any(scanned(stroke, record, 64).any() for record in output.records)
    assert int(output.sources["slide.png"]["dropped_ink"]) >= 16


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no file"),
        (b"", "not an image"),
        (b"slide,label\n", "not an image"),
        (np.full((64, 64, 3), 244, np.uint8), "no stained tissue"),
        (two_stains((0.72, 0.64, 0.27), DAB), "not look like H&E"),
    ],
    ids=["missing", "empty", "text", "blank", "dab"],
)
def test_a_bad_target_is_refused(tmp_path, content, cause):
    path = tmp_path / "target.png"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        Image.fromarray(content).save(path)
    with pytest.raises(UsageError, match=cause) as refusal:
        check_stain_target(StainSettings(stain_target=path))
    assert str(path) in str(refusal.value)


def test_real_eosin_stays_pink_and_smooth(sample_data, tmp_path):
    image = np.asarray(Image.open(sample_data / "he_images/histolab_tiles/very-low-nuclei-score-level0.png"))[..., :3]
    records = run_on(image, tmp_path).records
    assert len(records) == 9
    for record in records:
        assert (pixel_noise(record["image"]) < 2 * pixel_noise(scanned(image, record))).all()
        assert record["image"][..., 0].mean() > 190


@pytest.mark.parametrize("name", ["luna_aperio_j2k33003.svs", "not_he/test3-TRITC-2-560.ndpi"])
def test_real_slides_with_other_stains(sample_data, tmp_path, name):
    slide = sample_data / "slides" / name
    assert run_job(wsi, tmp_path / "a", expect=3, input=slide).verdicts == {slide.name: ("failed", "not_he")}
    plain = run_job(wsi, tmp_path / "b", input=slide, stain="none").records
    kept = run_job(wsi, tmp_path / "c", input=slide, not_he="keep").records
    assert len(kept) >= 10
    assert all(np.array_equal(a["image"], b["image"]) and b["not_he"] for a, b in zip(plain, kept, strict=True))
