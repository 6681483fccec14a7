"""A dataset's embeddings or images as a source of features."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import open_dataset
from imaging_io.dataset.arrays import decoded_arrays
from imaging_io.dataset.index import index_schema, read_index_file
from imaging_io.dataset.manifest import EMBEDDING, IMAGE, PIXEL_HASH, Manifest, array_features, index_columns
from imaging_io.errors import UsageError
from imaging_io.names import require_column
from transforms.core.split_names import TRAIN
from transforms.kernels import descriptors
from transforms.pca.chunks import Chunk, Columns, stage, vector_names
from transforms.pca.settings import PCASettings

_PIECE_RECORDS = 1024


class _Records(NamedTuple):
    index_file: str
    split: str
    start: int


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
            for split in pc.value_counts(self._index(name)["split"]).to_pylist():
                yield from (_Records(name, split["values"], at) for at in range(0, split["counts"], _PIECE_RECORDS))

    def chunk(self, piece: _Records, staged_path: str) -> Chunk:
        rows = self._index(piece.index_file).filter(pc.field("split") == piece.split).slice(piece.start, _PIECE_RECORDS)
        arrays = decoded_arrays(self._dataset.folder, rows, {self._array: self._dataset.features[self._array]})
        values = np.array([self._measure(array) for (array,) in arrays])
        if not self.columns.drop_missing and not (finite := np.isfinite(values).all(axis=1)).all():
            raise UsageError(
                f"Record {rows['id'][finite.argmin()]} of {self._dataset.folder} has numbers that are not finite. "
                "Pass --missing=drop to leave such records out."
            )
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        table = rows.select(self.columns.carried.names).append_column(self._array, vectors)
        return Chunk(self.columns, staged_path, stage(staged_path, table), fitted=piece.split == TRAIN)

    def _index(self, name: str) -> pa.Table:
        return read_index_file(self._dataset.folder, self._dataset.manifest, name)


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
