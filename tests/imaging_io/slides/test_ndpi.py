"""NDPI on the direct path, against OpenSlide."""

import os
import pickle

import cv2
import numpy as np
import openslide
import pytest
import tifffile

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides import open_slide
from tests.ndpi_files import HIGH_STARTS, STARTS, NdpiWriter, encode_ribbons, write_ndpi
from tests.slide_files import overwrite, picture, psnr, reduced, whole

PIXELS = picture(768, 416)


def assert_matches_openslide(path, reader="tiff"):
    with open_slide([str(path)]) as slide, openslide.OpenSlide(path) as reference:
        stated = reference.properties
        assert (stated["openslide.vendor"], slide.reader) == ("hamamatsu", reader)
        assert (slide.size, slide.bounds) == (reference.dimensions, (0, 0, *reference.dimensions))
        assert slide.mpp == pytest.approx([float(stated[f"openslide.mpp-{axis}"]) for axis in "xy"])
        assert slide.objective_power == float(stated["openslide.objective-power"])
        for plane in (plane for plane in slide.planes if plane.reduction == 1):
            region = reference.read_region((0, 0), reference.level_dimensions.index(plane.size), plane.size)
            assert np.abs(whole(slide, plane).astype(int) - np.asarray(region)[..., :3]).max() <= 1
        assert psnr(whole(slide, slide.planes[1]), reduced(whole(slide), 2)) > 40
        return slide


@pytest.mark.parametrize("options", [{}, {"ribbon": 768}, {"ribbon": 64, "sampling": 0x211111}])
@pytest.mark.parametrize("name", ["a.NDPI", "a.tif"])
def test_an_ndpi_matches_openslide(tmp_path, name, options):
    slide = assert_matches_openslide(write_ndpi(tmp_path / name, **options))
    assert {plane.level for plane in slide.planes} == {0, 1}
    assert psnr(slide.overview(16).pixels, reduced(PIXELS, 16)) > 35


def test_a_real_ndpi_matches_openslide(sample_data):
    assert_matches_openslide(sample_data / "slides/not_he/test3-TRITC-2-560.ndpi")


def test_of_several_focal_planes_the_scanners_own_is_read(tmp_path):
    planes = {-1200: cv2.blur(PIXELS, (9, 9)), 0: PIXELS, 1200: PIXELS[::-1]}
    assert psnr(whole(assert_matches_openslide(write_ndpi(tmp_path / "a.ndpi", planes))), PIXELS) > 38


def test_a_level_wider_than_a_jpeg_may_be(tmp_path):
    header, ribbons = encode_ribbons(picture(2048, 8), 2048)
    with open(tmp_path / "a.ndpi", "wb") as stream:
        NdpiWriter(stream, 0.25, 40).level((33 * 2048, 16), 1, header, ribbons * 66)
    with open_slide([stream.name]) as slide, openslide.OpenSlide(stream.name) as reference:
        [found] = slide.read(slide.planes[0], np.array([[65000, 0, 2000, 16]]))
        assert (slide.reader, slide.size) == ("tiff", reference.dimensions)
        assert np.array_equal(found, np.asarray(reference.read_region((65000, 0), 0, (2000, 16)))[..., :3])


@pytest.mark.parametrize("change", [lambda tags: None, lambda tags: tags.pop(HIGH_STARTS)])
def test_a_file_past_4_gb(tmp_path, change):
    small, large = write_ndpi(tmp_path / "a.ndpi"), write_ndpi(tmp_path / "b.ndpi", padding=2**31, change=change)
    assert os.path.getsize(large) > 2**32
    with open_slide([large]) as slide, openslide.OpenSlide(small) as reference:
        [found] = slide.read(slide.planes[0], np.array([[0, 64, 768, 352]]))  # below the ribbons that hold the holes
        assert slide.reader == "tiff"
        assert np.array_equal(found, np.asarray(reference.read_region((0, 64), 0, (768, 352)))[..., :3])
        assert np.array_equal(whole(slide, slide.planes[4]), whole(open_slide([small]), slide.planes[4]))
    os.remove(large)


@pytest.mark.parametrize(
    "options",
    [{"change": lambda tags: tags.pop(STARTS)}, {"change": lambda tags: tags[STARTS][1].pop()}],
    ids=["no starts", "too few"],
)
def test_openslide_finds_the_ribbons_that_a_file_does_not_list(tmp_path, options):
    with open_slide([write_ndpi(tmp_path / "a.ndpi", **options)]) as slide:
        assert slide.reader == "openslide"
        assert psnr(whole(slide), PIXELS) > 38


@pytest.mark.parametrize(
    "wrong",
    [
        lambda starts: [starts[0], *(start + 1 for start in starts[1:])],
        lambda starts: [starts[0], *starts[2:], starts[-1] + 9],
        lambda starts: [*starts[:40], starts[41], starts[40], *starts[42:]],
        lambda starts: [0] * len(starts),
    ],
    ids=["a byte late", "a ribbon late", "out of order", "zeros"],
)
def test_a_wrong_list_of_ribbons_is_not_trusted(tmp_path, wrong):
    path = write_ndpi(tmp_path / "a.ndpi", change=lambda tags: tags.update({STARTS: (4, wrong(tags[STARTS][1]))}))
    assert open_slide([path]).reader == "openslide"


@pytest.mark.parametrize("harm", ["start", "marker", "zeros"])
def test_a_damaged_ribbon_costs_only_the_boxes_near_it(tmp_path, harm):
    def move_start(tags):
        tags[STARTS][1][31] += 40 * (harm == "start")

    path = write_ndpi(tmp_path / "a.ndpi", change=move_start)
    with tifffile.TiffFile(path) as tiff:
        start, end = tiff.pages.first.dataoffsets[31:33]  # rows 80 to 88 of the middle column
    if harm != "start":
        overwrite(path, *((end - 2, b"ab") if harm == "marker" else (start + 20, bytes(end - start - 22))))
    with open_slide([path]) as slide:
        hit, spared = slide.read(slide.planes[0], np.array([[300, 80, 50, 8], [0, 128, 768, 200]]))
    assert (slide.reader, hit) == ("tiff", None)
    assert psnr(spared, PIXELS[128:328]) > 38


def test_a_cut_file_is_read_while_it_holds_level_0(tmp_path):
    path = write_ndpi(tmp_path / "a.ndpi")
    with tifffile.TiffFile(path) as tiff:
        in_level_0, in_level_1 = (page.dataoffsets[9] for page in tiff.pages[:2])
    os.truncate(path, in_level_1)
    assert psnr(whole(open_slide([path])), PIXELS) > 38
    os.truncate(path, in_level_0)
    with pytest.raises(SourceError, match="Copy or export"):
        open_slide([path])


def test_an_excerpt_stands_in_for_the_header(tmp_path, monkeypatch):
    path, boxes = write_ndpi(tmp_path / "a.ndpi"), np.array([[100, 150, 200, 58]])
    with open_slide([path]) as slide:
        plane = slide.planes[1]
        excerpt, expected = pickle.dumps(slide.excerpt(plane, boxes)), slide.read(plane, boxes)
    os.utime(path, (1, 1))  # so that no cached header serves
    monkeypatch.delattr(storage, "open_read")
    with open_slide([path], excerpt=pickle.loads(excerpt)) as slide:
        assert np.array_equal(slide.read(plane, boxes), expected)
