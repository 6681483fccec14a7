"""Damage is noticed, kept to the tiles that have it, and never confused with a fault of the machine."""

import errno
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from imaging_io import storage
from imaging_io.errors import SourceError, StorageError
from imaging_io.slides import open_slide
from tests import slide_files as files
from tests.slide_files import CODECS, damage_tile, picture, psnr, reduced, whole, write_svs

PIXELS = picture(256, 192)
FUZZ_ROUNDS = int(os.environ.get("MICROTOME_FUZZ_ROUNDS", 12))


def tiles(path, side=128):
    with open_slide([str(path)]) as slide:
        corners = [(x, y) for y in range(0, 192, side) for x in range(0, 256, side)]
        return slide.read(slide.planes[0], np.array([(x, y, side, side) for x, y in corners]))


def damaged(path):
    return [number for number, tile in enumerate(tiles(path)) if tile is None]


def retag(path, **values):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in values.items():
            tiff.pages[0].tags[name].overwrite(value, dtype="I")


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("harm", ["blanked", "erased", "cut"])
def test_only_the_damaged_tile_is_lost(tmp_path, codec, harm):
    path = write_svs(tmp_path / "a.svs", PIXELS, codec=codec)
    offset, length = files.tile_range(path, 1)
    if harm == "cut":
        retag(path, TileByteCounts=[files.tile_range(path, n)[1] // (2 if n == 1 else 1) for n in range(4)])
    else:
        files.overwrite(path, offset + length // 4, (b"\xff" if harm == "erased" else b"\0") * (length // 2))
    assert damaged(path) == [1]


def test_padding_is_not_damage_but_a_blanked_end_is(tmp_path):
    streams = [files.encode(tile, "rgb") for tile in files.tiles_of(PIXELS, 128)]
    streams[0] = streams[0][:-2] + bytes(100) + streams[0][-2:]
    streams[1] = streams[1][:-2002] + bytes(2000) + streams[1][-2:]
    streams[2] += bytes(100)
    layout = {"shape": PIXELS.shape, "dtype": "uint8", "tile": (128, 128)}
    tifffile.imwrite(tmp_path / "a.tif", iter(streams), **layout, **CODECS["rgb"])
    assert damaged(tmp_path / "a.tif") == [1]
    assert psnr(tiles(tmp_path / "a.tif")[0], PIXELS[:128, :128]) > 40


def test_openslide_reads_on_after_a_damaged_tile(tmp_path):
    path = files.write_philips(tmp_path / "a.tiff")
    damage_tile(path, 1)
    assert damaged(path) == [1]


@pytest.mark.parametrize("write", [write_svs, files.write_philips])
def test_a_damaged_small_level_is_mended_from_a_finer_one(tmp_path, write):
    pixels = picture(768, 512)
    damage_tile(path := write(tmp_path / "a.tiff", pixels), 0, level=1)
    with open_slide([path]) as slide:
        assert whole(slide, slide.planes[4]) is None
        overview = slide.overview(4)
    assert overview.damaged is None
    assert psnr(overview.pixels, reduced(pixels, 4)) > 33


def test_an_overview_marks_what_no_level_can_show(tmp_path):
    path = write_svs(tmp_path / "a.svs")
    damage_tile(path, 0, level=1)
    damage_tile(path, 1)
    overview = open_slide([path]).overview(4)
    assert overview.damaged[:32, 32:64].all()
    assert overview.damaged.sum() == 32 * 32


@pytest.mark.parametrize("extension", ["png", "jpg"])
def test_a_cut_image_fails(tmp_path, extension):
    Image.fromarray(PIXELS).save(path := tmp_path / f"a.{extension}")
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(SourceError, match="No part of the image can be decoded"):
        open_slide([str(path)]).overview(1)


def test_gigantic_claims_are_refused(tmp_path):
    retag(write_svs(tmp_path / "wide.svs", PIXELS), ImageWidth=2**31, ImageLength=2**31)
    retag(write_svs(tmp_path / "tile.svs", PIXELS), TileWidth=2**15, TileLength=2**15)
    Image.fromarray(PIXELS).save(png := tmp_path / "a.png")
    header = b"IHDR" + struct.pack(">II", 50000, 50000) + png.read_bytes()[24:29]
    files.overwrite(png, 12, header + struct.pack(">I", zlib.crc32(header)))
    retag(files.write_philips(tmp_path / "a.tiff"), TileWidth=2**15, TileLength=2**15)
    for name in "a.tiff", "wide.svs", "tile.svs", "a.png":
        with pytest.raises(SourceError) as raised:
            open_slide([str(tmp_path / name)])
        assert raised.value.reason == "too_large"


def test_a_header_that_lists_too_few_tiles_is_refused(tmp_path):
    retag(svs := write_svs(tmp_path / "a.svs", PIXELS), ImageWidth=200_000, ImageLength=200_000)
    with pytest.raises(SourceError, match="locates 4 of its"):
        open_slide([svs])
    claim = {"TotalPixelMatrixColumns": 200_000, "TotalPixelMatrixRows": 200_000}
    with pytest.raises(SourceError, match="lacks frames"):
        open_slide(files.write_dicom_slide(tmp_path, PIXELS, levels=(1,), **claim))


@pytest.mark.parametrize(("content", "words"), [(b"", "is empty"), (b"<html>", "does not start"), (None, "no longer")])
def test_what_is_no_slide_says_why(tmp_path, content, words):
    if content is not None:
        (tmp_path / "a.svs").write_bytes(content)
    with pytest.raises(SourceError, match=words):
        open_slide([str(tmp_path / "a.svs")])


@pytest.mark.parametrize("fault", [OSError(errno.EIO, "Input/output error"), StorageError("timed out")])
def test_a_failing_disk_is_not_a_bad_slide(tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    slide, unread = open_slide([write_svs(tmp_path / "a.svs", PIXELS)]), write_svs(tmp_path / "b.svs", PIXELS)
    monkeypatch.setattr(storage, "read_ranges", fail)
    for act in (lambda: whole(slide), lambda: slide.overview(4), lambda: open_slide([unread])):
        with pytest.raises(type(fault)):
            act()


def _tiff(**options):
    return lambda path: tifffile.imwrite(path, PIXELS, **options)


def _dicom(**options):
    return lambda path: files.dicom_level(PIXELS, "2.25.1", **options).save_as(path, enforce_file_format=True)


WRITERS = {
    "rgb.svs": lambda path: write_svs(path, PIXELS),
    "j2k.svs": lambda path: write_svs(path, PIXELS, codec="jpeg2000"),
    "pages.ome.tif": lambda path: files.write_ome(path, PIXELS, channels="pages"),
    "raw.tif": _tiff(),
    "lzw.tif": _tiff(compression="lzw", rowsperstrip=50),
    "webp.tif": _tiff(compression="webp", tile=(64, 64)),
    "philips.tiff": lambda path: files.write_philips(path, PIXELS),
    "deep.ome.tif": lambda path: files.write_ome(path, PIXELS.astype(np.uint16) << 4),
    "versa.scn": lambda path: files.write_scn(path, PIXELS, corner=(0, 0), size=(512, 256), macro_inset=8),
    "iscan.bif": lambda path: files.write_bif(path, picture(256, 256), direction="RIGHT", overlaps={1: 7}),
    "dp200.bif": lambda path: files.write_bif(path, picture(256, 256), direction="LEFT", overlaps={1: 8}),
    "basic.dcm": _dicom(),
    "none.dcm": _dicom(table="none", fragments=2),
    "sparse.dcm": _dicom(codec="jpegls", places=[3, 0, 1]),
    "raw.dcm": _dicom(codec="raw"),
    "a.png": lambda path: Image.fromarray(PIXELS).save(path),
    "a.jpg": lambda path: Image.fromarray(PIXELS).save(path),
}


def survivors(path, data):
    """The tiles that a spoilt copy still gives. Anything but a SourceError fails the test."""
    Path(path).write_bytes(data)
    try:
        with open_slide([str(path)]) as slide:
            slide.overview(max(slide.size) / 64)
        return {number: tile for number, tile in enumerate(tiles(path)) if tile is not None}
    except SourceError:
        return {}
    finally:
        os.remove(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_seeded_cuts_and_corruption(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data, clean, rng = (tmp_path / name).read_bytes(), tiles(tmp_path / name), np.random.default_rng(0)
    for attempt in range(FUZZ_ROUNDS):
        length = int(len(data) ** rng.random() if attempt % 3 == 0 else rng.integers(len(data)))
        for number, tile in survivors(tmp_path / f"cut-{attempt}-{name}", data[:length]).items():
            assert np.array_equal(tile, clean[number]), length
        spoilt = np.frombuffer(data, np.uint8).copy()
        spoilt[rng.integers(rng.choice([300, 1500, len(data)]), size=3)] = rng.integers(256, size=3)
        for tile in survivors(tmp_path / f"spoilt-{attempt}-{name}", spoilt.tobytes()).values():
            assert (tile.shape, tile.dtype) == ((128, 128, 3), np.uint8)
