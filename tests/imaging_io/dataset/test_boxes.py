"""Boxes, as each loader gives them."""

from dataclasses import replace

import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.dataset.manifest import Feature
from tests.small_datasets import SLIDE_FEATURES, slide_records, write_dataset

BOXES = [[[0, 1, 2.5, 3], [4, 4, 4, 4]], [], [[1, 2, 3, 4]]]
NAMES = [["mitosis", "lookalike"], [], ["lookalike"]]
POSITIONS = [[0, 1], [], [1]]
BOX_CLASSES = Feature("bytes", (None,), classes=("mitosis", "lookalike"))


def dataset_with(folder, boxes=BOXES, names=NAMES, box_classes=BOX_CLASSES, **how):
    records = (
        record | {"boxes": np.ravel(own).astype(float).tolist(), "box_classes": classes}
        for record, own, classes in zip(slide_records(1, len(boxes)), boxes, names, strict=True)
    )
    features = SLIDE_FEATURES | {"boxes": Feature("float", (None,)), "box_classes": box_classes}
    return open_dataset(write_dataset(folder, records, features, **how))


def check(found, boxes, classes, dtype=np.int64):
    for (found_boxes, found_classes), own, numbers in zip(found, boxes, classes, strict=True):
        np.testing.assert_array_equal(found_boxes, np.float32(own).reshape(-1, 4), strict=True)
        np.testing.assert_array_equal(found_classes, np.array(numbers, dtype), strict=True)


@pytest.mark.parametrize(("format", "encoding"), [("tfrecord", "raw"), ("parquet", "png"), ("webdataset", "jpeg")])
@pytest.mark.frameworks
def test_every_loader_gives_a_row_for_each_box(tmp_path, format, encoding):
    dataset = dataset_with(tmp_path, format=format, encoding=encoding)
    check([(np.float32(one["boxes"]), one["box_classes"]) for one in dataset], BOXES, NAMES, str)
    for load in (dataset.to_torch, dataset.to_tensorflow):
        check([(one["boxes"].numpy(), one["box_classes"].numpy()) for one in load()], BOXES, POSITIONS)
        targets = [(target["boxes"].numpy(), target["labels"].numpy()) for _, target in load(label="boxes")]
        check(targets, BOXES, [[1, 2], [], [2]])


@pytest.mark.frameworks
def test_records_with_boxes_can_be_batched(tmp_path):
    from torch.utils.data import DataLoader

    dataset = dataset_with(tmp_path)
    _, padded = next(iter(dataset.to_tensorflow(label="boxes").padded_batch(3)))
    assert padded["boxes"].shape == (3, 2, 4) and padded["labels"].numpy().tolist() == [[1, 2], [0, 0], [2, 0]]
    loader = DataLoader(dataset.to_torch(label="boxes"), 3, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True)))
    images, targets = next(iter(loader))
    assert images[0].shape == (3, 8, 6) and [len(one["boxes"]) for one in targets] == [2, 0, 1]


@pytest.mark.frameworks
def test_a_dataset_without_one_box_has_empty_targets(tmp_path):
    dataset = dataset_with(tmp_path, [[]], [[]], replace(BOX_CLASSES, classes=()))
    for load in (dataset.to_torch, dataset.to_tensorflow):
        check([(target["boxes"].numpy(), target["labels"].numpy()) for _, target in load(label="boxes")], [[]], [[]])


@pytest.mark.frameworks
def test_a_users_own_features_of_these_names_stay_flat(tmp_path):
    dataset = dataset_with(tmp_path, [[1, 2, 3, 4, 5, 6]], [["nodule"]], replace(BOX_CLASSES, classes=None))
    assert dataset[0]["boxes"].tolist() == next(iter(dataset.to_torch(label="boxes")))[1].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_mask_may_gain_classes_after_its_last():
    short, long = (Feature("uint8", classes=names, role="labels") for names in (("no", "a"), ("no", "a", "b")))
    assert short.merged(long, "mask") == long.merged(short, "mask") == long
