"""Turns a batch's samples into the records of a shard, and describes their features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from imaging_io.dataset.encodings import AXES, encode_image
from imaging_io.dataset.manifest import INDEX_COLUMNS, Feature, merge_features
from imaging_io.errors import UsageError
from transforms.core.batch import Batch
from transforms.core.job_settings import DatasetSettings

_TYPES = {"b": "int64", "i": "int64", "u": "int64", "f": "float", "U": "bytes"}
# What every record has, so no label column may be named so.
COMMON_FEATURES = ("id", "image", "height", "width", "channels", "group")


class EncodedImage(NamedTuple):
    """Stands in for a sample's array when its pixels are already in the output's encoding."""

    data: bytes | memoryview
    dtype: np.dtype
    shape: tuple[int, ...]


def encode_batch(batch: Batch, settings: DatasetSettings) -> Batch:
    """In one pass over the samples, since a step may make each image anew whenever it is read."""
    return replace(batch, samples=[sample.with_image(_encoded(sample.image, settings)) for sample in batch.samples])


def to_records(batch: Batch, settings: DatasetSettings) -> tuple[list[dict[str, Any]], dict[str, Feature]]:
    """A record for each sample of an encoded batch, with a key for every feature."""
    kinds = {(sample.image.dtype, sample.image.shape) for sample in batch.samples}
    images = ({"image": Feature(dtype.name, shape, settings.encoding, settings.layout)} for dtype, shape in kinds)
    image = merge_features(*images)["image"]
    axes = AXES[-len(image.shape) :]
    features = {"id": Feature("bytes"), "image": image, **dict.fromkeys(axes, Feature("int64"))}
    features |= {"group": Feature("bytes")} | {name: f for name, f in batch.features.items() if name != "image"}
    blank = dict.fromkeys(features) | {"group": batch.group}
    records = [
        {
            **blank,
            **sample.features,
            **dict(zip(axes, sample.image.shape, strict=False)),
            "image": sample.image.data,
        }
        for sample in batch.samples
    ]
    for name in sorted({name for record in records for name in record} - features.keys()):
        features |= _adopt(name, records)
    return records, features


def _encoded(image: np.ndarray | EncodedImage, settings: DatasetSettings) -> EncodedImage:
    if isinstance(image, EncodedImage):
        return image
    return EncodedImage(encode_image(image, settings.encoding, settings.layout), image.dtype, image.shape)


def _adopt(name: str, records: Sequence[dict[str, Any]]) -> Mapping[str, Feature]:
    """Describes a feature that a user's step added, and makes its values plain Python."""
    if name in INDEX_COLUMNS:
        raise UsageError(f"A feature cannot be named {name!r}, which is a column of the index. Rename it.")
    arrays = [np.asarray(record[name]) for record in records if record.get(name) is not None]
    types = {_TYPES.get(array.dtype.kind) for array in arrays}
    kind = "float" if types == {"int64", "float"} else next(iter(types), "bytes")
    if kind is None or len(types - {"int64"} if kind == "float" else types) > 1:
        raise UsageError(f"The feature {name!r} must be a number, a str or a list of one of these in every sample.")
    dtype = {"int64": np.int64, "float": np.float64, "bytes": np.str_}[kind]
    is_list = any(array.ndim for array in arrays)
    for record in records:
        if (value := record.pop(name, None)) is not None:
            value = np.asarray(value, dtype).ravel().tolist()
        if arrays:
            record[name] = value if is_list or value is None else value[0]
    return merge_features(*({name: Feature(kind, (array.size,) if is_list else ())} for array in arrays))
