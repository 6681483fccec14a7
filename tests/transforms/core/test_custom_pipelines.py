"""The transforms in a pipeline of a user's own."""

import os
import sys

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import pipelines
from imaging_io.errors import SourceError, UsageError
from tests.jobs import Output
from tests.slide_files import picture, write_svs
from transforms import (
    ListInputs,
    MapSamples,
    ReadSlide,
    SlideSettings,
    StainNormalize,
    TileAndFilter,
    WriteParquet,
    WriteTFRecord,
)


@pytest.fixture
def run_with(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        write_svs(tmp_path / "in" / f"{name}.svs", picture(512, 256))

    def run(step, expect=0, **more):
        def build(pipeline, settings):
            samples = pipeline | ListInputs(settings) | ReadSlide(settings) | TileAndFilter(settings)
            samples | StainNormalize(settings) | step | WriteTFRecord(settings)

        settings = SlideSettings(input=tmp_path / "in", output=tmp_path / "out", workers=1, encoding="raw", **more)
        assert pipelines.run(build, settings) == expect
        return Output(tmp_path / "out")

    return run


def test_a_step_changes_pixels_adds_features_and_drops_samples(run_with):
    def step(sample):
        if sample.features["slide_id"] == "b":
            return None
        sample.image[:] = 7
        extra = {"corner": [np.int32(sample.features["x"]), 0], "late": 0.5 if sample.features["x"] else None}
        return sample.with_image(sample.image[:10, :20, 0]).with_features(**extra)

    out = run_with(MapSamples(step))
    assert [(r["image"].shape, r["image"].max(), r["width"]) for r in out.records] == [((10, 20, 1), 7, 20)] * 2
    assert [(list(r["corner"]), r.get("late")) for r in out.records] == [([0, 0], None), ([256, 0], 0.5)]
    assert out.verdicts == {"a.svs": ("ok", ""), "b.svs": ("empty", "all_dropped")}


def test_a_step_can_fail_one_source(run_with):
    def step(sample):
        if sample.features["slide_id"] == "b":
            raise SourceError("folded", "The tissue is folded. Cut it again.")
        return sample

    assert run_with(MapSamples(step), expect=3).verdicts == {"a.svs": ("ok", ""), "b.svs": ("failed", "folded")}


def test_a_source_that_loses_a_unit_leaves_no_records(run_with, monkeypatch):
    monkeypatch.setattr("transforms.slides.plan.BATCH_BYTES", 1)
    out = run_with(beam.Filter(lambda batch: batch.order != (1, 1)), expect=3)
    assert out.verdicts["b.svs"] == ("failed", "missing_unit")
    assert [record["slide_id"] for record in out.records] == ["a", "a"]


@pytest.mark.parametrize(("version", "first_slide"), [(None, 2), ("mine-1", 1)])
def test_a_custom_pipeline_resumes_only_under_a_recipe_version(run_with, version, first_slide):
    def fails_late(sample):
        return np.ones_like(sample.image) if sample.features["slide_id"] == "a" else 1 / 0

    with pytest.raises(ZeroDivisionError):
        run_with(MapSamples(fails_late), recipe_version=version)
    out = run_with(MapSamples(lambda sample: np.full_like(sample.image, 2)), recipe_version=version)
    assert [record["image"].max() for record in out.records] == [first_slide, first_slide, 2, 2]


def test_pixels_stay_in_one_stage_and_are_never_pickled(tmp_path, monkeypatch):
    monkeypatch.setattr("transforms.core.batch.Sample.__reduce_ex__", lambda *_: sys.exit("pickled"), raising=False)
    settings = SlideSettings(input=write_svs(tmp_path / "a.svs"), output=tmp_path / "out", format="parquet")
    pipeline = beam.Pipeline(FnApiRunner())
    samples = pipeline | beam.Create(settings.input) | ReadSlide(settings) | TileAndFilter(settings)
    samples | StainNormalize(settings) | MapSamples(lambda s: s.with_features(pid=os.getpid())) | WriteParquet(settings)
    _, stages = FnApiRunner().create_stages(pipeline.to_runner_api())
    [stage] = [stage.name for stage in stages if "DecodeUnits" in stage.name]
    assert all(name in stage for name in ("StainNormalize", "MapSamples", "WriteShards"))
    pipeline.run()
    assert [record["pid"] for record in Output(tmp_path / "out").records] == [os.getpid()] * 2


def test_settings_that_disagree_are_refused(tmp_path):
    common = {"input": write_svs(tmp_path / "a.svs"), "output": tmp_path / "out"}
    files = beam.Pipeline(FnApiRunner()) | ListInputs(SlideSettings(**common))
    with pytest.raises(UsageError, match="different settings"):
        files | ReadSlide(SlideSettings(**common, mpp=1))
    with pytest.raises(UsageError, match="format='parquet'"):
        WriteParquet(SlideSettings(**common))
