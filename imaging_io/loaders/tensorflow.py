"""A dataset as a tf.data.Dataset. Python fetches runs of encoded images, and TensorFlow's threads decode them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from imaging_io.encodings import image_shape, stored_dtype, stored_shape
from imaging_io.index import fetch_images
from imaging_io.loaders.feed import Feed, tensor_type
from imaging_io.manifest import Feature

_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}


def tensorflow_dataset(feed: Feed) -> tf.data.Dataset:
    image, epochs = feed.dataset.features["image"], itertools.count()
    specs = {name: _spec(feed.features.get(name)) for name in feed.columns(feed.dataset.index.slice(0, 0))}
    signature = (tf.TensorSpec([None], tf.string), tf.TensorSpec([None, len(image.shape)], tf.int64), specs)

    def record(data: tf.Tensor, shape: tf.Tensor, features: dict[str, tf.Tensor]) -> Any:
        pixels = _decode(data, shape, image)
        return (pixels, features[feed.label]) if feed.label else {"image": pixels, **features}

    runs = tf.data.Dataset.from_generator(lambda: _runs(feed, next(epochs)), output_signature=signature)
    records = runs.prefetch(2).unbatch().map(record, num_parallel_calls=tf.data.AUTOTUNE)
    return records.apply(tf.data.experimental.assert_cardinality(len(feed)))


def _spec(feature: Feature | None) -> tf.TensorSpec:
    if feature is None:  # has_NAME
        return tf.TensorSpec([None], tf.bool)
    return tf.TensorSpec([None, *feature.shape], _DTYPES[tensor_type(feature)])


def _runs(feed: Feed, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, Any]]]:
    dataset = feed.dataset
    ragged = any(None in feature.shape for feature in feed.features.values())
    for rows in dataset.blocks(feed.positions(epoch)):
        shapes = np.stack(image_shape(rows, len(dataset.features["image"].shape)), axis=1)
        columns, start = feed.columns(rows), 0
        runs = fetch_images(dataset.folder, rows)
        # Lists of different lengths cannot share a tensor, so such records go one by one.
        for images in ([image] for run in runs for image in run) if ragged else runs:
            span = slice(start, start := start + len(images))
            yield np.array(images, object), shapes[span], {name: column[span] for name, column in columns.items()}


def _decode(data: tf.Tensor, shape: tf.Tensor, image: Feature) -> tf.Tensor:
    if image.encoding == "jpeg":
        # TensorFlow's default is a rougher transform, which would not give the other loaders' pixels.
        pixels = tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")
    elif image.encoding == "png":
        pixels = tf.io.decode_png(data, dtype=tf.as_dtype(image.type))
    else:
        numbers = tf.io.decode_raw(data, tf.as_dtype(stored_dtype(image.type, image.encoding).name))
        sides = tuple(shape[axis] if side is None else side for axis, side in enumerate(image.shape))
        pixels = tf.cast(tf.reshape(numbers, stored_shape(sides, image.layout)), image.type)
        if image.layout == "chw":
            pixels = tf.transpose(pixels, [*range(1, len(sides)), 0])
    return tf.ensure_shape(pixels, image.shape)
