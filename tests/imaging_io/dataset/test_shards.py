"""Each format is read back by its own ecosystem's reader."""

import io
import json
import tarfile
from dataclasses import replace

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imaging_io import open_dataset
from imaging_io.dataset.encodings import EncodedArray
from imaging_io.dataset.manifest import Feature, array_features, indexed_features
from imaging_io.dataset.shards import SHARD_FORMATS, EncodedRecord, measure_shard, read_arrays, write_shard
from imaging_io.errors import UsageError
from tests.small_datasets import slide_records, write_dataset

VALUES = {"int64": st.integers(-(2**63), 2**63 - 1), "float": st.floats(width=32, allow_nan=False), "bytes": st.text()}
BASE = {"image": Feature("uint8", (None, None, 3), "jpeg", "hwc", role="intensities"), "id": Feature("bytes")}
ARRAYS = {
    "mask": Feature("uint8", (None, None, 1), "png", "hwc", role="labels"),
    "the_longest_name": Feature("float32", (None,), "vector", role="vector"),
}


@st.composite
def shards(draw):
    kinds = st.builds(Feature, st.sampled_from(list(VALUES)), st.sampled_from([(), (None,)]))
    names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=200)
    extra = draw(st.dictionaries(names.filter(lambda name: name not in BASE | ARRAYS), kinds, max_size=5))
    values = {name: st.none() | (st.lists(VALUES[f.type]) if f.shape else VALUES[f.type]) for name, f in extra.items()}
    # Sizes on both sides of a tar block and of protobuf's longer lengths.
    sizes = st.integers(1, 600) | st.integers(16300, 16400)
    images = st.builds(lambda seed, size: np.random.default_rng(seed).bytes(size), st.integers(0, 99), sizes)
    vectors = st.integers(1, 5000).map(lambda size: np.arange(size, dtype="<f4").tobytes())
    arrays = {name: ARRAYS[name] for name in draw(st.lists(st.sampled_from(list(ARRAYS))))}
    values |= {name: vectors if feature.role == "vector" else images for name, feature in arrays.items()}
    record = st.fixed_dictionaries({"image": images, "id": st.text() | st.text(min_size=80), **values})
    return draw(st.lists(record, min_size=1, max_size=4, unique_by=lambda r: r["id"])), BASE | arrays | extra


def encoded(record, features):
    def array(name, feature):
        exact = replace(feature, shape=(len(record[name]) // 4,)) if feature.role == "vector" else feature
        return EncodedArray(record[name], exact)

    arrays = {name: array(name, feature) for name, feature in array_features(features).items()}
    return EncodedRecord({name: record.get(name) for name in indexed_features(features)}, arrays)


def arrays_in(path, locations):
    buffers = [memoryview(bytearray(length)) for _, length, _ in locations]
    read_arrays(str(path), [(at, buffer, crc) for (at, _, crc), buffer in zip(locations, buffers, strict=True)])
    return buffers


def read_tfrecord(path, features):
    import tensorflow as tf

    for data in tf.data.TFRecordDataset(path):
        stored, record = tf.train.Example.FromString(data.numpy()).features.feature, dict.fromkeys(features)
        for name, feature in stored.items():
            kind = {None: features[name].type, "vector": "float"}.get(features[name].role, "bytes")
            assert feature.WhichOneof("kind") == f"{kind}_list"
            values = list(getattr(feature, f"{kind}_list").value)
            values = [value.decode() for value in values] if features[name].type == "bytes" else values
            values = np.array(values, "<f4").tobytes() if features[name].role == "vector" else values
            record[name] = values if features[name].shape == (None,) else values[0]
        yield record


def read_parquet(path, features):
    for row in pq.read_table(path).to_pylist():
        for name, feature in array_features(features).items():
            row[name] = np.array(row[name], "<f4").tobytes() if feature.role == "vector" else row[name]["bytes"]
        yield row


def read_webdataset(path, features):
    import webdataset

    for sample in webdataset.WebDataset(path, shardshuffle=False):
        record = json.loads(sample["json"]) | {"image": sample["jpg"]}
        if "mask" in features:
            record["mask"] = sample["mask.png"]
        if "the_longest_name" in features:
            record["the_longest_name"] = np.load(io.BytesIO(sample["the_longest_name.npy"])).tobytes()
        yield record


READERS = {"tfrecord": read_tfrecord, "parquet": read_parquet, "webdataset": read_webdataset}


def check_written(format, path, records, features):
    stored, form = [encoded(record, features) for record in records], SHARD_FORMATS[format]
    written = write_shard(format, str(path), stored, features)
    data = path.read_bytes()
    assert (len(data), f"crc32c:{google_crc32c.value(data):08x}") == written[:2] == measure_shard(str(path))
    assert len(data) <= form.overhead(features) + sum(form.size_bound(one.values, one.lengths()) for one in stored)
    for name in array_features(features):
        assert arrays_in(path, written.locations[name]) == [record[name] for record in records]
    assert write_shard(format, str(path), stored, features) == written


@pytest.mark.parametrize("format", [pytest.param("tfrecord", marks=pytest.mark.frameworks), "parquet", "webdataset"])
@settings(max_examples=25)
@given(shard=shards())
def test_any_records_come_back_within_the_size_bound(tmp_path_factory, format, shard):
    records, features = shard
    path = tmp_path_factory.mktemp("shard") / "shard"
    check_written(format, path, records, features)
    assert list(READERS[format](str(path), features)) == records


@pytest.mark.parametrize("encoding", ["png", "raw", "vector"])
@pytest.mark.parametrize(("count", "size"), [(9, 1_500_000), (21_000, 8), (1, 5_000_000)])
def test_parquet_locations_and_bound_hold_over_many_row_groups(tmp_path, encoding, count, size):
    rng = np.random.default_rng(0)
    records = [{"image": rng.bytes(size + 4 * (n % 3)), "id": str(n)} for n in range(count)]
    records = [record | {name: rng.bytes(4 * rng.integers(1, 40)) for name in ARRAYS} for record in records]
    features = BASE | ARRAYS | {"image": Feature("float32", (None, None, 1), encoding, "hwc", role="intensities")}
    check_written("parquet", tmp_path / "shard", records, features)


@pytest.mark.parametrize(("kind", "value"), [("int64", 2**63), ("float", 1e300)])
def test_tfrecord_refuses_a_number_that_it_would_change(tmp_path, kind, value):
    features = BASE | {"big": Feature(kind)}
    with pytest.raises(UsageError, match="'big'"):
        write_shard("tfrecord", str(tmp_path / "s"), [encoded({"image": b"x", "big": value}, features)], features)
    assert not list(tmp_path.iterdir())


def test_pandas_reads_a_split_of_flat_channel_first_vectors(tmp_path):
    records = list(slide_records())
    frame = pd.read_parquet(
        write_dataset(tmp_path, records, format="parquet", encoding="vector", layout="chw") / "train"
    )
    assert list(frame["id"]) == [record["id"] for record in records[:25]]
    assert frame["grade"].isna().sum() == 5
    np.testing.assert_array_equal(frame["image"][7], records[7]["image"].transpose(2, 0, 1).ravel())


@pytest.mark.parametrize("format", ["parquet", "webdataset"])
def test_hugging_face_finds_the_splits_and_decodes_the_images(tmp_path, format):
    import datasets

    records = list(slide_records())
    folder = write_dataset(tmp_path / "data", records, format=format, encoding="png")
    loaded = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    assert loaded.num_rows == open_dataset(folder).counts
    np.testing.assert_array_equal(loaded["test"][0]["image" if format == "parquet" else "png"], records[25]["image"])


@pytest.mark.parametrize(("encoding", "layout", "member"), [("png", "hwc", "png"), ("raw", "chw", "npy")])
def test_webdataset_decodes_records_whose_ids_have_dots(tmp_path, encoding, layout, member):
    import webdataset

    records = list(slide_records())
    path = write_dataset(tmp_path, records, format="webdataset", encoding=encoding, layout=layout) / "train/0.tar"
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8"))
    for sample, record in zip(samples, records[:5], strict=True):
        assert sample["json"]["id"] == record["id"]
        expected = record["image"].transpose(2, 0, 1) if layout == "chw" else record["image"]
        np.testing.assert_array_equal(sample[member], expected, strict=True)
    with tarfile.open(path) as archive:
        assert all(entry.isfile() and "/" not in entry.name for entry in archive)
