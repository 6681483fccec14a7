"""Walks nested sequences (PS3.5 7.5), of which an RTSTRUCT or a SEG has tens of thousands of items.

pydicom takes several times as long over them, and cannot be told to stop at a limit.
"""

import struct
from dataclasses import dataclass

from pydicom.charset import TEXT_VR_DELIMS, convert_encodings, decode_bytes

from imaging_io.dicom.elements import parse_numbers
from imaging_io.dicom.keywords import TAGS
from imaging_io.dicom.parsing import LONG_VRS, UNDEFINED_LENGTH, is_explicit
from imaging_io.errors import SourceError

MAX_ITEMS = 100_000  # of one sequence
MAX_ELEMENTS = 4_000_000  # of one file
_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFE_E000, 0xFFFE_E00D, 0xFFFE_E0DD
_PIXEL_DATA = TAGS["PixelData"]


def too_many(what: str, limit: int) -> SourceError:
    return SourceError("too_large", f"It has more {what} than the limit of {limit:,}. Export fewer regions in a file.")


@dataclass(slots=True)
class Item:
    """Elements by keyword. A sequence of known length is parsed when it is first asked for."""

    walker: "Walker"
    found: dict[int, "tuple[int, int] | list[Item]"]  # where a value begins and ends, or its items
    implicit: bool

    def raw(self, keyword: str, most: int = UNDEFINED_LENGTH) -> bytes:
        span = self.found.get(TAGS[keyword])
        return self.walker.data[span[0] : min(span[1], span[0] + most)] if isinstance(span, tuple) else b""

    def code(self, keyword: str) -> str:
        return self.raw(keyword).decode("latin-1").strip("\0 ")

    def text(self, keyword: str, character_set: str) -> str:
        encodings = convert_encodings(character_set.split("\\"))
        return decode_bytes(self.raw(keyword), encodings, TEXT_VR_DELIMS).strip("\0 ")

    def word(self, keyword: str) -> int | None:
        return self.walker.unpack_word(value)[0] if (value := self.raw(keyword)) else None

    def numbers(self, keyword: str, count: int = 1) -> tuple[float, ...]:
        """Raises ValueError unless the element has that many."""
        if len(found := parse_numbers(self.raw(keyword)) or ()) != count:
            raise ValueError(f"{keyword} does not hold {count} number(s)")
        return found

    def items(self, *path: str) -> list["Item"]:
        """Those of a sequence; or, with more keywords, of the sequences within them."""
        value = self.found.get(tag := TAGS[path[0]], [])
        if isinstance(value, tuple):
            value = self.found[tag] = self.walker.sequence(*value, self.implicit)[0]
        return [inner for item in value for inner in item.items(*path[1:])] if path[1:] else value


class Walker:
    """Of a data set that begins at `start`. A cut one raises struct.error or EOFError."""

    def __init__(self, data: bytes, start: int, little_endian: bool) -> None:
        order = "<" if little_endian else ">"
        self.data, self._elements = data, 0
        self.unpack_word = struct.Struct(f"{order}H").unpack_from
        self._unpack_long, self._unpack_head = (struct.Struct(order + part).unpack_from for part in ("L", "HHL"))
        self.pixels: tuple[int, int] | None = None  # their offset and length
        self.top = self._item(start, len(data), False, is_top=True)[0]

    def sequence(self, at: int, end: int | None, implicit: bool) -> tuple[list[Item], int]:
        """Its items, and where it ends. With no `end`, a delimiter says so."""
        items = list[Item]()
        while end is None or at < end:
            group, number, length = self._unpack_head(self.data, at)
            if (tag := group << 16 | number) == _SEQUENCE_END:
                return items, at + 8
            if tag != _ITEM:
                raise ValueError("A sequence holds something that is no item")
            if len(items) == MAX_ITEMS:
                raise too_many("contours, frames or regions in one list", MAX_ITEMS)
            item, at = self._item(at + 8, None if length == UNDEFINED_LENGTH else at + 8 + length, implicit)
            items.append(item)
        return items, at

    def _item(self, at: int, end: int | None, implicit: bool, is_top: bool = False) -> tuple[Item, int]:
        data, item = self.data, Item(self, {}, implicit or not is_explicit(self.data[at + 4 : at + 6]))
        self._elements += 1
        while end is None or at < end:
            self._elements += 1
            if self._elements > MAX_ELEMENTS:
                raise too_many("data elements", MAX_ELEMENTS)
            group, number, length = self._unpack_head(data, at)
            tag, at = group << 16 | number, at + 8
            if tag == _ITEM_END:
                break
            if not item.implicit:
                is_long = data[at - 4 : at - 2] in LONG_VRS
                (length,), at = (
                    (self._unpack_long(data, at), at + 4) if is_long else (self.unpack_word(data, at - 2), at)
                )
            if is_top and tag == _PIXEL_DATA:
                self.pixels = at, length
                break
            if length == UNDEFINED_LENGTH:
                item.found[tag], at = self.sequence(at, None, item.implicit)
            elif at + length > len(data):
                raise EOFError
            else:
                item.found[tag] = at, at + length
                at += length
        return item, at
