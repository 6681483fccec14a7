"""Files of records, in three formats.

Every format keeps each of a record's encoded arrays in one unbroken run of bytes. The index notes where, so one reader
serves all three, and can fetch any record alone.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from imaging_io import storage
from imaging_io.dataset.manifest import Features
from imaging_io.dataset.shards.base import EncodedRecord, Location, Sink, format_checksum
from imaging_io.dataset.shards.parquet import PARQUET, arrow_schema
from imaging_io.dataset.shards.tfrecord import TFRECORD
from imaging_io.dataset.shards.webdataset import WEBDATASET
from imaging_io.errors import UsageError
from imaging_io.storage.probes import crc32c

__all__ = [
    "SHARD_FORMATS",
    "EncodedRecord",
    "Location",
    "WrittenShard",
    "arrow_schema",
    "measure_shard",
    "read_arrays",
    "write_shard",
]

SHARD_FORMATS = {"tfrecord": TFRECORD, "parquet": PARQUET, "webdataset": WEBDATASET}
# A protobuf message and a Parquet page both end at 2 GiB.
MAX_RECORD_BYTES = 2000 * 2**20


class WrittenShard(NamedTuple):
    bytes: int
    checksum: str
    locations: Mapping[str, list[Location]]  # by array, for each record


def write_shard(
    format_name: str, path: str, records: Sequence[EncodedRecord], features: Features, borrows: bool = False
) -> WrittenShard:
    """Writes a shard, whole or not at all. The same records always give the same bytes.

    With `borrows`, an upload reads the records' own arrays, which may be after this returns.
    """
    for record in records:
        if (size := sum(record.lengths().values())) > MAX_RECORD_BYTES:
            raise UsageError(
                f"The arrays of {record.values['id']} take {size >> 20} MB, and a record holds at most "
                f"{MAX_RECORD_BYTES >> 20} MB. Use a smaller --size or --dtype, or a coarser --spacing."
            )
    with storage.create(path, borrows=borrows, crc=lambda: sink.crc) as stream:
        sink: Sink = Sink(stream)
        locations = SHARD_FORMATS[format_name].write(sink, records, features)
    return WrittenShard(sink.size, format_checksum(sink.crc), locations)


def read_arrays(path: str, wanted: Sequence[tuple[int, memoryview, int]]) -> None:
    """For each (offset, buffer, checksum), fills the buffer with the encoded array there. For a shard of any format."""
    try:
        filled = storage.read_into(path, [(offset, buffer) for offset, buffer, _ in wanted])
    except FileNotFoundError:
        raise UsageError(f"The shard {path} is missing. Copy the dataset again, or rebuild it.") from None
    for data, (_, buffer, crc) in zip(filled, wanted, strict=True):
        if len(data) != len(buffer) or crc32c(data) != crc:
            raise UsageError(f"The shard {path} is damaged or cut short. Copy the dataset again, or rebuild it.")


def measure_shard(path: str) -> tuple[int, str]:
    """A file's size and checksum, as `write_shard` reports them."""
    size = crc = 0
    with storage.open_read(path) as stream:
        while block := stream.read(8 * 2**20):
            size, crc = size + len(block), crc32c(block, crc)
    return size, format_checksum(crc)
