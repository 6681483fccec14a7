import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from imaging_io import open_dataset
from imaging_io.errors import UsageError
from tests.small_datasets import slide_records, write_dataset

RECORDS = list(slide_records())


def ids(records):
    return [record["id"] for record in records]


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "data", RECORDS)


@pytest.mark.parametrize(
    ("format", "encoding", "layout"),
    [(format, *form) for format in ("tfrecord", "parquet", "webdataset") for form in [("png", "hwc"), ("raw", "chw")]]
    + [("parquet", "vector", "hwc")],
)
def test_gives_back_what_was_written(tmp_path, format, encoding, layout):
    dataset = open_dataset(write_dataset(tmp_path, RECORDS, format=format, encoding=encoding, layout=layout))
    dataset.verify()
    assert dataset.counts == {"train": 25, "test": 5}
    for found, written in zip(dataset, RECORDS, strict=True):
        expected = {name: written[name] for name in dataset.features}
        if layout == "chw":
            expected["image"] = written["image"].transpose(2, 0, 1)
        np.testing.assert_equal(found, expected)
        assert found["image"].dtype == np.uint8 and found["image"].flags.writeable


def test_access_by_position_slide_split_and_condition(folder):
    dataset = open_dataset(folder)
    assert ids([dataset[7], dataset[-1], dataset[np.int64(0)]]) == ["s.1/2", "s.5/4", "s.0/0"]
    assert dataset.index["id"].to_pylist() == ids(RECORDS)
    assert ids(dataset.slide("s.2")[1::2]) == ["s.2/1", "s.2/3"]
    assert dataset.split("test").counts == {"test": 5}
    assert ids(dataset.split("train").filter(pc.field("score") > 0.9)) == ids(RECORDS[20:25])
    assert ids(dataset[:0]) == []
    with pytest.raises(IndexError):
        dataset[30]
    with pytest.raises(UsageError, match="It has: train, test"):
        dataset.split("val")
    with pytest.raises(UsageError, match="slide_id 'nope'"):
        dataset.slide("nope")


def test_integers_of_every_width_keep_their_values_and_type(tmp_path):
    counts = [-128, None, 2**15, 2**32 - 1, -(2**31), 2**63 - 1]  # an index file for each
    for slides in (2, 4, 6):
        records = [record | {"count": count} for record, count in zip(slide_records(slides, 1), counts, strict=False)]
        dataset = open_dataset(write_dataset(tmp_path / str(slides), records))
        assert [dataset[at]["count"] for at in range(slides)] == counts[:slides]
        assert dataset.index["count"].equals(pa.chunked_array([counts[:slides]], pa.int64()))
    assert len(dataset.filter(pc.field("height") * pc.field("width") * pc.field("channels") == 144)) == 6


def test_a_condition_sees_plain_columns_however_it_names_them(folder):
    dataset = open_dataset(folder).shuffled()
    index = dataset.index
    assert index.schema.field("slide_id").type == pa.large_string()
    for condition in (
        pc.match_substring(pc.field("source"), "s.2") | pc.field("grade").is_null(),
        pc.field(index.column_names.index("x")) == 3,
        pc.scalar(True),
        pc.greater(index["x"], 2),
    ):
        assert dataset.filter(condition).index.equals(index.filter(condition))
    with pytest.raises(pa.ArrowInvalid, match="grade"):
        dataset.filter(pc.field("stage") == 1)


def test_selections_copy_no_rows_and_the_index_holds_each_text_once(tmp_path):
    records = [record | {"source": "/" + "x" * 1000} for record in slide_records(2, 500, (1, 1, 1))]
    dataset, before = open_dataset(write_dataset(tmp_path, records)), pa.total_allocated_bytes()
    kept = [dataset.split("train"), dataset.shuffled(), dataset.slide("s.1"), dataset[::2]]
    assert list(map(len, kept)) == [500, 1000, 500, 500]
    assert pa.total_allocated_bytes() - before < 200 * len(records)


def test_shuffling_is_seeded_and_keeps_images_with_their_features(folder):
    dataset, images = open_dataset(folder), {record["id"]: record["image"] for record in RECORDS}
    assert ids(dataset.shuffled(1)) == ids(dataset.shuffled(1)) != ids(dataset.shuffled(2))
    np.testing.assert_equal({record["id"]: record["image"] for record in dataset.shuffled(1)}, images)


def test_goes_by_the_manifest_and_can_be_moved(folder):
    (folder / "train/stray.tfrecord").write_bytes((folder / "train/0.tfrecord").read_bytes())
    assert ids(open_dataset(folder.rename(folder.parent / "moved [1]"))) == ids(RECORDS)


def test_refuses_what_is_not_a_finished_dataset_of_a_known_version(folder):
    manifest = folder / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        open_dataset(folder)
    manifest.unlink()
    with pytest.raises(UsageError, match="not a dataset"):
        open_dataset(folder)
    (folder / "_work").mkdir()
    (folder / "_work/microtome").touch()
    with pytest.raises(UsageError, match="unfinished"):
        open_dataset(folder)


def test_too_many_failed_sources_must_be_accepted(tmp_path):
    write_dataset(tmp_path, RECORDS, too_many_failed=True, sources={"ok": 6, "failed": 2})
    with pytest.raises(UsageError, match=r"2 failed.*accept_failed"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, accept_failed=True)) == 30


def test_verify_names_each_damaged_shard(folder):
    data = bytearray((folder / "train/1.tfrecord").read_bytes())
    data[-10] ^= 1
    (folder / "train/1.tfrecord").write_bytes(data)
    (folder / "train/2.tfrecord").write_bytes(data[:-50])
    (folder / "test/5.tfrecord").unlink()
    dataset = open_dataset(folder)
    with pytest.raises(UsageError, match=r"3 damaged.*train/1.*train/2.*test/5.tfrecord is missing"):
        dataset.verify()
    for slide in "12":
        with pytest.raises(UsageError, match=f"{slide}.tfrecord is damaged"):
            list(dataset.slide(f"s.{slide}"))
    with pytest.raises(UsageError, match="is missing"):
        dataset[-1]


def test_an_index_that_lacks_records_is_refused(folder):
    (folder / "index/0.parquet").write_bytes(b"junk")
    with pytest.raises(UsageError, match=r"0\.parquet is missing or damaged"):
        list(open_dataset(folder))
    manifest = json.loads((folder / "dataset.json").read_text())
    manifest["index"].remove("index/0.parquet")
    (folder / "dataset.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match="does not match"):
        open_dataset(folder).verify()


def test_needs_neither_beam_nor_a_framework(folder):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['apache_beam', 'tensorflow', 'torch']));"
        "import imaging_io; print(len(list(imaging_io.open_dataset(sys.argv[1]))))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "30\n"
