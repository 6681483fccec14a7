"""Tile decoders. Each raises on a cut or corrupt stream, rather than return part of an image."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import cv2
import numpy as np
import simplejpeg

from imaging_io.compiled.jpeg.decoding import decode_baseline
from imaging_io.slides.planes import Size

# From a tile's bytes and a reduction of 1, 2, 4 or 8 to uint8 or uint16 pixels with 1, 3 or 4 (RGBA) channels.
# The last argument, `rough`, allows a faster reduction that may lie further from the mean of the full pixels.
Decoder = Callable[[bytes, int, bool], np.ndarray]
P = ParamSpec("P")

_START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
# Adobe's APP14 marker with transform 0, which tells libjpeg that the components are R, G and B.
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
# libjpeg shrinks chroma that is subsampled along one axis as much as luma, which smears the colours. Such a tile is
# decoded this many times larger, and then averaged.
_LOPSIDED_CHROMA = {"422": 2, "440": 2, "411": 4, "441": 4}
_CHROMA = np.array([[0, 1.402], [-0.344136, -0.714136], [1.772, 0]])
_YCBCR_TO_RGB = np.column_stack([np.ones(3), _CHROMA, -128 * _CHROMA.sum(axis=1)])


class _Portable(functools.partial):
    """A decoder that pickles as the call which made it."""

    recipe: Callable[[], Decoder]

    def __reduce__(self) -> tuple[Callable[[], Decoder], tuple[()]]:
        return self.recipe, ()


def portable(make: Callable[P, Decoder]) -> Callable[P, Decoder]:
    """Lets the decoders that a function makes be sent to another worker."""

    @functools.wraps(make)
    def make_portable(*args: P.args, **named: P.kwargs) -> Decoder:
        decoder = _Portable(make(*args, **named))
        decoder.recipe = functools.partial(make_portable, *args, **named)
        return decoder

    return make_portable


def is_portable(decoder: Decoder) -> bool:
    return isinstance(decoder, _Portable)


def shrink(pixels: np.ndarray, factor: int) -> np.ndarray:
    """The mean of each whole square of factor x factor pixels."""
    if factor == 1:
        return pixels
    height, width = pixels.shape[0] // factor, pixels.shape[1] // factor
    whole = pixels[: height * factor, : width * factor]
    shape = (height, width, *pixels.shape[2:])
    if not whole.size:
        return whole.reshape(shape)
    return cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA).reshape(shape)


def to_8_bits(pixels: np.ndarray, bits: int) -> np.ndarray:
    """The upper 8 of the bits that are used. Whatever is brighter becomes white."""
    return pixels if pixels.dtype == np.uint8 else np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)


def ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return cv2.transform(pixels, _YCBCR_TO_RGB)


def check_size(width: int, height: int, tile: Size) -> None:
    # Before decoding, so that a corrupt header cannot claim gigabytes. A last strip may be padded to whole blocks.
    if width > tile[0] + 15 or height > tile[1] + 15:
        raise ValueError(f"A tile of {tile[0]} x {tile[1]} pixels claims to be {width} x {height}")


@portable
def jpeg_decoder(tile: Size, rgb: bool, tables: bytes | None = None) -> Decoder:
    """Decodes at reduced scale. `rgb` says that the container calls the components R, G and B.

    That counts only where the JPEG itself does not name its colour space. Converters such as Bio-Formats store
    YCbCr under an RGB tag, and give themselves away by a JFIF marker or by subsampling.
    """
    shared = tables[2:-2] if tables else b""
    as_stored = _START_OF_IMAGE + shared
    as_rgb = _START_OF_IMAGE + _RGB_MARKER + shared  # libjpeg lets a JFIF marker, or a later Adobe one, overrule this

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        if not data.startswith(_START_OF_IMAGE):
            raise ValueError("A tile is not a JPEG stream")
        body = memoryview(data)[2:]
        stream = (as_rgb if rgb else as_stored) + body
        height, width, _, subsampling = simplejpeg.decode_jpeg_header(stream)
        check_size(width, height, tile)
        if rgb and subsampling != "444":
            stream = as_stored + body
        try:
            return _decode_jpeg(stream, (width, height), subsampling, reduction)
        except ValueError:
            # Some encoders pad with zeros before the end marker, which libjpeg calls corrupt. Without them, a padded
            # tile decodes, and one whose data was zeroed still fails. One zero stays: it may follow an FF.
            coded = stream[: stream.rfind(END_OF_IMAGE)]
            if END_OF_IMAGE not in data or not coded.endswith(b"\0"):
                raise
            return _decode_jpeg(coded.rstrip(b"\0") + b"\0" + END_OF_IMAGE, (width, height), subsampling, reduction)

    return decode


def _decode_jpeg(stream: bytes, size: Size, subsampling: str, reduction: int) -> np.ndarray:
    # libjpeg picks its scale by the size wanted, which for a tiny image fits several.
    scale = max(1, reduction // _LOPSIDED_CHROMA.get(subsampling, 1)) if max(size) >= 8 else 1
    if (pixels := decode_baseline(stream, scale)) is None:
        pixels = simplejpeg.decode_jpeg(stream, min_width=-(-size[0] // scale), min_height=-(-size[1] // scale))
    return shrink(pixels, reduction // scale)


@portable
def raw_decoder(width: int, channels: int, dtype: str = "u1") -> Decoder:
    return lambda data, reduction, _: shrink(np.frombuffer(data, dtype).reshape(-1, width, channels), reduction)
