"""What the framework loaders share: which records a process takes, in what order, and features as plain arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.dataset.encodings import AXES
from imaging_io.dataset.manifest import (
    BOX_CLASSES,
    BOXES,
    EMBEDDING,
    IMAGE,
    Feature,
    Features,
    array_features,
    has_boxes,
    index_columns,
    indexed_features,
)
from imaging_io.dataset.rows import IndexRows, by_distinct
from imaging_io.errors import UsageError

_ABSENT = {"int64": -1, "float": np.nan, "bytes": ""}
_DTYPES: dict[str, Any] = {"int64": np.int64, "float": np.float32, "bytes": object}


class Feed:
    """One process's share of the records in the index `rows`. The features `sometimes_absent` get a has_NAME.

    label:            yield (image, label) pairs, of the records that have this feature or array, rather than dicts.
                      Where no image is stored, the embedding takes its place. For `boxes` the label is a dict, as
                      detection models take it: `boxes`, and their classes from 1 as `labels`.
    shuffle:          a new order at each pass, drawn from all shards. By default on for the train split only.
    seed:             of that order. Give every rank the same.
    rank, world_size: this process's share. No two ranks see the same record.
    even:             leave out fewer than `world_size` records, so that every rank takes as many steps.
                      By default on for a train split alone: evaluation must see every record.
    """

    def __init__(
        self,
        folder: str,
        features: Features,
        rows: IndexRows,
        sometimes_absent: Sequence[str],
        *,
        label: str | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        even: bool | None = None,
    ) -> None:
        if not 0 <= rank < world_size:
            raise UsageError(f"rank must be at least 0 and below world_size={world_size}, not {rank}.")
        if not features:
            raise UsageError(f"{folder} holds no records. sources.csv says why.")
        self._input = IMAGE if IMAGE in features else EMBEDDING
        self.has_boxes = has_boxes(features) and label in (None, BOXES)
        if self.has_boxes:
            features = {
                **features,
                BOXES: replace(features[BOXES], shape=(None, 4)),
                # A dataset without a single box has no classes, and must still give numbers.
                BOX_CLASSES: replace(
                    features[BOX_CLASSES], shape=(None,), classes=features[BOX_CLASSES].classes or ("",)
                ),
            }
        if label is not None:
            if label not in features:
                raise UsageError(f"{folder} has no feature {label!r}. It has: {', '.join(features)}.")
            if self._input not in array_features(features):
                raise UsageError(
                    f"{folder} stores no image or embedding to pair with {label!r}. Leave out label=, to get dicts."
                )
            wanted = (self._input, BOXES, BOX_CLASSES) if self.has_boxes else (self._input, label)
            features, sometimes_absent = {name: features[name] for name in wanted}, ()
            if not features[label].role:  # every record has every array
                rows = rows.filter(pc.field(label).is_valid())
        self.folder, self.arrays, self.features = folder, array_features(features), indexed_features(features)
        needed = {*self.features, *AXES, *index_columns(self.arrays)}
        self._rows = rows.select(name for name in rows.names if name in needed)
        self._label, self._flagged = label, [name for name in sometimes_absent if f"has_{name}" not in self.arrays]
        for_training = [name.startswith("train") for name in rows.column("split").unique().to_pylist()]
        self._shuffle = any(for_training) if shuffle is None else shuffle
        if even is None:
            even = all(for_training)  # a rank with a step more than the others waits for their gradients for ever
            if even and 0 < len(rows) < world_size:
                raise UsageError(
                    f"{folder} has {len(rows)} record(s) to train on, too few for {world_size} ranks "
                    "to take a step each. Use fewer ranks, or pass even=False."
                )
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._total = len(rows) - (len(rows) % world_size if even else 0)

    def __len__(self) -> int:
        return len(range(self._rank, self._total, self._world_size))

    def blocks(self, epoch: int, worker: int = 0, workers: int = 1, repeat: int = 0) -> Iterator[pa.Table]:
        """The index rows of one worker's records, a block at a time.

        `epoch` decides which records each rank and worker gets, so all of them must be given the same.
        `repeat` only reorders a worker's own.
        """
        share = slice(self._rank + worker * self._world_size, self._total, workers * self._world_size)
        if not self._shuffle:
            return self._rows.take(share).blocks()
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._rows))
        return self._rows.take(
            np.random.default_rng([self._seed, epoch, repeat + 1]).permutation(order[share])
        ).blocks()

    def columns(self, rows: pa.Table | None = None) -> dict[str, Any]:
        """The `tensor_columns` of a block, or of no rows."""
        return tensor_columns(self._rows.take(slice(0)).table() if rows is None else rows, self.features, self._flagged)

    def example(self, record: Mapping[str, Any]) -> Any:
        """What the loader yields for a record, or for a batch of them."""
        if self._label is None:
            return record
        if self.has_boxes:
            return record[self._input], {BOXES: record[BOXES], "labels": record[BOX_CLASSES] + 1}
        return record[self._input], record[self._label]


def tensor_columns(rows: pa.Table, features: Features, flagged: Sequence[str]) -> dict[str, Any]:
    """For each feature, an array with an item for each row; a list of arrays where their lengths vary.

    Those that are `flagged` get a has_NAME.
    """
    columns = {name: _column(rows[name].combine_chunks(), feature) for name, feature in features.items()}
    for name in flagged:
        columns.setdefault(f"has_{name}", rows[name].is_valid().to_numpy())
    return columns


def tensor_type(feature: Feature) -> str:
    """A text label with class names becomes the position of its class."""
    return "int64" if feature.classes and feature.type == "bytes" else feature.type


def _column(values: pa.Array, feature: Feature) -> Any:
    if not feature.shape:
        return _filled(values, feature)
    items = _filled(values.flatten(), feature)
    shape: Any = feature.shape
    if None in shape:
        ends = np.cumsum(values.value_lengths().fill_null(0).to_numpy()) // math.prod(shape[1:])
        return np.split(items.reshape(-1, *shape[1:]), ends)[:-1]
    dense = np.full((len(values), *shape), _ABSENT[tensor_type(feature)], items.dtype)
    dense[values.is_valid().to_numpy(zero_copy_only=False)] = items.reshape(-1, *shape)
    return dense


def _filled(values: pa.Array, feature: Feature) -> np.ndarray:
    if pa.types.is_dictionary(values.type):
        return by_distinct(values, lambda distinct: _filled(distinct, feature))
    kind = tensor_type(feature)
    if kind != feature.type:
        values = pc.index_in(values, pa.array(feature.classes, values.type))
    return values.fill_null(_ABSENT[kind]).to_numpy(zero_copy_only=False).astype(_DTYPES[kind])
