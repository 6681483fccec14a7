"""Turns a table or a dataset into chunks of feature rows."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import apache_beam as beam
import pyarrow as pa

from imaging_io import storage
from imaging_io.dataset.manifest import MANIFEST_NAME, MARKER
from imaging_io.errors import UsageError
from imaging_io.listing import list_files, obstacle_error
from imaging_io.names import loose
from transforms.core.step import Gather, Step
from transforms.pca import output
from transforms.pca.chunks import Chunk, Source
from transforms.pca.dataset_source import DatasetSource
from transforms.pca.model import Model
from transforms.pca.settings import DEFAULT_COMPONENTS, MAX_COLUMNS, PCASettings
from transforms.pca.table_sources import CARRIED_TYPES, ParquetSource, TextSource


class AssembleFeatures(beam.PTransform):
    """Applied to the pipeline; gives Chunks. Text is parsed and images are decoded once, and in parallel."""

    def __init__(self, settings: PCASettings) -> None:
        super().__init__()
        output.check_output(settings)
        self.source = open_source(settings)
        self._folder = settings.output

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[Chunk]:
        staged = (
            begin
            | beam.Impulse()
            | "Cut" >> Step(self._folder, _cut, self.source)
            | "SpreadPieces" >> beam.Reshuffle()
            | "Stage" >> Step(self._folder, _stage, self.source, self._folder)
        )
        return staged | "Number" >> Gather(self._folder, _number) | "SpreadParts" >> beam.Reshuffle()


def open_source(settings: PCASettings) -> Source:
    """Chooses the features, and makes the checks that need no more than the input's first rows."""
    model = Model.read(settings.model, settings.components) if settings.model else None
    source = _source(settings, model.columns if model else settings.columns)
    count, components = len(source.columns.names), settings.components or DEFAULT_COMPONENTS
    if model:
        if [*map(loose, source.columns.names)] != [*map(loose, model.columns)]:
            raise UsageError(
                f"{settings.model} was fitted on {len(model.columns)} columns ({model.columns[0]}...), but --input "
                f"gives {count} ({source.columns.names[0]}...). Give data of the same kind, or fit a new model."
            )
    elif count > MAX_COLUMNS:
        remedy = "Choose other --features" if isinstance(source, DatasetSource) else "Choose fewer --columns"
        raise UsageError(f"--input gives {count:,} columns, and the limit is {MAX_COLUMNS:,}. {remedy}.")
    elif components > count:
        raise UsageError(f"--components={components} is more than the {count} column(s). Ask for {count} or fewer.")
    return source


def _source(settings: PCASettings, asked: Sequence[str]) -> Source:
    folder = settings.input[0].removesuffix(f"/{MANIFEST_NAME}")
    marks = (storage.join(folder, MANIFEST_NAME), storage.join(folder, MARKER))
    if any(map(storage.stat, marks)):
        if len(settings.input) > 1 or settings.columns:
            raise UsageError(f"{folder} is a dataset, so it must be the only --input, and takes no --columns.")
        return DatasetSource(folder, settings, asked)
    if settings.features:
        raise UsageError(
            f"--features is for a dataset, and {folder} has no {MANIFEST_NAME}. For a table, use --columns."
        )
    paths = _table_files(settings)
    is_parquet = storage.read_ranges(paths[0], [(0, 4)]) == [b"PAR1"]
    return (ParquetSource if is_parquet else TextSource)(paths, settings, asked)


def _table_files(settings: PCASettings) -> list[str]:
    if all(map(storage.stat, settings.input)):  # so a .txt file is a table here, and not a list of files
        return list(dict.fromkeys(settings.input))
    # Spark leaves _SUCCESS and .crc files beside its Parquet files.
    files = list_files(settings.input, output=settings.output)
    if closed := [file.path for file in files if file.obstacle and obstacle_error(file).status == "failed"]:
        raise UsageError(f"{closed[0]} may not be read. Mend its permissions, or name the tables in --input.")
    paths = [file.path for file in files if not file.obstacle]
    if tables := [path for path in paths if not posixpath.basename(path).startswith(("_", "."))]:
        return tables
    raise UsageError(f"--input holds no table, only files such as {paths[0]}.")


def _cut(_: bytes, source: Source) -> Iterator[tuple[int, Any]]:
    yield from enumerate(source.pieces())


def _stage(numbered: tuple[int, Any], source: Source, folder: str) -> Iterator[Chunk]:
    number, piece = numbered
    yield replace(source.chunk(piece, output.staged_path(folder, number)), number=number)


def _number(staged: Sequence[Chunk]) -> Iterator[Chunk]:
    """Gives each chunk its place among all rows, and all chunks one type for each column of text."""
    chunks = sorted((chunk for chunk in staged if chunk.rows), key=lambda chunk: chunk.number)
    if not chunks:
        raise UsageError("--input has no rows. PCA needs at least two.")
    columns, first, total = chunks[0].columns, 0, sum(chunk.rows for chunk in chunks)
    types = {name: max((chunk.fits[name] for chunk in chunks), key=CARRIED_TYPES.index) for name in chunks[0].fits}
    types = {name: kind for name, kind in types.items() if kind != pa.null()}
    carried = pa.schema(field.with_type(types.get(field.name, field.type)) for field in columns.carried)
    columns = replace(columns, carried=carried)
    for number, chunk in enumerate(chunks):
        yield replace(chunk, columns=columns, fits={}, number=number, first=first, total=total)
        first += chunk.rows
