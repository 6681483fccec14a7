"""WebDataset tar files: KEY.json with a record's features, and KEY.jpg, KEY.png or KEY.npy with its image."""

import functools
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Sequence

import numpy as np

from imaging_io.dataset.encodings import image_shape, stored_dtype, stored_shape
from imaging_io.dataset.manifest import Feature
from imaging_io.dataset.shards.base import Features, Record, ShardFormat, Sink, Span

_BLOCK = tarfile.BLOCKSIZE
_EXTENSIONS = {"jpeg": "jpg", "png": "png", "raw": "npy"}
_NPY_HEADER_BOUND = 192
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)  # no name, size, owner or time


def _key(record_id: str) -> str:
    """A key ends at its first dot and must fit a tar header, so the id is trimmed and a hash keeps it unique."""
    digest = hashlib.blake2b(record_id.encode(), digest_size=8).hexdigest()
    return f"{re.sub('[^A-Za-z0-9]', '_', record_id[-72:])}-{digest}"


def _member_header(name: str, size: int) -> bytes:
    """A POSIX ustar header. Filling in a blank one is several times quicker than TarInfo.tobuf."""
    header = bytearray(_BLANK_HEADER)
    header[: len(name)] = name.encode()
    header[124:135] = b"%011o" % size
    header[148:156] = b" " * 8  # the checksum counts its own field as spaces
    header[148:155] = b"%06o\0" % sum(header.replace(b"\0", b""))
    return bytes(header)


@functools.lru_cache(maxsize=64)
def _npy_header(image: Feature, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    dtype, shape = stored_dtype(image.type, image.encoding), stored_shape(shape, image.layout)
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _json(record: Record) -> bytes:
    # Absent features stay as nulls: readers that infer a schema want the same keys in every record.
    return json.dumps({name: value for name, value in record.items() if name != "image"}).encode()


def _write(sink: Sink, records: Sequence[Record], features: Features) -> list[Span]:
    image = features["image"]
    extension = _EXTENSIONS[str(image.encoding)]
    spans = []
    for record in records:
        key, text = _key(record["id"]), _json(record)
        start = _npy_header(image, image_shape(record, len(image.shape))) if extension == "npy" else b""
        sink.write(
            _member_header(f"{key}.json", len(text))
            + text
            + bytes(-len(text) % _BLOCK)
            + _member_header(f"{key}.{extension}", len(start) + len(record["image"]))
            + start
        )
        spans.append(sink.write_image(record["image"]))
        sink.write(bytes(-sink.size % _BLOCK))
    sink.write(bytes(2 * _BLOCK))
    return spans


def _size_bound(record: Record) -> int:
    # Two members, each with a header and less than a block of padding.
    return len(record["image"]) + _NPY_HEADER_BOUND + len(_json(record)) + 4 * _BLOCK


WEBDATASET = ShardFormat(".tar", _write, _size_bound, overhead=lambda features: 2 * _BLOCK)
