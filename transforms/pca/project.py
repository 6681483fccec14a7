"""Projects every row, and writes the scores, the plot and the model."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.names import find_column
from transforms.core.step import Step
from transforms.pca import output
from transforms.pca.chunks import Chunk, FeatureRows
from transforms.pca.model import MODEL_NAME, Model
from transforms.pca.settings import PCASettings
from transforms.pca.table_sources import as_type

POSITION = "row"
PLOTTED_ROWS = 10_000
_ROW_GROUP_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Scores:
    """A chunk's scores, computed a batch at a time as they are read."""

    chunk: Chunk
    model: Model

    def schema(self) -> pa.Schema:
        columns = self.chunk.columns
        ours = [pa.field(f"pc{number + 1}", pa.float64()) for number in range(len(self.model.components))]
        ours += [pa.field(POSITION, pa.int64())] * columns.numbered
        taken = {field.name for field in ours}
        for field in columns.carried:
            name = field.name
            while name.lower() in taken or (name != field.name and name in columns.carried.names):
                name = f"input_{name}"
            ours.append(pa.field(name, field.type))
        return pa.schema(ours)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        schema = self.schema()
        return (pa.record_batch(self._arrays(batch), schema) for batch in self.chunk.batches(carry=True))

    def _arrays(self, batch: FeatureRows) -> list[pa.Array]:
        columns = self.chunk.columns
        ours = [*self.model.transform(batch.values.T).T, *[batch.positions] * columns.numbered]
        return [*map(pa.array, ours), *(as_type(batch.carried[field.name], field.type) for field in columns.carried)]


class ProjectPCA(beam.PTransform):
    """From Chunks to their Scores under a model: that of FitPCA, or with none given, that of --model."""

    def __init__(self, settings: PCASettings, model: beam.PCollection[Model] | None = None) -> None:
        super().__init__()
        self._settings, self._model = settings, model

    def expand(self, chunks: beam.PCollection[Chunk]) -> beam.PCollection[Scores]:
        if self._model is not None:
            return chunks | beam.Map(Scores, beam.pvalue.AsSingleton(self._model))
        if not self._settings.model:
            raise UsageError("ProjectPCA needs the output of FitPCA, or the setting `model`.")
        return chunks | beam.Map(Scores, Model.read(self._settings.model, self._settings.components))


class WriteScores(beam.PTransform):
    """Writes scores/, then pca.png, then model.json. Earlier results stay until the new model is known."""

    def __init__(self, settings: PCASettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, scores: beam.PCollection[Scores]) -> beam.PCollection[None]:
        folder, color_by = self._settings.output, self._settings.color_by
        model = scores | "Begin" >> Step(folder, _begin, folder)
        written = scores | "Write" >> Step(folder, _write, beam.pvalue.AsSingleton(model), folder, color_by)
        return model | "Finish" >> Step(folder, _finish, beam.pvalue.AsList(written), folder, color_by)


class _WrittenScores(NamedTuple):
    number: int
    rows: int
    dropped: int
    plotted: pa.Table


def _begin(scores: Scores, folder: str) -> Iterator[Model]:
    if scores.chunk.number == 0:
        output.withdraw_model(folder)
        yield scores.model


def _write(scores: Scores, _begun: Model, folder: str, color_by: str | None) -> Iterator[_WrittenScores]:
    chunk, schema = scores.chunk, scores.schema()
    carried = chunk.columns.carried.names
    shown = schema.names[: min(len(scores.model.components), 2)]
    if colour := color_by and find_column(color_by, carried):
        shown.append(schema.names[len(schema) - len(carried) + carried.index(colour)])
    rng, rows, plotted = np.random.default_rng(chunk.first), 0, [schema.empty_table().select(shown)]
    with (
        storage.create(output.scores_path(folder, chunk.number)) as stream,
        pq.ParquetWriter(stream, schema, use_dictionary=carried) as writer,
    ):
        for table in _row_groups(scores):
            writer.write_table(table)
            rows += len(table)
            plotted.append(
                table.select(shown).take(np.flatnonzero(rng.random(len(table)) < PLOTTED_ROWS / chunk.total))
            )
    yield _WrittenScores(chunk.number, rows, chunk.rows - rows, pa.concat_tables(plotted))


def _row_groups(scores: Scores) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for batch in scores:
        waiting.append(batch)
        if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _finish(model: Model, written: Sequence[_WrittenScores], folder: str, color_by: str | None) -> Iterator[None]:
    from transforms.pca.plot import draw_plot

    written = sorted(written, key=lambda one: one.number)
    rows, dropped = sum(one.rows for one in written), sum(one.dropped for one in written)
    if not rows:
        raise UsageError(f"All {dropped:,} rows lack a number in some column, so there is nothing to project.")
    plotted = pa.concat_tables(one.plotted for one in written)
    storage.write_bytes(storage.join(folder, output.PLOT_NAME), draw_plot(plotted, model, color_by, rows))
    output.sweep(folder, len(written))
    stored = model.to_json() | {"projected_rows": rows, "dropped_rows": dropped}
    storage.write_bytes(storage.join(folder, MODEL_NAME), json.dumps(stored, indent=1).encode())
    yield None
