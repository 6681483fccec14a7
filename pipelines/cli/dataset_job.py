"""Runs a pipeline that writes a dataset, with a progress bar and a closing summary."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from imaging_io import storage
from imaging_io.dataset.manifest import Manifest
from imaging_io.errors import JobError
from pipelines.cli import launch
from pipelines.runners.streams import tolerating_closed_output
from transforms.core.job_settings import DatasetSettings

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

S = TypeVar("S", bound=DatasetSettings)
Build = Callable[["beam.Pipeline", S], Any]


def dataset_command(
    name: str, description: str, settings_class: type[S], build: Build[S], argv: Sequence[str] | None = None
) -> int:
    """The body of one of our own commands, whose steps change only with the code version and so always resume."""

    def job(settings: S, options: "PipelineOptions") -> int:
        return run(build, replace(settings, recipe_version=settings.recipe_version or "built-in"), options)

    return launch.run_command(name, description, settings_class, job, argv)


@tolerating_closed_output()
def run(build: Build[S], settings: S, options: "PipelineOptions | Sequence[str]" = ()) -> int:
    """Runs the graph that `build(pipeline, settings)` makes, here or as Beam's options or flags say.

    Returns 0, or 3 where too many sources failed. Raises UsageError for bad settings or input.
    """
    from pipelines.cli.beam_options import beam_options
    from pipelines.cli.progress import show_progress
    from pipelines.cli.summary import print_plan, print_summary
    from transforms.core.run import DatasetExistsError, Run
    from transforms.output.report import page_template
    from transforms.output.troubles import Troubles

    started = time.monotonic()
    pipeline = launch.new_pipeline(settings, beam_options(options) if isinstance(options, Sequence) else options)
    try:
        build(pipeline, settings)
    except DatasetExistsError:
        if settings.mode != "ignore":
            raise
        print(f"{settings.output} already holds a finished dataset, which --mode=ignore leaves as it is.")
        launch.leave_idle_template(settings, pipeline.options)
        return launch.EXIT_OK
    this_run = Run.of(pipeline, settings)
    with this_run.alone():
        launch.start_workers(pipeline, warm_up=page_template)  # before the progress bar's thread
        with show_progress(pipeline, this_run):
            if not launch.run_pipeline(pipeline):
                return launch.EXIT_OK
    if settings.plan_only:
        print_plan(this_run)
        return launch.EXIT_OK
    folder = this_run.folder
    manifest, troubles = storage.together(folder, lambda: Manifest.read(folder), lambda: Troubles.read(this_run))
    if manifest is None or manifest.generation < this_run.generation:
        raise JobError(f"The job left no dataset in {folder}. Every worker must see that same folder.")
    print_summary(this_run, manifest, troubles, time.monotonic() - started)
    return launch.EXIT_SOURCES_FAILED if manifest.too_many_failed else launch.EXIT_OK
