"""The compiled JPEG 2000 decoder against OpenJPEG, and on damaged tiles."""

import io

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks import aperio_jpeg2000
from imaging_io.compiled.jpeg2000 import plan
from imaging_io.slides import jpeg2000
from tests.fences import fenced
from tests.slide_files import picture, psnr, reduced

TISSUE = cv2.add(picture(384, 256) // 4 * 3, np.random.default_rng(0).integers(0, 40, (256, 384, 3), np.uint8))


def encoded(pixels, **options):
    usual = {"no_jp2": True, "mct": 1, "irreversible": True}
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG2000", **usual | options)
    return stream.getvalue()


def ours(data, halved=False):
    planned = jpeg2000._planned(data, False, halved)
    return planned and plan.DecodingPlan.decode(*planned)


@pytest.fixture
def every_plane(monkeypatch):
    """A mean then differs from that of the full pixels only by rounding."""
    monkeypatch.setattr(plan, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(jpeg2000, "plan_for", plan.plan_for.__wrapped__)


def assert_as_the_library(data):
    errors = np.abs(ours(data).astype(int) - imagecodecs.jpeg2k_decode(data))
    assert errors.max() <= 1
    assert (errors > 0).sum() <= 2 + errors.size / 100


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((256, 256), {"quality_layers": [14]}),
        ((240, 240), {"quality_layers": [300]}),  # most blocks and some packets are empty
        ((383, 131), {"codeblock_size": (32, 32), "quality_layers": [5]}),
        ((33, 255), {"codeblock_size": (32, 64), "progression": "RPCL"}),
        ((70, 67), {"num_resolutions": 2, "progression": "RLCP"}),
        *(((side, 21 - side), {"num_resolutions": 2}) for side in range(2, 20, 3)),
    ],
    ids=str,
)
def test_full_pixels_and_their_means_are_the_librarys(size, options, every_plane):
    data = encoded(TISSUE[: size[1], : size[0]], **options)
    assert_as_the_library(data)
    mean = reduced(imagecodecs.jpeg2k_decode(data)[: size[1] & ~1, : size[0] & ~1], 2)
    assert np.abs(ours(data, halved=True)[: size[1] // 2, : size[0] // 2].astype(int) - mean).max() <= 1


@pytest.mark.parametrize("top", [1, 256], ids=["black", "noise"])
def test_the_least_and_the_most_that_a_tile_can_hold(top):
    assert_as_the_library(encoded(np.random.default_rng(0).integers(0, top, (130, 130, 3), np.uint8)))


@pytest.mark.parametrize("encode", [aperio_jpeg2000.rgb, aperio_jpeg2000.ycbcr])
def test_rough_means_are_close_up_to_the_borders(encode):
    data = encode(picture(240, 240))
    mean, rough = reduced(imagecodecs.jpeg2k_decode(data), 2), ours(data, halved=True)
    assert psnr(rough, mean) > 42
    assert psnr(reduced(ours(data), 2), mean) > 48
    for border in np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]:
        assert psnr(rough[border], mean[border]) > 39


@pytest.mark.parametrize("size", [(64, 64), (100, 67), (250, 65)], ids=str)
def test_narrow_chroma_is_widened_as_the_library_does(size):
    data = aperio_jpeg2000.ycbcr(TISSUE[: size[1], : size[0]])
    assert np.abs(ours(data).astype(int) - imagecodecs.jpeg2k_decode(data)).max() <= 3


def test_rough_means_leave_out_the_faintest_planes():
    data = encoded(TISSUE // 8)
    assert 39 < psnr(ours(data, halved=True), reduced(ours(data), 2)) < 55


@pytest.mark.parametrize(
    "options",
    [
        {"irreversible": False},
        {"mct": 0},
        {"quality_layers": [20, 5]},
        {"precinct_size": (32, 32)},
        {"codeblock_size": (16, 64)},
        {"codeblock_size": (128, 32)},
        {"progression": "CPRL"},
        {"tile_size": (32, 32)},
        {"offset": (1, 1), "tile_size": (128, 128)},
        {"num_resolutions": 1},
        {"signed": True},
        {"no_jp2": False},
    ],
    ids=str,
)
def test_other_streams_are_left_to_the_library(options):
    assert ours(encoded(TISSUE[:64, :64], **options), halved=True) is None


def test_a_tile_whose_packets_do_not_fit_is_left_to_the_library():
    data = encoded(TISSUE[:64, :64])
    length_at = data.index(b"\xff\x90\x00\x0a") + 6
    for body in data[length_at + 4 : -3], data[length_at + 4 : -2] + b"\1":
        assert ours(data[:length_at] + (10 + len(body)).to_bytes(4) + body + data[-2:]) is None


@pytest.mark.parametrize("name", ["tcga-cr-7395-01a-01-ts1.svs", "luna_aperio_j2k33003.svs"])
def test_aperios_own_tiles(sample_data, name):
    with tifffile.TiffFile(sample_data / "slides" / name) as tiff:
        page = tiff.pages.first
        heaviest = np.argsort(page.databytecounts)[-9:]
        places = np.take(page.dataoffsets, heaviest), np.take(page.databytecounts, heaviest)
        tiles = [data for data, _ in tiff.filehandle.read_segments(*places)]
    means = [reduced(imagecodecs.jpeg2k_decode(data), 2) for data in tiles]
    assert min(psnr(reduced(ours(data), 2), mean) for data, mean in zip(tiles, means, strict=True)) > 48
    assert np.median([psnr(ours(data, halved=True), mean) for data, mean in zip(tiles, means, strict=True)]) > 39
    if page.compression == 33005:
        assert_as_the_library(tiles[0])


def damaged(data, random):
    """With a few bytes changed, most often in the headers, or with all changed from some point on."""
    changed, start = np.frombuffer(data, np.uint8).copy(), data.index(b"\xff\x93") + 2
    first, last = [(4, start), (start, min(start + 40, len(data) - 2)), (start, len(data) - 2)][random.integers(3)]
    places = random.integers(first, last, random.integers(1, 4))
    if first == start and random.random() < 0.3:
        places = np.arange(places[0], len(data) - 2)
    changed[places] = random.choice(
        [random.integers(0, 256, 8), [0, 1, 2, 0x7F, 0x80, 0x8F, 0xFE, 0xFF]][random.integers(2)], len(places)
    )
    return changed.tobytes()


def test_damage_that_a_full_decode_finds_is_found_when_halving():
    random, data, found = np.random.default_rng(0), aperio_jpeg2000.rgb(TISSUE[:64, :80]), 0
    for broken in (damaged(data, random) for _ in range(300)):
        try:
            imagecodecs.jpeg2k_decode(broken)
        except (imagecodecs.Jpeg2kError, NotImplementedError):
            found += 1
            with pytest.raises((ValueError, RuntimeError)):
                jpeg2000.jpeg2000_decoder((80, 64), ycbcr=False)(broken, 2, True)
    assert found > 50


def test_no_damage_leads_outside_the_buffers(monkeypatch):
    """A step outside them ends the process."""
    random, call, results = np.random.default_rng(0), plan.plain_decoder.call, []

    def fenced_copy(array):
        copy = fenced(array.shape, array.dtype, at_the_end=random.integers(2))
        copy[:] = array
        return copy

    def fenced_call(entry, *arguments):
        arrays = [np.frombuffer(bytearray(one), np.uint8) if isinstance(one, bytes) else one for one in arguments]
        copies = [fenced_copy(one) if isinstance(one, np.ndarray) else one for one in arrays]
        result = call(entry, *copies)
        for array, copy in zip(arrays, copies, strict=True):
            if isinstance(array, np.ndarray):
                array[:] = copy
        results.append((entry, result))
        return result

    monkeypatch.setattr(plan.plain_decoder, "call", fenced_call)
    tiles = encoded(TISSUE[:67, :133], codeblock_size=(32, 32)), aperio_jpeg2000.ycbcr(TISSUE[:64, :80])
    for number in range(400):
        ours(damaged(tiles[number % 2], random), halved=number % 4 > 1)
    assert min(results.count(("decode_bands", fits)) for fits in (0, 1)) > 40
