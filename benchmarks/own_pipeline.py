"""The slide job as a user would write it, with a step of their own: python -m benchmarks.own_pipeline WAY IN OUT"""

import sys

import apache_beam as beam

import pipelines
from pipelines.local_runner import LocalRunner
from transforms import ListInputs, MapSamples, ReadSlide, SlideSettings, StainNormalize, TileAndFilter, WriteTFRecord

WAYS = ("pipelines.run", "beam.Pipeline")


def build(pipeline: beam.Pipeline, settings: SlideSettings) -> None:
    samples = pipeline | ListInputs(settings) | ReadSlide(settings) | TileAndFilter(settings) | StainNormalize(settings)
    samples | MapSamples(lambda sample: sample.with_features(mine=1)) | WriteTFRecord(settings)


if __name__ == "__main__":
    way, slides, output = sys.argv[1:]
    settings = SlideSettings(input=slides, output=output)
    if way == "pipelines.run":
        pipelines.run(build, settings)
    else:
        with beam.Pipeline(LocalRunner()) as pipeline:
            build(pipeline, settings)
