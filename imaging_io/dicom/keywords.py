"""DICOM keywords, and their values as a record's features."""

import functools
from typing import Any

from pydicom.datadict import DicomDictionary
from pydicom.valuerep import FLOAT_VR, INT_VR, STR_VR

from imaging_io.dataset.manifest import Feature

TAGS = {entry[4]: tag for tag, entry in DicomDictionary.items() if entry[4]}
SEQUENCES = {tag: keyword for keyword, tag in TAGS.items() if DicomDictionary[tag][0] == "SQ"}
_MAX_FLOAT32 = 3.4e38


def value_representation(keyword: str) -> str:
    return DicomDictionary[TAGS[keyword]][0]


@functools.cache
def tag_feature(keyword: str) -> Feature | None:
    """A list where the standard allows several values. None for a sequence or binary data."""
    vr, multiplicity = DicomDictionary[TAGS[keyword]][:2]
    kind = "float" if vr in FLOAT_VR else "int64" if vr in {*INT_VR, "US or SS"} - {"AT"} else "bytes"
    return Feature(kind, () if multiplicity == "1" else (None,)) if kind != "bytes" or vr in STR_VR else None


def tag_value(keyword: str, text: str) -> Any:
    """The value that `tag_feature` describes. None where it is empty, or is not the number that it should be."""
    feature = tag_feature(keyword)
    if not text or feature is None:
        return None
    if feature.type == "bytes":
        return [item.strip() for item in text.split("\\")] if feature.shape else text
    try:
        numbers = [float(item.replace(",", ".")) for item in text.split("\\")]
    except ValueError:
        return None
    if feature.type == "int64" and not all(number.is_integer() and abs(number) < 2**63 for number in numbers):
        return None
    if any(abs(number) > _MAX_FLOAT32 for number in numbers):
        return None
    values = [int(number) for number in numbers] if feature.type == "int64" else numbers
    return values if feature.shape else values[0]
