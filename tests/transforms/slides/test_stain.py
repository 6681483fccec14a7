import numpy as np
import pytest
from PIL import Image

from imaging_io.errors import UsageError
from pipelines import wsi
from tests.jobs import run_job
from tests.stained import DAB, PENS, difference, line, marked, noisy, pixel_noise, section, texture, two_stains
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
    assert len(run_job(wsi, tmp_path / "b", input=slide, stain="none").records) >= 10
