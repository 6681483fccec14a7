import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from tests.small_datasets import SLIDE_FEATURES, slide_records, write_dataset

pytestmark = pytest.mark.frameworks

RECORDS = list(slide_records(slides=9, per_slide=8))
TRAIN_IDS = sorted(record["id"] for record in RECORDS if record["split"] == "train")


class TensorFlow:
    @staticmethod
    def load(dataset, split=None, **options):
        return dataset.to_tensorflow(split, **options)

    @staticmethod
    def read(loader):
        return [record | {"id": record["id"].decode()} for record in loader.as_numpy_iterator()]

    @staticmethod
    def batch(loader, size):
        return next(iter(loader.batch(size)))


class Torch:
    @staticmethod
    def load(dataset, split=None, **options):
        return dataset.to_torch(split, **options)

    @staticmethod
    def read(loader):
        return [record | {"image": record["image"].movedim(0, -1).numpy()} for record in loader]

    @staticmethod
    def batch(loader, size):
        from torch.utils.data import DataLoader

        return next(iter(DataLoader(loader, batch_size=size)))


@pytest.fixture(params=[TensorFlow, Torch])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(write_dataset(tmp_path_factory.mktemp("data"), RECORDS))


def ids(records):
    return [record["id"] for record in records]


@pytest.mark.parametrize(
    ("format", "encoding", "layout", "dtype", "channels"),
    [
        ("tfrecord", "jpeg", "hwc", "uint8", 3),
        ("parquet", "jpeg", "hwc", "uint8", 1),
        ("webdataset", "png", "hwc", "uint8", 3),
        ("tfrecord", "png", "hwc", "uint16", 1),
        ("tfrecord", "png", "hwc", "uint8", 2),
        ("webdataset", "raw", "chw", "float16", 3),
        ("tfrecord", "raw", "hwc", "int16", 1),
        ("parquet", "vector", "chw", "uint8", 3),
    ],
)
def test_pixels_equal_numpys(tmp_path, framework, format, encoding, layout, dtype, channels):
    records = slide_records(2, 2, (16, 12, channels), dtype)
    dataset = open_dataset(write_dataset(tmp_path, records, format=format, encoding=encoding, layout=layout))
    for found, expected in zip(framework.read(framework.load(dataset, shuffle=False)), dataset, strict=True):
        image = np.moveaxis(expected["image"], 0, -1) if layout == "chw" else expected["image"]
        np.testing.assert_array_equal(found["image"], image, strict=True)


def test_labels_are_numbers_and_absent_ones_are_marked(framework, dataset):
    batch = framework.batch(framework.load(dataset, shuffle=False), 24)
    np.testing.assert_equal(
        {name: batch[name].numpy()[::8] for name in ("grade", "count", "score", "has_count", "spacing")},
        {
            "grade": [1, -1, 0],
            "count": [-1, -1, 1],
            "score": [0, np.nan, 0.5],
            "has_count": [True, False, True],
            "spacing": [[0.5, 0.25]] * 3,
        },
    )
    assert batch["score"].numpy().dtype == np.float32
    assert set(framework.batch(framework.load(dataset, "test"), 2)) == set(batch)


def test_a_label_gives_pairs_of_the_records_that_have_it(framework, dataset):
    images, labels = framework.batch(framework.load(dataset, "train", label="grade"), 100)
    assert tuple(images.shape) == ((56, 8, 6, 3) if framework is TensorFlow else (56, 3, 8, 6))
    assert np.bincount(labels.numpy()).tolist() == [32, 24]
    with pytest.raises(UsageError, match="no feature 'grad'"):
        framework.load(dataset, label="grad")


def test_train_mixes_slides_in_a_new_order_each_pass(framework, dataset):
    loader = framework.load(dataset, "train")
    first, second = framework.read(loader), framework.read(loader)
    assert sorted(ids(first)) == sorted(ids(second)) == TRAIN_IDS and len(loader) == 64
    assert ids(framework.read(framework.load(dataset, "train"))) == ids(first) != ids(second)
    assert len({record["slide_id"] for record in first[:8]}) >= 4
    np.testing.assert_equal({r["id"]: r["image"] for r in first}, {r["id"]: r["image"] for r in RECORDS[:64]})
    assert ids(framework.read(framework.load(dataset, "test"))) == ids(RECORDS[64:])


@pytest.mark.parametrize(("even", "sizes"), [(False, [22, 21, 21]), (True, [21, 21, 21]), (None, [21, 21, 21])])
def test_ranks_share_the_records(framework, dataset, even, sizes):
    loaders = [framework.load(dataset, "train", rank=rank, world_size=3, even=even) for rank in range(3)]
    for _ in range(2):
        shares = [ids(framework.read(loader)) for loader in loaders]
        assert [len(share) for share in shares] == [len(loader) for loader in loaders] == sizes
        assert len(set().union(*shares)) == sum(sizes)


def test_by_default_ranks_take_equal_steps_in_training_and_evaluate_every_record(framework, dataset):
    def shares(split, **options):
        loaders = (framework.load(dataset, split, rank=rank, world_size=3, **options) for rank in range(3))
        return [ids(framework.read(loader)) for loader in loaders]

    assert [len(share) for share in shares("train", shuffle=False)] == [21, 21, 21]
    assert sorted(name for share in shares("test") for name in share) == sorted(ids(RECORDS[64:]))
    with pytest.raises(UsageError, match="too few for 65 ranks"):
        framework.load(dataset, "train", world_size=65)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*worker processes")
def test_torch_ranks_get_the_same_batches_from_several_workers(dataset):
    from torch.utils.data import DataLoader

    loaders = [DataLoader(dataset.to_torch("train", rank=rank, world_size=5), 6, num_workers=2) for rank in (0, 4)]
    assert [[len(batch["id"]) for batch in loader] for loader in loaders] == [[6, 6], [6, 6]]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("persistent", [False, True])
def test_torch_workers_of_torchrun_ranks_see_each_record_once(dataset, monkeypatch, persistent):
    from torch.utils.data import DataLoader

    monkeypatch.setenv("WORLD_SIZE", "2")
    loaders = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        loaders.append(DataLoader(dataset.to_torch("train"), 8, num_workers=2, persistent_workers=persistent))

    def epoch():
        shares = [[name for batch in loader for name in batch["id"]] for loader in loaders]
        assert sorted(shares[0] + shares[1]) == TRAIN_IDS
        return shares[0]

    first = epoch()
    assert epoch() != first
    for loader in loaders:
        loader.dataset.set_epoch(1)
    assert set(epoch()) != set(first)


def test_volumes_of_different_shapes_with_labels_for_each_slice(tmp_path, framework):
    features = SLIDE_FEATURES | {"depth": Feature("int64"), "finding": Feature("bytes", (None,), classes=("no", "pe"))}
    records = list(slide_records(3, 1))
    for depth, record in enumerate(records, 2):
        volume = np.arange(depth * depth * 6 * 2, dtype=np.int16).reshape(depth, depth, 6, 2)
        record.update(image=volume, depth=depth, height=depth, channels=2, finding=["pe"] + ["no"] * (depth - 1))
    records[1].update(finding=None, spacing=None)
    dataset = open_dataset(write_dataset(tmp_path, records, features, layout="chw"))
    found = framework.read(framework.load(dataset, shuffle=False))
    np.testing.assert_equal([record["image"] for record in found], [record["image"] for record in records])
    assert [list(record["finding"]) for record in found] == [[1, 0], [], [1, 0, 0, 0]]
    np.testing.assert_equal([record["spacing"] for record in found], [[0.5, 0.25], [np.nan] * 2, [0.5, 0.25]])
