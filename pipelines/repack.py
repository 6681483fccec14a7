"""Derives a dataset from a finished one: a subset, new labels or splits, a shuffle, even shards or another format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from imaging_io import storage
from pipelines.cli import dataset_job, launch
from transforms.repack.settings import RepackSettings

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions


def build(pipeline: "beam.Pipeline", settings: RepackSettings) -> None:
    # Imported here, so that --help does not wait for Beam.
    from transforms.repack.transform import Repack

    pipeline | Repack(settings)


def _job(settings: RepackSettings, options: "PipelineOptions") -> int:
    from transforms.core.step import storage_options

    storage.configure(storage_options(options))  # the defaults come from the input, which may be remote
    return dataset_job.run(build, replace(settings.resolved(), recipe_version="built-in"), options)


def main(argv: Sequence[str] | None = None) -> int:
    return launch.run_command("repack", __doc__, RepackSettings, _job, argv)


if __name__ == "__main__":
    launch.leave(main())
