"""What a header says of its series as a whole."""

from imaging_io.dicom.elements import Elements
from imaging_io.dicom.frames import Traits

TRAIT_KEYWORDS = (
    "SeriesDescription",
    "SeriesNumber",
    "SliceThickness",
    "ConvolutionKernel",
    "Manufacturer",
    "ManufacturerModelName",
    "SpecificCharacterSet",
)
_MAX_KNOWN = 256
# Sharing one object among a series' frames saves decoding its text again, and pickling it again.
_known: dict[tuple[bytes, ...], Traits] = {}


def traits_of(elements: Elements) -> Traits:
    if (known := _known.get(values := tuple(map(elements.raw, TRAIT_KEYWORDS)))) is not None:
        return known
    if len(_known) >= _MAX_KNOWN:
        _known.clear()
    _known[values] = traits = Traits(
        _text(elements, "SeriesDescription"),
        elements.first_number("SeriesNumber"),
        elements.first_number("SliceThickness"),
        _text(elements, "ConvolutionKernel"),
        f"{_text(elements, 'Manufacturer')} {_text(elements, 'ManufacturerModelName')}".strip(),
    )
    return traits


def _text(elements: Elements, keyword: str) -> str:
    try:
        return elements.text(keyword)
    except Exception:  # pydicom raises many kinds, and no image should fail for words that only describe it
        return elements.code(keyword)
