"""Files whose header says too little, or the wrong thing, still give their picture."""

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from pydicom import encaps

from imaging_io import storage
from imaging_io.annotations.masks import read_mask
from imaging_io.errors import SourceError
from imaging_io.slides import open_slide
from tests import slide_files as files
from tests.slide_files import dataset, dicom_level, picture, psnr, reduced, whole

PIXELS = picture(384, 256)
BLURRED = [cv2.GaussianBlur(PIXELS, None, sigma) for sigma in (3, 1.5)]
STACK = [BLURRED[0], PIXELS, BLURRED[1]]


def read(*paths, downsample=1):
    """The smallest stored level's view of the slide at this downsample."""
    with open_slide([str(path) for path in paths]) as slide:
        return whole(slide, [plane for plane in slide.planes if plane.downsample[0] == downsample][-1])


def save(path, level):
    level.save_as(path, enforce_file_format=True)
    return path


def deep(bits, pixels=PIXELS):
    return pixels.astype(np.uint16) << (bits - 8)


@pytest.mark.parametrize(("used", "stated"), [(14, 14), (10, 10), (12, 16), (11, None), (8, None), (16, 12)])
@pytest.mark.parametrize("channels", ["interleaved", "pages"])
def test_few_bits_in_sixteen(tmp_path, used, stated, channels):
    said = {"SignificantBits": stated} if stated else {}
    path = files.write_ome(tmp_path / "a.ome.tif", deep(used), channels=channels, **said)
    assert np.array_equal(read(path), PIXELS)
    assert np.abs(read(path, downsample=8).astype(int) - reduced(PIXELS, 8)).max() <= 1


def test_a_stated_depth_keeps_a_dim_picture_dim(tmp_path):
    dim = PIXELS // 3
    tifffile.imwrite(tmp_path / "a.tif", deep(12, dim), photometric="rgb", extratags=[(281, "H", 3, (4095,) * 3)])
    assert np.array_equal(read(tmp_path / "a.tif"), dim)
    assert np.array_equal(read(files.write_ome(tmp_path / "a.ome.tif", deep(12, dim), SignificantBits=12)), dim)


def test_twelve_bit_tiffs(tmp_path):
    tifffile.imwrite(tmp_path / "packed.tif", deep(12), photometric="rgb", bitspersample=12)
    tifffile.imwrite(tmp_path / "jpeg.tif", deep(12), photometric="rgb", bitspersample=12, compression="jpeg")
    assert np.array_equal(read(tmp_path / "packed.tif"), PIXELS)
    assert np.array_equal(read(tmp_path / "jpeg.tif"), tifffile.imread(tmp_path / "jpeg.tif") >> 4)


def test_fill_does_not_count_towards_the_depth(tmp_path):
    stored, expected = deep(12), PIXELS.copy()
    stored[:, :100], expected[:, :100] = 65535, 255
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb")
    assert np.array_equal(read(tmp_path / "a.tif"), expected)


def test_deep_channels_on_a_dark_ground_are_not_taken_for_rgb(tmp_path):
    glowing = np.where(PIXELS[..., 1:2] < 70, deep(12), 90).astype(np.uint16)
    with pytest.raises(SourceError, match="fluorescence"):
        read(files.write_ome(tmp_path / "a.ome.tif", glowing, channels="pages"))


@pytest.mark.parametrize("bits", [12, 16])
def test_few_bits_in_other_formats(tmp_path, bits):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep(bits)))
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(deep(bits), codecformat="jp2", reversible=True))
    tifffile.imwrite(tmp_path / "a.tif", deep(bits), photometric="rgb", compression="jpeg2000", bitspersample=bits)
    for codec in "raw", "jpegls":
        level = dicom_level(deep(bits), "2.25.1", codec=codec, BitsAllocated=16, BitsStored=bits, HighBit=bits - 1)
        save(tmp_path / f"{codec}.dcm", level)
    for name in "a.png", "a.jp2", "a.tif", "raw.dcm", "jpegls.dcm":
        assert np.array_equal(read(tmp_path / name), PIXELS), name


@pytest.mark.parametrize(
    "description",
    [
        b"Motic V1.0.0 384x256 [0,0 384x256] JPEG/RGB Q = 75|AppMag = 40|MPP = 0.260000",
        b"Aperio Image Library\n384x256|AppMag = 40|User = \x81\x8d\xff|MPP = 0.26",
        b"Aperio Image Library\n384x256|User = a\x00b|AppMag = 40|MPP = 0.26",
        b"\x81\x90 Scanner\n384x256|AppMag=40|MPP=0,26\x8f\x00\x9d",
    ],
)
def test_aperios_fields_are_read_whatever_surrounds_them(tmp_path, description):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        files.write_level(tiff, PIXELS, "deflate", description=description)
        files.write_level(tiff, reduced(PIXELS, 4), "deflate")
    with open_slide([str(tmp_path / "a.svs")]) as slide:
        assert (slide.mpp, slide.objective_power) == ((0.26, 0.26), 40)
        assert np.array_equal(whole(slide, slide.planes[4]), reduced(PIXELS, 4))


@pytest.mark.parametrize("spoilt", ["right", "bottom", "inside"])
def test_what_a_lost_svs_tile_spoils_is_drawn_from_a_finer_level(tmp_path, spoilt):
    pixels = picture(768, 768)
    half = reduced(pixels, 2)
    lost, wrong = {"right": (2, np.s_[:, 256:]), "bottom": (6, np.s_[256:]), "inside": (4, np.s_[128:256, 128:256])}[
        spoilt
    ]
    half[wrong] = half[wrong][::-1, ::-1]
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        files.write_level(tiff, pixels, "deflate", description="Aperio Image Library\n768x768|MPP = 0.25")
        files.write_level(tiff, half, "deflate", absent=[lost])
        files.write_level(tiff, reduced(half, 2), "deflate")
    for downsample in 2, 4, 8:
        assert psnr(read(tmp_path / "a.svs", downsample=downsample), reduced(pixels, downsample)) > 48


def test_a_sparse_svs_keeps_its_small_levels(tmp_path, monkeypatch):
    unscanned = [tile for tile in range(16 * 16) if tile % 16 >= 8]
    path = files.write_svs(
        tmp_path / "a.svs", picture(256, 256), codec="deflate", tile=16, absent={0: unscanned, 1: [3]}
    )
    fetched, read_ranges = [], storage.read_ranges
    with open_slide([path]) as slide:
        monkeypatch.setattr(storage, "read_ranges", lambda *given: fetched.extend(given[1]) or read_ranges(*given))
        slide.overview(4)
    assert len(fetched) == 15


@pytest.mark.parametrize(
    ("called", "components", "transform"),
    [
        ("YBR_ICT", "ycbcr", False),
        ("YBR_RCT", "ycbcr", False),
        ("YBR_FULL", "ycbcr", False),
        ("YBR_ICT", "rgb", False),
        ("YBR_RCT", "rgb", False),
        ("YBR_FULL", "rgb", True),
        ("YBR_FULL_422", "rgb", True),
        ("RGB", "rgb", True),
    ],
)
def test_a_jpeg_2000_stream_outranks_its_dicom_header(tmp_path, called, components, transform):
    stored = np.asarray(Image.fromarray(PIXELS).convert("YCbCr")) if components == "ycbcr" else PIXELS
    level = dicom_level(PIXELS[:128, :128], "2.25.1", codec="jpeg2000", PhotometricInterpretation=called)
    frame = imagecodecs.jpeg2k_encode(stored[:128, :128].copy(), level=50, codecformat="j2k", mct=transform)
    level.PixelData = encaps.encapsulate([bytes(frame)])
    assert psnr(read(save(tmp_path / "a.dcm", level)), PIXELS[:128, :128]) > 40


def test_a_jpeg_2000_stream_outranks_its_tiff_tag(tmp_path):
    tiles = (files.encode(tile, "jpeg2000") for tile in files.tiles_of(PIXELS, 128))
    layout = {"shape": PIXELS.shape, "dtype": "uint8", "tile": (128, 128)}
    tifffile.imwrite(tmp_path / "a.tif", tiles, **layout, **files.CODECS["jpeg2000_ycbcr"])
    assert psnr(read(tmp_path / "a.tif"), PIXELS) > 40
    assert psnr(open_slide([str(tmp_path / "a.tif")]).overview(2).pixels, reduced(PIXELS, 2)) > 25


@pytest.mark.parametrize("factors", [(1, 2, 4, 8, 16), (1, 3, 6), (1, 2.5)])
def test_padded_dicom_levels_go_by_their_spacing(tmp_path, factors):
    pixels, paths, expected = picture(384, 384), [], []
    for factor in factors:
        expected.append(level := cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA))
        padded = np.pad(level, ((0, -len(level) % 64), (0, -len(level) % 64), (0, 0)))
        stored = dicom_level(padded, "2.25.1", codec="raw", tile=64, mpp=0.243 * factor)
        paths.append(str(save(tmp_path / f"{factor}.dcm", stored)))
    with open_slide(paths[::-1]) as slide:
        planes = [plane for plane in slide.planes if plane.reduction == 1]
        assert [plane.downsample[0] for plane in planes] == pytest.approx(factors)
        assert all(np.array_equal(whole(slide, plane), level) for plane, level in zip(planes, expected, strict=True))


def test_a_spacing_that_was_copied_from_level_0_is_not_believed(tmp_path):
    levels = (dicom_level(reduced(PIXELS, factor), "2.25.1", codec="raw", mpp=0.5) for factor in (1, 2))
    slide = open_slide([str(save(tmp_path / f"{number}.dcm", level)) for number, level in enumerate(levels)])
    assert slide.planes[4].downsample == (2, 2)


def sparse_stack(planes, frames, tilt=0.0):
    """`frames` lists pairs of a plane and a tile. With `tilt`, the focus rises from tile to tile."""
    places = [tile for _, tile in frames]
    level = dicom_level(PIXELS, "2.25.1", codec="raw", places=places, TotalPixelMatrixFocalPlanes=len(planes))
    level.PixelData = np.array([files.tiles_of(planes[plane], 128)[tile] for plane, tile in frames]).tobytes()
    for group, (plane, tile) in zip(level.PerFrameFunctionalGroupsSequence, frames, strict=True):
        group.PlanePositionSlideSequence[0].ZOffsetInSlideCoordinateSystem = plane + tilt * tile
    return level


@pytest.mark.parametrize(("tilt", "missing"), [(0, None), (0.75, None), (0, (0, 2))])
def test_sparse_frames_come_from_one_focal_plane(tmp_path, tilt, missing):
    frames = [((step + tile) % 3, tile) for tile in range(6) for step in range(3)]
    level = sparse_stack(STACK, [frame for frame in frames if frame != missing], tilt)
    assert np.array_equal(read(save(tmp_path / "a.dcm", level)), PIXELS)


def test_one_plane_that_follows_the_tissue_is_whole(tmp_path):
    level = sparse_stack([PIXELS], [(0, tile) for tile in range(6)], tilt=0.5)
    assert np.array_equal(read(save(tmp_path / "a.dcm", level)), PIXELS)


def test_the_plane_in_focus_is_read_from_dicom(tmp_path):
    tall = dicom_level(np.vstack(STACK), "2.25.1", codec="raw", TotalPixelMatrixRows=256, TotalPixelMatrixFocalPlanes=3)
    assert np.array_equal(read(save(tmp_path / "full.dcm", tall)), PIXELS)
    paths = []
    for z, plane in enumerate(STACK):
        origin = [dataset(ZOffsetInSlideCoordinateSystem=z)]
        for factor in 1, 2:
            tags = {"mpp": factor / 2, "TotalPixelMatrixOriginSequence": origin}
            level = dicom_level(reduced(plane, factor), "2.25.1", codec="raw", **tags)
            paths.append(save(tmp_path / f"{z}-{factor}.dcm", level))
    for factor in 1, 2:
        assert np.array_equal(read(*paths, downsample=factor), reduced(PIXELS, factor))


def test_the_plane_in_focus_is_read_from_tiffs(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.stack(STACK), metadata={"axes": "ZYXS"}, tile=(128, 128))
    apart = np.stack(STACK).transpose(3, 0, 1, 2)
    tifffile.imwrite(tmp_path / "b.ome.tif", apart, metadata={"axes": "CZYX"}, photometric="minisblack")
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        for plane in STACK:
            for factor in 1, 2:
                files.write_level(tiff, reduced(plane, factor), "deflate", description="Aperio Image Library")
    for name in "a.ome.tif", "b.ome.tif", "a.svs":
        for factor in 1, 2:
            assert np.array_equal(read(tmp_path / name, downsample=factor), reduced(PIXELS, factor)), name
    assert psnr(read(files.write_scn(tmp_path / "a.scn", STACK, corner=(0, 0), size=(384, 256))), PIXELS) > 38


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_pictures_and_masks_are_turned_as_a_viewer_shows_them(tmp_path, orientation, extension):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS[:51, :75]).save(path := tmp_path / f"a.{extension}", exif=exif, dpi=(50800, 25400))
    shown = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(read(path), shown)
    assert np.array_equal(read(path, downsample=2), reduced(shown, 2))
    assert open_slide([str(path)]).mpp == pytest.approx((0.5, 1) if orientation < 5 else (1, 0.5))
    Image.fromarray(PIXELS[:51, :75, 1] > 100).save(mask := tmp_path / "mask.png", exif=exif)
    assert np.array_equal(read_mask(storage.stat(str(mask))), ImageOps.exif_transpose(Image.open(mask)))


def test_a_variant_that_openslide_lacks_is_not_called_a_bad_copy(tmp_path):
    with tifffile.TiffFile(path := files.write_philips(tmp_path / "a.tiff"), mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JPEGXR)
    with pytest.raises(openslide.OpenSlideError):
        openslide.OpenSlide(path)
    with pytest.raises(SourceError, match="Export the slide as OME-TIFF") as raised:
        read(path)
    assert raised.value.reason == "unsupported"
