"""Walks a file's header for the few elements that are wanted (PS3.5 7.1).

pydicom's own walk spends a microsecond or two on each element that it passes over, and a header has a hundred of those.
So it gets only the wanted sequences to parse.
"""

import functools
import io
import struct
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import BinaryIO

from pydicom import uid
from pydicom.filereader import data_element_generator
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

from imaging_io.dicom.elements import Elements, Found, as_found
from imaging_io.dicom.header_shapes import HeaderShape, RecentShapes, Span
from imaging_io.dicom.keywords import TAGS
from imaging_io.errors import SourceError

UNDEFINED_LENGTH = 0xFFFFFFFF
_META_TAGS = {TAGS[name] for name in ("MediaStorageSOPClassUID", "MediaStorageSOPInstanceUID", "TransferSyntaxUID")}
_META_GROUP = range(0x0002_0000, 0x0003_0000)
_PIXELS = TAGS["FloatPixelData"]  # the first of their tags
_DELIMITERS, _ITEM = 0xFFFE, 0xE000
LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_SHORT_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_16)
_READ_BYTES = 2**14  # few headers of CT are longer
_MAX_META_BYTES = 2**24
_MAX_INFLATED_BYTES = 2**31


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
    return _walk(stream, True, _META_GROUP, _META_TAGS, _MAX_META_BYTES)[0]


def read_data_set(stream: BinaryIO, size: int, tags: Collection[int], stop_at: int = _PIXELS) -> DataSet:
    """The elements with these tags that come before the pixel data, from a file of `size` bytes."""
    has_preamble = _peek(stream, 132)[128:] == b"DICM"
    meta = read_meta(stream)
    syntax = meta.code("TransferSyntaxUID") or _guess_syntax(stream)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        stream, size = Inflated(stream), _MAX_INFLATED_BYTES
    elements, (tag, offset, length) = _walk(stream, syntax != uid.ExplicitVRBigEndian, range(stop_at), tags, size)
    return DataSet(has_preamble, meta, elements, syntax, offset, length if tag == TAGS["PixelData"] else None)


def _walk(
    stream: BinaryIO, little_endian: bool, within: range, wanted: Collection[int], size: int
) -> tuple[Elements, tuple[int, int, int]]:
    """The wanted elements, and the tag, offset and length of the first value that is not `within`, or is too long.

    Leaves the stream at that element.
    """
    origin, shapes = stream.tell(), _recent_shapes(little_endian, within, frozenset(wanted))
    data = stream.read(_READ_BYTES)
    if shape := shapes.fitting(data):
        (tag, length), (at, value_at) = shape.stopped_by, shape.last_head
        stream.seek(origin + at)
        return Elements(shape.found_in(data), little_endian), (tag, origin + value_at, length)
    implicit = not is_explicit(data[4:6])  # writers do mislabel this, so it goes by the bytes, as in pydicom
    order = "<" if little_endian else ">"
    unpack_head, unpack_length = struct.Struct(f"{order}HH2sH").unpack_from, struct.Struct(f"{order}L").unpack_from
    found: dict[int, Found] = {}
    usual_vrs = () if implicit else _SHORT_VRS
    heads, starts, is_plain = list[Span](), dict[int, int](), True  # plain: every value is bytes of the first read
    start, at, depth = origin, 0, 0  # `data` begins at `start`; `at` is within it
    last_head, lowest, beyond = len(data) - 12, within.start, within.stop  # not asked for at each element
    while True:
        if at > last_head:
            start, at, is_plain = stream.seek(start + at), 0, False
            if len(data := stream.read(max(_READ_BYTES - start % _READ_BYTES, 12))) < 8:
                return Elements(found, little_endian), (0, start, 0)
            last_head = len(data) - 12
        group, number, vr, length = unpack_head(data, at)
        tag, value_at = group << 16 | number, at + 8
        if vr in usual_vrs and group != _DELIMITERS:
            pass
        elif implicit or group == _DELIMITERS or not b"AA" <= vr <= b"ZZ":
            vr, (length,) = None, unpack_length(data, at + 4)
        elif vr in LONG_VRS:
            value_at, (length,) = at + 12, unpack_length(data, at + 8)
        if is_plain:
            heads.append((at, value_at))
        if depth:  # in a sequence of undefined length, which only a delimiter ends (PS3.5 7.5)
            depth += (length == UNDEFINED_LENGTH) - (group == _DELIMITERS and number != _ITEM)
        elif not lowest <= tag < beyond or size < length != UNDEFINED_LENGTH:
            if is_plain and tag not in within:
                shapes.add(HeaderShape(data, heads, (tag, length), found, starts))
            stream.seek(start + at)
            return Elements(found, little_endian), (tag, start + value_at, length)
        elif tag not in wanted:
            depth = length == UNDEFINED_LENGTH
        elif length == UNDEFINED_LENGTH:
            stream.seek(start + at)
            found[tag] = as_found(next(data_element_generator(stream, implicit, little_endian)))
            value_at, is_plain = stream.tell() - start, False
        else:
            if len(value := data[value_at : value_at + length]) < length:
                stream.seek(start + value_at)
                value = stream.read(length)
            found[tag], starts[tag] = (value, vr and vr.decode(), implicit, little_endian), value_at
        at = value_at if length == UNDEFINED_LENGTH else value_at + length


@functools.lru_cache(maxsize=16)
def _recent_shapes(little_endian: bool, within: range, wanted: frozenset[int]) -> RecentShapes:
    return RecentShapes()


def _peek(stream: BinaryIO, size: int) -> bytes:
    found = stream.read(size)
    stream.seek(-len(found), io.SEEK_CUR)
    return found


def is_explicit(vr: bytes) -> bool:
    """By the two bytes that follow a data set's first tag."""
    return vr.isalpha() and vr.isupper()


def _guess_syntax(stream: BinaryIO) -> str:
    """With no meta group, the first element shows the byte order, which is all that native pixel data needs."""
    return str(uid.ExplicitVRBigEndian if _peek(stream, 2) == struct.pack(">H", 8) else uid.ImplicitVRLittleEndian)
