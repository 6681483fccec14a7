"""What the shard formats have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from imaging_io.dataset.checksums import continued_crc32c
from imaging_io.dataset.encodings import Encoded, EncodedArray
from imaging_io.dataset.manifest import Features
from imaging_io.storage.local import WRITE_BYTES
from imaging_io.storage.probes import crc32c

# By feature: an int, float or str, a flat list of one of these, or None where it is absent.
Values = Mapping[str, Any]
LIST_TYPES = (list, tuple)
Lengths = Mapping[str, int]  # by array: its bytes once encoded
Location = tuple[int, int, int]  # an encoded array's offset within its shard, length and checksum


class EncodedRecord(NamedTuple):
    values: Values
    arrays: Mapping[str, EncodedArray]
    source: str = ""  # for the index; a shard does not hold it

    def lengths(self) -> dict[str, int]:
        return {name: len(array.data) for name, array in self.arrays.items()}


def format_checksum(crc: int) -> str:
    return f"crc32c:{crc:08x}"


class Sink:
    """A stream that counts and checksums what passes through it."""

    closed = False  # pyarrow asks

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.size, self.crc = stream, 0, 0

    def write(self, data: Encoded) -> None:
        self.crc = crc32c(data, self.crc)
        self._pass_on(bytes(data))  # the stream may keep it, and a library may reuse its buffer

    def write_array(self, data: Encoded) -> Location:
        offset, own = self.size, crc32c(data)
        self.crc = continued_crc32c(self.crc, data, own)
        self._pass_on(data)
        return offset, len(data), own

    def _pass_on(self, data: Encoded) -> None:
        """Cuts it where a file's buffer is full. The kernel takes whole, aligned blocks with a sixth less work."""
        room = -self.size % WRITE_BYTES
        self.size += len(data)
        if len(data) <= room:
            self._stream.write(data)
            return
        view, last = memoryview(data), max(room, len(data) - self.size % WRITE_BYTES)
        for piece in (view[:room], view[room:last], view[last:]):
            self._stream.write(piece)


class ShardFormat(NamedTuple):
    """A shard is never larger than `overhead(features)` plus the `size_bound` of each of its records."""

    suffix: str
    # Returns where each record's arrays lie, by their names.
    write: Callable[[Sink, Sequence[EncodedRecord], Features], Mapping[str, list[Location]]]
    size_bound: Callable[[Values, Lengths], int]
    overhead: Callable[[Features], int]


def content_bound(values: Values, lengths: Lengths, per_feature: int, per_value: int) -> int:
    """The bytes of a record's arrays, names and text, plus the given costs for each feature and each value."""
    names = [*values, *lengths]
    total = sum(lengths.values()) + len("".join(names).encode()) + (per_feature + per_value) * len(names)
    for value in values.values():
        if isinstance(value, str):
            total += len(value.encode())
        elif isinstance(value, LIST_TYPES):
            total += per_value * len(value) + sum(len(item.encode()) for item in value if isinstance(item, str))
    return total
