"""Scans of several frames or regions, against OpenSlide. Where it refuses a file, it reads the scan in another form."""

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from benchmarks.make_frames import write_mrxs
from imaging_io.errors import SourceError
from imaging_io.slides import open_slide
from tests import slide_files as files
from tests.slide_files import picture, psnr, reduced, whole

PIXELS = picture(768, 512)


def shown(reference, plane, level):
    expected = Image.new("RGB", plane.size, "white")
    expected.paste(region := reference.read_region((0, 0), level, plane.size), mask=region)
    return np.asarray(expected)


def assert_reads_as(path, accepted):
    with pytest.raises(openslide.OpenSlideError):
        openslide.OpenSlide(path)
    with open_slide([path]) as slide, open_slide([accepted]) as control, openslide.OpenSlide(accepted) as reference:
        assert (slide.reader, slide.size) == ("tiff", reference.dimensions)
        for fact in "size", "bounds", "mpp", "objective_power":
            assert getattr(slide, fact) == getattr(control, fact)
        planes = [plane for plane in slide.planes if plane.reduction == 1]
        assert [plane.downsample[0] for plane in planes] == pytest.approx(reference.level_downsamples)
        for plane in planes:
            assert np.array_equal(whole(slide, plane), shown(reference, plane, plane.level))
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


@pytest.mark.parametrize("overlap", [(13.4, 9.75), (16, 0)], ids=["between pixels", "abutting"])
def test_an_iscans_frames_lie_where_openslide_puts_them(tmp_path, overlap):
    areas = [(0, 1, 3, 3, 301, 40), (3, 0, 3, 2, 707, 333)]
    xml = files.ventana_stitching((128, 128), areas, "RIGHT", lambda column: np.add(overlap, (column % 2 * 3, 0)))
    path = files.write_bif_frames(tmp_path / "a.bif", PIXELS, xml, levels=4)
    with open_slide([path]) as slide, openslide.OpenSlide(path) as reference:
        assert (slide.reader, slide.size, slide.mpp) == ("tiff", reference.dimensions, (0.5, 0.5))
        planes = [plane for plane in slide.planes if plane.reduction == 1]
        assert [plane.downsample[0] for plane in planes] == [1, 2, 4, 8]
        for plane in planes:
            found, expected = whole(slide, plane), shown(reference, plane, plane.level)
            # Where frames cross, Cairo mixes the rims of three or four, and we mix them two at a time.
            assert (np.abs(found.astype(int) - expected) > 2).mean() < 0.001 * plane.downsample[0]
            assert psnr(found, expected) > 45
        assert psnr(whole(slide, slide.planes[2]), reduced(shown(reference, planes[0], 0), 4)) > 40
        overview = slide.overview(4)
        covered = np.asarray(reference.read_region((0, 0), 2, overview.pixels.shape[1::-1]))[..., 3]
    assert overview.absent[covered == 0].all()
    assert not overview.absent[covered == 255].any()


def test_a_level_that_cuts_through_pixels_is_drawn_from_a_finer_one(tmp_path):
    xml = files.ventana_stitching((80, 80), [(0, 0, 8, 4, 0, 0)], "RIGHT", lambda _: (0, 0))
    with open_slide([files.write_bif_frames(tmp_path / "a.bif", PIXELS[:320, :640], xml, levels=6, tile=80)]) as slide:
        assert max(plane.level for plane in slide.planes) == 4
        overview = slide.overview(32)
    assert (overview.downsample, overview.absent) == ((32, 32), None)
    assert psnr(overview.pixels, reduced(PIXELS[:320, :640], 32)) > 30


def test_an_iscan_header_that_does_not_fit_its_tiles_is_refused(tmp_path):
    xml = files.ventana_stitching((64, 64), [(0, 0, 3, 3, 0, 0)], "RIGHT", lambda _: (0, 0))
    with pytest.raises(SourceError, match="Tile size mismatch"):
        open_slide([files.write_bif_frames(tmp_path / "a.bif", PIXELS, xml)])


def test_ventanas_focal_planes_are_left_to_openslide(tmp_path):
    scan, stack = b'<iScan ScanRes="0.5"/>', np.stack([PIXELS[:128, :256], PIXELS[128:256, :256]])
    with tifffile.TiffWriter(path := tmp_path / "a.bif") as tiff:
        tiff.write(PIXELS[:8, :8], description="Label Image", metadata=None, extratags=[(700, 1, len(scan), scan)])
        tiff.write(stack, volumetric=True, tile=(1, 128, 128), description="level=0 mag=20", metadata=None)
    with open_slide([str(path)]) as slide:
        assert slide.reader == "openslide"
        assert np.array_equal(whole(slide), stack[0])


def test_overlapping_mirax_frames_are_halved_from_level_0(tmp_path):
    pixels = np.tile(PIXELS, (5, 6, 1))
    with open_slide([files.write_svs(tmp_path / "a.svs", pixels, tile=512, levels=(1,))]) as source:
        write_mrxs(source, path := tmp_path / "a.mrxs")
    with open_slide([str(path)]) as slide, openslide.OpenSlide(path) as reference:
        [half] = (plane for plane in slide.planes if plane.downsample == (2, 2))
        box, truth = np.array([[500, 400, 256, 256]]), reduced(pixels[800:1312, 1000:1512], 2)
        blurred = np.asarray(reference.read_region((1000, 800), 1, (256, 256)))[..., :3]
        assert psnr(slide.read(half, box)[0], truth) > psnr(blurred, truth) + 3
        quarter = next(plane for plane in slide.planes if (plane.downsample, plane.reduction) == ((4, 4), 1))
        assert psnr(whole(slide, quarter), shown(reference, quarter, 2)) > 55
