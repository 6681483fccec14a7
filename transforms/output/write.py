"""Writes each batch as shards with a receipt, then has the dataset finished."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import apache_beam as beam
import pyarrow as pa

from imaging_io.dataset.manifest import INDEX_COLUMNS, Feature, Shard
from imaging_io.dataset.shards import LOCATION_COLUMNS, SHARD_FORMATS, arrow_schema, write_shard
from imaging_io.errors import JobError, SourceError, UsageError
from imaging_io.guard import within_memory
from transforms.core.batch import Batch
from transforms.core.job_settings import DatasetSettings
from transforms.core.receipts import Receipt, shard_path
from transforms.core.run import Run
from transforms.output.commit import FinishDataset
from transforms.output.parts import Written
from transforms.output.records import encode_batch, to_records


class WriteShards(beam.PTransform):
    """Encodes and writes each batch in --format. Emits (part, what was written), for FinishDataset."""

    def __init__(self, settings: DatasetSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[tuple[int, Written]]:
        run = Run.of(batches.pipeline, self._settings)
        return batches | "Write" >> run.step(_write_batch, yields=tuple[int, Any])


class WriteDataset(beam.PTransform):
    """Writes batches as a finished dataset in --format."""

    format: ClassVar[str | None] = None

    def __init__(self, settings: DatasetSettings) -> None:
        super().__init__()
        if self.format not in (None, settings.format):
            raise UsageError(f"{type(self).__name__} needs settings with format={self.format!r}.")
        self._settings = settings

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection:
        return batches | WriteShards(self._settings) | FinishDataset(self._settings)


class WriteTFRecord(WriteDataset):
    """Writes batches as a finished dataset of tf.train.Example records."""

    format = "tfrecord"


class WriteParquet(WriteDataset):
    """Writes batches as a finished dataset of Parquet files."""

    format = "parquet"


class WriteWebDataset(WriteDataset):
    """Writes batches as a finished dataset of WebDataset tar files."""

    format = "webdataset"


def _write_batch(run: Run, batch: Batch) -> Iterator[tuple[int, Written]]:
    if batch.unit and not batch.replayed:
        try:
            with within_memory():
                receipt = _write_unit(run, encode_batch(batch, run.settings))
        except SourceError as error:
            if not batch.outcomes:  # repack has no source to fail, and must not lose records
                raise JobError(f"A record for {run.folder} cannot be written. Allow the job more memory.") from error
            receipt = _write_unit(run, batch.stopped(error))
        receipt.write(run, batch.unit)
    yield batch.part, Written(batch.order, batch.unit, () if batch.unit else batch.outcomes)


def _write_unit(run: Run, batch: Batch) -> Receipt:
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
