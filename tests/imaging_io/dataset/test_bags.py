import shutil

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import pipelines
from imaging_io import open_dataset
from imaging_io.dataset import vectors
from imaging_io.dataset.bags import Bags
from imaging_io.dataset.checksums import joined_crc32c
from imaging_io.dataset.manifest import location_columns
from imaging_io.dataset.rows import IndexRows
from imaging_io.errors import UsageError
from imaging_io.storage.probes import crc32c
from pipelines.demo_ct import write_ct_study
from pipelines.demo_slides import draw_tissue, write_svs
from transforms import (
    DicomSettings,
    HounsfieldRescale,
    ListInputs,
    MapSamples,
    ReadDicom,
    ReadLabels,
    ReadSlide,
    SlideSettings,
    TileAndFilter,
    WriteDataset,
)

TABLE = "slide,patient,diagnosis,block\na,P1,tumour,x\nb,P1,tumour,y\nc,P2,benign,x\nd,P3,,x\n"


def embedded(sample):
    vector = np.resize(sample.image[::3, ::3], 512).astype(np.float32)
    return sample.with_image(sample.image[:1, :1]).with_array("embedding", vector)


def build(pipeline, settings):
    slides = pipeline | ListInputs(settings) | ReadSlide(settings, pipeline | ReadLabels(settings))
    slides | TileAndFilter(settings) | MapSamples(embedded) | WriteDataset(settings)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("bags")
    (root / "slides").mkdir()
    for seed, name in enumerate("abcd"):
        write_svs(root / f"slides/{name}.svs", draw_tissue(1024, 768, seed))
    (root / "labels.csv").write_text(TABLE)
    shared = {"input": root / "slides", "labels_csv": root / "labels.csv", "sample_size": 64, "encoding": "raw"}
    folders = {format: root / format for format in ("tfrecord", "parquet", "webdataset")}
    for format, folder in folders.items():
        assert pipelines.run(build, SlideSettings(output=folder, format=format, folds=2, workers=1, **shared)) == 0
    return folders


@pytest.fixture
def dataset(folders):
    return open_dataset(folders["tfrecord"])


def stacked(records, name="embedding"):
    return np.stack([record[name] for record in records])


@pytest.mark.parametrize("count", [1, 2, 3, 64, 1001])
@pytest.mark.parametrize("length", [4, 4096])
def test_checksums_join_into_that_of_the_whole(count, length):
    pieces = np.random.default_rng(count).integers(0, 256, (count, length), np.uint8)
    assert joined_crc32c(np.array([crc32c(piece.data) for piece in pieces]), length) == crc32c(pieces.tobytes())


@pytest.mark.parametrize("format", ["tfrecord", "parquet", "webdataset"])
def test_a_bag_holds_its_slides_records_without_fetching_them_one_by_one(folders, format, monkeypatch):
    monkeypatch.delattr(vectors, "fetch_arrays")
    monkeypatch.setattr(vectors, "_BLOCK_BYTES", 2**15)  # so that a shard takes several
    dataset = open_dataset(folders[format])
    bags = dataset.bags()
    assert [(bag["slide_id"], bag["diagnosis"]) for bag in bags] == [
        *(("a", "tumour"), ("b", "tumour"), ("c", "benign"), ("d", None))
    ]
    for bag in bags:
        records = list(dataset.slide(bag["slide_id"]))
        np.testing.assert_array_equal(bag["embedding"], stacked(records), strict=True)
        assert bag["coordinates"].tolist() == [[record["x"], record["y"]] for record in records]
        assert (bag["level0_size"], bag["level0_width"], bag["level0_height"]) == (64, 1024, 768)


def test_a_patients_bag_says_which_slide_each_vector_is_from(dataset):
    bags = dataset.shuffled().bags(by="patient", per_record=["block"])
    (bag,) = (bag for bag in bags if bag["diagnosis"] == "tumour")
    assert len(bags) == 3
    assert set(zip(bag["slide_id"], bag["block"], strict=True)) == {("a", "x"), ("b", "y")}
    records = dataset.shuffled().filter(pc.field("group") == bag["group"])
    np.testing.assert_array_equal(bag["embedding"], stacked(records))


def test_a_label_that_differs_within_a_bag_is_refused(dataset):
    with pytest.raises(UsageError, match=r"'block' is both '.' and '.'.*per_record=\['block'\]"):
        dataset.bags(by="patient")
    assert "block" not in dataset.bags(by="patient", labels=["diagnosis"])[0]


def test_a_label_that_part_of_a_bag_lacks_is_refused(folders, tmp_path):
    dataset = open_dataset(shutil.copytree(folders["tfrecord"], tmp_path / "copy"))
    rows = pq.read_table(path := tmp_path / "copy" / dataset.manifest.index[0])
    partly = pc.if_else(pc.less(rows["x"], 500), rows["diagnosis"], None)
    pq.write_table(rows.drop_columns("diagnosis").append_column("diagnosis", partly), path)
    with pytest.raises(UsageError, match=r"'diagnosis' is both.*None"):
        dataset.bags()


def test_folds_share_out_the_bags(dataset):
    folds = [[bag["slide_id"] for bag in dataset.filter(pc.field("fold") == n).bags("train")] for n in range(3)]
    assert folds[0] and folds[1] and not folds[2]
    assert sorted(folds[0] + folds[1]) == list("abcd")


@pytest.mark.parametrize("size", [3, 30])
def test_a_cap_is_a_draw_that_depends_on_the_seed_and_the_bag_alone(dataset, size, monkeypatch):
    monkeypatch.delattr(vectors, "fetch_arrays")
    whole, drawn = dataset.bags()[2], dataset.bags(max_size=size)[2]
    at = [whole["coordinates"].tolist().index(corner) for corner in drawn["coordinates"].tolist()]
    assert len(at) == size and at == sorted(set(at))
    np.testing.assert_array_equal(drawn["embedding"], whole["embedding"][at])
    np.testing.assert_equal(dataset.slide("c").bags(max_size=size)[0], drawn)
    assert dataset.bags(max_size=size, seed=1)[2]["coordinates"].tolist() != drawn["coordinates"].tolist()
    np.testing.assert_equal(dataset.bags(max_size=10**6)[-2], whole)


@pytest.mark.parametrize("harm", ["flipped", "cut", "empty", "missing"])
def test_a_damaged_shard_is_named(folders, tmp_path, harm):
    dataset = open_dataset(shutil.copytree(folders["parquet"], tmp_path / "copy"))
    row = dataset.slide("a").index.to_pylist()[7]
    path, at = tmp_path / "copy" / row["shard"], row["embedding_offset"]
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.unlink()
    if harm != "missing":
        path.write_bytes({"flipped": data, "cut": data[:at], "empty": b""}[harm])
    with pytest.raises(UsageError, match=f"{path.name} is (damaged|missing)"):
        dataset.bags()[0]
    with pytest.raises(UsageError, match=f"{path.name} is (damaged|missing)"):
        dataset.shuffled().bags()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "series"}, "Pass one of: slide, patient"),
        ({"array": "image"}, "array= one of: embedding"),
        ({"labels": ["stage"]}, "no feature 'stage'"),
        ({"labels": "diagnosis"}, "lists of names"),
        ({"max_size": 0}, "at least 1"),
        ({"seed": -1}, "at least 0"),
    ],
)
def test_a_wrong_option_is_explained(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        dataset.bags(**options)


def test_bags_need_no_image(dataset):
    features = {name: feature for name, feature in dataset.features.items() if name != "image"}
    rows = IndexRows.read(dataset.folder, dataset.manifest)
    bags = Bags(
        dataset.folder, features, rows.select(n for n in rows.names if n not in location_columns("image")), max_size=3
    )
    np.testing.assert_equal(bags[0], dataset.bags(max_size=3)[0])


def test_a_series_bag_has_its_slices_in_order(tmp_path):
    def build(pipeline, settings):
        slices = pipeline | ListInputs(settings) | ReadDicom(settings) | HounsfieldRescale(settings)
        slices | MapSamples(lambda s: s.with_array("embedding", s.image.mean(axis=(0, 2)))) | WriteDataset(settings)

    assert pipelines.run(build, DicomSettings(input=write_ct_study(tmp_path)[0], output=tmp_path / "o", workers=1)) == 0
    dataset = open_dataset(tmp_path / "o")
    bags = dataset.shuffled().bags()
    records = list(dataset.series(bags[1]["series_uid"]))
    assert len(bags) == 6
    np.testing.assert_array_equal(bags[1]["embedding"], stacked(records))
    np.testing.assert_allclose(bags[1]["coordinates"], stacked(records, "image_position"), atol=1e-3)


@pytest.mark.frameworks
def test_pytorch_gets_tensors_and_a_new_draw_each_epoch(dataset):
    from torch.utils.data import DataLoader

    bags = dataset.bags(max_size=20, per_record=["id"])
    loader = DataLoader(bags.to_torch(), batch_size=None)
    first, classes = list(loader), dataset.features["diagnosis"].classes
    assert [bag["diagnosis"].item() for bag in first] == [*map(classes.index, ("tumour", "tumour", "benign")), -1]
    assert [bag["has_diagnosis"].item() for bag in first] == [True, True, True, False]
    np.testing.assert_array_equal(first[1]["embedding"].numpy(), bags[1]["embedding"])
    assert (first[1]["slide_id"], first[1]["id"]) == ("b", bags[1]["id"].tolist())
    loader.dataset.set_epoch(1)
    assert next(iter(loader))["id"] != first[0]["id"]


@pytest.mark.frameworks
def test_tensorflow_gets_the_same_bags_and_can_shuffle_them(dataset):
    bags = dataset.bags(by="patient", labels=["diagnosis"], max_size=20)
    for found, bag in zip(bags.to_tensorflow().as_numpy_iterator(), bags, strict=True):
        np.testing.assert_array_equal(found["embedding"], bag["embedding"])
        np.testing.assert_array_equal(found["coordinates"], bag["coordinates"])
        assert [name.decode() for name in found["slide_id"]] == bag["slide_id"].tolist()
        assert found["has_diagnosis"] == (bag["diagnosis"] is not None)
    shuffled = bags.to_tensorflow(shuffle=True)
    orders = {tuple(bag["group"] for bag in shuffled.as_numpy_iterator()) for _ in range(5)}
    assert len(orders) > 1 and len({frozenset(order) for order in orders}) == 1
