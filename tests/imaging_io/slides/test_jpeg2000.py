"""Reductions of JPEG 2000 that leave out part of the stream, against the mean of the full pixels."""

import io
import pickle
from functools import partial
from unittest import mock

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks import aperio_jpeg2000
from imaging_io.slides import open_slide
from imaging_io.slides.jpeg2000 import from_half_resolution, jpeg2000_decoder
from tests.slide_files import picture, psnr, reduced, whole, write_dicom_slide, write_svs

SOFT = picture(384, 256)
SHARP = cv2.add(SOFT, np.random.default_rng(0).integers(0, 60, SOFT.shape, np.uint8))


def encoded(pixels, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG2000", **{"no_jp2": True, "mct": 1, **options})
    return stream.getvalue()


def halved(data, reduction=2):
    return from_half_resolution(jpeg2000_decoder((512, 512), ycbcr=False))(data, reduction, False)


@pytest.mark.parametrize("irreversible", [False, True], ids=["5/3", "9/7"])
@pytest.mark.parametrize(
    "options",
    [
        *({"progression": order, "precinct_size": (64, 64)} for order in ("LRCP", "RLCP", "RPCL", "PCRL", "CPRL")),
        *({"progression": order, "quality_layers": [40, 10, 2]} for order in ("LRCP", "RLCP")),
        {"tile_size": (64, 64)},
        {"no_jp2": False},
        {"plt": True},
        {"num_resolutions": 2},
    ],
    ids=str,
)
def test_any_layout_of_the_stream_gives_the_mean(options, irreversible):
    data = encoded(SOFT[:128, :192], irreversible=irreversible, **options)
    for reduction in 2, 4:
        assert 42 < psnr(halved(data, reduction), reduced(imagecodecs.jpeg2k_decode(data), reduction)) < 70


@pytest.mark.parametrize("options", [{"num_resolutions": 1}, {"offset": (3, 3), "tile_size": (256, 256)}], ids=str)
def test_a_stream_with_no_usable_half_resolution_is_decoded_in_full(options):
    assert np.array_equal(halved(encoded(SOFT[:128, :128], **options)), reduced(SOFT[:128, :128], 2))


def write_as_aperio(folder, pixels, mpp, codec, encode):
    """With the streams that the compiled decoder takes. The other writers use the 5/3 wavelet."""
    with mock.patch("tests.slide_files.encode", lambda tile, _: encode(tile)):
        return [write_svs(folder / "a.svs", pixels, mpp=mpp, codec=codec)]


WRITERS = {
    "Aperio's 33005": partial(write_as_aperio, codec="jpeg2000", encode=aperio_jpeg2000.rgb),
    "Aperio's 33003": partial(write_as_aperio, codec="jpeg2000_ycbcr", encode=aperio_jpeg2000.ycbcr),
    "33005": lambda folder, pixels, mpp: [write_svs(folder / "a.svs", pixels, mpp=mpp, codec="jpeg2000")],
    "33003": lambda folder, pixels, mpp: [write_svs(folder / "a.svs", pixels, mpp=mpp, codec="jpeg2000_ycbcr")],
    "dicom": lambda folder, pixels, mpp: write_dicom_slide(folder, pixels, mpp=mpp, codec="jpeg2000"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_40x_slide_is_halved_with_no_seam(tmp_path, kind):
    paths = WRITERS[kind](tmp_path, SOFT, 0.25)
    with open_slide(paths) as slide:
        plane, mean = slide.planes[1], reduced(whole(slide), 2)
        found, excerpt = whole(slide, plane), slide.excerpt(plane, np.array([[0, 0, *plane.size]]))
    assert 42 < psnr(found, mean) < 70  # so not from the full pixels
    for beside_border in np.s_[:, 63::64], np.s_[:, ::64], np.s_[63::64], np.s_[::64]:
        assert psnr(found[beside_border], mean[beside_border]) > 39
        assert abs(found[beside_border].mean() - mean[beside_border].mean()) < 0.5
    assert np.array_equal(whole(open_slide(paths, excerpt=pickle.loads(pickle.dumps(excerpt))), plane), found)


@pytest.mark.parametrize(("pixels", "mpp"), [(SHARP, 0.25), (SOFT, 0.5)], ids=["sharp", "20x"])
def test_other_slides_are_decoded_in_full(tmp_path, pixels, mpp):
    with open_slide(WRITERS["33005"](tmp_path, pixels, mpp)) as slide:
        assert np.array_equal(whole(slide, slide.planes[1]), reduced(whole(slide), 2))


@pytest.mark.parametrize(("kind", "least"), [("Aperio's 33005", 70), ("Aperio's 33003", 48)])
def test_all_of_a_20x_slides_bit_planes_are_decoded(tmp_path, kind, least):
    with open_slide(WRITERS[kind](tmp_path, SHARP, 0.5)) as slide:
        assert psnr(whole(slide, slide.planes[1]), reduced(whole(slide), 2)) > least


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_pixels_are_clipped_to_8_bits_before_they_are_averaged(tmp_path, mpp):
    specks_of_ink = np.where(SHARP[..., 1:2] > 100, 255, (0, 0, 200)).astype(np.uint8)
    with open_slide(WRITERS["Aperio's 33003"](tmp_path, specks_of_ink, mpp)) as slide:
        assert psnr(whole(slide, slide.planes[1]), reduced(whole(slide), 2)) > 48


def test_a_faint_slide_keeps_its_faintest_bit_planes(tmp_path):
    with open_slide(WRITERS["Aperio's 33005"](tmp_path, 210 + SOFT // 7, 0.25)) as slide:
        assert np.array_equal(whole(slide, slide.planes[1]), reduced(whole(slide), 2))


def test_ycbcr_with_full_chroma_is_converted_once():
    data = encoded(cv2.cvtColor(SOFT, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]], mct=0, irreversible=True)
    assert psnr(jpeg2000_decoder((384, 256), ycbcr=True)(data, 2, False), reduced(SOFT, 2)) > 48


def test_aperios_subsampled_ycbcr_keeps_its_colours(sample_data):
    with tifffile.TiffFile(sample_data / "slides/luna_aperio_j2k33003.svs") as tiff:
        page = tiff.pages.first
        tiff.filehandle.seek(page.dataoffsets[heaviest := np.argmax(page.databytecounts)])
        data = tiff.filehandle.read(page.databytecounts[heaviest])
    decoder = jpeg2000_decoder((512, 512), ycbcr=True)
    found, mean = from_half_resolution(decoder)(data, 2, False), decoder(data, 2, False)
    assert 39 < psnr(found, mean) < 70  # a sharp scan at 20x, and its most detailed tile
    assert np.abs(found.mean(axis=(0, 1)) - mean.mean(axis=(0, 1))).max() < 0.3


def test_glass_does_not_vouch_for_a_little_sharp_tissue(tmp_path):
    pixels = cv2.GaussianBlur(np.random.default_rng(0).integers(200, 256, (1024, 1280, 3), np.uint8), None, 2)
    pixels[:256, :384] = SHARP
    with open_slide(WRITERS["33005"](tmp_path, pixels, 0.25)) as slide:
        assert np.array_equal(whole(slide, slide.planes[1]), reduced(whole(slide), 2))
