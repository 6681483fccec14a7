"""A dataset as a tf.data.Dataset. Python fetches runs of images, and TensorFlow's threads decode JPEG and PNG."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from imaging_io.dataset.encodings import PICTURE_ENCODINGS, decode_arrays, image_shape
from imaging_io.dataset.index import ImageRun, fetch_runs
from imaging_io.dataset.loaders.feed import Feed, tensor_type
from imaging_io.dataset.manifest import Feature

_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
_PICTURE_RUN_BYTES, _ARRAY_RUN_BYTES = 2**20, 16 * 2**20  # enough to hide the cost of a call into Python


def tensorflow_dataset(feed: Feed) -> tf.data.Dataset:
    image, epochs = feed.dataset.features["image"], itertools.count()
    is_picture = image.encoding in PICTURE_ENCODINGS
    signature = (
        tf.TensorSpec([None], tf.string) if is_picture else tf.TensorSpec([None, *image.shape], image.type),
        {name: _spec(feed.features.get(name)) for name in feed.columns(feed.dataset.index.slice(0, 0))},
    )

    def record(stored: tf.Tensor, features: dict[str, tf.Tensor]) -> Any:
        pixels = _decode_picture(stored, image) if is_picture else stored
        return (pixels, features[feed.label]) if feed.label else {"image": pixels, **features}

    runs = tf.data.Dataset.from_generator(lambda: _runs(feed, next(epochs)), output_signature=signature)
    records = runs.prefetch(2).unbatch().apply(tf.data.experimental.assert_cardinality(len(feed)))
    # Last, so that TensorFlow fuses it with the caller's batch().
    return records.map(record, num_parallel_calls=tf.data.AUTOTUNE)


def _spec(feature: Feature | None) -> tf.TensorSpec:
    if feature is None:  # has_NAME
        return tf.TensorSpec([None], tf.bool)
    return tf.TensorSpec([None, *feature.shape], _DTYPES[tensor_type(feature)])


def _runs(feed: Feed, epoch: int) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    dataset, image = feed.dataset, feed.dataset.features["image"]
    is_picture = image.encoding in PICTURE_ENCODINGS
    for rows in dataset.blocks(feed.positions(epoch)):
        columns, end = feed.columns(rows), 0
        shapes = np.column_stack(image_shape(rows, len(image.shape))).tolist()
        for run in _fetch(feed, rows, is_picture):
            start, end = end, end + len(run.images)
            if is_picture:
                images = np.array([bytes(data) for data in run.images], object)
            else:
                images = decode_arrays(run.block.data, image.encoding, image.layout, image.type, tuple(shapes[start]))
            yield images, {name: column[start:end] for name, column in columns.items()}


def _fetch(feed: Feed, rows: pa.Table, is_picture: bool) -> Iterator[ImageRun]:
    runs = fetch_runs(feed.dataset.folder, rows, _PICTURE_RUN_BYTES if is_picture else _ARRAY_RUN_BYTES)
    tensors = (*feed.features.values(), *([] if is_picture else [feed.dataset.features["image"]]))
    if any(None in feature.shape for feature in tensors):  # arrays of different shapes cannot share a tensor
        return (ImageRun(np.asarray(data), [data]) for run in runs for data in run.images)
    return runs


def _decode_picture(data: tf.Tensor, image: Feature) -> tf.Tensor:
    if image.encoding == "png":
        return tf.ensure_shape(tf.io.decode_png(data, dtype=tf.as_dtype(image.type)), image.shape)
    # TensorFlow's default is a rougher transform, which would not give the other loaders' pixels.
    return tf.ensure_shape(tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"), image.shape)
