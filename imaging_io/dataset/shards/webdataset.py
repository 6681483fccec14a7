"""WebDataset tar files. A record is KEY.json, its image (such as KEY.jpg) and other arrays (KEY.mask.png)."""

import functools
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Sequence

import numpy as np

from imaging_io.dataset.encodings import Encoded, stored_dtype, stored_shape
from imaging_io.dataset.manifest import IMAGE, Feature, Features, array_features
from imaging_io.dataset.shards.base import EncodedRecord, Lengths, Location, ShardFormat, Sink, Values

_BLOCK = tarfile.BLOCKSIZE
_MEMBER_BOUND = 2 * _BLOCK  # a header, and less than a block of padding
_NPY_HEADER_BOUND = 192
_EXTENSIONS = {"jpeg": "jpg", "png": "png", "raw": "npy", "vector": "npy"}
_NAME_BYTES, _DIGEST_CHARACTERS = 100, 16  # of a member in a ustar header; of the hash in a key
_ID_CHARACTERS = 72


def _suffix(name: str, feature: Feature) -> str:
    extension = _EXTENSIONS[str(feature.encoding)]
    return f".{extension}" if name == IMAGE else f".{name}.{extension}"


def _key(record_id: str, longest_suffix: int) -> str:
    """A key ends at its first dot and must fit a tar header, so the id is trimmed and a hash keeps it unique."""
    digest = hashlib.blake2b(record_id.encode(), digest_size=_DIGEST_CHARACTERS // 2).hexdigest()
    room = min(_ID_CHARACTERS, _NAME_BYTES - len(f"-{digest}") - longest_suffix)
    return f"{re.sub('[^A-Za-z0-9]', '_', record_id[-room:])}-{digest}"


@functools.lru_cache(maxsize=64)
def _npy_header(feature: Feature) -> bytes:
    header = io.BytesIO()
    dtype, shape = stored_dtype(feature.type, feature.encoding), stored_shape(feature.shape, feature.layout)
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _json(values: Values) -> bytes:
    # Absent features stay as nulls: readers that infer a schema want the same keys in every record.
    return json.dumps(values).encode()


def _write_member(sink: Sink, name: str, data: Encoded, start: bytes = b"") -> Location:
    """Writes a file that holds `start` and then `data`. Returns where `data` lies."""
    member = tarfile.TarInfo(name)
    member.size = len(start) + len(data)
    sink.write(member.tobuf(tarfile.USTAR_FORMAT) + start)
    location = sink.write_array(data)
    sink.write(bytes(-sink.size % _BLOCK))
    return location


def _write(sink: Sink, records: Sequence[EncodedRecord], features: Features) -> dict[str, list[Location]]:
    suffixes = {name: _suffix(name, feature) for name, feature in array_features(features).items()}
    longest = max(map(len, (".json", *suffixes.values())))
    locations: dict[str, list[Location]] = {name: [] for name in suffixes}
    for record in records:
        key = _key(record.values["id"], longest)
        _write_member(sink, f"{key}.json", _json(record.values))
        for name, suffix in suffixes.items():
            data, feature = record.arrays[name]
            start = _npy_header(feature) if suffix.endswith(".npy") else b""
            locations[name].append(_write_member(sink, key + suffix, data, start))
    sink.write(bytes(2 * _BLOCK))
    return locations


def _size_bound(values: Values, lengths: Lengths) -> int:
    arrays = sum(lengths.values()) + len(lengths) * (_NPY_HEADER_BOUND + _MEMBER_BOUND)
    return arrays + len(_json(values)) + _MEMBER_BOUND


WEBDATASET = ShardFormat(".tar", _write, _size_bound, overhead=lambda features: 2 * _BLOCK)
