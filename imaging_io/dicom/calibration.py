"""What a header says of its pixels: how they are stored, and what their values mean."""

import functools

import numpy as np

from imaging_io.dicom.codecs import is_supported
from imaging_io.dicom.elements import Elements
from imaging_io.dicom.frames import PixelFormat
from imaging_io.errors import SourceError
from imaging_io.volumes.calibration import Calibration, Curve

MAX_SIDE = 8192

# The frames of a series share one object of each, which is then pickled once at each of planning's shuffles.
_shared_format = functools.lru_cache(maxsize=64)(PixelFormat)
_shared_calibration = functools.lru_cache(maxsize=64)(Calibration)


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
    return _shared_format(syntax, rows, columns, allocated, stored, low_bit, elements.word("PixelRepresentation") == 1)


def calibration(
    elements: Elements, format: PixelFormat, is_ct: bool, assumed_rescale: tuple[float, ...]
) -> Calibration:
    lut = _modality_lut(elements, format)
    slope, intercept = (1.0, 0.0) if lut else _rescale(elements, is_ct, assumed_rescale)
    center, width = elements.first_number("WindowCenter"), elements.first_number("WindowWidth")
    function = elements.code("VOILUTFunction").upper()
    is_wide = width is not None and (width > 0 if function in ("SIGMOID", "LINEAR_EXACT") else width >= 1)
    window = (center, width) if center is not None and width is not None and is_wide else None
    inverted = (
        elements.code("PhotometricInterpretation") == "MONOCHROME1"
        or elements.code("PresentationLUTShape") == "INVERSE"
    )
    found = _shared_calibration(is_ct, slope, intercept, lut, _padding(elements, format), window, inverted, function)
    lowest = -(2 ** (format.bits_stored - 1)) if format.signed else 0
    return found._replace(stored_range=(lowest, lowest + 2**format.bits_stored - 1)) if inverted else found


def with_curve(found: Calibration, elements: Elements, format: PixelFormat) -> Calibration:
    """Adds the first VOI LUT, if there is one (PS3.3 C.11.2.1.1)."""
    items = [item for item in elements.items("VOILUTSequence") if item.raw("LUTDescriptor") and item.raw("LUTData")]
    if not items:
        return found
    first, entries, bits = _table(items[0])
    # It maps rescaled values, so its first one is signed if those can be negative.
    if first >= 2**15 and not found.lut and (format.signed or found.intercept < 0):
        first -= 2**16
    white = max(2 ** min(bits, 16) - 1, int(entries.max()), 1)
    return found._replace(curve=Curve(first, entries.tobytes(), white))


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
    first, entries, _ = _table(items[0])
    return _stored_value(first, format), entries.tobytes()


def _table(item: Elements) -> tuple[int, np.ndarray, int]:
    """A LUT's first mapped value as an unsigned word, its entries as uint16, and their bits."""
    word = "<u2" if item.little_endian else ">u2"
    count, first, bits = np.frombuffer(item.raw("LUTDescriptor"), word).tolist()
    count, data = count or 2**16, item.raw("LUTData")
    return first, np.frombuffer(data, word if len(data) >= 2 * count else np.uint8, count).astype(np.uint16), bits
