"""Tile decoders. Each raises on a cut or corrupt stream, rather than return part of an image."""

import functools
import io
import re
import struct
from collections.abc import Callable
from typing import ParamSpec

import cv2
import numpy as np
import simplejpeg

from imaging_io.slides.planes import Size

# From a tile's bytes and a reduction of 1, 2, 4 or 8 to uint8 or uint16 pixels with 1, 3 or 4 (RGBA) channels.
# The last argument, `rough`, allows a faster reduction that is good enough only for an overview.
Decoder = Callable[[bytes, int, bool], np.ndarray]
P = ParamSpec("P")

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_START_OF_CODESTREAM, _START_OF_TILE, _START_OF_DATA = b"\xff\x4f\xff\x51", b"\xff\x90\x00\x0a", b"\xff\x93"
_CODING_STYLE = b"\xff\x52"
# Any marker but SOP and EPH, unless it is in fact the packet counter that follows an SOP.
_STRAY_MARKER = re.compile(rb"\xff(?<!\x91\x00\x04\xff)(?<!\x91\x00\x04.\xff)[\x90\x93-\xff]", re.DOTALL)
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


def _check_size(width: int, height: int, tile: Size) -> None:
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
        _check_size(width, height, tile)
        if rgb and subsampling != "444":
            stream = as_stored + body
        try:
            return _decode_jpeg(stream, (width, height), subsampling, reduction)
        except ValueError:
            # Some encoders pad with zeros before the end marker, which libjpeg calls corrupt. Without them, a padded
            # tile decodes, and one whose data was zeroed still fails. One zero stays: it may follow an FF.
            coded = stream[: stream.rfind(_END_OF_IMAGE)]
            if _END_OF_IMAGE not in data or not coded.endswith(b"\0"):
                raise
            return _decode_jpeg(coded.rstrip(b"\0") + b"\0" + _END_OF_IMAGE, (width, height), subsampling, reduction)

    return decode


def _decode_jpeg(stream: bytes, size: Size, subsampling: str, reduction: int) -> np.ndarray:
    # libjpeg picks its scale by the size wanted, which for a tiny image fits several.
    scale = max(1, reduction // _LOPSIDED_CHROMA.get(subsampling, 1)) if max(size) >= 8 else 1
    pixels = simplejpeg.decode_jpeg(stream, min_width=-(-size[0] // scale), min_height=-(-size[1] // scale))
    return shrink(pixels, reduction // scale)


@portable
def jpeg2000_decoder(tile: Size, ycbcr: bool) -> Decoder:
    """`ycbcr` says that the container calls the components Y, Cb and Cr. A stream's own colour transform beats it.

    Only a rough reduction uses the stream's lower resolutions. They are aliased and lie half a pixel off, which
    leaves them about 30 dB from the mean of the full pixels.
    """
    import imagecodecs

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        start = data.index(_START_OF_CODESTREAM)
        right, bottom, left, top = struct.unpack_from(">4I", data, start + 8)  # the SIZ segment, T.800 A.5.1
        _check_size(right - left, bottom - top, tile)
        _check_codestream(data, start)
        pixels = _low_resolution(data, reduction) if rough and reduction > 1 else None
        if pixels is None:
            pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
        else:
            reduction = 1
        # The libraries convert by themselves when the chroma is subsampled, or a JP2 box names the colour space.
        if ycbcr and start == 0 and data[46:48] == b"\1\1" and not has_colour_transform(data):
            pixels = ycbcr_to_rgb(pixels)
        return shrink(pixels, reduction)

    return decode


def has_colour_transform(data: bytes) -> bool:
    """Whether a JPEG 2000 decoder will turn the components into RGB itself (the COD segment, T.800 A.6.1)."""
    at = data.find(_START_OF_CODESTREAM) + 2
    while at < len(data) and not data.startswith(_CODING_STYLE, at):
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return data[at + 8 : at + 9] == b"\1"


def _check_codestream(data: bytes, start: int) -> None:
    """JPEG 2000 has no checksum, and decodes almost anything. These are the signs of damage that it does show."""
    body = data.index(_START_OF_DATA, data.index(_START_OF_TILE, start) + 12)
    end = data.rindex(_END_OF_IMAGE)
    if len(data) - end > 32 or data.find(bytes(512), body, end) >= 0:
        raise ValueError("A JPEG 2000 tile is cut, or partly blanked")
    # Coded data never holds a marker (T.800 A.1), but for SOP and EPH. The header of a next tile part may.
    marker = _STRAY_MARKER.search(data, body + 2, end)
    if marker and not data.startswith(_START_OF_TILE, marker.start()):
        raise ValueError("A JPEG 2000 tile is corrupt")


def _low_resolution(data: bytes, reduction: int) -> np.ndarray | None:
    """None where Pillow cannot, as when the stream has too few resolutions."""
    from PIL import Jpeg2KImagePlugin

    try:
        image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
        image.reduce = reduction.bit_length() - 1
        image.load()
    except (OSError, ValueError, SyntaxError):
        return None
    return np.atleast_3d(np.asarray(image))


@portable
def raw_decoder(width: int, channels: int, dtype: str = "u1") -> Decoder:
    return lambda data, reduction, _: shrink(np.frombuffer(data, dtype).reshape(-1, width, channels), reduction)
