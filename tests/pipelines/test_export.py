"""The export job: each tool's files and tables, and what it refuses."""

import csv
import json
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import pipelines
from imaging_io import open_dataset, storage
from imaging_io.dataset.bags import bag_labels
from pipelines import export, repack
from tests.annotation_files import feature, square, write_geojson
from tests.commands import ROOT
from tests.jobs import run_job
from tests.object_stores import object_store, upload
from tests.slide_files import picture, write_svs
from transforms import ListInputs, MapSamples, ReadSlide, SlideSettings, TileAndFilter, WriteDataset
from transforms.export.bag_source import BagSource, ExportedSlide
from transforms.export.tables import csv_file, rounds

TABLE = """slide,patient,split,grade,note
a,p1,train,low,=1+1
b,p1,train,high,
c,p2,train,low,x
d,p3,train,high,x
e,p4,train,,x
f,p5,test,low,x
"""


def colours(sample):
    return sample.with_array("embedding", sample.image.mean(axis=(0, 1)))


def embed(folder, names, step=colours, **flags):
    (slides := folder / "slides").mkdir()
    for seed, name in enumerate(names):
        write_svs(slides / f"{name}.svs", picture(384, 256, seed), mpp=0.25)

    def build(pipeline, settings):
        samples = pipeline | ListInputs(settings) | ReadSlide(settings) | TileAndFilter(settings)
        samples | MapSamples(step) | WriteDataset(settings)

    flags |= {"sample_size": 64, "tissue_filter": "none", "workers": 1}
    assert pipelines.run(build, SlideSettings(input=slides, output=folder / "bags", **flags)) == 0
    return folder / "bags"


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (folder / "labels.csv").write_text(TABLE)
    return embed(folder, "abcdef", labels_csv=folder / "labels.csv", folds=2)


def edited(bags, folder, change):
    manifest = json.loads((shutil.copytree(bags, folder) / "dataset.json").read_text())
    change(manifest)
    (folder / "dataset.json").write_text(json.dumps(manifest))
    return folder


def expected(bags, slide):
    records = sorted(open_dataset(bags).slide(slide), key=lambda r: (r["y"], r["x"]))
    return np.stack([r["embedding"] for r in records]), np.array([(r["x"], r["y"]) for r in records])


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_trident(bags, tmp_path):
    run_job(export, tmp_path, input=bags, to="trident", workers=2)
    for slide in "abcdef":
        with h5py.File(tmp_path / f"20x_64px_0px_overlap/features_custom/{slide}.h5") as file:
            for name, values in zip(("features", "coords"), expected(bags, slide), strict=True):
                np.testing.assert_array_equal(file[name][:], values, strict=True)
            assert dict(file["coords"].attrs) == {
                "name": slide,
                "patch_size": 64,
                "patch_size_level0": 128,
                "level0_magnification": 40,
                "target_magnification": 20,
                "overlap": 0,
                "level0_width": 384,
                "level0_height": 256,
            }
    table, index = rows(tmp_path / "slides.csv"), {r["slide_id"]: r for r in open_dataset(bags).index.to_pylist()}
    assert [row["note"] for row in table[:3]] == ["'=1+1", "", "x"]
    assert [row["case_id"] for row in table] == [index[slide]["group"] for slide in "abcdef"]
    for fold in 0, 1:
        held_out = ["val" if index[slide]["fold"] == fold else "train" for slide in "abcde"]
        assert [row[f"fold_{fold}"] for row in table] == [*held_out, "test"]


@pytest.mark.frameworks
def test_clam(bags, tmp_path, capsys):
    import torch

    run_job(export, tmp_path, input=bags, to="clam", label="Grade")
    vectors, corners = expected(bags, "e")
    np.testing.assert_array_equal(torch.load(tmp_path / "pt_files/e.pt", weights_only=True), vectors, strict=True)
    with h5py.File(tmp_path / "h5_files/e.h5") as file:
        np.testing.assert_array_equal(file["features"][:], vectors, strict=True)
        np.testing.assert_array_equal(file["coords"][:], corners)
    labels = {row["slide_id"]: row["label"] for row in rows(tmp_path / "slides.csv")}
    assert labels == {"a": "low", "b": "high", "c": "low", "d": "high", "f": "low"}
    assert "1 slide(s) have no grade" in capsys.readouterr().out
    splits = [rows(tmp_path / f"splits/splits_{fold}.csv") for fold in (0, 1)]
    assert sorted(row["val"] for split in splits for row in split if row["val"]) == [*"abcd"]
    for split in splits:
        assert sorted(cell for row in split for cell in row.values() if cell) == [*"abcdf"]
        assert split[0]["test"] == "f"


def test_stamp(bags, tmp_path, capsys):
    run_job(export, tmp_path, input=bags, to="stamp", label="grade")
    vectors, corners = expected(bags, "c")
    with h5py.File(tmp_path / "custom/c.h5") as file:
        np.testing.assert_array_equal(file["feats"][:], vectors.astype(np.float16), strict=True)
        np.testing.assert_array_equal(file["coords"][:], (corners / 4).astype(np.float32), strict=True)
        assert [file.attrs[name] for name in ("unit", "tile_size_um", "tile_size_px")] == ["um", 32, 64]
    patients = {row["FILENAME"]: row["PATIENT"] for row in rows(tmp_path / "slide.csv")}
    grades = {row["PATIENT"]: row["grade"] for row in rows(tmp_path / "clini_train.csv")}
    assert [grades[patients[f"{slide}.h5"]] for slide in "abcde"] == ["", "", "low", "high", ""]
    assert "1 patient(s) differ in grade" in capsys.readouterr().out
    assert [row["PATIENT"] for row in rows(tmp_path / "clini_test.csv")] == [patients["f.h5"]]
    first, second = json.loads((tmp_path / "splits.json").read_text())["splits"]
    assert first["train_patients"] == second["test_patients"]
    assert sorted(first["train_patients"] + first["test_patients"]) == sorted([patients["c.h5"], patients["d.h5"]])


def test_a_repacked_dataset_keeps_its_grid_and_its_recipe(bags, tmp_path):
    def name_encoder(manifest):
        manifest["settings"]["encoder"], manifest["pixels"]["encoder"] = "owner/My Model", {"pooling": "mean"}

    run_job(repack, tmp_path / "again", input=edited(bags, tmp_path / "named", name_encoder), format="parquet")
    run_job(export, tmp_path / "out", input=tmp_path / "again", to="trident")
    with h5py.File(tmp_path / "out/20x_64px_0px_overlap/features_My_Model/a.h5") as file:
        assert json.loads(file.attrs["encoder_recipe"]) == {"pooling": "mean"}
        np.testing.assert_array_equal(file["features"][:], expected(bags, "a")[0])


def test_a_slide_that_lies_all_over_the_index_takes_no_pass_over_it(bags, tmp_path):
    def scatter(manifest):
        index, manifest["index"] = pq.read_table(bags / manifest["index"][0]), [f"index/{n}" for n in range(6)]
        for number, name in enumerate(manifest["index"]):
            pq.write_table(index.take(np.arange(number, len(index), 6)), tmp_path / "in" / name)

    source = BagSource(str(edited(bags, tmp_path / "in", scatter)))
    slides = source.slides()
    assert [slide.id for slide in slides] == list("abcdef")
    source.bag(slides[0])
    shutil.rmtree(tmp_path / "in/index")
    for slide in slides:
        np.testing.assert_equal(source.bag(slide), expected(bags, slide.id))


def test_needs_neither_the_image_nor_torch(bags, tmp_path):
    vectors_only = edited(bags, tmp_path / "in", lambda manifest: manifest["features"].pop("image"))
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    flags = ["--input=in", "--output=out", "--to=clam", "--label=grade", "--workers=2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "pipelines.export", *flags], cwd=tmp_path, env=environment, check=True)
    run_job(export, tmp_path / "whole", input=bags, to="clam", label="grade")
    assert "image" not in open_dataset(vectors_only).features
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_an_overwrite_replaces_only_an_export(bags, tmp_path, capsys):
    out = run_job(export, tmp_path / "out", input=bags, to="trident").folder
    run_job(export, out, expect=2, input=bags, to="stamp")
    assert "--mode=overwrite" in capsys.readouterr().err
    run_job(export, out, input=bags, to="stamp", mode="overwrite")
    assert contents(out) == contents(run_job(export, tmp_path / "fresh", input=bags, to="stamp").folder)
    (out / "custom/mine.h5").write_text("mine")
    before = contents(out)
    run_job(export, out, expect=2, input=bags, to="trident", mode="overwrite")
    assert "mine.h5" in capsys.readouterr().err
    assert contents(out) == before


@pytest.mark.parametrize("name", ["slides.csv", "export.json"])
def test_a_file_of_the_users_with_one_of_our_names_is_kept(bags, tmp_path, name):
    (tmp_path / name).write_text("{}")
    run_job(export, tmp_path, expect=2, input=bags, to="trident", mode="overwrite")
    assert contents(tmp_path) == {name: b"{}"}


def test_an_output_inside_the_input_is_refused(bags, tmp_path, capsys):
    (tmp_path / "link").symlink_to(bags)
    run_job(export, tmp_path / "link/out", expect=2, input=bags, to="stamp")
    assert "inside the dataset" in capsys.readouterr().err
    assert not (bags / "out").exists()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda m: m.update(kind="dicom"), {"to": "stamp"}, "are for slides"),
        (lambda m: m["features"].pop("embedding"), {"to": "stamp"}, "no vector named embedding"),
        (lambda m: m["features"]["embedding"].update(shape=[None]), {"to": "stamp"}, "differ in length"),
        (lambda m: m["features"].pop("level0_size"), {"to": "trident"}, "has no level0_size"),
        (lambda m: m["features"]["x"].update(label=True), {"to": "trident"}, "differ in x"),
        (lambda m: None, {"to": "clam"}, "Choose one with --label"),
        (lambda m: None, {"to": "clam", "label": "grades"}, "Did you mean grade?"),
        (lambda m: None, {"to": "trident", "label": "grade"}, "--label is for clam and stamp"),
        (lambda m: None, {"to": "nifti"}, "holds slides"),
    ],
)
def test_refusals_write_nothing(bags, tmp_path, capsys, change, flags, message):
    run_job(export, tmp_path / "out", expect=2, input=edited(bags, tmp_path / "in", change), **flags)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("ids", "message"), [(["../up"], "cannot name"), (["=sum"], "cannot name"), (["one", "ONE"], "share one file")]
)
def test_ids_that_cannot_name_files_are_refused(tmp_path, capsys, ids, message):
    def rename(sample):
        return colours(sample).with_features(slide_id=ids[int(sample.features["slide_id"])])

    run_job(export, tmp_path / "out", expect=2, input=embed(tmp_path, range(len(ids)), rename), to="trident")
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_float16_never_overflows_silently_and_the_folder_can_be_used_again(tmp_path, capsys):
    huge = embed(tmp_path, "a", lambda sample: sample.with_array("embedding", np.array([1e6, 1])))
    run_job(export, tmp_path / "out", expect=2, input=huge, to="stamp")
    assert "float16" in capsys.readouterr().err
    run_job(export, tmp_path / "out", input=huge, to="clam")
    assert "no test or val slides" in capsys.readouterr().out
    assert {*contents(tmp_path / "out")} == {
        "export.json",
        "slides.csv",
        "splits/splits_0.csv",
        "h5_files/a.h5",
        "pt_files/a.pt",
    }


def test_without_a_test_split_each_fold_is_tested_once():
    places = [("train", 0), ("train", 1), ("train", 2), ("unlabelled", 0)]
    slides = [ExportedSlide("s", "p", split, fold, {}, 0.5, 0.5, 1, 1, 1, []) for split, fold in places]
    assert rounds(slides)[1] == ["train", "test", "train", None]
    assert rounds(slides, needs_val=True)[2] == ["val", "train", "test", None]


def test_a_label_never_takes_a_column_of_the_tool():
    assert csv_file(["label"], ["label", "input_label", "@x"], []) == b"label,input_input_label,input_label,'@x\r\n"


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_bags_are_read_from_a_bucket_and_exported_to_one(bags, tmp_path, scheme):
    with object_store(scheme) as store:
        source, out = f"{store.root}/bags", f"{store.root}/out"
        upload(bags, source)
        np.testing.assert_equal(list(open_dataset(source).bags()), list(open_dataset(bags).bags()))
        run_job(export, out, input=source, to="trident", **store.options)
        run_job(export, out, expect=2, input=source, to="stamp", **store.options)
        run_job(export, out, input=source, to="stamp", mode="overwrite", **store.options)
        found = {file.path.removeprefix(f"{out}/"): storage.read_bytes(file.path) for file in storage.walk(out)}
    assert found == contents(run_job(export, tmp_path, input=bags, to="stamp").folder)


def test_the_region_of_annotations_is_no_label_of_a_bag_but_a_tables_column_of_that_name_is(bags, tmp_path):
    write_geojson(tmp_path / "drawn/a.geojson", feature("Tumor", square(0, 0, 128)))
    drawn = embed(tmp_path, "a", annotations=tmp_path / "drawn", roi="label")
    run_job(export, tmp_path / "out", input=drawn, to="trident")
    assert "region" not in rows(tmp_path / "out/slides.csv")[0] and "region" not in open_dataset(drawn).bags()[0]
    assert {*open_dataset(drawn).bags(per_record=["region"])[0]["region"]} == {"Tumor", "none"}
    assert bag_labels({"region": open_dataset(bags).features["grade"]}) == ["region"]
