"""Sound defaults for Spark, and Python workers for a Spark that runs on this machine."""

import functools
import json
import os
import re
import secrets

from apache_beam.options.pipeline_options import (
    JobServerOptions,
    PipelineOptions,
    PortableOptions,
    SparkRunnerOptions,
    WorkerOptions,
)
from apache_beam.runners import PipelineRunner
from apache_beam.runners.portability.spark_runner import SparkRunner

from imaging_io import storage
from imaging_io.errors import UsageError
from pipelines.runners import callers, spark_pool
from pipelines.runners.spark_driver import SparkDriverRunner

TASKS_PER_CORE = 4  # evens out tasks of unequal cost, and a lost task is little to redo
ASSUMED_CLUSTER_CORES = 16
IDLE_WORKER_MILLISECONDS = 10 * 60 * 1000

# Spark's own ports take code too. On one machine they stay on loopback, behind a secret that Spark makes up.
_ON_ONE_MACHINE = {
    "spark.authenticate": "true",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
}


def prepare(options: PipelineOptions) -> PipelineRunner:
    """Completes the options in place; whatever the user set stays as it is."""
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
        "spark.default.parallelism": TASKS_PER_CORE * cores,
        # Spark would hold tasks back for the host that planned their units, though a unit is only a few bytes.
        "spark.locality.wait": 0,
        "spark.ui.enabled": "false",  # anyone could read the job's settings there, and kill its stages
        **(_ON_ONE_MACHINE if local_cores else {}),
    }
    java = options.view_as(JobServerOptions)
    ours = [f"-D{name}={value}" for name, value in defaults.items()]
    java.job_server_jvm_properties = [*ours, *java.job_server_jvm_properties]  # Java takes the last of each name

    asks_for_server = portable.job_endpoint or portable.output_executable_path or spark.spark_submit_uber_jar
    return SparkRunner() if asks_for_server else SparkDriverRunner()


@functools.cache
def _local_pool() -> tuple[object, str]:
    """The server, and the --environment_config that leads to it."""
    key = secrets.token_hex()
    # Beam gives the job's options, and so the key, to whoever poses as a worker. The kernel's word is better.
    doorkeeper = callers.run_by(os.getuid()) if callers.kernel_names_users() else callers.holding_key(key)
    server, address = spark_pool.start_pool(doorkeeper)
    return server, json.dumps({"url": address, "params": {callers.KEY: key}})


def _local_cores(master: str) -> int | None:
    """The threads of a master such as local, local[4], local[*] or local[4,2]; None for a cluster."""
    if not (match := re.fullmatch(r"local(?:\[(\d+|\*)(?:, *\d+)?\])?", master)):
        return None
    return os.cpu_count() if match[1] == "*" else int(match[1] or 1)
