"""Arrays that a user's step stores beside the image, through every format, loader and job."""

import io
import json
import re
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pipelines
from imaging_io import open_dataset
from imaging_io.errors import UsageError
from pipelines import pca, repack
from tests.commands import contents
from tests.dicom_files import write_series
from tests.jobs import run_job
from tests.slide_files import picture, write_svs
from transforms import (
    DicomSettings,
    HounsfieldRescale,
    ListInputs,
    MapSamples,
    ReadDicom,
    ReadSlide,
    Resize,
    SlideSettings,
    StainNormalize,
    TileAndFilter,
    Window,
)
from transforms.output.write import WriteDataset

FORMATS = ("tfrecord", "parquet", "webdataset")
CLASSES = ("background", "one", "two")


def arrays_of(image):
    return {
        "mask": (image[..., :1] % 3).astype(np.uint8),
        "embedding": image.ravel()[:5].astype(np.float32) / 7,
        "heat": np.stack([image[..., 0], image[..., -1]], axis=-1).astype(np.float16) / 2,
    }


def add_arrays(sample):
    for name, values in arrays_of(sample.image).items():
        sample = sample.with_array(name, values, classes=CLASSES if name == "mask" else None)
    return sample


def write(inputs, output, kind="slides", step=add_arrays, **flags):
    def build(pipeline, settings):
        files = pipeline | ListInputs(settings)
        if kind == "slides":
            samples = files | ReadSlide(settings) | TileAndFilter(settings) | StainNormalize(settings)
        else:
            samples = files | ReadDicom(settings) | HounsfieldRescale(settings) | Resize(settings) | Window(settings)
        samples | "Mine" >> MapSamples(step) | WriteDataset(settings)

    flags = {"output": output, "workers": 1, **flags}
    if kind == "slides":
        settings = SlideSettings(**{"input": inputs / "slides", "encoding": "png", "sample_size": 64} | flags)
    else:
        settings = DicomSettings(input=inputs / "ct", unit=kind, **flags)
    assert pipelines.run(build, settings) == 0
    return output


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "slides").mkdir()
    for number, name in enumerate("ab"):
        write_svs(folder / "slides" / f"{name}.svs", picture(256, 128 + 64 * number))
        write_series(folder / "ct", number, slices=3 + number)
    return folder


@pytest.fixture(scope="module")
def slides(inputs, tmp_path_factory):
    return {name: write(inputs, tmp_path_factory.mktemp("slides") / name, format=name) for name in FORMATS}


def channels_last(tensor):
    return tensor.movedim(0, -1).numpy()


def check_loaders(dataset, expected):
    """`expected` has each record's arrays."""
    from_torch = [
        {name: channels_last(record[name]) for name in expected[0]} for record in dataset.to_torch(shuffle=False)
    ]
    for records in (dataset, from_torch, dataset.to_tensorflow(shuffle=False).as_numpy_iterator()):
        for record, arrays in zip(records, expected, strict=True):
            for name, values in arrays.items():
                np.testing.assert_array_equal(record[name], values, strict=True)
    torch_pairs = [tuple(map(channels_last, pair)) for pair in dataset.to_torch(label="mask", shuffle=False)]
    tensorflow_pairs = list(dataset.to_tensorflow(label="mask", shuffle=False).as_numpy_iterator())
    np.testing.assert_equal([torch_pairs, tensorflow_pairs], [[(one["image"], one["mask"]) for one in expected]] * 2)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["slides", "slice", "volume"])
@pytest.mark.frameworks
def test_a_vector_and_a_mask_come_back_from_every_format_in_every_loader(inputs, slides, tmp_path, kind, format):
    dataset = open_dataset(slides[format] if kind == "slides" else write(inputs, tmp_path, kind, format=format))
    dataset.verify()
    assert len(dataset) == {"slides": 20, "slice": 7, "volume": 2}[kind]
    assert {name: (f.role, f.encoding, f.classes) for name, f in dataset.features.items() if f.role} == {
        "image": ("intensities", "png" if kind == "slides" else "raw", None),
        "mask": ("labels", "raw" if kind == "volume" else "png", CLASSES),
        "embedding": ("vector", "vector", None),
        "heat": ("intensities", "raw", None),
    }
    assert [name for name in dataset.index.column_names if "mask" in name] == [
        "mask_offset",
        "mask_length",
        "mask_crc32c",
    ]
    check_loaders(dataset, [{"image": record["image"], **arrays_of(record["image"])} for record in dataset])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.frameworks
def test_grids_channels_and_lengths_may_vary(inputs, tmp_path, format):
    def varied(image):
        more = {"embedding": image[0, :, 0].astype(np.float32), "heat": image[..., : len(image) % 3 + 1].astype("i2")}
        return arrays_of(image) | more

    def step(sample):
        side = 5 + sample.features["x"] // 64
        sample = sample.with_image(sample.image[:side, : side + 2])
        for name, values in varied(sample.image).items():
            sample = sample.with_array(name, values)
        return sample

    dataset = open_dataset(write(inputs, tmp_path, step=step, format=format))
    assert (dataset.features["heat"].shape, dataset.features["embedding"].shape) == ((None,) * 3, (None,))
    check_loaders(dataset, [{"image": record["image"], **varied(record["image"])} for record in dataset])


def read_tfrecord(path):
    import tensorflow as tf

    for data in tf.data.TFRecordDataset(path).as_numpy_iterator():
        found = tf.train.Example.FromString(data).features.feature
        image, mask, heat = (found[name].bytes_list.value[0] for name in ("image", "mask", "heat"))
        yield image, mask, found["embedding"].float_list.value, np.frombuffer(heat, "<f2")


def read_parquet(path):
    assert pq.read_schema(path).field("embedding").type == pa.list_(pa.float32())
    for row in pd.read_parquet(path).itertuples():
        yield row.image["bytes"], row.mask["bytes"], row.embedding, np.frombuffer(row.heat, "<f2")


def read_webdataset(path):
    with tarfile.open(path) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    for key in {name.partition(".")[0] for name in files}:
        embedding, heat = (np.load(io.BytesIO(files[f"{key}.{name}.npy"])) for name in ("embedding", "heat"))
        yield files[f"{key}.png"], files[f"{key}.mask.png"], embedding, heat.ravel()


@pytest.mark.parametrize(
    ("format", "read"),
    [
        pytest.param("tfrecord", read_tfrecord, marks=pytest.mark.frameworks),
        ("parquet", read_parquet),
        ("webdataset", read_webdataset),
    ],
)
def test_each_format_is_read_without_microtome(slides, format, read):
    records = [record for path in slides[format].glob("train/*") for record in read(str(path))]
    assert len(records) == 20
    for image, mask, embedding, heat in records:
        expected = arrays_of(np.asarray(Image.open(io.BytesIO(image))))
        np.testing.assert_array_equal(np.asarray(Image.open(io.BytesIO(mask))), expected["mask"][..., 0], strict=True)
        np.testing.assert_array_equal(list(embedding), expected["embedding"])
        np.testing.assert_array_equal(heat, expected["heat"].ravel())


@pytest.mark.parametrize(
    ("format", "names"), [("parquet", ("mask", "embedding")), ("webdataset", ("mask.png", "embedding.npy"))]
)
def test_hugging_face_decodes_them(slides, tmp_path, format, names):
    import datasets

    rows = datasets.load_dataset(str(slides[format]), cache_dir=str(tmp_path))["train"]
    found = {(np.asarray(row[names[0]]).tobytes(), tuple(row[names[1]])) for row in rows}
    assert found == {(r["mask"].tobytes(), tuple(r["embedding"].tolist())) for r in open_dataset(slides[format])}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.frameworks
def test_shards_stay_within_their_bound_and_a_damaged_mask_is_noticed(inputs, tmp_path, format):
    dataset = open_dataset(write(inputs, tmp_path, format=format, shard_mb=0.1))
    shards = dataset.manifest.splits["train"]
    assert max(shard.bytes for shard in shards) <= 100_000 and max(shard.records for shard in shards) > 1
    row = dataset.index.to_pylist()[-1]
    data = bytearray((tmp_path / row["shard"]).read_bytes())
    data[row["mask_offset"] + row["mask_length"] - 1] ^= 1
    (tmp_path / row["shard"]).write_bytes(data)
    for read in (dataset.verify, lambda: dataset[-1], lambda: list(dataset.to_torch(label="mask"))):
        with pytest.raises(UsageError, match="damaged"):
            read()
    with pytest.raises(Exception, match="is damaged"):  # TensorFlow wraps it
        list(dataset.to_tensorflow())
    assert len(list(dataset.to_torch(label="embedding"))) == 20  # reads no mask


@pytest.mark.parametrize("old", FORMATS)
def test_repack_copies_them_to_every_format(slides, tmp_path, old):
    for new in FORMATS:
        copy = run_job(repack, tmp_path / new, input=slides[old], format=new, shard_mb=0.15).folder
        assert contents(copy) == contents(slides[old])
        assert all(0.5 < path.stat().st_size / 150_000 <= 1 for path in copy.glob("train/*"))


def test_repack_recodes_only_the_image_and_a_new_table_keeps_them(slides, tmp_path, capsys):
    (table := tmp_path / "labels.csv").write_text("slide_id,grade\na,1\nb,2\n")
    flags = {
        "input": slides["tfrecord"],
        "labels_csv": table,
        "format": "parquet",
        "encoding": "vector",
        "layout": "chw",
    }
    old, new = open_dataset(slides["tfrecord"]), open_dataset(run_job(repack, tmp_path / "new", **flags).folder)
    assert new.features["mask"] == old.features["mask"] and new.features["heat"] == old.features["heat"]
    for before, after in zip(old, new, strict=True):
        grade = {"a": 1, "b": 2}[before["slide_id"]]
        np.testing.assert_equal(after, before | {"image": before["image"].transpose(2, 0, 1), "grade": grade})
    for column in ("Mask", "heat_length"):
        table.write_text(f"slide_id,{column}\na,1\nb,2\n")
        run_job(repack, tmp_path / column, 2, **flags)
        assert f"needs the name {column.lower()!r}" in capsys.readouterr().err


def test_an_append_must_bring_the_same_arrays(inputs, slides, tmp_path):
    write(inputs, tmp_path, input=inputs / "slides" / "a.svs", recipe_version="1")
    before, shards = contents(tmp_path), set(tmp_path.glob("train/*"))
    for step, message in [
        (lambda s: s.with_array("mask", arrays_of(s.image)["mask"], classes=CLASSES), "have the arrays"),
        (
            lambda s: add_arrays(s).with_array("mask", arrays_of(s.image)["mask"], classes=CLASSES[::-1]),
            "has the classes",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            write(inputs, tmp_path, step=step, mode="append", recipe_version="1")
        assert contents(tmp_path) == before and set(tmp_path.glob("train/*")) == shards
    assert contents(write(inputs, tmp_path, mode="append", recipe_version="1")) == contents(slides["tfrecord"])


def blank(sample, name="mask", **how):
    return sample.with_array(name, np.zeros(sample.image.shape[:-1], np.uint8), **how)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: blank(s)._replace(image=s.image[:8]), "changed its image's to (8, 64)"),
        (lambda s: blank(s, "mpp"), "needs the name 'mpp'"),
        (lambda s: blank(s, "split"), "needs the name 'split'"),
        (lambda s: blank(s).with_features(mask_offset=1), "needs the name 'mask_offset'"),
        (lambda s: blank(blank(s), "mask_length"), "needs the name 'mask_length'"),
        (lambda s: blank(s) if s.features["x"] else s, "arrays ['image'] and others ['image', 'mask']"),
        (lambda s: blank(s) if s.features["slide_id"] == "b" else s, "arrays ['image'] and others ['image', 'mask']"),
        (lambda s: blank(s, classes=[s.features["slide_id"]]), "classes ('a',) in some records and ('b',)"),
        (lambda s: blank(s, role="labels" if s.features["x"] else "intensities"), "has the role intensities"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(inputs, tmp_path, step, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        write(inputs, tmp_path, step=step)
    assert not (tmp_path / "dataset.json").exists()


def test_pca_takes_the_dataset_or_its_parquet_files_embeddings(slides, tmp_path):
    run_job(pca, tmp_path / "images", input=slides["parquet"], features="descriptor")
    run_job(pca, tmp_path / "vectors", input=slides["parquet"] / "train", columns="embedding")
    scores = pd.read_parquet(tmp_path / "images" / "scores")
    assert len(scores) == 20 and not [name for name in scores if "mask" in name]
    mean = np.mean([record["embedding"] for record in open_dataset(slides["parquet"])], axis=0)
    np.testing.assert_allclose(json.loads((tmp_path / "vectors" / "model.json").read_text())["mean"], mean, rtol=1e-6)
