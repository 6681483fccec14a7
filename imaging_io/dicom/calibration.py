"""What a header says of its pixels: how they are stored, and what their values mean."""

import numpy as np

from imaging_io.dicom.codecs import is_supported
from imaging_io.dicom.elements import Elements
from imaging_io.dicom.frames import Calibration, PixelFormat
from imaging_io.errors import SourceError

MAX_SIDE = 8192
# Rescale types of multi-energy CT that are not attenuation (PS3.3 C.11.1.1.2).
_OTHER_UNITS = ("Z_EFF", "ED", "EDW", "MGML", "PCT")


def pixel_format(elements: Elements, syntax: str) -> PixelFormat:
    rows, columns, allocated = (elements.word(name) for name in ("Rows", "Columns", "BitsAllocated"))
    if not (rows and columns and allocated):
        raise SourceError("bad_header", "Rows, Columns or BitsAllocated is missing or 0. Export the file again.")
    if max(rows, columns) > MAX_SIDE:
        raise SourceError(
            "too_large", f"The header claims {rows} x {columns} pixels, past the limit of {MAX_SIDE} a side. Check it."
        )
    stored = elements.word("BitsStored") or allocated
    if allocated not in (8, 16, 32) or stored > allocated:
        raise SourceError(
            "unsupported_pixels", f"{stored} bits stored in {allocated} cannot be read. Convert the file to 16 bits."
        )
    if not is_supported(syntax):
        raise SourceError(
            "unsupported_syntax", f"Transfer syntax {syntax[:64]!r} cannot be read. Decompress the file first."
        )
    low_bit = (elements.word("HighBit") or 0) + 1 - stored
    low_bit = low_bit if 0 <= low_bit <= allocated - stored else 0
    return PixelFormat(syntax, rows, columns, allocated, stored, low_bit, elements.word("PixelRepresentation") == 1)


def calibration(
    elements: Elements, format: PixelFormat, is_ct: bool, assumed_rescale: tuple[float, ...]
) -> Calibration:
    if is_ct and (unit := elements.code("RescaleType")) in _OTHER_UNITS:
        raise SourceError("not_hounsfield", f"A map in {unit}, not in Hounsfield units.", "skipped")
    lut = _modality_lut(elements, format)
    slope, intercept = (1.0, 0.0) if lut else _rescale(elements, is_ct, assumed_rescale)
    center, width = elements.first_number("WindowCenter"), elements.first_number("WindowWidth")
    window = (center, width) if center is not None and width is not None and width >= 1 else None
    inverted = elements.code("PhotometricInterpretation") == "MONOCHROME1"
    return Calibration(is_ct, slope, intercept, lut, _padding(elements, format), window, inverted)


def _rescale(elements: Elements, is_ct: bool, assumed: tuple[float, ...]) -> tuple[float, ...]:
    slope, intercept = elements.numbers("RescaleSlope", 1), elements.numbers("RescaleIntercept", 1)
    if slope and slope[0] and intercept:
        return slope + intercept
    if not is_ct:
        return (slope[0] if slope and slope[0] else 1.0, intercept[0] if intercept else 0.0)
    if assumed:
        return assumed
    raise SourceError(
        "no_rescale",
        "RescaleSlope or RescaleIntercept is missing, or the slope is 0, so Hounsfield units are unknown. "
        "If you know them, pass --assume_rescale=SLOPE,INTERCEPT.",
    )


def _stored_value(word: int, format: PixelFormat) -> int:
    """A value that follows PixelRepresentation, whether it was written as US or SS, in 16 bits or in BitsStored."""
    bits = min(format.bits_stored, 16) if word >> format.bits_stored == 0 else 16
    return word - (1 << bits) if format.signed and word >> (bits - 1) else word


def _padding(elements: Elements, format: PixelFormat) -> tuple[int, int] | None:
    """PS3.3 C.7.5.1.1.2."""
    value, limit = elements.word("PixelPaddingValue"), elements.word("PixelPaddingRangeLimit")
    if value is None:
        return None
    ends = _stored_value(value, format), _stored_value(value if limit is None else limit, format)
    return min(ends), max(ends)


def _modality_lut(elements: Elements, format: PixelFormat) -> tuple[int, bytes] | None:
    """PS3.3 C.11.1.1.1."""
    items = elements.items("ModalityLUTSequence")
    if not items:
        return None
    word = "<u2" if elements.little_endian else ">u2"
    count, first, _ = np.frombuffer(items[0].raw("LUTDescriptor"), word).tolist()
    count, data = count or 2**16, items[0].raw("LUTData")
    entries = np.frombuffer(data, word if len(data) >= 2 * count else np.uint8, count)
    return _stored_value(first, format), entries.astype(np.uint16).tobytes()
