"""--store: datasets without an image, through every format, loader and job."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest

from imaging_io import open_dataset
from imaging_io.dataset.copies import pixel_hash
from imaging_io.errors import UsageError
from pipelines import dicom, pca, repack, wsi
from tests.commands import contents
from tests.dicom_files import noise, write_dicom, write_series
from tests.jobs import run_job
from tests.pipelines.test_arrays import FORMATS, add_arrays, write
from tests.pipelines.test_leaks import HALVES, write_copy
from tests.slide_files import picture, write_svs
from transforms import PCASettings, SlideSettings
from transforms.pca import dataset_source

ARRAYS = {"image", "mask", "heat", "embedding"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "slides").mkdir()
    for number, name in enumerate("ab"):
        write_svs(folder / "slides" / f"{name}.svs", picture(128, 128, seed=number))
    return folder


@pytest.fixture(scope="module")
def whole(inputs, tmp_path_factory):
    return write(inputs, tmp_path_factory.mktemp("whole") / "out")


def reduced(folder, kept):
    """The records of a dataset with every array, as they would be with only these."""
    return [
        {name: value for name, value in record.items() if name in kept or name not in ARRAYS}
        | {"pixel_hash": pixel_hash(record["image"])}
        for record in open_dataset(folder)
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("store", "kept"), [("Embedding", ["embedding"]), ("NONE", []), ("mask", ["mask"])])
def test_only_the_named_arrays_are_written_and_repack_agrees(inputs, whole, tmp_path, format, store, kept):
    dataset = open_dataset(write(inputs, tmp_path / "out", format=format, store=store))
    dataset.verify()
    expected = reduced(whole, kept)
    np.testing.assert_equal(list(dataset), expected)
    assert "offset" not in dataset.index.column_names
    assert f"{format}, {kept[0] if kept else 'no arrays'}<" in (tmp_path / "out" / "report.html").read_text()
    assert f"Arrays: {f'`{kept[0]}`' if kept else 'none'}." in (tmp_path / "out" / "README.md").read_text()
    np.testing.assert_equal(
        run_job(repack, tmp_path / "cut", input=whole, format=format, store=store).records, expected
    )
    np.testing.assert_equal(run_job(repack, tmp_path / "same", input=tmp_path / "out").records, expected)


@pytest.mark.frameworks
def test_the_loaders_pair_the_embedding_with_a_label_and_need_no_array(inputs, tmp_path):
    vectors = open_dataset(write(inputs, tmp_path / "vectors", store="embedding"))
    bare = open_dataset(write(inputs, tmp_path / "bare", store="none"))
    pairs = [(record["embedding"], record["x"]) for record in vectors]
    np.testing.assert_equal([(v.numpy(), x) for v, x in vectors.to_torch(label="x", shuffle=False)], pairs)
    np.testing.assert_equal(list(vectors.to_tensorflow(label="x", shuffle=False).as_numpy_iterator()), pairs)
    for loader in (bare.to_torch, bare.to_tensorflow):
        assert [int(record["x"]) for record in loader(shuffle=False)] == [x for _, x in pairs]
        with pytest.raises(UsageError, match="no image or embedding to pair"):
            loader(label="x")


def test_a_name_that_is_not_there_is_refused(inputs, whole, tmp_path, capsys):
    with pytest.raises(UsageError, match=r"names embeding, but the sample .* Did you mean embedding"):
        write(inputs, tmp_path / "typo", store="embeding")
    run_job(repack, tmp_path / "out", 2, input=whole, store="depth")
    assert "It has: image, embedding, heat, mask. Leave that name out" in capsys.readouterr().err
    with pytest.raises(UsageError, match="one or the other"):
        SlideSettings(input="in", output="out", store="none,image")


@pytest.mark.parametrize("store", ["none", "mask,embedding"])
def test_resume_and_append(inputs, tmp_path, store):
    def fails_late(sample):
        return add_arrays(sample).with_features(attempt=1) if sample.features["slide_id"] == "a" else 1 / 0

    def attempt(number):
        return lambda sample: add_arrays(sample).with_features(attempt=number)

    shutil.copytree(inputs, tmp_path / "in")
    place, flags = (tmp_path / "in", tmp_path / "out"), {"recipe_version": "1", "store": store}
    with pytest.raises(ZeroDivisionError):
        write(*place, step=fails_late, **flags)
    write(*place, step=attempt(2), **flags)
    write_svs(tmp_path / "in" / "slides" / "c.svs", picture(128, 128, seed=2))
    with pytest.raises(UsageError, match="--store was"):
        write(*place, step=attempt(3), mode="append", recipe_version="1")
    write(*place, step=attempt(3), mode="append", recipe_version="1", store=store.upper().split(",")[::-1])
    assert [record["attempt"] for record in contents(tmp_path / "out")] == [1] * 4 + [2] * 4 + [3] * 4


@pytest.mark.parametrize("unit", ["slice", "volume"])
def test_copies_are_kept_on_one_side_without_their_pixels(tmp_path, unit):
    write_series(tmp_path / "in", 1)
    write_copy(tmp_path / "in", 2, of=1)
    flags = {"input": tmp_path / "in", "store": "none", "unit": unit}
    out = run_job(dicom, tmp_path / "out", splits=HALVES, **flags)
    assert sorted(out.verdicts.values()) == [("ok", "")] * 4 + [("skipped", "duplicate")] * 4
    write_series(tmp_path / "in", 3)
    unsplit = run_job(dicom, tmp_path / "unsplit", **flags).folder
    records = contents(run_job(repack, tmp_path / "resplit", input=unsplit, splits=HALVES).folder)
    assert len({record["split"] for record in records}) == 2
    assert len({(r["pixel_hash"], r["split"]) for r in records}) == len({r["pixel_hash"] for r in records})


def test_blank_slices_are_not_copies_without_their_pixels(tmp_path):
    for number in (1, 2):
        ids = {"StudyInstanceUID": f"1.{number}", "SeriesInstanceUID": f"1.{number}.1", "PatientID": str(number)}
        for z, pixels in enumerate([0 * noise(0), noise(number)]):
            write_dicom(tmp_path / "in" / f"{number}-{z}.dcm", pixels, z=z, **ids)
    out = run_job(dicom, tmp_path / "out", input=tmp_path / "in", splits=HALVES, store="none")
    assert open_dataset(out.folder).counts == {"train": 2, "test": 2}


def test_an_image_that_is_not_stored_needs_no_room_and_is_not_encoded(inputs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(5000))
    monkeypatch.setattr("transforms.output.records.encode_array", None)
    flags = {"input": inputs / "slides", "sample_size": 64}
    run_job(wsi, tmp_path / "images", 2, **flags)
    assert "Free some space" in capsys.readouterr().err
    assert len(run_job(wsi, tmp_path / "bare", store="none", **flags).records) == 8


def test_pca_takes_embeddings_unless_told_or_fitted_otherwise(inputs, whole, tmp_path, capsys):
    def model(name, **flags):
        run_job(pca, tmp_path / name, **flags)
        return json.loads((tmp_path / name / "model.json").read_text())

    vectors = write(inputs, tmp_path / "vectors", store="embedding")
    mean = np.mean([record["embedding"] for record in open_dataset(whole)], axis=0)
    np.testing.assert_allclose(model("fitted", input=whole)["mean"], mean, rtol=1e-6)
    model("applied", input=vectors, model=tmp_path / "fitted", color_by="slide_id")
    pd.testing.assert_frame_equal(*(pd.read_parquet(tmp_path / name / "scores") for name in ("fitted", "applied")))
    assert len(model("colours", input=whole, features="descriptor")["columns"]) == 25
    assert len(model("again", input=whole, model=tmp_path / "colours")["columns"]) == 25
    run_job(pca, tmp_path / "refused", 2, input=vectors, features="pixels")
    assert "stores no image" in capsys.readouterr().err


def test_pca_copies_no_embedding_and_names_one_that_is_not_finite(inputs, tmp_path, monkeypatch):
    def spoil(sample):
        is_spoilt = sample.features["id"] == "b_x64_y0"
        return sample.with_array("embedding", sample.image[0, :3, 0] + (np.nan if is_spoilt else 0.0))

    dataset = open_dataset(write(inputs, tmp_path / "in", step=spoil, store="embedding", tissue_filter="none"))
    monkeypatch.setattr(dataset_source, "_PIECE_RECORDS", 3)

    def batches(missing):
        settings = PCASettings(input=dataset.folder, output=tmp_path / "out", missing=missing)
        source = dataset_source.DatasetSource(dataset.folder, settings, ())
        for piece in source.pieces():
            chunk = source.chunk(piece, str(tmp_path / "staged"))
            assert "embedding" not in pd.read_parquet(chunk.path)
            yield from chunk.batches(carry=True)

    found = {
        one: row for b in batches("drop") for one, row in zip(b.carried["id"].to_pylist(), b.values.T, strict=True)
    }
    np.testing.assert_equal(found, {one["id"]: one["embedding"] for one in dataset if one["id"] != "b_x64_y0"})
    with pytest.raises(UsageError, match=r"Record b_x64_y0 of .* not finite"):
        list(batches("error"))
