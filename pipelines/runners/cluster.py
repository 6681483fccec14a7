"""What a job needs on a runner beyond this machine: our code on its workers, and sound defaults."""

import atexit
import logging
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Collection
from pathlib import Path

from apache_beam import Pipeline
from apache_beam.options.pipeline_options import (
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    StandardOptions,
    WorkerOptions,
)
from apache_beam.runners import create_runner

from imaging_io.errors import JobError, UsageError
from pipelines.runners import dataflow, shipping, spark
from transforms.core.job_settings import JobSettings

_INVALID = "Pipeline has validations errors:"
# A runner passes a worker's error on as the text of its traceback, in which this is the last line.
_OUR_ERROR = re.compile(r"^imaging_io\.errors\.(Usage|Job|Storage)Error: (.*?)(?: \[while running .*)?$", re.MULTILINE)


def new_pipeline(settings: JobSettings, options: PipelineOptions) -> Pipeline:
    """On the runner that the options name. Completes them in place; whatever the user set stays as it is."""
    try:
        runner = create_runner(options.view_as(StandardOptions).runner)
    except (ValueError, ImportError) as error:
        raise UsageError(str(error)) from None
    if _runs_on(options, "dataflow"):
        dataflow.prepare(settings, options)
    elif _runs_on(options, "spark"):
        runner = spark.prepare(options)
    if options.view_as(PortableOptions).environment_type != "LOOPBACK":
        _ship_code(settings, options)
    try:
        return Pipeline(runner, options)
    except ValueError as error:
        if not str(error).startswith(_INVALID):
            raise
        raise UsageError(f"Beam refuses these options:{str(error).removeprefix(_INVALID).rstrip()}") from None


def submit(pipeline: Pipeline) -> bool:
    """Runs it and waits. False where it was only submitted, or written as a template."""
    # On Spark the launcher must wait, since it holds the job's driver.
    if _runs_on(pipeline.options, "dataflow") and dataflow.only_submits(pipeline.options):
        dataflow.announce(pipeline.run(), pipeline.options)
        return False
    state = _run_and_wait(pipeline)
    if state != "DONE":
        raise JobError(f"The job ended in the state {state}; the runner's log says why.")
    return True


def _run_and_wait(pipeline: Pipeline) -> str:
    """Returns the job's last state. Raises a worker's UsageError or JobError as such, without the runner's wrapping."""
    logging.getLogger().addFilter(_is_not_ours)
    result = None
    try:
        result = pipeline.run()
        if _runs_on(pipeline.options, "dataflow"):
            dataflow.announce(result, pipeline.options)
        return result.wait_until_finish()
    except KeyboardInterrupt:
        if result and _runs_on(pipeline.options, "dataflow"):
            raise JobError(f"Stopped waiting, but job {result.job_id()} runs on. Cancel it in Dataflow first") from None
        raise
    except Exception as error:
        if found := _OUR_ERROR.findall("".join(traceback.format_exception_only(error))):
            kind, message = found[-1]
            raise (UsageError if kind == "Usage" else JobError)(message) from None
        raise
    finally:
        logging.getLogger().removeFilter(_is_not_ours)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """Hides the runner's log of an error that the launcher will report in one line."""
    return not _OUR_ERROR.search(record.getMessage())


def _runs_on(options: PipelineOptions, name: str) -> bool:
    return name in str(options.view_as(StandardOptions).runner).lower()


def _ship_code(settings: JobSettings, options: PipelineOptions) -> None:
    setup = options.view_as(SetupOptions)
    if setup.setup_file:
        setup.setup_file = os.path.abspath(setup.setup_file)  # Beam fails on a relative one
    packages = setup.extra_packages or []
    if any(os.path.basename(package).startswith(f"{shipping.NAME}-") for package in packages):
        return
    folder = tempfile.mkdtemp(prefix="microtome-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # A custom image has chosen its versions, and its workers may have no way to PyPI.
    has_image = bool(options.view_as(WorkerOptions).sdk_container_image)
    wheel = shipping.build_wheel(Path(folder), _extras(settings, has_image), pin=not has_image)
    setup.extra_packages = [str(wheel), *packages]
    # Beam warns of every wheel that it must suit the workers' platform. This one is pure Python.
    logging.getLogger("apache_beam.runners.portability.stager").addFilter(
        lambda record: not ("binary-compatible" in (message := record.getMessage()) and str(wheel) in message)
    )


def _extras(settings: JobSettings, has_image: bool) -> Collection[str]:
    """Those that workers must install. Beam's own image has only the gcp extra."""
    # A list of inputs may name S3 objects wherever it lies, so only a custom image goes without.
    needed = {"aws": not has_image or any(path.startswith("s3://") for path in settings.paths())}
    needed["embed"] = bool(getattr(settings, "encoder", None))
    return [extra for extra, is_needed in needed.items() if is_needed]
