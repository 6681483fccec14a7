"""A file's data elements, left as bytes until they are asked for.

Building a pydicom Dataset and converting its values costs several times as much as the parsing itself.
"""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any, Self

from pydicom.charset import convert_encodings
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag

from imaging_io.dicom.keywords import SEQUENCES, TAGS, value_representation
from imaging_io.errors import SourceError

_PLAIN_TEXT = re.compile(rb"[\w .-]*")  # one value that reads the same in every character set
# A damaged digit can become an exponent. Below this, positions and rescaled values fit a float32.
_MAX_NUMBER = 1e15

# An element's value, its VR if that is written, and whether it is in implicit VR and in little-endian order.
# The value is bytes, or a sequence that pydicom has parsed.
Found = tuple[Any, str | None, bool, bool]


def as_found(element: Any) -> Found:
    """From either kind of pydicom's elements."""
    is_raw = isinstance(element, RawDataElement)
    return element.value, element.VR, is_raw and element.is_implicit_VR, is_raw and element.is_little_endian


class Elements:
    """Elements by keyword. An empty element counts as absent."""

    def __init__(self, found: dict[int, Found], little_endian: bool) -> None:
        self._found = found
        self.little_endian = little_endian

    def overlaid(self, other: Iterable[Self]) -> "Elements":
        """These elements and the others', which win."""
        return Elements({tag: e for layer in (self, *other) for tag, e in layer._found.items()}, self.little_endian)

    def raw(self, keyword: str) -> bytes:
        element = self._found.get(TAGS[keyword])
        return b"" if element is None else element[0] or b""

    def code(self, keyword: str) -> str:
        """A UID or a code string, which are ASCII in every character set."""
        return self.raw(keyword).decode("latin-1").strip("\0 ")

    def word(self, keyword: str) -> int | None:
        """The 16 bits of a US or SS element, as unsigned."""
        value = self.raw(keyword)
        return int.from_bytes(value[:2], "little" if self.little_endian else "big") if value else None

    def numbers(self, keyword: str, count: int) -> tuple[float, ...] | None:
        """The `count` values of a DS or IS element."""
        found = parse_numbers(self.raw(keyword))
        if found is None or len(found) not in (0, count):
            raise SourceError(
                "bad_number",
                f"{keyword} is {self.code(keyword)[:80]!r}, where {count} number(s) belong. Mend the header.",
            )
        return found or None

    def first_number(self, keyword: str) -> float | None:
        """For DS and IS elements that an image can do without: what cannot be read counts as absent."""
        found = parse_numbers(self.raw(keyword))
        return found[0] if found else None

    def text(self, keyword: str) -> str:
        """Any element's value, with a backslash between several."""
        if not (value := self.raw(keyword)):
            return ""
        vr = value_representation(keyword)
        # Most ids are plain text, which needs none of pydicom's slow conversion.
        if vr in ("UI", "CS", "DS", "IS") or (vr in ("LO", "SH") and _PLAIN_TEXT.fullmatch(value)):
            return self.code(keyword)
        element = self._element(keyword)
        if vr == "US or SS":
            element = element._replace(VR="SS" if self.word("PixelRepresentation") else "US")
        return _decoded_text(element, self.code("SpecificCharacterSet"))

    def only(self, keyword: str) -> "Elements":
        return Elements({TAGS[keyword]: self._found[TAGS[keyword]]}, self.little_endian)

    def sequences(self) -> list[str]:
        """The keywords of those that the standard defines."""
        return [SEQUENCES[tag] for tag in self._found if tag in SEQUENCES]

    def items(self, keyword: str) -> list["Elements"]:
        items: Any = self.raw(keyword)
        if items and isinstance(items, bytes):
            items = convert_raw_data_element(self._element(keyword)).value
        return [Elements({int(e.tag): as_found(e) for e in item.values()}, self.little_endian) for item in items]

    def _element(self, keyword: str) -> RawDataElement:
        value, vr, implicit, little_endian = self._found[tag := TAGS[keyword]]
        return RawDataElement(BaseTag(tag), vr, len(value), value, 0, implicit, little_endian)


@functools.lru_cache(maxsize=1024)  # most values repeat throughout a series
def parse_numbers(value: bytes) -> tuple[float, ...] | None:
    """The values of a decimal string, or None for other text. Some writers follow their locale and use a comma."""
    if not (value := value.strip(b"\0 \\")):
        return ()
    try:
        numbers = tuple(map(float, value.replace(b",", b".").split(b"\\")))
    except ValueError:
        return None
    return numbers if math.hypot(*numbers) < _MAX_NUMBER else None


@functools.lru_cache(maxsize=1024)
def _decoded_text(element: RawDataElement, character_set: str) -> str:
    value = convert_raw_data_element(element, encoding=convert_encodings(character_set.split("\\"))).value
    values = value if isinstance(value, MultiValue | list) else [value]
    return "\\".join("" if item is None else str(item).strip("\0 ") for item in values)
