"""A dataset's images as a source of features."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import open_dataset
from imaging_io.dataset.arrays import decoded_arrays
from imaging_io.dataset.index import index_schema, read_index_file
from imaging_io.dataset.manifest import IMAGE, array_features, index_columns
from imaging_io.errors import UsageError
from imaging_io.names import require_column
from transforms.core.split_names import TRAIN
from transforms.kernels import descriptors
from transforms.pca.chunks import Chunk, Columns, stage
from transforms.pca.settings import PCASettings

_PIECE_RECORDS = 1024
_VECTOR = IMAGE  # the column of an image's measurements; no column of the index can have this name


class _Records(NamedTuple):
    index_file: str
    split: str
    start: int


class DatasetSource:
    def __init__(self, folder: str, settings: PCASettings, pixels: bool) -> None:
        self._dataset = open_dataset(folder, accept_failed=True)
        manifest = self._dataset.manifest
        if not manifest.records():
            raise UsageError(f"{folder} has no records; its sources.csv says why. PCA needs at least two.")
        if not settings.model and not manifest.records(TRAIN):
            raise UsageError(f"{folder} has no split named train to fit on. Re-split it with repack, or pass --model.")
        channels = manifest.features[IMAGE].shape[-1]
        if channels is None:
            raise UsageError(f"The images of {folder} differ in their number of channels, so they cannot be compared.")
        describe = functools.partial(descriptors.describe, on_glass=manifest.kind == "slides")
        self._measure: Callable[[np.ndarray], np.ndarray] = descriptors.reduce_pixels if pixels else describe
        names = (descriptors.pixel_names if pixels else descriptors.descriptor_names)(channels)
        located = index_columns(array_features(manifest.features)).keys() - {"split", "source"}
        carried = pa.schema(field for field in index_schema(manifest.features) if field.name not in located)
        if settings.color_by:
            require_column(settings.color_by, carried.names, "--color_by", folder)
        self.columns = Columns(names, {_VECTOR: len(names)}, carried, settings.missing == "drop", numbered=False)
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
        images = decoded_arrays(self._dataset.folder, rows, {IMAGE: self._dataset.features[IMAGE]})
        values = np.array([self._measure(image) for (image,) in images])
        if not self.columns.drop_missing and not (finite := np.isfinite(values).all(axis=1)).all():
            raise UsageError(
                f"Record {rows['id'][finite.argmin()]} of {self._dataset.folder} has pixels that are not finite. "
                "Pass --missing=drop to leave such records out."
            )
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        table = rows.select(self.columns.carried.names).append_column(_VECTOR, vectors)
        return Chunk(self.columns, staged_path, stage(staged_path, table), fitted=piece.split == TRAIN)

    def _index(self, name: str) -> pa.Table:
        return read_index_file(self._dataset.folder, self._dataset.manifest, name)
