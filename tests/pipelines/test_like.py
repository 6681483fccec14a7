"""--like and preprocess give a new scan the records that the training job would have."""

import json
import pickle
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipelines
from imaging_io import open_dataset
from imaging_io.errors import SourceError, UsageError
from pipelines import dicom, repack, wsi
from pipelines.demo_slides import draw_tissue, write_svs
from tests.annotation_files import feature, square, write_geojson
from tests.dicom_files import write_series
from tests.jobs import run_job
from tests.object_stores import object_store, upload
from transforms import (
    DicomSettings,
    HounsfieldRescale,
    ListInputs,
    MapSamples,
    ReadDicom,
    ReadSlide,
    SlideSettings,
    TileAndFilter,
    WriteDataset,
)
from transforms.core.settings import setting
from transforms.output.likeness import check_like
from transforms.output.provenance import Provenance

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format_1"


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    (folder / "slides").mkdir()
    for seed, (name, lab) in enumerate({"a": "north", "b": "south"}.items()):
        write_svs(folder / "slides" / f"{name}.svs", draw_tissue(1536, 1280, seed, lab))
    (folder / "slides.csv").write_text("slide,patient,grade\na,P1,1\nb,P2,2\n")
    for number in (1, 2):
        write_series(folder / "ct", number)
    (folder / "ct.csv").write_text("SeriesInstanceUID,pe_present_on_image\n1.2.1.1,0\n1.2.2.1,1\n")
    return folder


@pytest.fixture(scope="module")
def tiles(scans):
    flags = {"sample_size": 96, "mpp": 0.7, "stain": "reinhard", "splits": "train=0.5,test=0.5", "assume_mpp": 0.25}
    return run_job(wsi, scans / "tiles", input=scans / "slides", labels_csv=scans / "slides.csv", **flags).folder


@pytest.fixture(scope="module")
def slices(scans):
    return run_job(dicom, scans / "slices", input=scans / "ct").folder


def assert_same(records, expected, less=()):
    """A group's name is drawn for each dataset."""
    assert len(records) == len(expected) > 0
    for record, wanted in zip(records, expected, strict=True):
        assert record.keys() == wanted.keys() - set(less)
        assert record["image"].dtype == wanted["image"].dtype
        for name in record.keys() - {"group"}:
            np.testing.assert_array_equal(record[name], wanted[name], name)


def preprocess(path, like, **settings):
    return pipelines.preprocess(path, like=like, workers=1, **settings)


def like(settings_class, folder, **given):
    return settings_class(input="in", output="out", like=folder, **given)


def edited(dataset, folder, settings=(), **entries):
    manifest = json.loads((dataset / "dataset.json").read_text())
    manifest["settings"].update(settings)
    (folder / "dataset.json").write_text(json.dumps(manifest | entries))
    return folder


def test_a_slide_gets_its_training_records_silently_and_leaves_no_file(scans, tiles, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert_same(preprocess(scans / "slides/b.svs", tiles), open_dataset(tiles).slide("b"), less=["grade"])
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_the_flag_writes_them(scans, tiles, tmp_path):
    new = run_job(wsi, tmp_path / "new", input=scans / "slides/a.svs", like=tiles)
    assert_same(new.records, open_dataset(tiles).slide("a"), less=["grade"])
    assert (list(new.manifest["splits"]), new.manifest["settings"]["assume_mpp"]) == (["train"], 0.25)


@pytest.mark.parametrize(
    "flags",
    [
        {"preset": "rsna"},
        {"window": "lung,pe", "center": "mean", "neighbors": 1, "size": 12, "layout": "chw"},
        {"unit": "volume", "spacing": 1.5, "center": "mean", "dtype": "float16", "format": "parquet"},
    ],
)
def test_a_series_gets_its_training_records_without_labels(scans, tmp_path, flags):
    folder = run_job(dicom, tmp_path / "out", input=scans / "ct", labels_csv=scans / "ct.csv", **flags).folder
    expected = open_dataset(folder).series("1.2.2.1")
    assert_same(preprocess(scans / "ct/series2", folder), expected, less=["pe_present_on_image", "label"])


def test_a_repacked_dataset_keeps_its_recipe_and_its_jpeg_loss(scans, tiles, tmp_path):
    raw = run_job(repack, tmp_path / "raw", input=tiles, encoding="raw", format="parquet", seed=5).folder
    assert_same(preprocess(scans / "slides/b.svs", raw), open_dataset(raw).slide("b"), less=["grade"])
    planar = run_job(repack, tmp_path / "planar", input=raw, layout="chw").folder
    with pytest.raises(UsageError, match=f"no single job repeats. Use --like={tiles}"):
        like(SlideSettings, planar)


def test_a_remote_dataset(scans, slices, tmp_path):
    with object_store("s3") as store:
        upload(slices, url := f"{store.root}/training")
        new = run_job(dicom, tmp_path / "new", input=scans / "ct/series1", like=url, **store.options)
        assert_same(preprocess(scans / "ct/series1", url, options=store.flags), new.records)
    assert_same(new.records, open_dataset(slices).series("1.2.1.1"))


def test_a_flag_beats_the_dataset_and_moves_what_followed_from_it(tiles, slices, tmp_path):
    settings = like(SlideSettings, tiles, sample_size=128, magnification=10)
    assert (settings.tile_size, settings.mpp, settings.stain) == (128, None, "reinhard")
    chosen = edited(tiles, tmp_path, {"tile_size": 384, "mpp": None, "magnification": 10})
    settings = like(SlideSettings, chosen, sample_size=128, mpp=1)
    assert (settings.tile_size, settings.magnification) == (384, None)
    assert like(DicomSettings, slices, window="lung").dtype == "float32"
    rsna = DicomSettings(input="in", output="out", preset="rsna")
    assert like(DicomSettings, slices, preset="rsna").values("records") == rsna.values("records")


def test_a_preset_comes_without_its_labels(tiles, tmp_path):
    trained = SlideSettings(input="in", output="out", preset="tupac", labels_csv="x.csv", balance="tumor_score")
    unlabelled = SlideSettings(input="in", output="out", preset="tupac")
    assert like(SlideSettings, edited(tiles, tmp_path, trained.values())) == replace(unlabelled, like=tmp_path)


def test_annotations_and_a_stain_that_never_ran_do_not_come_along(scans, tmp_path):
    def build(pipeline, settings):
        pipeline | ListInputs(settings) | ReadSlide(settings) | TileAndFilter(settings) | WriteDataset(settings)

    write_geojson(tmp_path / "drawn/a.geojson", feature("Tumor", square(0, 0, 2000)))
    slide, folder = scans / "slides/a.svs", tmp_path / "out"
    pipelines.run(build, SlideSettings(input=slide, output=folder, annotations=tmp_path / "drawn", workers=1))
    shutil.rmtree(tmp_path / "drawn")
    images = [[record["image"] for record in records] for records in (preprocess(slide, folder), open_dataset(folder))]
    np.testing.assert_array_equal(*images)


def test_copies_of_the_settings_do_not_read_the_dataset(tiles, tmp_path):
    settings = like(SlideSettings, edited(tiles, tmp_path))
    (tmp_path / "dataset.json").unlink()
    assert replace(pickle.loads(pickle.dumps(settings)), stain="none").sample_size == 96


def test_new_settings_come_along_by_scope_and_their_pixels_are_compared(tiles, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Extended(SlideSettings):
        model: str | None = setting(None, help="", scope="remedy")
        model_file: str | None = setting(None, help="", scope="remedy")
        gpu: str | None = setting(None, help="", scope="run")

    manifest = open_dataset(tiles).manifest
    folder = edited(tiles, tmp_path, {"model": "m", "gpu": "0"}, pixels={**manifest.pixels, "model": {"digest": 1}})
    settings = like(Extended, folder)
    assert (settings.model, settings.gpu) == ("m", None)
    same, other = (Provenance({}, manifest.steps, {**manifest.pixels, "model": {"digest": n}}) for n in (1, 2))
    check_like(settings, same)
    check_like(like(Extended, folder, model_file="mine"), other)
    with pytest.raises(UsageError, match="--model=m had other contents"):
        check_like(settings, other)
    with pytest.raises(UsageError, match="made with --gpu, which this job lacks"):
        check_like(like(SlideSettings, folder), same)


def test_a_changed_stain_target_is_refused_unless_the_user_names_one(scans, tmp_path):
    slide, target = scans / "slides/a.svs", tmp_path / "target.png"
    Image.fromarray(draw_tissue(512, 512, 3)).save(target)
    trained = run_job(wsi, tmp_path / "out", input=slide, stain_target=target)
    moved = target.rename(tmp_path / "moved.png")
    with pytest.raises(UsageError, match=r"target\.png"):
        preprocess(slide, trained.folder)
    Image.fromarray(draw_tissue(512, 512, 4, "south")).save(target)
    with pytest.raises(UsageError, match=r"target\.png had other contents"):
        preprocess(slide, trained.folder)
    assert_same(preprocess(slide, trained.folder, stain_target=moved), trained.records)


def test_own_steps_need_their_own_pipeline(scans, tmp_path):
    def run(step, output, **more):
        def build(pipeline, settings):
            read = pipeline | ListInputs(settings) | ReadDicom(settings) | HounsfieldRescale(settings)
            read | MapSamples(step) | WriteDataset(settings)

        pipelines.run(build, DicomSettings(input=scans / "ct", output=tmp_path / output, workers=1, **more))
        return list(open_dataset(tmp_path / output))

    def halve(sample):
        return sample.image // 2

    trained = run(halve, "out", floor=-500)
    assert_same(run(halve, "new", like=tmp_path / "out"), trained)
    with pytest.raises(UsageError, match="a step of your own that has changed"):
        run(lambda sample: sample.image // 3, "other", like=tmp_path / "out")
    with pytest.raises(UsageError, match=r"MapSamples\(.*halve\), but this pipeline has"):
        preprocess(scans / "ct", tmp_path / "out")


def test_a_wrong_dataset_gets_status_2(scans, tiles, slices, tmp_path, capsys):
    for flags, message in [
        ({"like": tiles}, "holds slides, but this job reads dicom"),
        ({"like": FORMAT_1 / "slices-tfrecord"}, "gives other pixels"),
        ({"like": scans / "ct"}, "is not a dataset"),
        ({"like": slices, "center": "mean"}, "which stores none"),
    ]:
        run_job(dicom, tmp_path / "new", 2, input=scans / "ct", **flags)
        assert message in capsys.readouterr().err
    with pytest.raises(UsageError, match="gives other pixels"):
        preprocess(scans / "slides", FORMAT_1 / "slides-tfrecord")
    with pytest.raises(UsageError, match="takes no output"):
        preprocess(scans / "ct", slices, output="x")


def test_a_source_that_fails_or_gives_nothing_raises(tiles, slices, tmp_path):
    broken = write_series(tmp_path / "a,b", 3)[1]
    broken.write_bytes(broken.read_bytes()[:-100])
    with pytest.raises(SourceError, match=r"3-1\.dcm: ") as caught:
        preprocess(broken.parent, slices)
    assert (caught.value.status, caught.value.reason) == ("failed", "truncated")
    write_svs(tmp_path / "glass.svs", np.full((1024, 1024, 3), 244, np.uint8))
    with pytest.raises(SourceError, match=r"glass\.svs: ") as caught:
        preprocess(tmp_path / "glass.svs", tiles)
    assert caught.value.status == "empty"


def test_the_classic_preset_gives_its_training_records(tmp_path):
    write_svs(slide := tmp_path / "new.svs", draw_tissue(1536, 1280))
    trained = run_job(wsi, tmp_path / "out", input=slide, preset="tupac", tile_size=512, tissue_threshold=0.2)
    assert_same(preprocess(slide, trained.folder), trained.records)
