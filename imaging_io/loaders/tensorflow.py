"""A dataset as a tf.data.Dataset. Python fetches runs of images, and TensorFlow's threads decode JPEG and PNG."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from imaging_io.encodings import PICTURE_ENCODINGS, decode_image
from imaging_io.index import stored_images
from imaging_io.loaders.feed import Feed, tensor_type
from imaging_io.manifest import Feature

_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
_RUN_BYTES, _RUN_RECORDS = 10 * 2**20, 64  # enough to hide the cost of a call into Python
_ALIGNMENT = 64  # TensorFlow adopts an array that is aligned so, and copies any other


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
    records = runs.prefetch(2).unbatch().map(record, num_parallel_calls=tf.data.AUTOTUNE if is_picture else None)
    return records.apply(tf.data.experimental.assert_cardinality(len(feed)))


def _spec(feature: Feature | None) -> tf.TensorSpec:
    if feature is None:  # has_NAME
        return tf.TensorSpec([None], tf.bool)
    return tf.TensorSpec([None, *feature.shape], _DTYPES[tensor_type(feature)])


def _runs(feed: Feed, epoch: int) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    dataset, image = feed.dataset, feed.dataset.features["image"]
    is_picture = image.encoding in PICTURE_ENCODINGS
    # Arrays of different shapes cannot share a tensor, so such records go one by one.
    ragged = any(None in feature.shape for feature in (*feed.features.values(), *([] if is_picture else [image])))
    for rows in dataset.blocks(feed.positions(epoch)):
        size = 1 if ragged else int(np.clip(_RUN_BYTES // rows["length"].to_numpy().max(), 1, _RUN_RECORDS))
        columns, stored = feed.columns(rows), stored_images(dataset.folder, rows, image)
        for start in range(0, len(rows), size):
            run = list(itertools.islice(stored, size))
            images = np.array([data for data, _ in run], object) if is_picture else _stack(run, image)
            yield images, {name: column[start : start + size] for name, column in columns.items()}


def _stack(run: Sequence[tuple[bytes, tuple[int, ...]]], image: Feature) -> np.ndarray:
    shape = (len(run), *run[0][1])
    size = math.prod(shape) * np.dtype(image.type).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    stack = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(image.type).reshape(shape)
    for place, (data, sides) in zip(stack, run, strict=True):
        place[...] = decode_image(data, image.encoding, image.layout, image.type, sides)
    return stack


def _decode_picture(data: tf.Tensor, image: Feature) -> tf.Tensor:
    if image.encoding == "png":
        return tf.ensure_shape(tf.io.decode_png(data, dtype=tf.as_dtype(image.type)), image.shape)
    # TensorFlow's default is a rougher transform, which would not give the other loaders' pixels.
    return tf.ensure_shape(tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"), image.shape)
