"""A PNG, JPEG or other plain image, as a slide of one level and one tile."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, ImageFile, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides.planes import Level
from imaging_io.slides.source import RangeSource, TileTable, positive_pair
from imaging_io.slides.tile_codecs import jpeg_decoder, shrink
from imaging_io.storage import FileInfo

_BAND_ROWS = 64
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
        if image.mode.startswith(("I", "F")):
            raise SourceError("unsupported", "The image is grey with more than 8 bits. Export it as 8-bit RGB.")
        self.levels = [Level(image.size, image.size)]
        direct = image.format == "JPEG" and image.mode != "CMYK"
        decoder = jpeg_decoder(image.size, rgb=False) if direct else _decode
        self.tables = [TileTable([file.path], np.array([[[0, file.size]]]), [decoder])]
        if dpi := positive_pair(*image.info.get("dpi", (0, 0))):
            self.mpp = 25400 / dpi[0], 25400 / dpi[1]
        self.icc_profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None


def _open(stream: BinaryIO) -> ImageFile.ImageFile:
    opener = _OPENERS[stream.read(1)]
    stream.seek(0)
    return opener(stream)


def _decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
    _open(io.BytesIO(data)).verify()  # decoding alone skips a PNG's checksums
    image = _open(io.BytesIO(data))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    for top in range(0, image.height, _BAND_ROWS):  # converting all at once would hold two more copies
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        pixels[top : top + _BAND_ROWS] = np.asarray(band.convert(mode))
    return shrink(pixels, reduction)
