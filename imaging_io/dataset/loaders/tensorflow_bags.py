"""Bags as a tf.data.Dataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from imaging_io.dataset.loaders.bag_feed import BagFeed


def tensorflow_bags(feed: BagFeed, array: str, width: int | None, shuffle: bool, seed: int) -> tf.data.Dataset:
    epochs = itertools.count()
    signature = {array: tf.TensorSpec([None, width], tf.float32)}
    signature |= {name: _spec([None, *column.shape[1:]], column) for name, column in feed.per_record.items()}
    signature |= {name: _spec([], column) for name, column in feed.shared.items()}

    def one_pass() -> Iterator[dict[str, Any]]:
        epoch = next(epochs) if shuffle else 0
        order = np.random.default_rng([seed, epoch]).permutation(len(feed)) if shuffle else range(len(feed))
        return (feed.read(position, epoch) for position in order)

    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(feed))).prefetch(2)


def _spec(shape: list[int | None], column: np.ndarray) -> tf.TensorSpec:
    return tf.TensorSpec(shape, tf.string if column.dtype == object else tf.as_dtype(column.dtype))
