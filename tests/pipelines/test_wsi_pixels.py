"""The slide job's samples, against OpenSlide, TensorFlow and the classic recipe."""

import cv2
import numpy as np
import openslide
import pytest
import tifffile

from pipelines import wsi
from tests import classic
from tests.jobs import run_job
from tests.slide_files import picture, psnr, write_svs

LOSSLESS = {"stain": "none", "encoding": "png"}


def openslide_pixels(path, record, footprint, side):
    with openslide.OpenSlide(path) as slide:
        region = np.asarray(slide.read_region((record["x"], record["y"]), 0, footprint).convert("RGB"))
    return cv2.resize(region, (side, side), interpolation=cv2.INTER_AREA)


def smooth(width, height):
    """As a scanner at 40x sees tissue: no detail as fine as a pixel."""
    return cv2.resize(picture(width // 2, height // 2), (width, height), interpolation=cv2.INTER_CUBIC)


@pytest.mark.parametrize("codec", ["rgb", "ycbcr", "jpeg2000"])
def test_samples_at_a_stored_resolution_equal_openslides(tmp_path, codec):
    path = write_svs(tmp_path / "a.svs", picture(800, 600), mpp=0.499, codec=codec)
    records = run_job(wsi, tmp_path / "out", input=path, **LOSSLESS).records
    assert [(r["x"], r["y"], r["mpp"]) for r in records] == [(x, y, 0.499) for y in (0, 256) for x in (0, 256, 512)]
    for record in records:
        assert np.abs(record["image"] - openslide_pixels(path, record, (256, 256), 256).astype(int)).max() <= 1


@pytest.mark.parametrize(
    ("mpp", "power", "true_mpp"),
    [(0.2527, 40, 0.5054), (0.2275, 40, 0.5), (0.234, 20, 0.5), (0.1667, 60, 0.5), (0.263, 38, 0.5), (0.125, 80, 0.5)],
)
def test_reduced_samples_match_an_area_reduction_whatever_the_power_says(tmp_path, mpp, power, true_mpp):
    path = write_svs(tmp_path / "a.svs", smooth(2400, 600), mpp=mpp, power=power)
    records = run_job(wsi, tmp_path / "out", input=path, sample_size=128, **LOSSLESS).records
    footprint = 128 * true_mpp / mpp
    assert len(records) == (2400 // footprint) * (600 // footprint)
    for record in records:
        assert record["mpp"] == pytest.approx(true_mpp)
        assert abs(record["x"] - round(record["x"] / footprint) * footprint) <= 1
        assert psnr(record["image"], openslide_pixels(path, record, (round(footprint),) * 2, 128)) >= 40


def test_samples_are_square_in_microns(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, smooth(1024, 512), tile=(128, 128), resolution=(40000, 20000), resolutionunit="CENTIMETER")
    records = run_job(wsi, tmp_path / "out", input=path, **LOSSLESS).records
    assert [(r["x"], r["y"]) for r in records] == [(0, 0), (512, 0), (0, 256), (512, 256)]
    assert min(psnr(r["image"], openslide_pixels(path, r, (512, 256), 256)) for r in records) >= 40


def test_overlap_gives_full_tiles_on_a_smaller_stride(tmp_path):
    path = write_svs(tmp_path / "a.svs", picture(650, 300))
    records = run_job(wsi, tmp_path / "out", input=path, overlap=64, **LOSSLESS).records
    assert [record["x"] for record in records] == [0, 192, 384]
    assert (records[0]["image"][:, 192:] == records[1]["image"][:, :64]).all()


def test_overlapping_tiles_of_several_samples_have_distinct_ids(tmp_path):
    path = write_svs(tmp_path / "a.svs", picture(400, 256))
    records = run_job(wsi, tmp_path / "out", input=path, sample_size=128, tile_size=256, overlap=128).records
    assert len({record["id"] for record in records}) == len(records) == 8


def check_tupac(path, tmp_path):
    records = {(r["x"], r["y"]): r for r in run_job(wsi, tmp_path / "out", input=path, preset="tupac").records}
    with openslide.OpenSlide(path) as slide:
        whole = np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
    expected = {}
    for top, left in np.ndindex(whole.shape[0] // 1024, whole.shape[1] // 1024):
        tile = whole[top * 1024 :, left * 1024 :][:1024, :1024]
        if (coverage := min(classic.tissue_coverage(tile))) >= 0.9:
            for number, sample in enumerate(classic.split(tile, 256)):
                expected[left * 1024 + number % 4 * 256, top * 1024 + number // 4 * 256] = sample, coverage
    assert records.keys() == expected.keys()
    for place, (sample, coverage) in expected.items():
        assert records[place]["tissue"] == pytest.approx(coverage, abs=0.005)
        if sample.min() < 150:  # the recipe raises on glass
            assert np.abs(records[place]["image"] - classic.macenko(sample).astype(int)).max() <= 1
    return list(records.values())


def test_the_tupac_preset_matches_the_classic_recipe(tmp_path):
    image = picture(2048, 1024)
    image[256:512, 256:512] = image[:, 1700:] = 244
    records = check_tupac(write_svs(tmp_path / "TUPAC-TR-007.svs", image, mpp=0.47), tmp_path)
    assert len(records) == 16
    assert {(record["slide_num"], record["mpp"]) for record in records} == {(7, 0.47)}


def test_the_tupac_preset_halves_a_40x_slide_whatever_its_resolution(tmp_path):
    path = write_svs(tmp_path / "a.svs", smooth(1024, 512), mpp=0.2275, power=40)
    records = run_job(wsi, tmp_path / "out", input=path, preset="tupac", tile_size=256, tissue_filter="none").records
    assert [(record["x"], record["mpp"]) for record in records] == [(0, 0.455), (512, 0.455)]


def test_the_kept_grid_is_where_the_tissue_is(tmp_path):
    truth = cv2.ellipse(np.zeros((1536, 2048), np.uint8), (1000, 700), (800, 520), 20, 0, 360, 1, -1) > 0
    path = write_svs(tmp_path / "a.svs", np.where(truth[..., None], picture(2048, 1536), np.uint8(243)))
    kept = {(r["x"], r["y"]): r["tissue"] for r in run_job(wsi, tmp_path / "out", input=path, sample_size=128).records}
    shares = {(x * 128, y * 128): truth[y * 128 :, x * 128 :][:128, :128].mean() for y, x in np.ndindex(12, 16)}
    assert {at for at, share in shares.items() if share > 0.55} <= kept.keys()
    assert kept == pytest.approx({at: shares[at] for at in kept}, abs=0.08)


@pytest.mark.frameworks
def test_tensorflow_parses_the_records(tmp_path):
    import tensorflow as tf

    path = write_svs(tmp_path / "007.svs", picture(512, 256))
    (tmp_path / "labels.csv").write_text("slide,grade,score,site\n007,2,0.25,Malmö\n", encoding="utf-8")
    out = run_job(wsi, tmp_path / "out", input=path, labels_csv=tmp_path / "labels.csv", **LOSSLESS)
    kinds = {
        tf.string: "id image group slide_id site",
        tf.int64: "height width channels x y grade",
        tf.float32: "mpp score",
    }
    spec = {name: tf.io.FixedLenFeature([], kind) for kind, names in kinds.items() for name in names.split()}
    shards = [str(out.folder / shard["path"]) for shard in out.manifest["splits"]["train"]["shards"]]
    _, second = (tf.io.parse_single_example(record, spec) for record in tf.data.TFRecordDataset(shards))
    values = {name: value.numpy() for name, value in second.items()}
    assert [values[name] for name in ("slide_id", "x", "y", "grade", "score")] == [b"007", 256, 0, 2, 0.25]
    assert values["site"].decode() == "Malmö"
    assert (tf.io.decode_png(values["image"]).numpy() == openslide_pixels(path, values, (256, 256), 256)).all()


def test_a_real_slide(sample_data, tmp_path):
    path = sample_data / "slides" / "CMU-1-Small-Region.svs"
    records = run_job(wsi, tmp_path / "plain", input=path, **LOSSLESS).records
    assert 25 <= len(records) <= 36
    for record in records:
        assert np.abs(record["image"] - openslide_pixels(path, record, (256, 256), 256).astype(int)).max() <= 1
    check_tupac(path, tmp_path)
