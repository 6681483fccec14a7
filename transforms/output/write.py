"""Writes each batch as shards with a receipt, then has the dataset finished."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import apache_beam as beam

from imaging_io import storage
from imaging_io.errors import JobError, SourceError, UsageError
from imaging_io.guard import within_memory
from transforms.core.batch import Batch
from transforms.core.chain import Chain, step_kinds
from transforms.core.job_settings import DatasetSettings
from transforms.core.run import Branch, Run, digest
from transforms.output.append.checks import check_appendable
from transforms.output.commit import FinishDataset
from transforms.output.likeness import check_like
from transforms.output.parts import Written
from transforms.output.provenance import Provenance, describe_pixels
from transforms.output.shards import write_unit


class WriteShards(beam.PTransform):
    """Encodes and writes each batch in --format. Emits (part, what was written), for FinishDataset.

    `borrows` spares uploads a copy. It is for batches whose arrays are never changed or reused afterwards.
    """

    def __init__(self, settings: DatasetSettings, steps: Sequence[str] = (), borrows: bool = False) -> None:
        super().__init__()
        self._settings, self._steps, self._borrows = settings, tuple(steps), borrows

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[tuple[int, Written]]:
        run = Run.of(batches.pipeline, self._settings)
        return batches | "Write" >> run.step(_write_batch, self._steps, self._borrows, yields=tuple[int, Any])


class WriteDataset(beam.PTransform):
    """Writes batches as a finished dataset in --format."""

    format: ClassVar[str | None] = None

    def __init__(self, settings: DatasetSettings) -> None:
        super().__init__()
        if self.format not in (None, settings.format):
            raise UsageError(f"{type(self).__name__} needs settings with format={self.format!r}.")
        self._settings = settings

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection:
        if (chain := Chain.before(batches)) is None:
            raise UsageError(
                f"{type(self).__name__} takes the batches of ReadDicom or TileAndFilter. Put one before it."
            )
        settings, steps = chain.settings_applied(self._settings), chain.names()
        run = Run.of(batches.pipeline, self._settings)
        provenance = Provenance(settings, steps, describe_pixels(run, chain))
        check_like(self._settings, provenance)
        check_appendable(run, chain.run, provenance)
        work = (*step_kinds(steps), digest(provenance.pixels))  # so new weights in an old file resume nothing
        chain.run.add_branch(Branch(run, work))
        shards = WriteShards(self._settings, work, borrows=not chain.may_reuse_arrays())
        return batches | shards | FinishDataset(self._settings, provenance)


class WriteTFRecord(WriteDataset):
    """Writes batches as a finished dataset of tf.train.Example records."""

    format = "tfrecord"


class WriteParquet(WriteDataset):
    """Writes batches as a finished dataset of Parquet files."""

    format = "parquet"


class WriteWebDataset(WriteDataset):
    """Writes batches as a finished dataset of WebDataset tar files."""

    format = "webdataset"


def _write_batch(run: Run, batch: Batch, steps: tuple[str, ...], borrows: bool) -> Iterator[tuple[int, Written]]:
    batch = replace(batch, unit=batch.unit and Branch(run, steps).unit_name(batch.unit))
    if batch.unit and not batch.replayed:
        with storage.writing_behind():  # a bucket takes this unit's files while the next is decoded
            _write_with_receipt(run, batch, borrows)
    yield batch.part, Written(batch.order, batch.unit, () if batch.unit else batch.outcomes)


def _write_with_receipt(run: Run, batch: Batch, borrows: bool) -> None:
    try:
        with within_memory():
            receipt = write_unit(run, batch, borrows)
    except SourceError as error:
        if not batch.outcomes:  # repack has no source to fail, and must not lose records
            raise JobError(f"A record for {run.folder} cannot be written. Allow the job more memory.") from error
        receipt = write_unit(run, batch.stopped(error))
    receipt.write(run, batch.unit)
