"""The compiled JPEG codecs give libjpeg's very results, or leave the work to it."""

import io
import itertools
import random
import struct
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pydicom
import pytest
import simplejpeg
import tifffile
from PIL import Image
from pydicom.encaps import generate_frames

from imaging_io.compiled.jpeg import decoding, encoding
from imaging_io.compiled.jpeg.decoding import decode_baseline, decode_lossless
from imaging_io.compiled.jpeg.layout import ENCODER_SLACK
from imaging_io.dataset.encodings import _libjpeg_encode, encode_image
from tests.fences import fenced

KINDS = {"rgb": {"keep_rgb": True, "subsampling": 0}, "444": {"subsampling": 0}, "420": {"subsampling": 2}}
TAKEN = [("rgb", 1), ("rgb", 2), ("444", 1), ("444", 2), ("420", 2)]


def picture(height, width):
    """Noise that grows from nothing to full contrast, so that blocks range from empty to full."""
    noise = np.random.default_rng(height * width).normal(0, np.linspace(0, 12, width)[:, None] ** 2, (height, width, 3))
    return np.clip(noise + np.linspace((0, 128, 255), (255, 30, 0), height)[:, None], 0, 255).astype(np.uint8)


def saved(pixels, **how):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", **how)
    return stream.getvalue()


def by_libjpeg(stream, reduction):
    height, width, *_ = simplejpeg.decode_jpeg_header(stream)
    return simplejpeg.decode_jpeg(stream, min_height=-(-height // reduction), min_width=-(-width // reduction))


def lossless(values, precision=16, **how):
    return imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=precision, **{"predictor": 1} | how)


def scan(rows, columns, precision):
    shape, rng = (rows, columns), np.random.default_rng(precision)
    return (rng.integers(0, 1 << precision, shape) >> rng.integers(0, precision + 4, (rows, 1))).astype(np.uint16)


@pytest.mark.parametrize(("kind", "reduction"), TAKEN)
@pytest.mark.parametrize("size", [(240, 240), (17, 531), (131, 9), (16, 257)])
@pytest.mark.parametrize(
    "how",
    [
        {"quality": 5},
        {"quality": 100},
        {"quality": 70, "optimize": True},
        {"quality": 90, "restart_marker_blocks": 3},
        {"quality": 80, "restart_marker_rows": 1, "comment": "a remark"},
    ],
    ids=str,
)
def test_a_tile_has_the_values_of_libjpeg(kind, reduction, size, how):
    stream = saved(picture(*size), **KINDS[kind], **how)
    assert np.array_equal(decode_baseline(stream, reduction), by_libjpeg(stream, reduction))


@pytest.mark.parametrize(
    ("how", "reduction"),
    [({"subsampling": 2}, 1), ({"subsampling": 1}, 2), ({"subsampling": 0}, 4), ({"progressive": True}, 2)],
)
def test_other_kinds_of_tile_are_left_to_the_library(how, reduction):
    assert decode_baseline(saved(picture(32, 32), **how), reduction) is None


@pytest.mark.parametrize("precision", [9, 12, 13, 16])
@pytest.mark.parametrize("size", [(64, 200), (1, 1), (1, 7), (7, 1), (33, 33)])
def test_a_lossless_scan_is_restored(precision, size):
    values = scan(*size, precision)
    assert np.array_equal(decode_lossless(lossless(values, precision)), values)


def test_the_longest_symbols_may_follow_one_another():
    sizes = [15, 14, 16, *range(14)]  # all with codes of 16 bits, which no encoder would choose
    differences = [32767, -32767, 16383, 32768, -16384, 0, -8192, 32768, 21845, -21846] * 7
    bits = ""
    for difference in differences:
        size = abs(difference).bit_length()
        value = f"{(difference - (difference < 0)) % (1 << size):0{size}b}"
        bits += f"{sizes.index(size):016b}" + (value if 0 < size < 16 else "")
    bits += "1" * (-len(bits) % 8)
    stream = b"".join(
        [
            b"\xff\xd8\xff\xc3" + struct.pack(">HB2H4B", 11, 16, 1, len(differences), 1, 1, 0x11, 0),
            b"\xff\xc4" + struct.pack(">H", 36) + bytes([0] * 16 + [17, *sizes]),
            b"\xff\xda" + struct.pack(">H6B", 8, 1, 1, 0, 1, 0, 0),
            int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0") + b"\xff\xd9",
        ]
    )
    expected = (32768 + np.cumsum([differences], axis=1)) % 65536
    assert np.array_equal(imagecodecs.jpeg8_decode(stream), expected)
    assert np.array_equal(decode_lossless(stream), expected)


@pytest.mark.parametrize("end", [b"\xff\xff\xd9", b"\xff\x00\xff\xd9", b"\xff\xd9\x00"])
def test_padding_does_not_cost_a_scan_the_fast_decoder(end):
    values = scan(9, 20, 12)
    assert np.array_equal(decode_lossless(lossless(values)[:-2] + end), values)


@pytest.mark.parametrize("how", [{"predictor": 6}, {"precision": 8}])
def test_other_kinds_of_scan_are_left_to_the_library(how):
    values = scan(9, 20, 8).astype(np.uint8 if "precision" in how else np.uint16)
    assert decode_lossless(lossless(values, **how)) is None


@pytest.mark.parametrize("segment", [b"\xff\xdb\0\3\0", b"\xff\xdd\0\2", b"\xff\xdd\0\5\0\0\0"])
def test_a_scan_whose_header_the_library_refuses_is_not_taken(segment):
    stream = b"\xff\xd8" + segment + lossless(scan(9, 20, 12))[2:]
    with pytest.raises(imagecodecs.Jpeg8Error):
        imagecodecs.jpeg8_decode(stream)
    assert decode_lossless(stream) is None


def damaged(stream, count):
    """Cut, blanked, or with a byte changed, lost or added, in the header as often as in the data."""
    rng, data = random.Random(len(stream)), stream.index(b"\xff\xda")
    for _ in range(count):
        at = rng.randrange(data + 14) if rng.random() < 0.5 else rng.randrange(data, len(stream))
        yield stream[:at] + rng.choice(
            [
                bytes([stream[at] ^ 1 << rng.randrange(8)]) + stream[at + 1 :],
                rng.randbytes(1) + stream[at + rng.randrange(3) :],
                bytes([rng.choice([0, 255])]) * 40 + stream[at + 40 :],
                rng.choice([b"", b"\xff", b"\xff\xd9"]),
            ]
        )


@pytest.mark.parametrize(("kind", "reduction"), [*TAKEN, ("lossless", 1)])
def test_a_damaged_stream_is_left_to_the_library_or_gives_its_values(kind, reduction, monkeypatch, count=1500):
    monkeypatch.setattr(decoding, "np", SimpleNamespace(**vars(np) | {"empty": fenced}))
    if kind == "lossless":
        stream, ours, theirs = lossless(scan(9, 30, 16)), decode_lossless, imagecodecs.jpeg8_decode
    else:
        stream = saved(picture(19, 37), **KINDS[kind], restart_marker_blocks=4 * (reduction - 1))
        ours, theirs = (lambda data, f=f: f(data, reduction) for f in (decode_baseline, by_libjpeg))
    taken = [(data, values) for data in damaged(stream, count) if (values := ours(data)) is not None]
    assert count / 50 < len(taken) < count / 2  # JPEG has no checksum, so some damage cannot be seen
    for data, values in taken:
        assert np.array_equal(values, theirs(data))


def extremes(height, width):
    """Every pattern of the DCT at full contrast, in every saturated colour."""
    rng, waves = np.random.default_rng(0), np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8)
    down, across = (waves[rng.integers(0, 8, (height // 8, width // 8))] for _ in range(2))
    patterns = np.einsum("rcy,rcx,rcn->rycxn", down, across, rng.choice([-1, 1], (height // 8, width // 8, 3)))
    return np.ascontiguousarray(255 * (patterns > 0), np.uint8).reshape(height, width, 3)


def faint_ripples(height, width):
    """Only the last coefficient is left, after a long run of zeros."""
    wave = np.cos((np.arange(max(height, width)) + 0.5) * 7 * np.pi / 8)
    return np.repeat(128 + 20 * np.outer(wave[:height], wave[:width])[..., None], 3, 2).round().astype(np.uint8)


@pytest.mark.parametrize("size", [(256, 256), (224, 224), (8, 16), (40, 400)])
@pytest.mark.parametrize("make", [picture, extremes, faint_ripples])
def test_a_sample_is_encoded_to_the_bytes_of_libjpeg(make, size, monkeypatch):
    monkeypatch.setattr(encoding, "np", SimpleNamespace(**vars(np) | {"empty": fenced}))
    pixels = fenced((*size, 3), np.uint8)
    pixels[:] = make(*size)
    assert encoding.encode_like(_libjpeg_encode, pixels) == _libjpeg_encode(pixels)


def test_the_encoder_gives_up_when_its_room_is_used():
    pixels = extremes(256, 256)
    _, *tables = encoding._tables(_libjpeg_encode, pixels.shape)
    assert encoding.encoder.call("encode", pixels, 256, 256, *tables, fenced(ENCODER_SLACK + 9, np.uint8), 9) == 0


@pytest.mark.parametrize("shape", [(20, 32, 3), (32, 24, 3), (32, 32, 1)])
def test_other_shapes_are_encoded_by_the_library(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert encoding.encode_like(_libjpeg_encode, pixels) is None
    assert encode_image(pixels, "jpeg") == _libjpeg_encode(pixels)


def test_real_tiles_and_a_real_scan_are_taken_and_have_the_values_of_libjpeg(sample_data):
    with tifffile.TiffFile(sample_data / "slides/CMU-1-Small-Region.svs") as tiff:
        page = tiff.pages[0]
        tiles = [data for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts)]
    for tile, reduction in itertools.product(tiles, (1, 2)):
        stream = page.jpegtables[:-2] + tile[2:]
        assert np.array_equal(decode_baseline(stream, reduction), by_libjpeg(stream, reduction))
    [path] = sample_data.glob("dicom/syntax_cornerstone/*.4.70.dcm")
    stream = next(generate_frames(pydicom.dcmread(path).PixelData, number_of_frames=1))
    assert np.array_equal(decode_lossless(stream), imagecodecs.jpeg8_decode(stream))
