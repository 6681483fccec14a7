"""A chain does what its settings say, or is refused while the graph is built."""

from dataclasses import replace
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest

import pipelines
from imaging_io.errors import UsageError
from pipelines.local_runner import LocalRunner
from tests.commands import contents
from tests.dicom_files import noise, write_series
from tests.jobs import Output
from tests.slide_files import picture, write_svs
from transforms import (
    DicomSettings,
    HounsfieldRescale,
    ListInputs,
    MapBatches,
    MapSamples,
    ReadDicom,
    ReadSlide,
    Resize,
    Sample,
    SlideSettings,
    StainNormalize,
    TileAndFilter,
    Window,
    WriteDataset,
    WriteTFRecord,
)

CT_STEPS = (HounsfieldRescale, Resize, Window)


@pytest.fixture
def ct(tmp_path):
    for number in (1, 2):
        write_series(tmp_path / "in", number, slices=3)
    return lambda **flags: DicomSettings(**{"input": tmp_path / "in", "output": tmp_path / "out", "workers": 1} | flags)


@pytest.fixture
def slides(tmp_path):
    path = write_svs(tmp_path / "a.svs", picture(512, 256))
    return lambda **flags: SlideSettings(input=path, output=tmp_path / "out", workers=1, encoding="raw", **flags)


def read(pipeline, settings):
    files = pipeline | ListInputs(settings)
    return (
        files | ReadDicom(settings)
        if settings.kind == "dicom"
        else files | ReadSlide(settings) | TileAndFilter(settings)
    )


def chained(batches, settings, *steps):
    """A class among the steps gets the settings."""
    for step in (*steps, WriteDataset):
        batches |= f"{len(batches.pipeline.applied_labels)}" >> (step(settings) if isinstance(step, type) else step)


def run(settings, *steps):
    assert pipelines.run(lambda pipeline, _: chained(read(pipeline, settings), settings, *steps), settings) == 0
    return Output(Path(settings.output))


def refusal(settings, *steps):
    with pytest.raises(UsageError) as refused:
        chained(read(beam.Pipeline(LocalRunner(1)), settings), settings, *steps)
    return str(refused.value)


@pytest.mark.parametrize(
    ("steps", "flags", "said"),
    [
        ((), {}, "After ReadDicom, a writer would get stored values. Put HounsfieldRescale before it"),
        ((Resize, Window), {}, "Resize needs Hounsfield units, but would get stored values. Put HounsfieldRescale"),
        ((Window, HounsfieldRescale), {}, "Window needs Hounsfield units"),
        ((HounsfieldRescale, beam.Map(print), HounsfieldRescale), {}, "HounsfieldRescale would be applied twice"),
        ((*CT_STEPS, Window), {}, "Window would be applied twice"),
        ((HounsfieldRescale, Window), {"size": 8}, "no step applies --size=8. Add Resize"),
        ((HounsfieldRescale, Window), {"preset": "rsna"}, "Add Resize"),
        ((HounsfieldRescale, Window), {"unit": "volume"}, "no step applies --unit=volume. Add Resize"),
        ((HounsfieldRescale, Resize), {"window": "lung"}, "no step applies --window=lung. Add Window"),
        ((HounsfieldRescale, Resize), {"center": "mean"}, "Add Window"),
    ],
)
def test_a_wrong_chain_for_ct_is_refused(ct, steps, flags, said):
    assert said in refusal(ct(**flags), *steps)


def test_a_step_with_other_settings_than_the_rest_is_refused(ct, slides):
    assert "Resize has --size=8, but the writer has 4" in refusal(ct(size=4), HounsfieldRescale, Resize(ct(size=8)))
    assert "StainNormalize has --stain=reinhard" in refusal(slides(), StainNormalize(slides(stain="reinhard")))


def test_a_wrong_chain_for_slides_is_refused(ct, slides):
    assert "Window cannot follow TileAndFilter" in refusal(slides(), StainNormalize, Window(ct()))
    assert "would be applied twice" in refusal(slides(), StainNormalize, StainNormalize)
    for flags in ({"stain": "macenko"}, {"stain_target": "tupac"}, {"stain": "none", "grayscale": True}):
        assert "Add StainNormalize" in refusal(slides(**flags))


def test_rescaling_alone_gives_whole_hounsfield_units_and_claims_no_more(ct, tmp_path):
    write_series(tmp_path / "in", 3, slices=1, RescaleSlope=0.3)
    settings = ct()
    with beam.Pipeline(LocalRunner(1)) as pipeline:
        read(pipeline, settings) | HounsfieldRescale(settings) | WriteTFRecord(settings)
    out = Output(tmp_path / "out")
    assert {record["image"].dtype.name for record in out.records} == {"int16"}
    np.testing.assert_equal(out.records[0]["image"][..., 0], noise(100) - 1024)
    np.testing.assert_allclose(out.records[-1]["image"][..., 0], noise(300) * 0.3 - 1024, atol=0.501)
    assert out.manifest["steps"] == ["ReadDicom", "HounsfieldRescale"]
    assert {"floor", "size", "window", "dtype"} & out.manifest["settings"].keys() == {"floor"}


def test_slides_without_the_stain_step_keep_their_colours_and_say_so(slides):
    out = run(slides(), MapSamples(lambda sample: sample))
    assert out.manifest["steps"] == ["TileAndFilter", "MapSamples(lambda)"]
    assert "stain" not in out.manifest["settings"] and "haematoxylin" not in out.sources["a.svs"]
    unstained = contents(out.folder)
    assert unstained == contents(run(slides(stain="none", mode="overwrite"), StainNormalize).folder)


def test_a_fresh_sample_can_be_resized(ct):
    fresh = MapSamples(lambda sample: Sample(np.full_like(sample.image, 7), sample.features, sample.source))
    records = run(ct(size=8), HounsfieldRescale, fresh, Resize, Window).records
    assert [(record["image"].tolist(), record["spacing"].tolist()) for record in records] == [
        ([[[7]] * 8] * 8, [2, 2])
    ] * 6


def test_the_mean_is_that_of_the_pixels_that_ones_own_steps_leave(ct):
    brighter = MapSamples(lambda sample: sample.image + 500 if sample.features["slice_index"] else None)
    out = run(ct(center="mean"), HounsfieldRescale, brighter, beam.Map(lambda batch: batch), Resize, Window)
    expected = np.array([noise(100 * number + n) - 524 for number in (1, 2) for n in (1, 2)])
    assert out.manifest["facts"]["mean"] == pytest.approx(expected.mean())
    np.testing.assert_allclose(
        [record["image"][..., 0] for record in out.records], expected - expected.mean(), atol=1e-3
    )


def test_two_writers_resume_and_append(ct, tmp_path):
    calls = tmp_path / "calls"

    def launch(fails=False, **flags):
        lung = ct(window="lung", recipe_version="1", **flags)
        bone = replace(lung, window="bone", format="parquet", output=tmp_path / "bone")

        def count(sample):
            series = sample.features["series_uid"]
            if fails and calls.exists() and series not in calls.read_text():
                raise ZeroDivisionError
            with calls.open("a") as log:
                print(series, file=log)
            return sample

        with beam.Pipeline(LocalRunner(1)) as pipeline:
            hounsfield = read(pipeline, lung) | HounsfieldRescale(lung) | MapSamples(count)
            chained(hounsfield, lung, Window), chained(hounsfield, bone, Window)

    with pytest.raises(ZeroDivisionError):
        launch(fails=True)
    launch()
    write_series(tmp_path / "in", 3, slices=3)
    launch(mode="append")
    assert len(calls.read_text().split()) == 9
    for folder, window in (("out", "lung"), ("bone", "bone")):
        alone = run(ct(window=window, output=tmp_path / f"{folder}-alone"), *CT_STEPS)
        assert contents(tmp_path / folder) == contents(alone.folder)
        assert (tmp_path / folder / "report.html").read_text().count("<article") == 3
    run(ct(window="bone", output=tmp_path / "bone", mode="overwrite"), *CT_STEPS)
    with pytest.raises(UsageError, match="not last written together"):
        launch(mode="append")


def test_a_unit_that_only_one_writer_finished_is_decoded_again(ct, tmp_path):
    def launch(fails):
        first = ct(recipe_version="1")
        second = replace(first, output=tmp_path / "second")
        with beam.Pipeline(LocalRunner(1)) as pipeline:
            hounsfield = read(pipeline, first) | HounsfieldRescale(first)
            chained(hounsfield, first), chained(hounsfield, second, MapSamples(lambda sample: sample))
            if fails:
                _ = hounsfield | beam.Map(lambda batch: 1 / ("series1" in batch.outcomes[0].source))

    with pytest.raises(ZeroDivisionError):
        launch(fails=True)
    assert list(tmp_path.glob("out/train/*"))
    for shard in tmp_path.glob("second/train/*"):
        shard.unlink()
    launch(fails=False)
    assert contents(tmp_path / "out") == contents(tmp_path / "second") and len(contents(tmp_path / "out")) == 6


def test_map_batches_sets_up_once_and_sees_each_sample_once(slides, tmp_path):
    log = tmp_path / "log"

    def load():
        with log.open("a") as stream:
            print("setup", file=stream)
        return 2

    def infer(samples, factor):
        with log.open("a") as stream:
            print(len(samples), file=stream)
        means = np.stack([sample.image for sample in samples]).mean(axis=(1, 2, 3)) * factor
        return [
            one.with_features(score=mean) if one.features["x"] else None
            for one, mean in zip(samples, means, strict=True)
        ]

    records = run(slides(sample_size=128), StainNormalize, MapBatches(infer, setup=load, size=5)).records
    assert log.read_text().split() == ["setup", "5", "3"]
    assert [record["score"] for record in records] == pytest.approx([2 * record["image"].mean() for record in records])
    assert len(records) == 6


@pytest.mark.parametrize("as_sample", [False, True])
@pytest.mark.parametrize("step", [MapSamples, lambda fn: MapBatches(lambda samples: map(fn, samples))])
def test_a_step_may_return_the_same_buffer_each_time(slides, step, as_sample):
    buffer = np.empty((128, 128, 3), np.uint8)

    def inverted(sample):
        np.invert(sample.image, out=buffer)
        return sample.with_image(buffer) if as_sample else buffer

    settings = slides(sample_size=128)
    plain = run(replace(settings, output=f"{settings.output}-plain"), StainNormalize).records
    for record, before in zip(run(settings, StainNormalize, step(inverted)).records, plain, strict=True):
        assert np.array_equal(record["image"], ~before["image"])


@pytest.mark.parametrize(
    ("fn", "said"),
    [(lambda samples: samples[1:], "returned 1 results"), (lambda samples: np.ones((2, 5)), "with_array")],
)
def test_results_that_do_not_fit_their_samples_are_refused(slides, fn, said):
    with pytest.raises(UsageError, match=said):
        run(slides(), MapBatches(fn))


@pytest.mark.parametrize("writers", [1, 2])
def test_a_slide_is_decoded_once_whoever_reads_its_samples(slides, tmp_path, monkeypatch, writers):
    def logged(image):
        with (tmp_path / "log").open("a") as stream:
            print("decoded", file=stream)
        return 1.0

    def stack_infer_zip(batch):
        means = [sample.image.mean() for sample in batch.samples]
        scored = [one.with_features(mean=mean) for one, mean in zip(batch.samples, means, strict=True)]
        return replace(batch, samples=scored)

    monkeypatch.setattr("transforms.slides.decode.sharpness", logged)
    settings = slides()
    with beam.Pipeline(LocalRunner(1)) as pipeline:
        samples = read(pipeline, settings)
        chained(samples, settings, StainNormalize, beam.Map(stack_infer_zip))
        if writers == 2:
            chained(samples, replace(settings, output=tmp_path / "raw", stain="none"))
    records = Output(tmp_path / "out").records
    assert [record["mean"] for record in records] == pytest.approx([record["image"].mean() for record in records])
    assert len((tmp_path / "log").read_text().split()) == len(records) == 2
