"""A file's data elements, left as the bytes that pydicom's parser yields.

Building a pydicom Dataset and converting its values costs several times as much as the parsing itself.
"""

import functools
import io
import math
import re
import struct
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, Self

from pydicom import uid
from pydicom.charset import convert_encodings
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.filereader import ENCODED_VR, data_element_generator
from pydicom.multival import MultiValue
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from imaging_io.dicom.keywords import SEQUENCES, TAGS, value_representation
from imaging_io.errors import SourceError

UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_DATA = TAGS["PixelData"]
_FIRST_PIXEL_TAG = TAGS["FloatPixelData"]
_META_TAGS = [TAGS[name] for name in ("MediaStorageSOPClassUID", "MediaStorageSOPInstanceUID", "TransferSyntaxUID")]
_LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_PLAIN_TEXT = re.compile(rb"[\w .-]*")  # one value that reads the same in every character set
_USUAL_HEADER_BYTES = 2**15
_MAX_INFLATED_BYTES = 2**31
# A damaged digit can become an exponent. Below this, positions and rescaled values fit a float32.
_MAX_NUMBER = 1e15


class Elements:
    """Elements by keyword. An empty element counts as absent."""

    def __init__(self, elements: Iterable[Any], little_endian: bool) -> None:
        self._found = {int(element.tag): element for element in elements}
        self.little_endian = little_endian

    def overlaid(self, other: Iterable[Self]) -> "Elements":
        """These elements and the others', which win."""
        return Elements((e for layer in (self, *other) for e in layer._found.values()), self.little_endian)

    def raw(self, keyword: str) -> bytes:
        element = self._found.get(TAGS[keyword])
        return b"" if element is None else element.value or b""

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
        element = self._found.get(TAGS[keyword])
        if element is None or not element.value:
            return ""
        vr = value_representation(keyword)
        # Most ids are plain text, which needs none of pydicom's slow conversion.
        if vr in ("UI", "CS", "DS", "IS") or (vr in ("LO", "SH") and _PLAIN_TEXT.fullmatch(element.value)):
            return self.code(keyword)
        if vr == "US or SS":
            element = element._replace(VR="SS" if self.word("PixelRepresentation") else "US")
        return _decoded_text(element._replace(value_tell=0), self.code("SpecificCharacterSet"))

    def only(self, keyword: str) -> "Elements":
        return Elements([self._found[TAGS[keyword]]], self.little_endian)

    def sequences(self) -> list[str]:
        """The keywords of those that the standard defines."""
        return [SEQUENCES[tag] for tag in self._found if tag in SEQUENCES]

    def items(self, keyword: str) -> list["Elements"]:
        element = self._found.get(TAGS[keyword])
        if element is None:
            return []
        if isinstance(element, RawDataElement):
            element = convert_raw_data_element(element)
        return [Elements(item.values(), self.little_endian) for item in element.value]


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


class Inflated(io.BytesIO):
    """The data set of a deflated file, inflated only as far as it is read."""

    def __init__(self, deflated: BinaryIO) -> None:
        super().__init__()
        self._deflated, self._inflater, self._size = deflated, zlib.decompressobj(-zlib.MAX_WBITS), 0

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        end = _MAX_INFLATED_BYTES if size is None or size < 0 else start + size
        if end > _MAX_INFLATED_BYTES:
            raise ValueError("The deflated data set claims more than 2 GiB")
        while self._size < end and not self._inflater.eof and (chunk := self._deflated.read(8192)):
            self.seek(self._size)
            self._size += self.write(self._inflater.decompress(chunk))
        self.seek(start)
        return super().read(size)


@dataclass
class DataSet:
    has_preamble: bool
    meta: Elements
    elements: Elements
    syntax: str
    pixel_offset: int
    pixel_length: int | None  # None where there is no integer pixel data


def read_meta(stream: BinaryIO) -> Elements:
    """The file meta group, which may be missing (PS3.10 7.1). Leaves the stream at the data set."""
    start = stream.read(132)
    if start[128:] != b"DICM":
        stream.seek(4 if start.startswith(b"DICM") else 0)
        # With no preamble, only the first tag's group, 0002 or 0008, tells DICOM from other files.
        if not start.startswith((b"DICM", b"\x02\x00", b"\x08\x00", b"\x00\x08")) or len(start) < 132:
            raise SourceError("not_dicom", "Not a DICOM file.", "skipped")
    implicit = _is_implicit(stream)
    found = data_element_generator(stream, implicit, True, lambda tag, *_: tag >> 16 != 2, specific_tags=_META_TAGS)
    return Elements(found, True)


def read_data_set(stream: BinaryIO, size: int, tags: Collection[int]) -> DataSet:
    """The elements with these tags that come before the pixel data, from a file of `size` bytes."""
    start = _peek(stream, _USUAL_HEADER_BYTES)
    # The parser asks for its position at every element, which costs a system call on a file.
    if b"\xe0\x7f\x10\x00" in start:
        with suppress(EOFError, OSError, struct.error):  # the tag was an icon's, and the header goes on
            data = _parse(io.BytesIO(start), size, tags)
            if data.pixel_length is not None:
                return data
    return _parse(stream, size, tags)


def _parse(stream: BinaryIO, size: int, tags: Collection[int]) -> DataSet:
    has_preamble = _peek(stream, 132)[128:] == b"DICM"
    meta = read_meta(stream)
    syntax = meta.code("TransferSyntaxUID") or _guess_syntax(stream)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        stream, size = Inflated(stream), _MAX_INFLATED_BYTES
    little_endian = syntax != uid.ExplicitVRBigEndian
    # Writers do mislabel this, so it goes by the bytes, as in pydicom's own reader.
    implicit = _is_implicit(stream)
    found: list[Any] = []
    stops: list[tuple[int, int]] = []

    def stop_when(tag: int, vr: str | None, length: int) -> bool:
        # int(), since comparing a pydicom Tag is slow.
        if int(tag) < _FIRST_PIXEL_TAG and (length <= size or (length == UNDEFINED_LENGTH and int(tag) in tags)):
            return False
        stops.append((int(tag), length))
        return True

    while True:
        found += data_element_generator(stream, implicit, little_endian, stop_when, specific_tags=tags)  # type: ignore[arg-type]
        tag, length = stops.pop() if stops else (0, 0)
        if length != UNDEFINED_LENGTH or tag >= _FIRST_PIXEL_TAG:
            break
        _skip_sequence(stream, implicit, little_endian)
    offset = stream.tell() + (8 if implicit or _is_implicit(stream) else 12)
    return DataSet(
        has_preamble, meta, Elements(found, little_endian), syntax, offset, length if tag == _PIXEL_DATA else None
    )


def _skip_sequence(stream: BinaryIO, implicit: bool, little_endian: bool) -> None:
    """Passes over an element of undefined length (PS3.5 7.5), of whose every item pydicom would build a Dataset."""
    order: Literal["little", "big"] = "little" if little_endian else "big"
    depth = 0
    while True:
        head = stream.read(8)
        group, element, length = struct.unpack("<HHL" if little_endian else ">HHL", head)
        if group != 0xFFFE and not implicit and (vr := head[4:6]) in ENCODED_VR:
            length = int.from_bytes(stream.read(4) if vr in _LONG_VRS else head[6:], order)
        if length == UNDEFINED_LENGTH:
            depth += 1
        elif group == 0xFFFE and element != 0xE000:  # the end of an item or of a sequence
            depth -= 1
        else:
            stream.seek(length, io.SEEK_CUR)
        if depth <= 0:
            return


def _peek(stream: BinaryIO, size: int) -> bytes:
    found = stream.read(size)
    stream.seek(-len(found), io.SEEK_CUR)
    return found


def _is_implicit(stream: BinaryIO) -> bool:
    vr = _peek(stream, 6)[4:]
    return not (vr.isalpha() and vr.isupper())


def _guess_syntax(stream: BinaryIO) -> str:
    """With no meta group, the first element shows the byte order, which is all that native pixel data needs."""
    return str(uid.ExplicitVRBigEndian if _peek(stream, 2) == struct.pack(">H", 8) else uid.ImplicitVRLittleEndian)
