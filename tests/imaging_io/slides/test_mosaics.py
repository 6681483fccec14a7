"""Leica and Ventana files that OpenSlide refuses, against its reading of the same scan in a form that it takes."""

import numpy as np
import openslide
import pytest
from PIL import Image

from imaging_io.errors import SourceError
from imaging_io.slides import open_slide
from tests import slide_files as files
from tests.slide_files import picture, psnr, reduced, whole

PIXELS = picture(768, 512)


def assert_reads_as(path, accepted):
    with pytest.raises(openslide.OpenSlideError):
        openslide.OpenSlide(path)
    with open_slide([path]) as slide, open_slide([accepted]) as control, openslide.OpenSlide(accepted) as reference:
        assert control.reader == "openslide"
        for fact in "size", "bounds", "mpp", "objective_power":
            assert getattr(slide, fact) == getattr(control, fact)
        planes = [plane for plane in slide.planes if plane.reduction == 1]
        assert [plane.downsample[0] for plane in planes] == pytest.approx(reference.level_downsamples)
        for plane in planes:
            expected = Image.new("RGB", plane.size, "white")
            expected.paste(region := reference.read_region((0, 0), plane.level, plane.size), mask=region)
            assert np.array_equal(whole(slide, plane), expected)
        assert psnr(whole(slide, slide.planes[1]), whole(control, control.planes[1])) > 40
        assert np.array_equal(slide.overview(4).absent, control.overview(4).absent)


@pytest.mark.parametrize("others", [[], [(picture(300, 200, seed=1), (1500, 700))]], ids=["one", "two"])
def test_leica_with_a_macro_that_does_not_span_the_slide(tmp_path, others):
    versa, usual = (
        files.write_scn(tmp_path / f"{n}.scn", corner=(500, 252), macro_inset=n, others=others) for n in (40, 0)
    )
    assert_reads_as(versa, usual)


def test_leica_without_a_bright_field_scan_says_so(tmp_path):
    files.write_scn(path := tmp_path / "a.scn", macro_inset=40)
    before, _, after = path.read_bytes().rpartition(b"brightfield")  # the scan's, which follows the macro's
    path.write_bytes(before + b"fluorescent" + after)
    with pytest.raises(SourceError, match="no bright-field scan") as raised:
        open_slide([str(path)])
    assert raised.value.reason == "unsupported"


def test_ventana_with_left_joints(tmp_path):
    assert_reads_as(*(files.write_bif(tmp_path / f"{way}.bif", direction=way) for way in ("LEFT", "RIGHT")))


def test_ventana_frames_lose_their_overlaps(tmp_path):
    with open_slide([files.write_bif(tmp_path / "a.bif", PIXELS, direction="LEFT", overlaps={1: 24, 4: 13})]) as slide:
        assert slide.size == (768 - 37, 512)
        for plane in slide.planes:
            assert psnr(whole(slide, plane), reduced(PIXELS[:, :-37], plane.reduction)) > 38
        assert psnr(slide.overview(4).pixels, reduced(PIXELS[:, :-37], 4)) > 25
        boxes = np.array([[600, 300, 64, 64], [90, 0, 500, 200]])
        for (x, y, width, height), found in zip(boxes, slide.read(slide.planes[0], boxes), strict=True):
            assert psnr(found, PIXELS[y : y + height, x : x + width]) > 38
