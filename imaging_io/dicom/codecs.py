"""One frame's compressed stream to pixels, by the fastest decoder that is right for its transfer syntax.

Decoders trust a stream's own size and paper over a cut, so both are checked here.
"""

import struct
import sys
from collections.abc import Callable
from contextlib import suppress

import imagecodecs
import numpy as np
from pydicom import uid

from imaging_io.compiled.jpeg.decoding import decode_lossless
from imaging_io.dicom.frames import PixelFormat
from imaging_io.errors import SourceError

NATIVE_SYNTAXES = frozenset(uid.UncompressedTransferSyntaxes)
END_OF_IMAGE = b"\xff\xd9"  # in JPEG, JPEG-LS and JPEG 2000 alike
_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # ITU-T T.81 table B.1, and JPEG-LS
_SSIZ = 42  # where a JPEG 2000 codestream gives its sign and precision (ITU-T T.800 A.5.1)
_ROWS_AT_A_TIME = {0xC0: 8, 0xC1: 8, 0xC3: 1}  # baseline, extended and lossless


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
    at = _frame_header(stream, format)
    if (pixels := decode_lossless(stream)) is not None:
        return pixels
    try:
        if band := _ROWS_AT_A_TIME.get(stream[at + 1]):
            return _decode_all_of(stream, at, format.rows, band)
        return imagecodecs.jpeg8_decode(stream)
    except imagecodecs.Jpeg8Error as error:
        return _fall_back(stream, format, error)


def _decode_all_of(stream: bytes, frame_header: int, rows: int, band: int) -> np.ndarray:
    """Decodes a JPEG stream, and makes sure that its data ends where its image does.

    libjpeg raises no error when the data runs out: it finishes the band of rows and makes the later ones mid-grey.
    So it is asked for two bands more. With a whole stream, it runs out within the first of them.
    """
    end, grey = -(-rows // band) * band, 1 << (stream[frame_header + 4] - 1)
    taller = bytearray(stream)
    struct.pack_into(">H", taller, frame_header + 5, end + 2 * band)
    pixels = imagecodecs.jpeg8_decode(taller)
    grey_band = grey.to_bytes(pixels.itemsize, sys.byteorder) * (band * pixels.shape[1])  # bytes compare sooner
    if pixels[end : end + band].tobytes() == grey_band:  # or the image ends in grey; then more data changes nothing
        longer = taller[: taller.rindex(END_OF_IMAGE)] + bytes(range(1, 255)) * 16 + END_OF_IMAGE
        if not np.array_equal(imagecodecs.jpeg8_decode(longer)[:rows], pixels[:rows]):
            raise truncated()
    # A few bytes of padding could fill a band of a narrow image.
    if pixels.shape[1] >= 128 and pixels[end + band :].tobytes() != grey_band:
        raise ValueError("The JPEG stream is corrupt: it holds more than its image")
    return pixels[:rows]


def _jpeg_ls(stream: bytes, format: PixelFormat) -> np.ndarray:
    precision = stream[_frame_header(stream, format) + 4]
    try:
        pixels = imagecodecs.jpegls_decode(stream)
    except imagecodecs.JpeglsError as error:
        pixels = _fall_back(stream, format, error)
    return _with_header_sign(pixels, precision, format)


def _jpeg_2000(stream: bytes, format: PixelFormat) -> np.ndarray:
    # HTJ2K too: OpenJPH is twice as fast, but a corrupt stream can make it kill the process.
    stream = _checked_codestream(stream, format)
    try:
        pixels = imagecodecs.jpeg2k_decode(stream, numthreads=1)
    except imagecodecs.Jpeg2kError as error:
        pixels = _fall_back(stream, format, error)
    return _with_header_sign(pixels, (stream[_SSIZ] & 0x7F) + 1, format)


def _with_header_sign(pixels: np.ndarray, precision: int, format: PixelFormat) -> np.ndarray:
    """A stream with fewer bits than the header has its sign in its own top bit, even if it calls itself unsigned."""
    if precision >= format.bits_stored or pixels.itemsize != format.dtype.itemsize:
        return pixels
    unused = format.bits_allocated - precision
    return pixels.view(format.dtype) << unused >> unused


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


def _frame_header(stream: bytes, format: PixelFormat) -> int:
    """Where a JPEG or JPEG-LS stream's frame header lies, once its size and its end are checked."""
    _check_end(stream)
    at = 2
    while stream[at] == 0xFF:
        marker = stream[at + 1]
        if marker in _START_OF_FRAME:
            rows, columns, components = struct.unpack_from(">HHB", stream, at + 5)
            _check_size(rows, columns, components, format)
            return at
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
