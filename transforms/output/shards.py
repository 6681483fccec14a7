"""Writes one batch as shards, and makes the receipt that lists them."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from imaging_io.dataset.index import index_schema
from imaging_io.dataset.manifest import (
    Features,
    Manifest,
    Shard,
    array_features,
    indexed_features,
    location_columns,
    merge_features,
)
from imaging_io.dataset.shards import SHARD_FORMATS, EncodedRecord, Location, write_shard
from transforms.core.batch import Batch
from transforms.core.job_settings import DatasetSettings
from transforms.core.receipts import Receipt, shard_path
from transforms.core.run import Run
from transforms.output.contents import as_indexed
from transforms.output.records import to_records


def write_unit(run: Run, batch: Batch, borrows: bool = False) -> Receipt:
    records, features = to_records(batch, run.settings)
    if not records:
        return Receipt(batch.outcomes, {}, batch.split, [], {}, pa.table({}))
    if run.appending:  # the commit would refuse other arrays too, but only after all the work
        merge_features(_standing_arrays(run.folder, run.launch), features)
    shards, locations = [], {name: list[Location]() for name in array_features(features)}
    for number, chunk in enumerate(_fill_shards(records, features, run.settings)):
        path = shard_path(batch.split, batch.unit, number, run.settings.format)
        written = write_shard(run.settings.format, run.path(path), chunk, features, borrows)
        shards.append(Shard(path, len(chunk), written.bytes, written.checksum))
        for name in locations:
            locations[name] += written.locations[name]
    columns: dict[str, Sequence[Any]] = {
        **{name: [record.values[name] for record in records] for name in indexed_features(features)},
        "split": [batch.split] * len(records),
        "source": [as_indexed(record.source) for record in records],
        "shard": [shard.path for shard in shards for _ in range(shard.records)],
        "position": [position for shard in shards for position in range(shard.records)],
    }
    for name in locations:
        columns |= zip(location_columns(name), zip(*locations[name], strict=True), strict=True)
    by_source = Counter(record.source for record in records)
    return Receipt(batch.outcomes, by_source, batch.split, shards, features, pa.table(columns, index_schema(features)))


@functools.lru_cache(maxsize=1)
def _standing_arrays(folder: str, launch: str) -> Features:
    """The arrays of the dataset that is being appended to. A worker reads them once for each launch."""
    manifest = Manifest.read(folder)
    return array_features(manifest.features) if manifest else {}


def _fill_shards(
    records: Sequence[EncodedRecord], features: Features, settings: DatasetSettings
) -> Iterator[Sequence[EncodedRecord]]:
    shard_format = SHARD_FORMATS[settings.format]
    room = settings.shard_mb * 1e6 - shard_format.overhead(features)
    start = size = 0
    for end, record in enumerate(records):
        record_size = shard_format.size_bound(record.values, record.lengths())
        if end > start and size + record_size > room:
            yield records[start:end]
            start, size = end, 0
        size += record_size
    yield records[start:]
