import io

import cv2
import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from imaging_io.dataset.encodings import decode_image, encode_image, planar
from imaging_io.errors import UsageError

VIEWS = {
    "plain": lambda image: image,
    "cropped": lambda image: image[2:-1, 1:-3],
    "flipped": lambda image: image[::-1, ::-1],
    "stepped": lambda image: image[:, ::2],
    "transposed": lambda image: image.swapaxes(0, 1),
    "one channel": lambda image: image[..., 1:2],
    "new axis": lambda image: image[..., 0].copy()[..., None],
    "one row": lambda image: image[:1],
    "broadcast": lambda image: np.broadcast_to(image[..., :1], image.shape),
}


def noise(shape, dtype="uint8"):
    return (np.random.default_rng(0).random(shape) * (255 if dtype == "uint8" else 30000)).astype(dtype)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("encoding", ["jpeg", "png", "raw", "vector"])
def test_a_view_encodes_like_its_copy(encoding, view):
    image = VIEWS[view](noise((17, 20, 3)))
    assert bytes(encode_image(image, encoding)) == bytes(encode_image(image.copy(), encoding))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_is_lossless_in_another_decoder(dtype, channels):
    image = noise((9, 13, channels), dtype)
    data = encode_image(image, "png")
    theirs = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED).reshape(9, 13, -1)
    np.testing.assert_array_equal(theirs[..., {1: [0], 2: [0, 3], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]], image)
    np.testing.assert_array_equal(decode_image(data, "png", "hwc", dtype, image.shape), image, strict=True)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_quality_95_without_subsampling(channels):
    image = noise((16, 24, channels))
    data, reference = encode_image(image, "jpeg"), io.BytesIO()
    Image.fromarray(image.squeeze()).save(reference, "jpeg", quality=95, subsampling=0)
    ours, theirs = Image.open(io.BytesIO(data)), Image.open(reference)
    assert ours.quantization == theirs.quantization
    assert JpegImagePlugin.get_sampling(ours) == JpegImagePlugin.get_sampling(theirs)
    np.testing.assert_array_equal(decode_image(data, "jpeg", "hwc", "uint8", image.shape).squeeze(), np.array(theirs))


@pytest.mark.parametrize("dtype", ["uint8", "int16", ">i2", "float16", "float32"])
@pytest.mark.parametrize("shape", [(4, 5, 3), (2, 4, 5, 3)])
@pytest.mark.parametrize(("encoding", "layout"), [("raw", "hwc"), ("raw", "chw"), ("vector", "hwc"), ("vector", "chw")])
def test_arrays_are_little_endian_in_the_layouts_order(dtype, shape, encoding, layout):
    image = noise(shape, dtype)
    data = encode_image(image, encoding, layout)
    expected = np.stack([image[..., c] for c in range(3)]) if layout == "chw" else image
    assert bytes(data) == expected.astype("<f4" if encoding == "vector" else image.dtype.newbyteorder("<")).tobytes()
    np.testing.assert_array_equal(decode_image(data, encoding, layout, dtype, shape), image, strict=True)


def test_raw_does_not_copy():
    image = noise((4, 5, 3), "float32")
    assert np.shares_memory(np.frombuffer(encode_image(image, "raw"), np.uint8), image)


@pytest.mark.parametrize(
    ("encoding", "shape", "dtype", "cause"),
    [
        ("jpeg", (4, 4, 3), "float32", "float32"),
        ("png", (4, 4, 1), "int16", "int16"),
        ("jpeg", (4, 4, 2), "uint8", "2 channels"),
        ("png", (4, 4, 5), "uint8", "5 channels"),
        ("png", (2, 4, 4, 1), "uint8", "volume"),
        ("vector", (4, 4, 1), "int64", "exactly"),
        ("raw", (4, 4), "uint8", "shape"),
        ("raw", (4, 0, 1), "uint8", "shape"),
    ],
)
def test_refuses_what_the_encoding_cannot_hold(encoding, shape, dtype, cause):
    with pytest.raises(UsageError, match=cause):
        encode_image(np.zeros(shape, dtype), encoding)


@pytest.mark.parametrize("view", ["plain", "cropped", "one row"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", ">i2", "float16", "uint32", "float32", "int64"])
@pytest.mark.parametrize("shape", [(7, 9, 2), (7, 9, 3), (7, 9, 5), (6, 7, 9, 4)])
def test_planar_keeps_every_bit(view, dtype, shape):
    bits = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    image = VIEWS[view](np.frombuffer(bits, dtype).reshape(shape))
    planes, expected = planar(image), np.moveaxis(image, -1, 0)
    assert (planes.shape, planes.dtype, planes.flags.c_contiguous) == (expected.shape, expected.dtype, True)
    assert planes.tobytes() == expected.tobytes()
