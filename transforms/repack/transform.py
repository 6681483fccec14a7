"""The transform that repacks a dataset, and the account that it gives of the input's sources."""

import functools
import itertools
from array import array
from collections.abc import Iterator
from dataclasses import replace

import apache_beam as beam
import numpy as np

from imaging_io import storage
from imaging_io.dataset.copies import pixel_hash
from imaging_io.dataset.encodings import EncodedArray, decode_array
from imaging_io.dataset.ledger import Row, read_ledger
from imaging_io.dataset.manifest import EMBEDDING, IMAGE, PIXEL_HASH, finished_manifest, index_columns
from imaging_io.dataset.shards import EncodedRecord
from transforms.cohort.labels import ReadLabels
from transforms.core.batch import BATCH_BYTES, Batch, Outcome, Unit
from transforms.core.dispatch import DecodeUnits, DispatchUnits
from transforms.core.run import Run
from transforms.embed.feed import Embedder
from transforms.embed.transform import CheckedModel
from transforms.output.commit import FinishDataset
from transforms.output.contents import as_indexed
from transforms.output.provenance import Provenance
from transforms.output.records import EncodedBatch
from transforms.output.write import WriteShards
from transforms.repack.pixels import Recoding, encode_vector
from transforms.repack.plan import ShardPlan, plan_units
from transforms.repack.settings import ROW, RepackSettings

_LEFT_OUT = {
    "status": "skipped",
    "reason": "thinned",
    "detail": "None of its records was drawn for this subset. Repack with a larger share to keep some.",
}


class Repack(beam.PTransform):
    """Writes the dataset in --input anew in --output. Takes `RepackSettings(...).resolved()`."""

    def __init__(self, settings: RepackSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[str]:
        settings, manifest = self._settings, finished_manifest(self._settings.folder)
        run = Run.of(begin.pipeline, settings)
        self._model = model = CheckedModel(begin.pipeline, settings) if settings.encoder else None
        recoding = Recoding.of(manifest, settings, model.recipe() if model else None)
        steps = [*manifest.steps, "Repack", *["Embed"] * bool(model)]
        pixels = {**manifest.pixels, "encoder": recoding.encoder} if model else manifest.pixels
        return (
            begin
            | ReadLabels(settings)
            | "Plan" >> run.step(plan_units, manifest, recoding, yields=Unit)
            | DispatchUnits(settings)
            | DecodeUnits(settings, functools.partial(_fetch_records, model.embedder if model else None))
            | WriteShards(settings)
            | FinishDataset(settings, Provenance(settings.values(), steps, pixels), _carry_over)
        )


def _fetch_records(embedder: Embedder | None, batch: Batch, plan: ShardPlan) -> EncodedBatch:
    rows = plan.rows()
    values, sources = rows.drop_columns(list(index_columns(plan.recoding.old))).to_pylist(), rows["source"].to_pylist()
    if ROW in batch.features.keys() - set(rows.column_names):
        for number, row in enumerate(values, plan.first_row):
            row[ROW] = number
    records, stored = [], plan.recoding.read(rows)
    for row, arrays, source in zip(values, _embedded(stored, embedder) if embedder else stored, sources, strict=True):
        if plan.recoding.drops_image:
            row[PIXEL_HASH] = pixel_hash(decode_array(arrays[IMAGE]))
        records.append(EncodedRecord(row, plan.recoding.written(arrays), source))
    return EncodedBatch.of(replace(batch, outcomes=tuple(map(Outcome, dict.fromkeys(sources)))), records)


def _embedded(records: Iterator[dict[str, EncodedArray]], embedder: Embedder) -> Iterator[dict[str, EncodedArray]]:
    for first in records:
        count = BATCH_BYTES // decode_array(first[IMAGE]).nbytes
        some = [first, *itertools.islice(records, max(count - 1, 0))]
        vectors = embedder([decode_array(arrays[IMAGE]) for arrays in some])
        yield from (arrays | {EMBEDDING: encode_vector(vector)} for arrays, vector in zip(some, vectors, strict=True))


def _carry_over(run: Run[RepackSettings], rows: Iterator[Row]) -> Iterator[Row]:
    """The input's rows of sources.csv, with the records that each source has now.

    `rows` are this run's own. A source whose records went to several parts has a row from each.
    """
    # Sources are held as hashes, since the paths of millions of DICOM files would take gigabytes.
    hashes, counts, stopped = array("q"), array("q"), {}
    for row in rows:
        if row["status"] == "ok":
            hashes.append(hash(row["source"]))
            counts.append(row["records"])
        else:
            stopped[row["source"]] = {name: row[name] for name in ("status", "reason", "detail")}
    sources, inverse = np.unique(hashes, return_inverse=True)
    totals = np.bincount(inverse, counts)
    ledger = storage.join(run.settings.folder, finished_manifest(run.settings.folder).ledger)

    def change(row: Row) -> Row:
        source = as_indexed(row["source"])
        at = sources.searchsorted(hash(source))
        if at < len(sources) and sources[at] == hash(source):
            return {"records": int(totals[at])}
        return stopped.get(source, _LEFT_OUT) | {"records": 0}

    # A volume's record is counted under its first file. Its other files take that file's new status.
    volumes = {row["volume"]: change(row) for row in read_ledger(ledger) if row["records"] and "volume" in row}
    for row in read_ledger(ledger):
        if row["records"]:
            row |= change(row)
        elif row["status"] == "ok":
            row |= volumes.get(row.get("volume"), {}) | {"records": 0}
        yield row
