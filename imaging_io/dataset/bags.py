"""A dataset's vectors, a slide, series or patient at a time, as multiple-instance learning takes them."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from imaging_io.dataset.loaders.bag_feed import BagFeed, Columns, bag_columns
from imaging_io.dataset.manifest import (
    EMBEDDING,
    REGION,
    REGION_OVERLAP,
    Feature,
    Features,
    array_features,
    index_columns,
    indexed_features,
    location_columns,
)
from imaging_io.dataset.rows import IndexRows, by_distinct, changes
from imaging_io.dataset.vectors import VectorReader
from imaging_io.errors import UsageError
from imaging_io.storage.probes import crc32c

if TYPE_CHECKING:
    import tensorflow as tf
    import torch

COORDINATES = "coordinates"
_KEYS = {"slide": "slide_id", "series": "series_uid", "patient": "group"}
_OF_PATIENT = ("group", "split", "fold")
_OF_SCAN = {
    "slide_id": ("slide_id", "source", "level0_size", "level0_width", "level0_height"),
    "series_uid": ("series_uid", "study_uid"),
}
SLICE_ORDER = ("series_uid", "stack", "slice_index")


class Bags:
    """The index `rows` as bags, in order of their names. A bag is a dict of vectors, their coordinates, and labels.

    by:         slide, series or patient. By default whichever of the first two the dataset has.
    array:      the array of vectors.
    labels:     the features to give once a bag, which must not differ within one. By default `bag_labels`.
    per_record: the features to give for each vector instead.
    max_size:   a larger bag gives a random draw of this many, in their order.
    seed:       of that draw, which otherwise depends on the bag alone.
    """

    def __init__(
        self,
        folder: str,
        features: Features,
        rows: IndexRows,
        *,
        by: str | None = None,
        array: str = EMBEDDING,
        labels: Sequence[str] | None = None,
        per_record: Sequence[str] = (),
        max_size: int | None = None,
        seed: int = 0,
    ) -> None:
        if max_size is not None and operator.index(max_size) < 1:
            raise UsageError(f"max_size must be at least 1, or None for whole bags, not {max_size}.")
        if operator.index(seed) < 0:
            raise UsageError(f"seed must be at least 0, not {seed}.")
        self.folder, self._array, self._seed, self._max_size = folder, array, seed, max_size
        vectors = _vector_feature(folder, features, array)
        self._width, self._key = vectors.shape[0], _key(folder, features, by)
        self._shared, self._per_record = _chosen(folder, features, self._key, labels, per_record)
        rows = rows.sort_by([*dict.fromkeys((self._key, *(name for name in SLICE_ORDER if name in features)))])
        self._bounds = rows.bounds(self._key)
        if differing := find_disagreement(rows.column, self._key, self._shared):
            bag, name, (one, other) = differing
            raise UsageError(
                f"In {folder}, {name!r} is both {one!r} and {other!r} in the bag of {self._key} {bag!r}. Pass "
                f"per_record=[{name!r}] for each vector's own value, name only the labels that you need in "
                "labels=[...], or filter the dataset first."
            )
        self.index = rows.select(self._shared).take(self._bounds[:-1]).table()  # row n describes bags[n]
        self._rows = rows
        self._coordinates = {} if (found := _coordinates(rows)) is None else {COORDINATES: found}
        self._values = self.index.to_pylist()
        located = ("shard", *location_columns(array))
        self._vectors = VectorReader(folder, pa.table({one: rows.column(one) for one in located}), array, vectors)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Bags({self.folder!r}, {len(self)} by {self._key})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            raise TypeError("Bags are indexed by one position. To choose some, call dataset.filter(...).bags().")
        return self._read(position, self._columns, 0) | self._values[position]

    @cached_property
    def _columns(self) -> Columns:
        return self._coordinates | {name: _to_numpy(self._rows.column(name)) for name in self._per_record}

    def _read(self, position: int, columns: Columns, epoch: int) -> Columns:
        """A bag's vectors, and its part of `columns`, which have an item for each record."""
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no bag {position} among {len(self)}.")
        position %= len(self)
        members = np.arange(*self._bounds[position : position + 2])
        if self._max_size and len(members) > self._max_size:
            name = crc32c(self._values[position][self._key].encode())
            members = np.sort(np.random.default_rng([self._seed, epoch, name]).choice(members, self._max_size, False))
        parts = {name: column.take(members, axis=0) for name, column in columns.items()}
        return {self._array: self._vectors.read(members), **parts}

    def to_torch(self) -> "torch.utils.data.Dataset":
        """The bags by position, for a DataLoader with batch_size=None."""
        from imaging_io.dataset.loaders.torch_bags import TorchBags

        return TorchBags(self._feed())

    def to_tensorflow(self, *, shuffle: bool = False) -> "tf.data.Dataset":
        """A bag at a time. With `shuffle`, each pass has a new order, and a new draw for `max_size`."""
        from imaging_io.dataset.loaders.tensorflow_bags import tensorflow_bags

        return tensorflow_bags(self._feed(), self._array, self._width, shuffle, self._seed)

    def _feed(self) -> BagFeed:
        shared = bag_columns(self._rows.take(self._bounds[:-1]), self._shared)
        return BagFeed(shared, self._coordinates | bag_columns(self._rows, self._per_record), self._read)


def bag_labels(features: Features) -> list[str]:
    """The labels that can describe a whole bag. The region that annotations give is each record's own."""
    own = REGION if REGION_OVERLAP in features else None  # otherwise it is a column of the label table
    return [name for name, feature in features.items() if feature.label and not feature.shape and name != own]


class Disagreement(NamedTuple):
    bag: str
    feature: str
    values: list[Any]  # two of them


def find_disagreement(column: Callable[[str], pa.Array], key: str, features: Iterable[str]) -> Disagreement | None:
    """The first of these features that differs within a bag. The rows are sorted by `key`, which names their bags."""
    continues_bag = ~changes(bags := column(key))
    for name in features:
        if (differs := changes(values := column(name)) & continues_bag).any():
            at = int(differs.argmax())
            return Disagreement(bags[at].as_py(), name, values[at - 1 : at + 1].to_pylist())
    return None


def _vector_feature(folder: str, features: Features, array: str) -> Feature:
    vectors = {name: feature for name, feature in array_features(features).items() if feature.role == "vector"}
    if array not in vectors:
        remedy = f"Pass array= one of: {', '.join(vectors)}." if vectors else "Make the dataset with --encoder."
        raise UsageError(f"{folder} has no array of vectors named {array!r}. {remedy}")
    if not vectors[array].shape[0]:
        raise UsageError(f"The vectors {array!r} of {folder} differ in length. Make them all with one encoder.")
    return vectors[array]


def _key(folder: str, features: Features, by: str | None) -> str:
    known = {word: key for word, key in _KEYS.items() if key in features}
    if by is None:
        by = next((word for word in known if word != "patient"), None)
    if by not in known:
        raise UsageError(f"{folder} has no bags by={by!r}. Pass one of: {', '.join(known)}.")
    return known[by]


def _chosen(
    folder: str, features: Features, key: str, labels: Sequence[str] | None, per_record: Sequence[str]
) -> tuple[dict[str, Feature], dict[str, Feature]]:
    """The features that a bag has once, and those that it has for each vector."""
    indexed = indexed_features(features) | index_columns(())
    single = {name: feature for name, feature in indexed.items() if not feature.shape and name != COORDINATES}
    if isinstance(labels, str) or isinstance(per_record, str):
        raise UsageError('labels and per_record take lists of names, as in labels=["diagnosis"].')
    if labels is None:
        labels = [name for name in bag_labels(features) if name in single]
    for name in (*labels, *per_record):
        if name not in single:
            raise UsageError(f"{folder} has no feature {name!r} of one value a record. It has: {', '.join(single)}.")
    of_scan = [name for scan, names in _OF_SCAN.items() if scan in features for name in names]
    each = [*per_record, *(of_scan if key == _KEYS["patient"] else ())]
    once = [name for name in (*of_scan, *_OF_PATIENT, *labels) if name not in each]
    return (
        {name: single[name] for name in (key, *once) if name in single},
        {name: single[name] for name in each if name in single and name != key},
    )


def _to_numpy(column: pa.Array) -> np.ndarray:
    is_text = pa.types.is_dictionary(column.type)
    return by_distinct(column, _to_numpy) if is_text else column.to_numpy(zero_copy_only=False)


def _coordinates(rows: IndexRows) -> np.ndarray | None:
    if {"slide_id", "x", "y"} <= set(rows.names):
        return np.column_stack([_to_numpy(rows.column(axis)) for axis in "xy"])
    if "image_position" in rows.names:
        positions = rows.column("image_position")
        found = np.full((len(rows), 3), np.nan, np.float32)
        found[positions.is_valid().to_numpy(zero_copy_only=False)] = positions.flatten().to_numpy().reshape(-1, 3)
        return found
    return None
