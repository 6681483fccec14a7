"""What the shard formats have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from imaging_io.dataset.encodings import Encoded
from imaging_io.dataset.manifest import Feature
from imaging_io.storage.probes import crc32c

# Every feature by name: an int, float or str, a flat list of one of these, or None where it is absent.
# `image` is already encoded.
Record = Mapping[str, Any]
Features = Mapping[str, Feature]
Span = tuple[int, int]  # the offset and length of a record's encoded image within its shard


def format_checksum(crc: int) -> str:
    return f"crc32c:{crc:08x}"


class Sink:
    """A stream that counts and checksums what passes through it."""

    closed = False  # pyarrow asks

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.size, self.crc = stream, 0, 0

    def write(self, data: Encoded) -> None:
        self._stream.write(data)
        self.size += len(data)
        self.crc = crc32c(data, self.crc)

    def write_image(self, image: Encoded) -> Span:
        self.write(image)
        return self.size - len(image), len(image)


class ShardFormat(NamedTuple):
    """A shard is never larger than `overhead(features)` plus the `size_bound` of each of its records."""

    suffix: str
    write: Callable[[Sink, Sequence[Record], Features], list[Span]]
    size_bound: Callable[[Record], int]
    overhead: Callable[[Features], int]


def features_bound(record: Record, per_feature: int, per_value: int) -> int:
    """The bytes of a record's names and text, plus the given costs for each feature and each value. No pixels."""
    total = len("".join(record).encode()) + (per_feature + per_value) * len(record)
    for value in record.values():
        if isinstance(value, str):
            total += len(value.encode())
        elif isinstance(value, list | tuple):
            total += per_value * len(value) + sum(len(item.encode()) for item in value if isinstance(item, str))
    return total
