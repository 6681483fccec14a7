"""One frame's compressed stream to pixels, by the fastest decoder that is right for its transfer syntax.

Decoders trust a stream's own size and paper over a cut, so both are checked here.
"""

import struct
from collections.abc import Callable
from contextlib import suppress

import imagecodecs
import numpy as np
from pydicom import uid

from imaging_io.dicom.frames import PixelFormat
from imaging_io.errors import SourceError

NATIVE_SYNTAXES = frozenset(uid.UncompressedTransferSyntaxes)
END_OF_IMAGE = b"\xff\xd9"  # in JPEG, JPEG-LS and JPEG 2000 alike
_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # ITU-T T.81 table B.1, and JPEG-LS


def truncated() -> SourceError:
    return SourceError("truncated", "The pixel data is cut short. Copy or export the file again.")


def is_supported(syntax: str) -> bool:
    return syntax in NATIVE_SYNTAXES or syntax in _DECODERS


def decompress(stream: bytes, format: PixelFormat) -> np.ndarray:
    """Rows by columns of whichever integer type the stream declares."""
    return _DECODERS[format.syntax](stream, format)


def _rle(stream: bytes, format: PixelFormat) -> np.ndarray:
    # Runs never cross rows, but a segment may decode to a byte of padding: hence one segment at a time.
    count, *starts = struct.unpack_from("<16L", stream)
    if count != format.bits_allocated // 8:
        raise ValueError(f"It has {count} RLE segments for {format.bits_allocated} bits")
    pixels = np.zeros(format.rows * format.columns, f"u{count}")
    for start, end in zip(starts[:count], [*starts[1:count], len(stream)], strict=True):
        segment = np.frombuffer(imagecodecs.packbits_decode(stream[start:end]), np.uint8)
        if len(segment) < len(pixels):
            raise truncated()
        if len(segment) > len(pixels) + 1:
            raise ValueError("An RLE segment is longer than the image")
        pixels <<= 8
        pixels |= segment[: len(pixels)]
    return pixels.reshape(format.rows, format.columns)


def _jpeg(stream: bytes, format: PixelFormat) -> np.ndarray:
    precision = _check_jpeg(stream, format)
    try:
        pixels = imagecodecs.jpeg8_decode(stream)
    except imagecodecs.Jpeg8Error as error:
        return _fall_back(stream, format, error)
    # Out of data, libjpeg fills the rest with mid-grey. If that is why the image ends so, more data will change it.
    if pixels[-1, -1] == 1 << (precision - 1):
        longer = stream[: stream.rindex(END_OF_IMAGE)] + bytes(range(1, 255)) * 16 + END_OF_IMAGE
        if not np.array_equal(imagecodecs.jpeg8_decode(longer), pixels):
            raise truncated()
    return pixels


def _jpeg_ls(stream: bytes, format: PixelFormat) -> np.ndarray:
    _check_jpeg(stream, format)
    try:
        return imagecodecs.jpegls_decode(stream)
    except imagecodecs.JpeglsError as error:
        return _fall_back(stream, format, error)


def _jpeg_2000(stream: bytes, format: PixelFormat) -> np.ndarray:
    stream = _checked_codestream(stream, format)
    try:
        return imagecodecs.jpeg2k_decode(stream, numthreads=1)
    except imagecodecs.Jpeg2kError as error:
        return _fall_back(stream, format, error)


def _fall_back(stream: bytes, format: PixelFormat, error: Exception) -> np.ndarray:
    """Whichever pylibjpeg plugins are installed; the first decoder's error if none can do better."""
    from pylibjpeg.utils import get_pixel_data_decoders

    for decode in get_pixel_data_decoders(version=2).get(format.syntax, {}).values():  # type: ignore[union-attr]
        with suppress(RuntimeError, ValueError):
            data = decode(stream, version=2, photometric_interpretation="MONOCHROME2")
            width = len(data) // (format.rows * format.columns)
            return np.frombuffer(data, f"<u{width}").reshape(format.rows, format.columns)
    raise error


def _check_size(rows: int, columns: int, components: int, format: PixelFormat) -> None:
    if (rows, columns, components) != (format.rows, format.columns, 1):
        raise ValueError(
            f"The stream holds {rows} x {columns} x {components} values, the header {format.rows} x {format.columns}"
        )


def _check_end(stream: bytes) -> None:
    # A few bytes of any value may follow, as padding.
    if END_OF_IMAGE not in stream[-16:] and not stream.rstrip(b"\0\xff").endswith(END_OF_IMAGE):
        raise truncated()


def _check_jpeg(stream: bytes, format: PixelFormat) -> int:
    """Returns the stream's precision in bits."""
    _check_end(stream)
    at = 2
    while stream[at] == 0xFF:
        marker = stream[at + 1]
        if marker in _START_OF_FRAME:
            precision, rows, columns, components = struct.unpack_from(">BHHB", stream, at + 4)
            _check_size(rows, columns, components, format)
            return precision
        at += 1 if marker == 0xFF else 2 + int.from_bytes(stream[at + 2 : at + 4])
    raise ValueError("The JPEG stream has no frame header")


def _checked_codestream(stream: bytes, format: PixelFormat) -> bytes:
    """The codestream, without the JP2 wrapper that some writers add (ITU-T T.800 A.4 and A.5.1)."""
    _check_end(stream)
    stream = stream[stream.index(b"\xff\x4f\xff\x51") :]
    width, height, left, top, *_, components = struct.unpack_from(">8LH", stream, 8)
    _check_size(height - top, width - left, components, format)
    at = 2
    while (marker := stream[at : at + 2]) != END_OF_IMAGE:
        if len(marker) < 2 or marker[0] != 0xFF:
            raise truncated()
        if marker != b"\xff\x90":
            at += 2 + int.from_bytes(stream[at + 2 : at + 4])
        elif tile_length := int.from_bytes(stream[at + 6 : at + 10]):
            at += tile_length
        else:  # the last tile may leave its length open
            break
    return stream


_DECODERS: dict[str, Callable[[bytes, PixelFormat], np.ndarray]] = {
    uid.RLELossless: _rle,
    **dict.fromkeys(uid.JPEGTransferSyntaxes, _jpeg),
    # Retired: spectral selection and full progression.
    **dict.fromkeys(("1.2.840.10008.1.2.4.53", "1.2.840.10008.1.2.4.55"), _jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, _jpeg_ls),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, _jpeg_2000),
}
