"""An append never mixes two kinds of pixels."""

import json
import threading
from dataclasses import replace

import apache_beam as beam
import pytest
from PIL import Image

import pipelines
from imaging_io import open_dataset
from imaging_io.errors import UsageError
from tests.cohorts import Series, Slides
from tests.dicom_files import write_series
from tests.slide_files import picture
from transforms import (
    DicomSettings,
    HounsfieldRescale,
    ListInputs,
    MapSamples,
    ReadDicom,
    Resize,
    Window,
    WriteTFRecord,
)
from transforms.output.provenance import PIXEL_VERSIONS

OFFSET = 1


def shift(sample):
    return sample.image + OFFSET


def adding(amount):
    return lambda sample: sample.image + amount


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, sample):
        return sample.image * self.factor


def first(batch, count):
    return replace(batch, samples=batch.samples[:count])


@pytest.fixture
def append(tmp_path):
    def run(*steps, **flags):
        def build(pipeline, settings):
            batches = pipeline | ListInputs(settings) | ReadDicom(settings) | HounsfieldRescale(settings)
            for step in steps:
                batches |= step
            batches | Resize(settings) | Window(settings) | WriteTFRecord(settings)

        write_series(tmp_path / "in", len(list(tmp_path.glob("in/*"))), slices=1)
        pipelines.run(
            build, DicomSettings(input=tmp_path / "in", output=tmp_path / "out", mode="append", workers=1, **flags)
        )
        return len(open_dataset(tmp_path / "out"))

    return run


@pytest.mark.parametrize(
    ("step", "other"),
    [
        (lambda: [MapSamples(adding(1))], lambda: [MapSamples(adding(2))]),
        (lambda: [MapSamples(Scale(1))], lambda: [MapSamples(Scale(2))]),
        (lambda: [MapSamples(lambda s: s.image + 1)], lambda: [MapSamples(lambda s: s.image - 1)]),
        (lambda: [beam.Map(first, 1)], lambda: [beam.Map(first, 2)]),
        (lambda: [MapSamples(shift)], list),
        (list, lambda: [MapSamples(shift)]),
    ],
)
def test_the_same_steps_append_and_others_are_refused(append, step, other):
    append(*step())
    assert append(*step()) == 2
    with pytest.raises(UsageError, match=r"step.*--mode=overwrite"):
        append(*other())


def test_a_changed_global_is_a_changed_step(append, monkeypatch):
    append(MapSamples(shift))
    monkeypatch.setitem(shift.__globals__, "OFFSET", 2)
    with pytest.raises(UsageError, match="has changed"):
        append(MapSamples(shift))


def test_a_recipe_version_vouches_for_a_step(append):
    append(MapSamples(adding(1)), recipe_version="1")
    assert append(MapSamples(shift), recipe_version="1") == 2


def test_a_step_that_cannot_be_compared_is_refused(append):
    lock = threading.Lock()

    def guarded(sample):
        with lock:
            return sample

    append(MapSamples(guarded))
    with pytest.raises(UsageError, match="recipe_version"):
        append(MapSamples(guarded))


def test_a_release_appends_unless_it_changes_the_pixels(tmp_path, monkeypatch, capsys):
    cohort = Series(tmp_path).add(1)
    cohort.run()
    monkeypatch.setattr("transforms.core.run._code_version", lambda: "a later release")
    monkeypatch.setitem(PIXEL_VERSIONS, "slides", 1000)
    cohort.add(2).run("--mode=append")
    before = json.loads((cohort.output / "dataset.json").read_text())
    monkeypatch.setitem(PIXEL_VERSIONS, "dicom", 1000)
    cohort.add(3).run("--mode=append", expect=2)
    assert "gives other pixels" in capsys.readouterr().err
    assert json.loads((cohort.output / "dataset.json").read_text()) == before and before["sources"]["ok"] == 8


def test_a_stain_target_may_move_but_not_change(tmp_path, capsys):
    cohort = Slides(tmp_path).add(1)
    Image.fromarray(picture(seed=7)).save(tmp_path / "target.png")
    cohort.run(f"--stain_target={tmp_path}/target.png")
    moved = (tmp_path / "target.png").rename(tmp_path / "moved.png")
    cohort.add(2).run(f"--stain_target={moved}", "--mode=append")
    Image.fromarray(picture(seed=8)).save(moved)
    cohort.add(3).run(f"--stain_target={moved}", "--mode=append", expect=2)
    assert "another image" in capsys.readouterr().err
