import random
import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from imaging_io.errors import SourceError
from tests.dicom_files import LOSSLESS, compress, noise, stored_values, write_dicom

each_syntax = pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
STREAMS = [syntax for syntax in LOSSLESS if syntax.is_compressed and syntax != uid.RLELossless]


def reason_of(path):
    with pytest.raises(SourceError) as caught:
        stored_values(path)
    return caught.value.status, caught.value.reason


@each_syntax
@pytest.mark.parametrize(("dtype", "low", "high"), [("i2", -32768, 32768), ("u2", 0, 65536), ("u1", 0, 256)])
def test_every_lossless_syntax_gives_the_stored_values(tmp_path, syntax, dtype, low, high):
    pixels = noise(1, (3, 34, 38), low // 2, high // 2, dtype)
    assert np.array_equal(stored_values(write_dicom(tmp_path / "one", pixels[0], syntax))[0], pixels[0])
    assert np.array_equal(stored_values(write_dicom(tmp_path / "three", pixels, syntax)), pixels)


@each_syntax
@pytest.mark.parametrize("junk", [0, 0b1010])
def test_the_sign_is_extended_from_bits_stored_whatever_lies_above(tmp_path, syntax, junk):
    values = noise(2, (32, 32), -2048, 2048)
    words = values.view(np.uint16) & 0x0FFF | junk << 12
    signed = write_dicom(tmp_path / "signed", words, syntax, BitsStored=12, PixelRepresentation=1)
    unsigned = write_dicom(tmp_path / "unsigned", words, syntax, BitsStored=12)
    assert np.array_equal(stored_values(signed)[0], values)
    assert np.array_equal(stored_values(unsigned)[0], words & 0x0FFF)


def test_a_stream_of_another_sign_or_precision_goes_by_the_header(tmp_path):
    values, small = noise(3, low=-2048, high=2048), noise(3, high=256)
    twelve_bits = values.view(np.uint16) & 0x0FFF
    cases = [
        (values, imagecodecs.jpeg2k_encode(twelve_bits, reversible=True, bitspersample=12), uid.JPEG2000Lossless),
        (twelve_bits, compress(values, uid.JPEG2000Lossless), uid.JPEG2000Lossless),
        (small, compress(small.astype(np.uint8), uid.JPEGLSLossless), uid.JPEGLSLossless),
    ]
    for expected, stream, syntax in cases:
        path = write_dicom(tmp_path / "a", expected, syntax, streams=[stream], BitsStored=12)
        assert np.array_equal(stored_values(path)[0], expected)


@pytest.mark.parametrize("bits", [12, 13, 15])
@pytest.mark.filterwarnings("ignore")
def test_a_stream_with_fewer_bits_than_the_header_has_its_own_sign_bit(tmp_path, bits):
    values = noise(3, (32, 32), -2000, 2000)
    words = values.view(np.uint16) & (2**bits - 1)
    for expected, encoded in ((values, words), (words, values)):
        stream = imagecodecs.jpeg2k_encode(encoded, codecformat="j2k", reversible=True, bitspersample=bits)
        path = write_dicom(tmp_path / "a", expected, uid.JPEG2000Lossless, streams=[stream])
        assert np.array_equal(stored_values(path)[0], expected)
        assert np.array_equal(pydicom.dcmread(path).pixel_array, expected)


def test_bits_stored_high_in_the_word(tmp_path):
    values = noise(4, low=-2048, high=2048)
    path = write_dicom(tmp_path / "a", values << 4 | 5, BitsStored=12, HighBit=15)
    assert np.array_equal(stored_values(path)[0], values)


@pytest.mark.parametrize(
    ("syntax", "dtype", "bits"), [(uid.JPEGBaseline8Bit, "u1", 8), (uid.JPEGExtended12Bit, "u2", 12)]
)
def test_lossy_jpeg(tmp_path, syntax, dtype, bits):
    pixels = noise(5, (21, 130), high=2**bits, dtype=dtype)
    decoded = stored_values(write_dicom(tmp_path / "a", pixels, syntax, BitsStored=bits))[0]
    assert np.abs(decoded.astype(int) - pixels).max() <= 2


@pytest.mark.parametrize("has_bot", [True, False])
@pytest.mark.parametrize("frames", [1, 3])
def test_frames_in_several_fragments(tmp_path, has_bot, frames):
    pixels = noise(6, (frames, 16, 16))
    packing = {"fragments_per_frame": 3, "has_bot": has_bot}
    assert np.array_equal(
        stored_values(write_dicom(tmp_path / "a", pixels, uid.JPEGLosslessSV1, packing=packing)), pixels
    )


@pytest.mark.parametrize("syntax", [*STREAMS, uid.JPEGExtended12Bit], ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_cut_stream_in_a_whole_file_fails(tmp_path, syntax, ending):
    pixels = noise(7, (64, 64), dtype=np.uint16)
    stream = compress(pixels, syntax)
    for share in (0.2, 0.5, 0.9, 0.995):
        path = write_dicom(tmp_path / "a", pixels, syntax, streams=[stream[: int(len(stream) * share)] + ending])
        assert reason_of(path) in {("failed", "truncated"), ("failed", "bad_pixels")}


def test_a_hole_in_a_lossless_stream_fails(tmp_path):
    pixels = noise(7, (128, 128))
    stream = compress(pixels, uid.JPEGLosslessSV1)
    for damaged in (stream[:5000] + stream[5400:], stream[:5000] + stream[4000:]):
        assert reason_of(write_dicom(tmp_path / "a", pixels, uid.JPEGLosslessSV1, streams=[damaged]))[0] == "failed"


def test_an_image_that_really_ends_in_mid_grey_is_not_taken_for_cut(tmp_path):
    pixels = np.full((16, 16), -32768, np.int16)
    assert np.array_equal(stored_values(write_dicom(tmp_path / "a", pixels, uid.JPEGLosslessSV1))[0], pixels)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, *STREAMS], ids=lambda s: s.keyword)
@pytest.mark.parametrize("rows", [8, 32])
def test_pixels_of_another_size_than_the_header_says_fail(tmp_path, syntax, rows):
    path = write_dicom(tmp_path / "a", noise(8), syntax)
    image = pydicom.dcmread(path)
    image.Rows = rows
    image.save_as(path)
    assert reason_of(path)[0] == "failed"


def test_a_stream_that_claims_a_gigantic_image_is_not_decoded(tmp_path):
    stream = bytearray(compress(noise(), uid.JPEG2000Lossless))
    struct.pack_into(">2L", stream, 8, 60000, 60000)
    with pytest.raises(SourceError, match="60000 x 60000"):
        stored_values(write_dicom(tmp_path / "a", noise(), uid.JPEG2000Lossless, streams=[bytes(stream)]))


def test_pylibjpeg_takes_over_where_the_first_decoder_refuses(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise imagecodecs.Jpeg2kError("refused")

    pixels = noise(9, low=-2000)
    path = write_dicom(tmp_path / "a", pixels, uid.JPEG2000Lossless)
    monkeypatch.setattr(imagecodecs, "jpeg2k_decode", refuse)
    assert np.array_equal(stored_values(path)[0], pixels)


@each_syntax
@pytest.mark.parametrize("shape", [(32, 32), (2, 32, 32)])
def test_a_file_cut_anywhere_fails_or_is_whole(tmp_path, syntax, shape):
    pixels = noise(10, shape)
    path = write_dicom(tmp_path / "a.dcm", pixels, syntax)
    data = path.read_bytes()
    for end in [*random.Random(0).sample(range(800), 40), *random.Random(1).sample(range(len(data)), 30)]:
        path.write_bytes(data[:end])
        try:
            assert np.array_equal(stored_values(path).reshape(shape), pixels)
        except SourceError as error:
            assert error.status == "failed", (end, error)


@each_syntax
@pytest.mark.filterwarnings("ignore")
def test_random_damage_only_ever_stops_that_file(tmp_path, syntax):
    path = write_dicom(tmp_path / "a.dcm", noise(11, (32, 32)), syntax)
    data, rng, stopped = path.read_bytes(), random.Random(2), 0
    for _ in range(100):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[rng.randrange(132, rng.choice([1100, len(data)]))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            assert stored_values(path).size == 32 * 32
        except SourceError as error:
            stopped += 1
            assert "secret" not in error.detail.lower()
    assert stopped


def test_real_syntaxes_agree(sample_data):
    folder = sample_data / "dicom" / "syntax_cornerstone"
    original = pydicom.dcmread(folder / "CTImage.dcm").pixel_array
    lossless = 0
    for path in folder.iterdir():
        header, values = pydicom.dcmread(path, stop_before_pixels=True), stored_values(path)[0]
        if header.file_meta.TransferSyntaxUID in LOSSLESS:
            assert np.array_equal(values, original), path
            lossless += 1
        else:
            assert np.abs(values * header.RescaleSlope + header.RescaleIntercept + 1024 - original).mean() < 20, path
    assert lossless == 10
