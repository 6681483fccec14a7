"""Arrays to the bytes that a record stores, and back.

An image, like any array on its grid, has the shape ([depth,] height, width, channels).
"""

import functools
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import DTypeLike

from imaging_io.compiled.jpeg.encoding import encode_like
from imaging_io.dataset.manifest import Feature, Role
from imaging_io.dataset.png import encode_png
from imaging_io.errors import UsageError

Encoded = bytes | memoryview

AXES = ("depth", "height", "width", "channels")
JPEG_QUALITY = 95
PICTURE_ENCODINGS = ("jpeg", "png")
_PICTURE_DTYPES = {"jpeg": ("uint8",), "png": ("uint8", "uint16")}
_PICTURE_CHANNELS = {"jpeg": (1, 3), "png": (1, 2, 3, 4)}
_OPENCV_TYPES = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.float64}  # by item size: splitting only moves bytes


class EncodedArray(NamedTuple):
    data: Encoded
    feature: Feature  # with the shape of this very array


def encode_array(
    values: np.ndarray, role: Role, encoding: str, layout: str = "hwc", classes: tuple[str, ...] | None = None
) -> EncodedArray:
    data = _flat_bytes(values.astype("<f4", copy=False)) if role == "vector" else encode_image(values, encoding, layout)
    return EncodedArray(data, _describe(values.dtype, values.shape, role, encoding, layout, classes))


@functools.lru_cache(maxsize=256)  # most records are alike
def _describe(
    dtype: np.dtype, shape: tuple[int, ...], role: Role, encoding: str, layout: str, classes: tuple[str, ...] | None
) -> Feature:
    if role == "vector":
        return Feature("float32", shape, encoding, role=role)
    return Feature(dtype.name, shape, encoding, layout, classes, role=role)


def decode_array(array: EncodedArray) -> np.ndarray:
    """With channels last, whatever the layout. A raw array is a view of the bytes."""
    data, feature = array
    return decode_image(data, feature.encoding, feature.layout, feature.type, feature.shape)


def check_encoding(encoding: str, dtype: DTypeLike, shape: tuple[int | None, ...]) -> None:
    """Raises UsageError where the encoding cannot hold such an image. None stands for a length that varies."""
    dtype = np.dtype(dtype)
    if len(shape) not in (3, 4) or 0 in shape or dtype.kind not in "iuf":
        raise UsageError(
            f"An image must be numbers of shape ([depth,] height, width, channels), not {dtype} of shape {shape}."
        )
    if encoding == "vector" and dtype.kind != "f" and dtype.itemsize > 4:
        raise UsageError(f"--encoding=vector cannot hold {dtype} pixels exactly. Use --encoding=raw.")
    if encoding not in PICTURE_ENCODINGS:
        return
    if len(shape) == 4:
        raise UsageError(f"--encoding={encoding} cannot hold a volume. Use --encoding=raw.")
    if dtype.type.__name__ not in _PICTURE_DTYPES[encoding]:
        raise UsageError(
            f"--encoding={encoding} cannot hold {dtype} pixels. Use --encoding=raw, or make the pixels uint8."
        )
    if shape[-1] not in (None, *_PICTURE_CHANNELS[encoding]):
        raise UsageError(f"--encoding={encoding} cannot hold {shape[-1]} channels. Use --encoding=raw.")


def stored_dtype(dtype: DTypeLike, encoding: str | None) -> np.dtype:
    """The type of the numbers in a raw or vector image. A vector is floats, which every table engine reads."""
    return (np.promote_types(dtype, np.float32) if encoding == "vector" else np.dtype(dtype)).newbyteorder("<")


def stored_shape(shape: tuple[Any, ...], layout: str | None) -> tuple[Any, ...]:
    """The shape of an image with its axes in the layout's order."""
    return (shape[-1], *shape[:-1]) if layout == "chw" else shape


def encode_image(image: np.ndarray, encoding: str, layout: str = "hwc") -> Encoded:
    """The stored form of an image, which may be any view. Raw bytes share the image's memory where they can."""
    check_encoding(encoding, image.dtype, image.shape)
    if encoding == "jpeg":
        pixels = _interleaved(image, image.dtype).ravel().reshape(image.shape)  # the codec refuses odd strides
        return encode_like(_libjpeg_encode, pixels) or _libjpeg_encode(pixels)
    if encoding == "png":
        return encode_png(image)
    dtype = stored_dtype(image.dtype, encoding)
    array = planar(image).astype(dtype, copy=False) if layout == "chw" else _interleaved(image, dtype)
    return _flat_bytes(array)


def _libjpeg_encode(pixels: np.ndarray) -> bytes:
    # Not simplejpeg: at this quality it always uses the fast, less accurate DCT, which loses 0.5 dB.
    return imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, subsampling="444", optimize=False)


def _flat_bytes(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def decode_image(
    data: Encoded, encoding: str | None, layout: str | None, dtype: DTypeLike, shape: tuple[Any, ...]
) -> np.ndarray:
    """The inverse of `encode_image`, in any layout. A raw image is a view of `data`."""
    if encoding == "jpeg":
        return simplejpeg.decode_jpeg(data, "GRAY" if shape[-1] == 1 else "RGB").reshape(shape)
    if encoding == "png":
        return imagecodecs.png_decode(data).reshape(shape)
    return decode_raw(data, encoding, layout, dtype, shape)[0]


def decode_raw(
    data: Encoded, encoding: str | None, layout: str | None, dtype: DTypeLike, shape: tuple[Any, ...]
) -> np.ndarray:
    """Raw or vector arrays of one shape, which lie end to end, as one array with an item for each."""
    arrays = np.frombuffer(data, stored_dtype(dtype, encoding)).reshape(-1, *stored_shape(shape, layout))
    return (np.moveaxis(arrays, 1, -1) if layout == "chw" else arrays).astype(dtype, copy=False)


def planar(image: np.ndarray) -> np.ndarray:
    """Contiguous, with channels first. It shares the image's memory where that lies so already."""
    if image.ndim == 1:  # a vector has no channels
        return image
    if not (2 <= image.shape[-1] <= 4 and image.flags.c_contiguous and image.itemsize in _OPENCV_TYPES):
        return np.ascontiguousarray(image.transpose(-1, *range(image.ndim - 1)))
    import cv2  # several times quicker at this than NumPy or PyTorch

    *sides, width, channels = image.shape
    pixels = image.reshape(-1, width, channels).view(_OPENCV_TYPES[image.itemsize])
    planes = np.empty((channels, len(pixels), width), pixels.dtype)
    cv2.split(pixels, list(planes))
    return planes.view(image.dtype).reshape(channels, *sides, width)


def _interleaved(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if image.strides[-1] == image.itemsize or image.shape[-1] == 1:
        return np.ascontiguousarray(image, dtype)
    # NumPy would copy broadcast or planar channels a pixel at a time, which is several times slower.
    result = np.empty(image.shape, dtype)
    for channel in range(image.shape[-1]):
        result[..., channel] = image[..., channel]
    return result
