"""Turns a batch's samples into the records of a shard, and describes their features."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from imaging_io.dataset.copies import pixel_hash
from imaging_io.dataset.encodings import AXES, EncodedArray, encode_array
from imaging_io.dataset.manifest import (
    IMAGE,
    INDEX_COLUMNS,
    PIXEL_HASH,
    Feature,
    Features,
    check_array_names,
    has_boxes,
    merge_features,
)
from imaging_io.dataset.shards import EncodedRecord
from imaging_io.errors import SourceError, UsageError
from transforms.core.batch import Batch
from transforms.core.deferred import streaming
from transforms.core.job_settings import DatasetSettings
from transforms.core.sample import Array, Sample

_TYPES = {"b": "int64", "i": "int64", "u": "int64", "f": "float", "U": "bytes"}
# What the writer gives records, so no label column may be named so.
COMMON_FEATURES = ("id", IMAGE, "height", "width", "channels", "group", PIXEL_HASH)


@dataclass(frozen=True)
class EncodedBatch(Batch):
    """A batch with records in place of samples, since its arrays are already in the output's encodings."""

    records: Sequence[EncodedRecord] = ()

    @classmethod
    def of(cls, batch: Batch, records: Sequence[EncodedRecord]) -> Self:
        return cls(**vars(replace(batch, samples=())), records=records)

    def stopped(self, error: SourceError) -> Self:
        return replace(super().stopped(error), records=())


def to_records(batch: Batch, settings: DatasetSettings) -> tuple[list[EncodedRecord], dict[str, Feature]]:
    """The batch's records, each with a value for every feature, and those features."""
    encoded, features = (batch.records, {}) if isinstance(batch, EncodedBatch) else _encode_all(batch, settings)
    if not encoded:
        return [], {}
    described = ({name: array.feature for name, array in record.arrays.items()} for record in encoded)
    arrays = merge_features(*(features for features, _ in itertools.groupby(described)))
    features |= batch.features
    blank = dict.fromkeys(features) | {"group": batch.group}
    rows = [{**blank, **one.values} for one in encoded]
    names = set[str]().union(*rows)
    check_array_names(arrays, names)
    for name in sorted(names - features.keys()):
        features |= _adopt(name, rows)
    records = [EncodedRecord(row, record.arrays, record.source) for row, record in zip(rows, encoded, strict=True)]
    return records, {"id": features["id"], **arrays, **features}


def _encode_all(batch: Batch, settings: DatasetSettings) -> tuple[list[EncodedRecord], dict[str, Feature]]:
    """A record for each sample, and the features that the writer gives them."""
    records, measured, is_boxed = [], dict[str, int](), has_boxes(batch.features)
    for sample in streaming(batch.samples):
        sample = sample.with_checked_boxes() if is_boxed else sample
        arrays = _encode(sample, settings)
        own = dict(zip(AXES[-sample.image.ndim :], sample.image.shape, strict=True))
        if IMAGE not in arrays:
            own[PIXEL_HASH] = pixel_hash(sample.image)
        records.append(EncodedRecord({**sample.features, **own}, arrays, sample.source))
        measured |= own
    return records, {"id": Feature("bytes"), **dict.fromkeys(measured, Feature("int64")), "group": Feature("bytes")}


def _encode(sample: Sample, settings: DatasetSettings) -> dict[str, EncodedArray]:
    return {
        name: encode_array(sample.image, "intensities", settings.encoding, settings.layout)
        if name == IMAGE
        else _encode_beside_image(name, sample.arrays[name], sample)
        for name in settings.stored_among([IMAGE, *sorted(sample.arrays)], f"the sample {sample.features.get('id')}")
    }


def _encode_beside_image(name: str, array: Array, sample: Sample) -> EncodedArray:
    """The role alone decides how: --encoding and --layout are the image's."""
    if array.role == "vector":
        return encode_array(array.values, array.role, "vector")
    grid, image_grid = array.values.shape[:-1], sample.image.shape[:-1]
    if grid != image_grid:
        raise UsageError(
            f"The array {name!r} of {sample.features.get('id')} has the grid {grid}, but a step has changed its "
            f"image's to {image_grid}. Change the array in that step too, or add it afterwards."
        )
    encoding = "png" if array.role == "labels" and len(grid) == 2 else "raw"
    values = array.values.view(np.uint8) if array.values.dtype == bool else array.values
    return encode_array(values, array.role, encoding, classes=array.classes)


def _adopt(name: str, rows: Sequence[dict[str, Any]]) -> Features:
    """Describes a feature that a user's step added, and makes its values plain Python."""
    if name in (IMAGE, PIXEL_HASH, *INDEX_COLUMNS):
        raise UsageError(f"A feature cannot be named {name!r}, which is the image or a column of the index. Rename it.")
    arrays = [np.asarray(row[name]) for row in rows if row.get(name) is not None]
    types = {_TYPES.get(array.dtype.kind) for array in arrays}
    kind = "float" if types == {"int64", "float"} else next(iter(types), "bytes")
    if kind is None or len(types - {"int64"} if kind == "float" else types) > 1:
        raise UsageError(f"The feature {name!r} must be a number, a str or a list of one of these in every sample.")
    dtype = {"int64": np.int64, "float": np.float64, "bytes": np.str_}[kind]
    is_list = any(array.ndim for array in arrays)
    for row in rows:
        if (value := row.pop(name, None)) is not None:
            value = np.asarray(value, dtype).ravel().tolist()
        if arrays:
            row[name] = value if is_list or value is None else value[0]
    return merge_features(*({name: Feature(kind, (array.size,) if is_list else ())} for array in arrays))
