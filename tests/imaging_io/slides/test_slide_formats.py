"""Each format gives its picture and its facts, or a true reason."""

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides import find_slides, open_slide
from imaging_io.slides.listing import companions
from imaging_io.storage import FileInfo
from tests import slide_files as files
from tests.slide_files import picture, psnr, reduced, whole

PIXELS = picture(301, 203)


def read(path, **options):
    with open_slide([str(path)], **options) as slide:
        return whole(slide)


def refusal(path):
    with pytest.raises(SourceError) as raised:
        read(path)
    return raised.value


@pytest.mark.parametrize("layout", [{"tile": (64, 96)}, {"rowsperstrip": 7}, {"rowsperstrip": 1000}], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "bigtiff": True, "byteorder": ">"},
        {"compression": "packbits"},
        {"compression": "png"},
        {"compression": "webp", "compressionargs": {"lossless": True}},
        {"compression": "jpegxl", "compressionargs": {"lossless": True, "effort": 1}},
        {"compression": "jpeg2000"},
        {"compression": "zlib", "planarconfig": "separate"},
    ],
    ids=str,
)
def test_lossless_tiffs(tmp_path, layout, options):
    stored = np.moveaxis(PIXELS, 2, 0) if "planarconfig" in options else PIXELS
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **layout, **options)
    with open_slide([str(tmp_path / "a.tif")]) as slide:
        assert np.array_equal(whole(slide), PIXELS)
        assert np.abs(whole(slide, slide.planes[3]).astype(int) - reduced(PIXELS, 8)).max() <= 1
        assert slide.mpp is None


def test_jpeg_strips(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression="jpeg", rowsperstrip=16)
    assert np.array_equal(read(tmp_path / "a.tif"), tifffile.imread(tmp_path / "a.tif"))


@pytest.mark.parametrize("sampling", ["444", "420"])
def test_ycbcr_jpeg_under_an_rgb_tag(tmp_path, sampling):
    tiles = [bytes(imagecodecs.jpeg8_encode(tile, 95, subsampling=sampling)) for tile in files.tiles_of(PIXELS, 128)]
    stored = tiles if sampling == "444" else [tile[:2] + tile[20:] for tile in tiles]  # without the JFIF marker
    layout = {"shape": PIXELS.shape, "dtype": "uint8", "tile": (128, 128)}
    tifffile.imwrite(tmp_path / "a.tif", iter(stored), **layout, **files.CODECS["rgb"])
    assert psnr(read(tmp_path / "a.tif"), PIXELS) > 35


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
@pytest.mark.parametrize("extension", ["png", "tif", "bmp"])
def test_plain_images(tmp_path, mode, extension):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / f"a.{extension}")
    assert np.array_equal(read(tmp_path / f"a.{extension}"), image.convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "JPEG2000"])
def test_content_outranks_the_extension(tmp_path, kind):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", kind, progressive=True)
    assert np.array_equal(read(tmp_path / "a.png"), Image.open(tmp_path / "a.png"))


def test_sixteen_bit_rgb_and_cmyk(tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", PIXELS.astype(np.uint16) * 257, photometric="rgb")
    inks = np.dstack([255 - PIXELS, np.zeros_like(PIXELS[..., 0])])
    tifffile.imwrite(tmp_path / "cmyk.tif", inks, photometric="separated", tile=(128, 128), compression="zlib")
    assert np.array_equal(read(tmp_path / "deep.tif"), PIXELS)
    assert np.array_equal(read(tmp_path / "cmyk.tif"), PIXELS)


@pytest.mark.parametrize(
    ("tags", "mpp"),
    [
        ({"resolution": (40000, 20000), "resolutionunit": "centimeter"}, (0.25, 0.5)),
        ({"resolution": (50800, 50800), "resolutionunit": "inch"}, (0.5, 0.5)),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "micron"}}, (0.25, 0.25)),
        ({"description": "Aperio Image Library\n301x203|AppMag = 40.000000|MPP = 0,2527"}, (0.2527, 0.2527)),
        ({"description": "Aperio Image Library\n301x203|MPP = nan"}, None),
    ],
)
def test_stated_resolutions(tmp_path, tags, mpp):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **{"metadata": None} | tags)
    assert open_slide([str(tmp_path / "a.tif")]).mpp == mpp


@pytest.mark.parametrize("channels", ["interleaved", "planar", "pages"])
def test_ome_pyramids(tmp_path, channels):
    units = {"PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm"}
    with open_slide([files.write_ome(tmp_path / "a.ome.tif", PIXELS, channels=channels, mpp=250, **units)]) as slide:
        assert slide.mpp == (0.25, 0.25)
        for plane, factor in zip(slide.planes[::4], (1, 2, 4), strict=True):
            assert plane.downsample == (factor, factor)
            assert np.array_equal(whole(slide, plane), reduced(PIXELS, factor))


def write_scenes(path, **scenes):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, pixels in scenes.items():
            tiff.write(pixels, metadata={"Name": name})
    return path


def test_an_ome_label_is_not_the_slide(tmp_path):
    path = write_scenes(tmp_path / "a.ome.tif", label=picture(400, 400), scan=PIXELS, other=picture(50, 40))
    assert np.array_equal(read(path), PIXELS)


def test_what_is_not_one_colour_image_is_refused(tmp_path):
    assert "several scans" in refusal(write_scenes(tmp_path / "a.ome.tif", a=PIXELS, b=picture(280, 250))).detail
    dyes = files.write_ome(tmp_path / "b.ome.tif", PIXELS, channels="pages", Channel={"Fluor": ["DAPI", "FITC", "Cy5"]})
    assert "not red, green and blue" in refusal(dyes).detail
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([PIXELS] * 2))
    assert "stack" in refusal(tmp_path / "stack.tif").detail
    tifffile.imwrite(tmp_path / "deep.tif", PIXELS[..., 0].astype(np.uint16))
    assert "16-bit" in refusal(tmp_path / "deep.tif").detail


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (files.write_philips, "a.tiff"),
        (files.write_scn, "a.scn"),
        (files.write_scn, "leica.tif"),
        (files.write_bif, "a.bif"),
        (files.write_bif, "ventana.tif"),
        (files.write_mrxs, "a.mrxs"),
        (files.write_vms, "a.vms"),
    ],
)
def test_makers_formats_match_openslide(tmp_path, write, name):
    path = write(tmp_path / name)
    with open_slide([path]) as slide, openslide.OpenSlide(path) as reference:
        reader = "tiff" if write is files.write_bif else "openslide"
        assert (slide.reader, slide.size, slide.mpp) == (reader, reference.dimensions, (0.5, 0.5))
        for plane in (plane for plane in slide.planes if plane.reduction == 1):
            expected = Image.new("RGB", plane.size, "white")
            expected.paste(region := reference.read_region((0, 0), plane.level, plane.size), mask=region)
            assert np.array_equal(whole(slide, plane), expected)
        assert psnr(slide.read(slide.planes[0], np.array([slide.bounds]))[0], picture(768, 512)) > 38


def test_what_lies_outside_the_bounds_is_absent(tmp_path):
    with open_slide([files.write_scn(tmp_path / "a.scn")]) as slide:
        overview = slide.overview(4)
    assert slide.bounds == (512, 256, 768, 512)
    assert not overview.absent[64:192, 128:320].any()
    assert (~overview.absent).sum() == 128 * 192
    assert (overview.pixels[overview.absent] == 255).all()


def test_companions(tmp_path):
    assert companions(files.write_mrxs(tmp_path / "a.b.mrxs")) == [str(tmp_path / "a.b")]
    assert companions(files.write_vms(tmp_path / "c d.vms")) == [f"{tmp_path}/c d.jpg", f"{tmp_path}/c d_map2.jpg"]
    assert "companion files" in refusal((tmp_path / "a.b.mrxs").rename(tmp_path / "alone.mrxs")).detail


def test_icc_is_applied_on_request(tmp_path):
    svs = files.write_svs(tmp_path / "a.svs", PIXELS, codec="deflate", icc=files.swapped_profile())
    Image.fromarray(PIXELS).save(png := tmp_path / "a.png", icc_profile=files.swapped_profile())
    for path in svs, png:
        assert np.array_equal(read(path), PIXELS)
        assert psnr(read(path, icc=True), PIXELS[..., ::-1]) > 45
    assert [open_slide([svs], icc).icc_applied for icc in (False, True)] == [False, True]
    assert not open_slide([files.write_svs(tmp_path / "none.svs", PIXELS)], icc=True).icc_applied


def test_a_broken_profile_matters_only_when_asked_for(tmp_path):
    path = files.write_svs(tmp_path / "a.svs", PIXELS, codec="deflate", icc=b"not a profile")
    assert np.array_equal(read(path), PIXELS)
    with pytest.raises(SourceError, match="without --icc"):
        read(path, icc=True)


def test_a_listing_is_sorted_by_name():
    ids = {"a.b [1].SVS": "a.b [1]", "é.OME.TIFF": "é", "m.mrxs": "m", "v 1.vms": "v 1", "v 12.jpg": "v 12"}
    companion = ["m/Data0000.dat", "m/Slidedat.ini", "v 1.jpg", "v 1(1,0).jpg", "v 1_macro.jpg", "v 1.opt"]
    reasons = dict.fromkeys(companion, "companion") | {"a.xml": "not_a_slide", "._a.svs": "not_a_slide"}
    slides, others = find_slides([FileInfo(f"/in/{name}", 1, 0) for name in [*ids, *reasons, "p.isyntax"]])
    assert {slide.files[0].path[4:]: slide.slide_id for slide in slides} == ids
    assert {file.path[4:]: error.reason for file, error in others if error.status == "skipped"} == reasons
    assert [file.path for file, error in others if error.status == "failed"] == ["/in/p.isyntax"]


def test_real_slides_match_an_independent_reader(sample_data):
    slides, others = find_slides(list(storage.walk(str(sample_data / "slides"))))
    assert slides
    assert not others
    for found in slides:
        path = found.files[0].path
        with open_slide([path], icc=False) as slide:
            x, y = slide.size[0] // 2 - 200, slide.size[1] // 2 - 200
            [pixels] = slide.read(slide.planes[0], np.array([[x, y, 400, 400]]))
        if "wsic" in path and path.endswith(".dcm"):  # CMU-1's RGB tiles, under a tag that says YBR_FULL
            path = sample_data / "slides/CMU-1-Small-Region.svs"
        try:
            expected = np.asarray(openslide.OpenSlide(path).read_region((x, y), 0, (400, 400)))[..., :3]
        except openslide.OpenSlideError:
            expected = tifffile.imread(path)[y : y + 400, x : x + 400]
        assert np.abs(pixels.astype(int) - expected).max() <= 1, path


def test_a_real_profile_matches_openslides_recipe(sample_data):
    path, box = str(sample_data / "slides/luna_aperio_j2k33003.svs"), (4096, 6144, 512, 512)
    region = (reference := openslide.OpenSlide(path)).read_region(box[:2], 0, box[2:]).convert("RGB")
    intent = ImageCms.getDefaultIntent(reference.color_profile)
    expected = ImageCms.profileToProfile(region, reference.color_profile, ImageCms.createProfile("sRGB"), intent)
    with open_slide([path], icc=True) as slide:
        [pixels] = slide.read(slide.planes[0], np.array([box]))
    assert psnr(pixels, np.asarray(expected)) > 45 > psnr(pixels, np.asarray(region))
