"""TFRecord files of tf.train.Example.

The wire format is written directly, since a protobuf message would copy the pixels twice.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

from imaging_io.dataset.shards.base import Features, Record, ShardFormat, Sink, Span, features_bound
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
    """All of a feature but its last `length` bytes, which are one text or image, or its packed numbers."""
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


def _write(sink: Sink, records: Sequence[Record], features: Features) -> list[Span]:
    kinds = {name: feature.type for name, feature in features.items() if name != "image"}
    # Most values repeat from one record to the next.
    single_entry = functools.cache(lambda name, value: _list_entry(name, kinds[name], (value,)))
    spans = []
    for record in records:
        image = record["image"]
        entries = [
            _list_entry(name, kind, value) if isinstance(value, list | tuple) else single_entry(name, value)
            for name, kind in kinds.items()
            if (value := record.get(name)) is not None
        ]
        entries.append(_entry("image", "bytes", len(image)))
        start = _field(_FEATURES, b"".join(entries), len(image))
        length = struct.pack("<Q", len(start) + len(image))
        sink.write(length + _masked(crc32c(length)) + start)
        spans.append(sink.write_image(image))
        sink.write(_masked(crc32c(image, crc32c(start))))
    return spans


def _size_bound(record: Record) -> int:
    # A feature nests five fields, each behind at most 6 bytes; the frame and the outermost field take 22.
    return len(record["image"]) + 22 + features_bound(record, per_feature=30, per_value=10)


TFRECORD = ShardFormat(".tfrecord", _write, _size_bound, overhead=lambda features: 0)
