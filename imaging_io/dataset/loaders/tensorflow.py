"""A dataset as a tf.data.Dataset. Python fetches many records at a time, and TensorFlow decodes JPEG and PNG."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from imaging_io.dataset.arrays import FetchedArrays, fetch_arrays
from imaging_io.dataset.encodings import PICTURE_ENCODINGS
from imaging_io.dataset.loaders.feed import Feed, tensor_type
from imaging_io.dataset.manifest import Feature

_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
_LENGTH = "/length of the list"
_PICTURE_FETCH_BYTES, _RAW_FETCH_BYTES = 2**20, 16 * 2**20  # enough to hide the cost of a call into Python


def tensorflow_dataset(feed: Feed) -> tf.data.Dataset:
    features, epochs = feed.arrays | feed.features, itertools.count()
    signature = {name: _spec(features.get(name)) for name in (*feed.arrays, *feed.columns())}
    pictures = {name: feature for name, feature in feed.arrays.items() if feature.encoding in PICTURE_ENCODINGS}
    fetch_bytes = _PICTURE_FETCH_BYTES if pictures == feed.arrays else _RAW_FETCH_BYTES
    shapes_vary = any(None in feature.shape for name, feature in feed.arrays.items() if name not in pictures)
    # Such as boxes. They cross into TensorFlow padded, since a call for each record costs as much as its JPEG.
    lists = [name for name, feature in feed.features.items() if None in feature.shape]
    signature |= {name + _LENGTH: tf.TensorSpec([None], tf.int64) for name in lists}

    def one_pass() -> Iterator[dict[str, Any]]:
        batches = _batches(feed, next(epochs), fetch_bytes)
        # Arrays of different shapes cannot share a tensor.
        return itertools.chain.from_iterable(map(_batches_of_one, batches)) if shapes_vary else batches

    def unbatched(batches: tf.data.Dataset) -> tf.data.Dataset:
        return batches.prefetch(2).unbatch().apply(tf.data.experimental.assert_cardinality(len(feed)))

    def decode(record: dict[str, tf.Tensor]) -> Any:
        record = record | {name: _decode_picture(record[name], one) for name, one in pictures.items()}
        for name in lists:
            record[name] = record[name][: record.pop(name + _LENGTH)]
        return feed.example(record)

    batches = tf.data.Dataset.from_generator(one_pass, output_signature=signature)
    if not (pictures or lists):  # a call for each record would cost more than all the rest
        return unbatched(batches.map(feed.example))
    # Last, so that TensorFlow fuses it with the caller's batch().
    return unbatched(batches).map(decode, num_parallel_calls=tf.data.AUTOTUNE)


def _spec(feature: Feature | None) -> tf.TensorSpec:
    if feature is None:  # has_NAME
        return tf.TensorSpec([None], tf.bool)
    if feature.encoding in PICTURE_ENCODINGS:
        return tf.TensorSpec([None], tf.string)
    return tf.TensorSpec([None, *feature.shape], feature.type if feature.role else _DTYPES[tensor_type(feature)])


def _batches(feed: Feed, epoch: int, fetch_bytes: int) -> Iterator[dict[str, Any]]:
    """By name, an array with an item for each record of one fetch; a list of arrays where their shapes vary."""
    for rows in feed.blocks(epoch):
        columns = feed.columns(rows)
        for some, fetched in fetch_arrays(feed.folder, rows, feed.arrays, fetch_bytes):
            arrays = {name: _array_column(one) for name, one in fetched.items()}
            for name, column in columns.items():
                arrays |= _padded(name, column[some]) if isinstance(column, list) else {name: column[some]}
            yield arrays


def _padded(name: str, lists: list[np.ndarray]) -> dict[str, np.ndarray]:
    lengths, items = np.array(list(map(len, lists))), np.concatenate(lists)
    padded = np.full((len(lists), lengths.max(), *items.shape[1:]), "" if items.dtype == object else 0, items.dtype)
    padded[np.arange(lengths.max()) < lengths[:, None]] = items
    return {name: padded, name + _LENGTH: lengths}


def _array_column(fetched: FetchedArrays) -> Any:
    if fetched.feature.encoding in PICTURE_ENCODINGS:
        return np.array(list(map(bytes, fetched.pieces)), object)
    return list(fetched.decoded()) if None in fetched.feature.shape else fetched.decoded()


def _batches_of_one(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for at in range(len(next(iter(batch.values())))):
        yield {
            name: column[at][None] if isinstance(column, list) else column[at : at + 1]
            for name, column in batch.items()
        }


def _decode_picture(data: tf.Tensor, feature: Feature) -> tf.Tensor:
    if feature.encoding == "png":
        return tf.ensure_shape(tf.io.decode_png(data, dtype=tf.as_dtype(feature.type)), feature.shape)
    # TensorFlow's default is a faster, less accurate DCT, which would not give the other loaders' pixels.
    return tf.ensure_shape(tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"), feature.shape)
