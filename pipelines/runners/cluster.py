"""What a job needs on a runner beyond this machine: our code on its workers, and sound defaults."""

import atexit
import functools
import logging
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterable
from pathlib import Path

from apache_beam import Pipeline
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    JobServerOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    SparkRunnerOptions,
    StandardOptions,
    WorkerOptions,
)
from apache_beam.runners import PipelineRunner, create_runner

from imaging_io import storage
from imaging_io.errors import JobError, UsageError
from pipelines.runners import shipping, spark_pool

TASKS_PER_CORE = 4  # evens out tasks of unequal cost, and a lost task is little to redo
ASSUMED_CLUSTER_CORES = 16
IDLE_WORKER_MILLISECONDS = 10 * 60 * 1000
DATAFLOW_DISK_GB = 60  # Dataflow's 25 would not hold its own images and the download cache

_NOT_WAITING = ("template_location", "dry_run", "no_wait_until_finish")
_NO_SERVER = re.compile("Service failed to start|Java must be|Java is not|Unable to fetch remote job server")
# A runner passes a worker's error on as the text of its traceback, in which this is the last line.
_OUR_ERROR = re.compile(r"^imaging_io\.errors\.(Usage|Job|Storage)Error: (.*?)(?: \[while running .*)?$", re.MULTILINE)


def prepare(options: PipelineOptions, paths: Iterable[str]) -> PipelineRunner:
    """The runner that the options name. Completes them in place; whatever the user set stays as it is."""
    _check_paths(options, paths)
    try:
        runner = create_runner(options.view_as(StandardOptions).runner)
    except (ValueError, ImportError) as error:
        raise UsageError(str(error)) from None
    if _runs_on(options, "dataflow"):
        _prepare_dataflow(options)
    elif _runs_on(options, "spark"):
        _prepare_spark(options)
    if options.view_as(PortableOptions).environment_type != "LOOPBACK":
        _ship_code(options)
    return runner


def submit(pipeline: Pipeline) -> bool:
    """Runs it and waits. False where it was only submitted, or written as a template."""
    if _only_submits(pipeline.options):
        pipeline.run()
        return False
    state = _run_and_wait(pipeline)
    if state != "DONE":
        raise JobError(f"The job ended in the state {state}; the runner's log says why.")
    return True


def _check_paths(options: PipelineOptions, paths: Iterable[str]) -> None:
    """Refuses this machine's files to Dataflow, whose workers would write a dataset to their own disks and lose it."""
    # An endpoint on localhost is a test's stand-in for Dataflow. Beam allows it local paths too.
    if _runs_on(options, "dataflow") and "//localhost" not in options.view_as(GoogleCloudOptions).dataflow_endpoint:
        for path in paths:
            if not storage.is_remote(path):
                raise UsageError(f"Dataflow's workers cannot reach {path}, which is local. Give a gs:// path.")


def _only_submits(options: PipelineOptions) -> bool:
    """Whether the launcher leaves without waiting. On Spark it cannot, since it holds the job's driver."""
    given = options.get_all_options()
    return _runs_on(options, "dataflow") and any(map(given.get, _NOT_WAITING))


def _run_and_wait(pipeline: Pipeline) -> str:
    """Returns the job's last state. Raises a worker's UsageError or JobError as such, without the runner's wrapping."""
    logging.getLogger().addFilter(_is_not_ours)
    result = None
    try:
        result = pipeline.run()
        return result.wait_until_finish()
    except KeyboardInterrupt:
        if result and _runs_on(pipeline.options, "dataflow"):
            raise JobError(f"Stopped waiting, but job {result.job_id()} runs on. Cancel it in Dataflow first") from None
        raise
    except Exception as error:
        if found := _OUR_ERROR.findall("".join(traceback.format_exception_only(error))):
            kind, message = found[-1]
            raise (UsageError if kind == "Usage" else JobError)(message) from None
        if _NO_SERVER.search(str(error)):
            remedy = "It needs Java 17, and a jar: see --spark_job_server_jar in docs/scale.md"
            raise JobError(f"Beam's job server did not start: {str(error).rstrip('.')}. {remedy}") from None
        raise
    finally:
        logging.getLogger().removeFilter(_is_not_ours)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """Hides the runner's log of an error that the launcher will report in one line."""
    return not _OUR_ERROR.search(record.getMessage())


def _runs_on(options: PipelineOptions, name: str) -> bool:
    return name in str(options.view_as(StandardOptions).runner).lower()


def _ship_code(options: PipelineOptions) -> None:
    setup = options.view_as(SetupOptions)
    if setup.setup_file:
        setup.setup_file = os.path.abspath(setup.setup_file)  # Beam fails on a relative one
    packages = setup.extra_packages or []
    if any(os.path.basename(package).startswith(f"{shipping.NAME}-") for package in packages):
        return
    folder = tempfile.mkdtemp(prefix="microtome-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # A custom image has chosen its versions, and its workers may have no way to PyPI.
    wheel = shipping.build_wheel(Path(folder), pin=not options.view_as(WorkerOptions).sdk_container_image)
    setup.extra_packages = [str(wheel), *packages]
    # Beam warns of every wheel that it must suit the workers' platform. This one is pure Python.
    logging.getLogger("apache_beam.runners.portability.stager").addFilter(
        lambda record: not ("binary-compatible" in (message := record.getMessage()) and str(wheel) in message)
    )


def _prepare_dataflow(options: PipelineOptions) -> None:
    cloud = options.view_as(GoogleCloudOptions)
    needed = {"project": cloud.project, "region": cloud.region}
    needed["temp_location"] = cloud.temp_location or cloud.staging_location
    if missing := [f"--{name}" for name, value in needed.items() if not value]:
        raise UsageError(
            f"Dataflow needs {' and '.join(missing)}, as in "
            "--project=my-project --region=us-central1 --temp_location=gs://my-bucket/temp."
        )
    workers = options.view_as(WorkerOptions)
    workers.disk_size_gb = workers.disk_size_gb or DATAFLOW_DISK_GB


def _prepare_spark(options: PipelineOptions) -> None:
    spark, portable = options.view_as(SparkRunnerOptions), options.view_as(PortableOptions)
    jar = spark.spark_job_server_jar
    if jar and not storage.is_remote(jar) and not os.path.isfile(jar):
        raise UsageError(f"--spark_job_server_jar names {jar}, which is not a file. Give the job server's jar.")

    local_cores = _local_cores(spark.spark_master_url)
    if local_cores and not portable.environment_type and not portable.output_executable_path:
        # Beam's LOOPBACK workers are threads, which would all share the launcher's interpreter lock.
        portable.environment_type, portable.environment_config = "EXTERNAL", _local_pool()[1]
    # Beam's default is one Python process for a whole executor, started anew for every stage. 0 is one for each core.
    flagged = any(flag.startswith("--sdk_worker_parallelism") for flag in options._flags or ())
    if portable.sdk_worker_parallelism == 1 and not flagged:
        portable.sdk_worker_parallelism = local_cores or 0
    portable.environment_cache_millis = portable.environment_cache_millis or IDLE_WORKER_MILLISECONDS

    cores = local_cores or options.view_as(WorkerOptions).num_workers or ASSUMED_CLUSTER_CORES
    defaults = {
        # Spark's own default counts the executors that have registered so far, and Beam asks before any has.
        "-Dspark.default.parallelism": TASKS_PER_CORE * cores,
        # Spark would hold tasks back for the host that planned their units, though a unit is only a few bytes.
        "-Dspark.locality.wait": 0,
    }
    server = options.view_as(JobServerOptions)
    given = list(server.job_server_jvm_properties)
    named = {setting.partition("=")[0] for setting in given}
    server.job_server_jvm_properties = given + [f"{name}={v}" for name, v in defaults.items() if name not in named]


@functools.cache
def _local_pool() -> tuple[object, str]:
    return spark_pool.start_pool()


def _local_cores(master: str) -> int | None:
    """The threads of a master such as local, local[4], local[*] or local[4,2]; None for a cluster."""
    if not (match := re.fullmatch(r"local(?:\[(\d+|\*)(?:, *\d+)?\])?", master)):
        return None
    return os.cpu_count() if match[1] == "*" else int(match[1] or 1)
