"""A dataset's embeddings or images as a source of features."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import open_dataset
from imaging_io.dataset.arrays import decoded_arrays
from imaging_io.dataset.index import index_schema, read_index_file
from imaging_io.dataset.manifest import (
    EMBEDDING,
    IMAGE,
    PIXEL_HASH,
    Feature,
    Manifest,
    array_features,
    index_columns,
    location_columns,
)
from imaging_io.dataset.vectors import VectorReader
from imaging_io.errors import UsageError
from imaging_io.names import require_column
from transforms.core.split_names import TRAIN
from transforms.kernels import descriptors
from transforms.pca.chunks import Chunk, Columns, stage, vector_names
from transforms.pca.settings import PCASettings

_PIECE_RECORDS = 1024  # at least
# Of one split in one file of the index, which each of them reads whole. A vector is far less work than an image.
_MOST_PIECES = {EMBEDDING: 4, IMAGE: 32}


class _Records(NamedTuple):
    index_file: str
    split: str
    start: int
    size: int


@dataclass(frozen=True, kw_only=True)
class _EmbeddingChunk(Chunk):
    """Its file has index rows. The vectors stay in the dataset, since a copy would be as large as that."""

    folder: str
    feature: Feature

    def _tables(self, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        needed = dict.fromkeys([*names, "id", "shard", *location_columns(EMBEDDING)])
        for rows in super()._tables([name for name in needed if name != EMBEDDING], size):
            values = VectorReader(self.folder, pa.table(rows), EMBEDDING, self.feature).read(np.arange(len(rows)))
            yield rows.append_column(EMBEDDING, _as_column(values, rows["id"], self.folder, self.columns))


class DatasetSource:
    def __init__(self, folder: str, settings: PCASettings, fitted_on: Sequence[str]) -> None:
        """`fitted_on` has the columns of --model, if there is one."""
        self._dataset = open_dataset(folder, accept_failed=True)
        manifest = self._dataset.manifest
        if not manifest.records():
            raise UsageError(f"{folder} has no records; its sources.csv says why. PCA needs at least two.")
        if not settings.model and not manifest.records(TRAIN):
            raise UsageError(f"{folder} has no split named train to fit on. Re-split it with repack, or pass --model.")
        kind = settings.features or _default_features(manifest, fitted_on)
        self._array = EMBEDDING if kind == EMBEDDING else IMAGE
        self._measure, names = _measuring(manifest, kind, _last_axis(folder, manifest, self._array))
        located = {PIXEL_HASH, *index_columns(array_features(manifest.features))} - {"split", "source"}
        carried = pa.schema(field for field in index_schema(manifest.features) if field.name not in located)
        if settings.color_by:
            require_column(settings.color_by, carried.names, "--color_by", folder)
        self.columns = Columns(names, {self._array: len(names)}, carried, settings.missing == "drop", numbered=False)
        failed = manifest.sources.get("failed")
        self.notes: Sequence[str] = (
            [f"The dataset lacks {failed:,} failed source(s); see its sources.csv."] if failed else []
        )

    def pieces(self) -> Iterator[_Records]:
        for name in self._dataset.manifest.index:
            splits = read_index_file(self._dataset.folder, self._dataset.manifest, name, ["split"])["split"]
            for split in pc.value_counts(splits).to_pylist():
                count = max(_PIECE_RECORDS, math.ceil(split["counts"] / _MOST_PIECES[self._array]))
                yield from (_Records(name, split["values"], at, count) for at in range(0, split["counts"], count))

    def chunk(self, piece: _Records, staged_path: str) -> Chunk:
        folder, feature = self._dataset.folder, self._dataset.features[self._array]
        rows = read_index_file(folder, self._dataset.manifest, piece.index_file)
        rows = rows.filter(pc.field("split") == piece.split).slice(piece.start, piece.size)
        fitted = piece.split == TRAIN
        if self._array == EMBEDDING:
            count = stage(staged_path, rows)
            return _EmbeddingChunk(self.columns, staged_path, count, fitted=fitted, folder=folder, feature=feature)
        values = np.array([self._measure(image) for (image,) in decoded_arrays(folder, rows, {IMAGE: feature})])
        column = _as_column(values, rows["id"], folder, self.columns)
        table = rows.select(self.columns.carried.names).append_column(IMAGE, column)
        return Chunk(self.columns, staged_path, stage(staged_path, table), fitted=fitted)


def _as_column(values: np.ndarray, ids: pa.Array, folder: str, columns: Columns) -> pa.Array:
    if not columns.drop_missing and not (finite := np.isfinite(values).all(axis=1)).all():
        raise UsageError(
            f"Record {ids[finite.argmin()]} of {folder} has numbers that are not finite. "
            "Pass --missing=drop to leave such records out."
        )
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _default_features(manifest: Manifest, fitted_on: Sequence[str]) -> str:
    if not fitted_on:
        return EMBEDDING if EMBEDDING in array_features(manifest.features) else "descriptor"
    by_first_name = {vector_names(EMBEDDING, 1)[0]: EMBEDDING, descriptors.pixel_names(1)[0]: "pixels"}
    return by_first_name.get(fitted_on[0], "descriptor")


def _last_axis(folder: str, manifest: Manifest, array: str) -> int:
    """The embeddings' length, or the images' channels."""
    feature = array_features(manifest.features).get(array)
    if feature is None or (array == EMBEDDING and feature.role != "vector"):
        wanted = "vector named embedding" if array == EMBEDDING else "image"
        raise UsageError(
            f"{folder} stores no {wanted} to take features from. Choose other --features, or build it with one."
        )
    if (size := feature.shape[-1]) is None:
        what = "length" if array == EMBEDDING else "number of channels"
        raise UsageError(f"The {array}s of {folder} differ in their {what}, so they cannot be compared.")
    return size


def _measuring(manifest: Manifest, kind: str, size: int) -> tuple[Callable[[np.ndarray], np.ndarray], Sequence[str]]:
    """What turns a record's array into its features, and their names."""
    if kind == EMBEDDING:
        return np.asarray, vector_names(EMBEDDING, size)
    if kind == "pixels":
        return descriptors.reduce_pixels, descriptors.pixel_names(size)
    describe = functools.partial(descriptors.describe, on_glass=manifest.kind == "slides")
    return describe, descriptors.descriptor_names(size)
