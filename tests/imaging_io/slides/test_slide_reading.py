"""Planes, boxes and overviews, against OpenSlide."""

import os
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from imaging_io import storage
from imaging_io.slides import open_slide
from imaging_io.slides import slide as slide_module
from imaging_io.slides.planes import true_downsample
from imaging_io.slides.source import RangeSource
from tests.slide_files import CODECS, picture, psnr, reduced, whole, write_dicom_slide, write_svs


def openslide_pixels(path, level=0):
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))[..., :3]


@pytest.fixture(scope="module")
def svs(tmp_path_factory):
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", picture(703, 501))


@pytest.mark.parametrize("codec", CODECS)
def test_every_plane_matches_openslide(tmp_path, codec):
    path = write_svs(tmp_path / "a.svs", picture(400, 280), codec=codec)
    with open_slide([path]) as slide:
        assert (slide.reader, slide.size, slide.mpp, slide.objective_power) == ("tiff", (400, 280), (0.5, 0.5), 20)
        assert [(plane.level, plane.reduction) for plane in slide.planes] == [
            (n, r) for n in (0, 1) for r in (1, 2, 4, 8)
        ]
        for plane in slide.planes:
            expected, found = reduced(openslide_pixels(path, plane.level), plane.reduction), whole(slide, plane)
            if plane.reduction == 1:
                assert np.abs(found.astype(int) - expected).max() <= 1
            elif plane.level == 0:
                assert psnr(found, expected) >= 40


@pytest.mark.parametrize("sampling", ["444", "422", "420", "440", "411"])
def test_a_reduction_keeps_the_colours_of_any_subsampling(tmp_path, sampling):
    (tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(picture(301, 203), 90, subsampling=sampling))
    with open_slide([str(tmp_path / "a.jpg")]) as slide:
        for plane in slide.planes[1:]:
            assert psnr(whole(slide, plane), reduced(whole(slide), plane.reduction)) >= 40


@pytest.mark.parametrize(
    ("base", "size", "expected"),
    [
        ((46000, 32914), (11500, 8228), (4, 4)),
        ((46001, 32915), (11501, 8229), (4, 4)),
        ((2033, 1525), (63, 47), (32, 32)),
        ((9001, 7000), (3000, 2333), (3, 3)),
        ((60000, 45000), (14988, 11241), (60000 / 14988, 45000 / 11241)),
    ],
)
def test_rounded_levels_have_whole_downsamples(base, size, expected):
    assert true_downsample(base, size) == expected


boxes = st.tuples(st.integers(-300, 800), st.integers(-300, 600), st.integers(1, 300), st.integers(1, 300))


@settings(max_examples=40)
@given(st.lists(boxes, max_size=5), st.integers(0, 7))
def test_any_box_is_a_cut_from_the_plane_on_the_background(svs, listed, number):
    with open_slide([svs]) as slide:
        plane = slide.planes[number]
        canvas = np.pad(whole(slide, plane), ((300, 1000), (300, 1200), (0, 0)), constant_values=255)
        for (x, y, w, h), found in zip(listed, slide.read(plane, np.array(listed)), strict=True):
            assert np.array_equal(found, canvas[y + 300 : y + 300 + h, x + 300 : x + 300 + w])
            assert found.flags.c_contiguous


def test_a_read_fetches_once_and_decodes_only_the_touched_tiles(svs, monkeypatch):
    fetches, decoded, read_ranges, decode = [], [], storage.read_ranges, RangeSource.decode
    with open_slide([svs]) as slide:
        monkeypatch.setattr(storage, "read_ranges", lambda *given: fetches.append(given[1]) or read_ranges(*given))
        monkeypatch.setattr(RangeSource, "decode", lambda *given: decoded.append(1) or decode(*given))
        slide.read(slide.planes[0], np.array([[650, 450, 20, 20], [0, 0, 200, 200], [50, 50, 200, 200]]))
    assert [len(set(ranges)) for ranges in fetches] == [5]
    assert len(decoded) == 5


def test_a_stream_gives_each_box_before_it_decodes_the_next_ones_tiles(svs, monkeypatch):
    decoded, decode = [], RangeSource.decode
    monkeypatch.setattr(RangeSource, "decode", lambda *given: decoded.append(1) or decode(*given))
    boxes = np.array([[650, 450, 20, 20], [0, 0, 100, 100], [-90, 0, 50, 50], [50, 50, 200, 200], [0, 0, 9, 9]])
    with open_slide([svs]) as slide:
        assert [len(decoded) for _ in slide.stream(slide.planes[0], boxes)] == [1, 2, 2, 5, 5]


@pytest.mark.parametrize("tile", [100, 75])
def test_tiles_that_a_reduction_does_not_divide(tmp_path, tile):
    pixels = picture(431, 333)
    with open_slide(write_dicom_slide(tmp_path, pixels, codec="raw", tile=tile, levels=(1,))) as slide:
        for plane in slide.planes:
            assert np.abs(whole(slide, plane).astype(int) - reduced(pixels, plane.reduction)).max() <= 1


def test_a_header_is_parsed_once_until_the_file_changes(tmp_path, monkeypatch):
    path, opened, open_read = write_svs(tmp_path / "a.svs", mpp=0.5), [], storage.open_read
    monkeypatch.setattr(storage, "open_read", lambda path: opened.append(path) or open_read(path))
    assert [open_slide([path]).mpp for _ in range(3)] == [(0.5, 0.5)] * 3
    assert len(opened) == 1
    os.utime(write_svs(path, mpp=0.4), (1, 1))
    assert open_slide([path]).mpp == (0.4, 0.4)


def test_threads_share_a_slide(svs):
    def read(_):
        with open_slide([svs]) as slide:
            return whole(slide)

    expected = openslide_pixels(svs)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(found, expected) for found in pool.map(read, range(8)))


@pytest.mark.parametrize("downsample", [1, 1.45, 2.7, 5.8, 16, 47, 100])
def test_an_overview_is_near_its_downsample_and_never_the_label(tmp_path, downsample):
    pixels = picture(704, 512)
    with open_slide([write_svs(tmp_path / "a.svs", pixels, codec="deflate")]) as slide:
        overview = slide.overview(downsample)
    assert 1 / 1.5 <= overview.downsample[0] / downsample <= 1.5
    assert psnr(overview.pixels, reduced(pixels, int(overview.downsample[0]))) > 45
    assert overview.absent is overview.damaged is None


@pytest.mark.parametrize("codec", ["rgb", "jpeg2000", "jpeg2000_ycbcr"])
def test_a_one_level_overview_is_built_in_blocks(tmp_path, monkeypatch, codec):
    fetched, read_ranges, pixels = [], storage.read_ranges, picture()
    monkeypatch.setattr(slide_module, "_BLOCK_PIXELS", 4 * 128**2)
    with open_slide([write_svs(tmp_path / "a.svs", pixels, codec=codec, levels=(1,))]) as slide:
        monkeypatch.setattr(storage, "read_ranges", lambda *given: fetched.append(len(given[1])) or read_ranges(*given))
        overview = slide.overview(32)
    assert (max(fetched), sum(fetched)) == (4, 24)
    assert psnr(overview.pixels, reduced(pixels, 32)) > 35


def test_absent_tiles_show_the_background(tmp_path):
    with open_slide([write_svs(tmp_path / "a.svs", absent={0: [1]}, levels=(1,))]) as slide:
        pixels, overview = whole(slide), slide.overview(4)
    assert (pixels[:128, 128:256] == 255).all()
    assert pixels[:128, :128].max() < 255
    assert overview.absent[:32, 32:64].all()
    assert overview.absent.sum() == 32 * 32


def test_a_tile_that_only_a_small_level_lacks_is_drawn_from_level_0(tmp_path):
    with open_slide([write_svs(tmp_path / "a.svs", absent={1: [0]}, codec="deflate")]) as slide:
        assert psnr(whole(slide, slide.planes[4]), reduced(picture(), 4)) > 50
        assert slide.overview(4).absent is None


def test_transparent_pixels_show_the_background(tmp_path):
    rgba = np.zeros((64, 96, 4), np.uint8)
    rgba[:, 32:64], rgba[:, 64:] = (0, 0, 0, 153), (10, 20, 30, 255)
    tifffile.imwrite(tmp_path / "a.tif", rgba, tile=(64, 64), photometric="rgb", extrasamples=["unassalpha"])
    with open_slide([str(tmp_path / "a.tif")]) as slide:
        assert whole(slide)[0, ::32].tolist() == [[255] * 3, [102] * 3, [10, 20, 30]]
        assert slide.overview(1).absent[0, ::32].tolist() == [True, False, False]
