"""Writes one batch as shards, and makes the receipt that lists them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from imaging_io.dataset.manifest import INDEX_COLUMNS, Feature, Shard
from imaging_io.dataset.shards import LOCATION_COLUMNS, SHARD_FORMATS, arrow_schema, write_shard
from transforms.core.batch import Batch
from transforms.core.job_settings import DatasetSettings
from transforms.core.receipts import Receipt, shard_path
from transforms.core.run import Run
from transforms.output.records import encode_batch, to_records


def write_unit(run: Run, batch: Batch) -> Receipt:
    batch = encode_batch(batch, run.settings)
    if not batch.samples:
        return Receipt(batch.outcomes, {}, batch.split, [], {}, pa.table({}))
    records, features = to_records(batch, run.settings)
    shards, places = [], []
    for number, chunk in enumerate(_fill_shards(records, features, run.settings)):
        path = shard_path(batch.split, batch.unit, number, run.settings.format)
        written = write_shard(run.settings.format, run.path(path), chunk, features)
        shards.append(Shard(path, len(chunk), written.bytes, written.checksum))
        places += [(path, position, *location) for position, location in enumerate(written.locations)]
    columns: dict[str, Sequence[Any]] = {
        name: [record[name] for record in records] for name in features if name != "image"
    }
    sources = [sample.source for sample in batch.samples]
    columns |= {
        "split": [batch.split] * len(records),
        "source": [source.encode(errors="backslashreplace") for source in sources],
    }
    columns |= zip(("shard", "position", *LOCATION_COLUMNS), zip(*places, strict=True), strict=True)
    schema = arrow_schema({name: (features | INDEX_COLUMNS)[name] for name in columns})
    return Receipt(batch.outcomes, Counter(sources), batch.split, shards, features, pa.table(columns, schema))


def _fill_shards(
    records: Sequence[dict[str, Any]], features: Mapping[str, Feature], settings: DatasetSettings
) -> Iterator[Sequence[dict[str, Any]]]:
    shard_format = SHARD_FORMATS[settings.format]
    room = settings.shard_mb * 1e6 - shard_format.overhead(features)
    start = size = 0
    for end, record in enumerate(records):
        record_size = shard_format.size_bound(record)
        if end > start and size + record_size > room:
            yield records[start:end]
            start, size = end, 0
        size += record_size
    yield records[start:]
