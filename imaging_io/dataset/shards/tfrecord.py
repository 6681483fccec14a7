"""TFRecord files of tf.train.Example.

The wire format is written directly, since a protobuf message would copy the pixels twice.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

from imaging_io.dataset.checksums import continued_crc32c
from imaging_io.dataset.manifest import Features, array_features, indexed_features
from imaging_io.dataset.shards.base import (
    LIST_TYPES,
    EncodedRecord,
    Lengths,
    Location,
    ShardFormat,
    Sink,
    Values,
    content_bound,
)
from imaging_io.errors import UsageError
from imaging_io.storage.probes import crc32c

# Field numbers in tensorflow/core/example/{example,feature}.proto.
_FEATURES = _ENTRY = _KEY = _VALUES = 1
_FEATURE = 2
_LISTS = {"bytes": 1, "float": 2, "int64": 3}


def _varint(number: int) -> bytes:
    if number <= 0x7F:
        return number.to_bytes()
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def _field(number: int, start: bytes, rest: int = 0) -> bytes:
    """A length-delimited field that holds `start`, and `rest` more bytes that the caller writes after it."""
    return _varint(number << 3 | 2) + _varint(len(start) + rest) + start


@functools.lru_cache(maxsize=4096)
def _entry(name: str, kind: str, length: int) -> bytes:
    """The bytes that come before a feature's content: `length` bytes of one text or array, or of packed numbers."""
    return _list_start(name, kind, _field(_VALUES, b"", length), length)


def _list_start(name: str, kind: str, values: bytes, rest: int = 0) -> bytes:
    feature = _field(_FEATURE, _field(_LISTS[kind], values, rest), rest)
    return _field(_ENTRY, _field(_KEY, name.encode()) + feature, rest)


def _list_entry(name: str, kind: str, values: Sequence[Any]) -> bytes:
    if kind == "bytes" and len(values) != 1:
        return _list_start(name, kind, b"".join(_field(_VALUES, value.encode()) for value in values))
    packed = values[0].encode() if kind == "bytes" else _packed(name, kind, values)
    return _entry(name, kind, len(packed)) + packed


def _packed(name: str, kind: str, values: Sequence[Any]) -> bytes:
    try:
        packed = struct.pack(f"<{len(values)}{'f' if kind == 'float' else 'q'}", *values)
    except (OverflowError, struct.error):
        raise UsageError(
            f"The feature {name!r} has a value that a TFRecord's {kind} cannot hold. Store it as text."
        ) from None
    # A negative number goes as its two's complement.
    return packed if kind == "float" else b"".join(map(_varint, struct.unpack(f"<{len(values)}Q", packed)))


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _write(sink: Sink, records: Sequence[EncodedRecord], features: Features) -> dict[str, list[Location]]:
    kinds = {name: feature.type for name, feature in indexed_features(features).items()}
    # The content of a float list is little-endian float32, which is just what an encoded vector is.
    array_kinds = {name: "float" if f.role == "vector" else "bytes" for name, f in array_features(features).items()}
    # Most values repeat from one record to the next.
    single_entry = functools.cache(lambda name, value: _list_entry(name, kinds[name], (value,)))
    locations: dict[str, list[Location]] = {name: [] for name in array_kinds}
    for record in records:
        entries = [
            _list_entry(name, kind, value) if isinstance(value, LIST_TYPES) else single_entry(name, value)
            for name, kind in kinds.items()
            if (value := record.values.get(name)) is not None
        ]
        lengths = record.lengths()
        headers = {name: _entry(name, kind, lengths[name]) for name, kind in array_kinds.items()}
        rest = sum(map(len, headers.values())) + sum(lengths.values())
        start = _field(_FEATURES, b"".join(entries), rest)
        length = struct.pack("<Q", len(start) + rest)
        sink.write(length + _masked(crc32c(length)) + start)
        crc = crc32c(start)
        for name, header in headers.items():
            data = record.arrays[name].data
            sink.write(header)
            locations[name].append(location := sink.write_array(data))
            crc = continued_crc32c(crc32c(header, crc), data, location[2])
        sink.write(_masked(crc))
    return locations


def _size_bound(values: Values, lengths: Lengths) -> int:
    # A feature is five nested fields, with at most 6 bytes of tag and length each. The record's own length, its two
    # checksums and the outermost field take 22.
    return 22 + content_bound(values, lengths, per_feature=30, per_value=10)


TFRECORD = ShardFormat(".tfrecord", _write, _size_bound, overhead=lambda features: 0)
