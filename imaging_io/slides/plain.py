"""A PNG, JPEG or other plain image, as a slide of one level and one tile."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, ImageFile, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.exif import UPRIGHT, read_orientation, swaps_axes, turn_upright
from imaging_io.slides.planes import Level
from imaging_io.slides.source import RangeSource, TileTable, positive_pair
from imaging_io.slides.survey import significant_bits
from imaging_io.slides.tile_codecs import Decoder, jpeg_decoder, shrink
from imaging_io.storage import FileInfo

_BAND_ROWS = 64
_HEADER_BYTES = 4096
# By first byte. Image.open would apply Pillow's pixel limit, which is a global, in place of ours.
_OPENERS: dict[bytes, Callable[[Any], ImageFile.ImageFile]] = {
    b"\xff": JpegImagePlugin.JpegImageFile,
    b"\x89": PngImagePlugin.PngImageFile,
    b"B": BmpImagePlugin.BmpImageFile,
    b"R": WebPImagePlugin.WebPImageFile,
    b"\0": Jpeg2KImagePlugin.Jpeg2KImageFile,
}


class PlainSource(RangeSource):
    reader = "image"

    def __init__(self, file: FileInfo) -> None:
        with storage.open_read(file.path) as stream:
            image = _open(stream)
            is_deep = _is_deep(image, stream)
        if image.mode.startswith(("I", "F")):
            raise SourceError("unsupported", "The image is grey with more than 8 bits. Export it as 8-bit RGB.")
        direct = image.format == "JPEG" and image.mode != "CMYK"
        decoder = jpeg_decoder(image.size, rgb=False) if direct else _decode_deep if is_deep else _decode
        size, dpi = image.size, positive_pair(*image.info.get("dpi", (0, 0)))
        if (orientation := read_orientation(image)) != UPRIGHT:
            decoder = _upright(decoder, orientation)
        if swaps_axes(orientation):
            size, dpi = size[::-1], dpi and dpi[::-1]
        level, table = Level(size, size), TileTable([file.path], np.array([[[0, file.size]]]), [decoder])
        super().__init__([level], [table], (significant_bits([level], [table], None) or 16) if is_deep else None)
        if dpi:
            self.mpp = 25400 / dpi[0], 25400 / dpi[1]
        self.icc_profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None


def _open(stream: BinaryIO) -> ImageFile.ImageFile:
    opener = _OPENERS[stream.read(1)]
    stream.seek(0)
    return opener(stream)


def _is_deep(image: ImageFile.ImageFile, stream: BinaryIO) -> bool:
    """Whether colours have more than 8 bits. Pillow hides that, and keeps the upper 8 even if they are not used."""
    if image.format == "PNG":
        return image.tile[0].args in ("RGB;16B", "RGBA;16B")
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        stream.seek(0)
        _, found, header = stream.read(_HEADER_BYTES).partition(b"ihdr")
        return bool(found) and header[10] == 15  # the depth less one, T.800 I.5.3.1
    return False


def _upright(decoder: Decoder, orientation: int) -> Decoder:
    # Shrinking comes last, since it drops the odd pixels at the right and at the bottom.
    return lambda data, reduction, _: shrink(turn_upright(decoder(data, 1, False), orientation), reduction)


def _decode_deep(data: bytes, reduction: int, rough: bool) -> np.ndarray:
    import imagecodecs

    decode = imagecodecs.png_decode if data.startswith(b"\x89PNG") else imagecodecs.jpeg2k_decode
    return shrink(decode(data), reduction)


def _decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
    _open(io.BytesIO(data)).verify()  # decoding alone skips a PNG's checksums
    image = _open(io.BytesIO(data))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    for top in range(0, image.height, _BAND_ROWS):  # converting all at once would hold two more copies
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        pixels[top : top + _BAND_ROWS] = np.asarray(band.convert(mode))
    return shrink(pixels, reduction)
