"""The default filter on tissue that is mostly empty, half scanned or inked."""

import numpy as np
import openslide
from PIL import Image

from pipelines import wsi
from tests.jobs import run_job
from tests.slide_files import picture, write_svs
from tests.stained import EOSIN, PENS, difference, disc, dyed, line, marked, section


def test_fat_is_sampled_but_not_the_blank_insides_of_its_cells(tmp_path):
    y, x = np.indices((1600, 1600))
    walls = (y % 100 < 10) | (x % 100 < 10)
    Image.fromarray(dyed((0.3 * walls, EOSIN))).save(tmp_path / "fat.png", compress_level=1)
    options = {"input": tmp_path / "fat.png", "assume_mpp": 0.5, "stain": "none", "encoding": "png"}
    assert len(run_job(wsi, tmp_path / "large", **options).records) == 36
    small = run_job(wsi, tmp_path / "small", sample_size=64, **options).records
    assert len(small) > 300
    assert all(walls[r["y"] : r["y"] + 64, r["x"] : r["x"] + 64].any() for r in small)


def kept_share(records, left, top, right, bottom, side=32):
    inside = [r for r in records if left <= r["x"] < right and top <= r["y"] < bottom]
    return len(inside) * side**2 / (right - left) / (bottom - top)


def test_real_fat_is_kept_and_the_glass_beside_it_is_not(sample_data, tmp_path):
    path = sample_data / "he_images/thumbnails/tcga-breast-fat.jpg"
    records = run_job(wsi, tmp_path / "out", input=path, assume_mpp=4, mpp=4, sample_size=32).records
    # The three regions are model-labelled.
    assert kept_share(records, 1376, 448, 1760, 960) >= 0.85
    assert kept_share(records, 0, 960, 256, 1280) == kept_share(records, 0, 0, 2176, 96) == 0


def check_black_fill(pixels, folder):
    """The same slide with white fill gives the right records."""
    y, x = np.indices(pixels.shape[:2])
    fill = ((x < 588) & (y < 340)) | (y > 730) | (x > 950)
    for name, level in ("black", 0), ("white", 255):
        write_svs(folder / f"{name}.svs", np.where(fill[..., None], np.uint8(level), pixels))
    output = run_job(wsi, folder / "out", input=f"{folder}/*.svs", sample_size=128, stain="none", encoding="raw")
    black, white = (
        {(r["x"], r["y"]): r["image"] for r in output.records if r["slide_id"] == name} for name in ("black", "white")
    )
    assert len(black.keys() ^ white.keys()) <= 1 and len(black) >= 15
    assert any(fill[y : y + 128, x : x + 128].any() for x, y in black)
    assert max(difference(black[at], white[at]).mean() for at in black.keys() & white.keys()) < 4
    assert output.sources["black.svs"]["dropped_ink"] == output.sources["white.svs"]["dropped_ink"]


def test_black_fill_is_background_in_the_mask_and_in_the_records(tmp_path):
    check_black_fill(section(), tmp_path)


def test_real_tissue_in_black_fill(sample_data, tmp_path):
    with openslide.OpenSlide(sample_data / "slides/CMU-1-Small-Region.svs") as slide:
        check_black_fill(np.asarray(slide.read_region((640, 1800), 0, (1024, 1024)).convert("RGB")), tmp_path)


def test_a_slide_that_lost_much_tissue_to_ink_is_flagged(tmp_path):
    beside = np.hstack([section(), np.full_like(section(), section()[0, 0])])
    for name, places in ("on", (350, 520, 690)), ("beside", (1200, 1500, 1800)):
        strokes = np.any([line(beside.shape[:2], (x, 0), (x + 20, 1023), 70) for x in places], axis=0)
        Image.fromarray(marked(beside, strokes, PENS["green"])).save(tmp_path / f"{name}.png", compress_level=1)
    output = run_job(wsi, tmp_path / "out", input=f"{tmp_path}/*.png", assume_mpp=4, mpp=4, sample_size=64)
    warning = output.sources["on.png"]["warning"]
    assert "tissue was lost to ink" in warning
    assert warning in (output.folder / "report.html").read_text()
    assert int(output.sources["beside.png"]["dropped_ink"]) > 50 and not output.sources["beside.png"]["warning"]


def test_a_slide_that_lost_much_tissue_to_dust_is_flagged(tmp_path):
    image = picture(1024, 1024)
    dust = np.any([disc((1024, 1024), (x, y), 45) for x in range(64, 1024, 128) for y in range(64, 1024, 128)], axis=0)
    image[dust] = (165, 163, 160)
    Image.fromarray(image).save(tmp_path / "a.png", compress_level=1)
    output = run_job(wsi, tmp_path / "out", input=tmp_path / "a.png", assume_mpp=4, mpp=4, sample_size=32)
    assert "tissue was lost to dust" in output.sources["a.png"]["warning"]


def test_real_slides_are_flagged_for_ink_on_their_tissue(sample_data, tmp_path):
    names = ["diagnostic-slide-thumb-rgb.png", "tcga-green-pen.png", "wsi-blue-pen.png"]
    paths = [sample_data / "he_images/thumbnails" / name for name in names]
    rows = run_job(wsi, tmp_path / "out", input=paths, assume_mpp=16, mpp=16, sample_size=16).sources
    assert [bool(rows[name]["warning"]) for name in names] == [True, True, False]
