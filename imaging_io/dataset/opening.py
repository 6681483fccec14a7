"""A finished dataset, as a sequence of records."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import storage
from imaging_io.dataset.arrays import decoded_arrays
from imaging_io.dataset.bags import SLICE_ORDER, Bags
from imaging_io.dataset.encodings import PICTURE_ENCODINGS, planar
from imaging_io.dataset.loaders.feed import Feed
from imaging_io.dataset.manifest import (
    BOX_CLASSES,
    BOXES,
    Feature,
    Features,
    Manifest,
    array_features,
    finished_manifest,
    has_boxes,
    indexed_features,
)
from imaging_io.dataset.rows import IndexRows
from imaging_io.dataset.shards import measure_shard
from imaging_io.errors import UsageError

if TYPE_CHECKING:
    import tensorflow as tf
    import torch

_PROBLEMS_SHOWN = 10


def open_dataset(path: str | os.PathLike[str], *, accept_failed: bool = False) -> "Dataset":
    """Opens the dataset in a local folder, or on any Beam filesystem.

    A dataset whose run had more failed sources than --max_failed allowed opens only with `accept_failed`.
    """
    folder = storage.absolute(os.fspath(path))
    manifest = finished_manifest(folder)
    if manifest.too_many_failed and not accept_failed:
        raise UsageError(
            f"{folder} lacks {manifest.sources['failed']} failed source(s), more than its run allowed. "
            "Mend what sources.csv names and run again with --mode=append, or pass accept_failed=True to use the rest."
        )
    return Dataset(folder, manifest)


class Dataset:
    """All of a dataset's records, or a selection of them.

    A record is a dict of its features, with each stored array (such as `image`) decoded, lists as arrays too,
    and None for an absent feature.
    """

    def __init__(self, folder: str, manifest: Manifest, selection: IndexRows | None = None) -> None:
        self.folder, self.manifest, self._selection = folder, manifest, selection
        self._length = manifest.records() if selection is None else len(selection)

    @property
    def features(self) -> Features:
        return self.manifest.features

    @property
    def counts(self) -> dict[str, int]:
        """Records by split."""
        if self._selection is None:
            return {name: self.manifest.records(name) for name in self.manifest.splits}
        return self._rows.counts("split")

    @cached_property
    def index(self) -> pa.Table:
        """A row per record, with all but its arrays. Row n describes `dataset[n]`."""
        return self._rows.table()

    @cached_property
    def _rows(self) -> IndexRows:
        return IndexRows.read(self.folder, self.manifest) if self._selection is None else self._selection

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Dataset({self.folder!r}, counts={self.counts}, features={list(self.features)})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._records(self._rows.blocks())

    def __getitem__(self, position: int | slice) -> Any:
        """The record at a position, or the selection that a slice names."""
        if isinstance(position, slice):
            return self._of(self._rows.take(position))
        if isinstance(position, str):
            raise TypeError(f"A dataset is indexed by position. For a split, call .split({position!r}).")
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no record {position} among {len(self)}.")
        return next(self._records([self._rows.packed_row(operator.index(position))]))

    def shuffled(self, seed: int = 0) -> "Dataset":
        """The same records in a random order."""
        return self._of(self._rows.take(np.random.default_rng(seed).permutation(len(self))))

    def filter(self, condition: pc.Expression) -> "Dataset":
        """The records that meet a condition on the index, such as `pyarrow.compute.field("fold") != 0`."""
        return self._of(self._rows.filter(condition))

    def split(self, name: str | None) -> "Dataset":
        """The records of one split, or of all for None."""
        if name is None:
            return self
        if name not in self.manifest.splits:
            raise UsageError(f"{self.folder} has no split {name!r}. It has: {', '.join(self.manifest.splits)}.")
        return self.filter(pc.field("split") == name)

    def slide(self, slide_id: str) -> "Dataset":
        return self._of(self._having("slide_id", slide_id))

    def series(self, series_uid: str) -> "Dataset":
        """The records of one DICOM series, stack by stack, with slices in order."""
        order = [name for name in SLICE_ORDER if name in self.features]
        return self._of(self._having("series_uid", series_uid).sort_by(order))

    def bags(self, split: str | None = None, **options: Any) -> Bags:
        """Each slide's or patient's vectors together. `bags.Bags` lists the options."""
        return Bags(self.folder, self.features, self.split(split)._rows, **options)

    def to_tensorflow(self, split: str | None = None, **options: Any) -> "tf.data.Dataset":
        """Decoded records with channels last, not yet batched. `loaders.feed.Feed` lists the options."""
        from imaging_io.dataset.loaders.tensorflow import tensorflow_dataset

        return tensorflow_dataset(self._feed(split, options))

    def to_torch(self, split: str | None = None, **options: Any) -> "torch.utils.data.IterableDataset":
        """Decoded records with channels first, for a DataLoader. `loaders.feed.Feed` lists the options."""
        from imaging_io.dataset.loaders.torch import TorchDataset, process_rank

        return TorchDataset(self._feed(split, process_rank() | options))

    def verify(self) -> None:
        """Reads every shard of the dataset. Raises UsageError, naming them, where counts or checksums are wrong."""
        indexed = IndexRows.read(self.folder, self.manifest).counts("shard")
        problems = []
        for shard in itertools.chain(*self.manifest.splits.values()):
            path = storage.join(self.folder, shard.path)
            if storage.stat(path) is None:
                problems.append(f"{shard.path} is missing")
            elif measure_shard(path) != (shard.bytes, shard.checksum):
                problems.append(f"{shard.path} has the wrong size or checksum")
            elif (count := indexed.get(shard.path, 0)) != shard.records:
                problems.append(f"{shard.path} has {shard.records} records, but {count} in the index")
        if problems:
            raise UsageError(
                f"{self.folder} has {len(problems)} damaged shard(s): {'; '.join(problems[:_PROBLEMS_SHOWN])}. "
                "Copy the dataset again, or rebuild it."
            )

    def _feed(self, split: str | None, options: dict[str, Any]) -> Feed:
        # Judged before the split is taken, so that every split's records have the same keys.
        sometimes_absent = [name for name in indexed_features(self.features) if self._rows.has_nulls(name)]
        return Feed(self.folder, self.features, self.split(split)._rows, sometimes_absent, **options)

    def _records(self, blocks: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
        arrays, indexed = array_features(self.features), indexed_features(self.features)
        lists = [name for name, feature in indexed.items() if feature.shape]
        with_boxes = has_boxes(indexed)
        for rows in blocks:
            decoded = decoded_arrays(self.folder, rows, arrays)
            for values, row in zip(decoded, rows.select(list(indexed)).to_pylist(), strict=True):
                record: dict[str, Any] = dict(zip(arrays, map(_for_keeping, values, arrays.values()), strict=True))
                record.update(row)
                for name in lists:
                    record[name] = None if row[name] is None else np.array(row[name])
                if with_boxes and row[BOXES] is not None:
                    record[BOXES], record[BOX_CLASSES] = record[BOXES].reshape(-1, 4), np.array(row[BOX_CLASSES], str)
                yield record

    def _of(self, selection: IndexRows) -> "Dataset":
        return Dataset(self.folder, self.manifest, selection)

    def _having(self, name: str, value: str) -> IndexRows:
        if name in self.features and len(found := self._rows.having(name, value)):
            return found
        raise UsageError(f"No record of {self.folder} has the {name} {value!r}. sources.csv lists what went into it.")


def _for_keeping(values: np.ndarray, feature: Feature) -> np.ndarray:
    """In the feature's layout, and in memory of its own: a record that is kept must not keep its neighbours too."""
    values = planar(values) if feature.layout == "chw" else values
    return values if feature.encoding in PICTURE_ENCODINGS else values.copy("K")
