"""Runs a job on Spark with no job server.

Beam's job server takes code from anyone who can reach the host. So the job is written as a jar, in the layout of
Beam's own jars for spark-submit, and a JVM runs that one job and ends.
"""

import json
import logging
import os
import re
import subprocess
import tempfile
import threading
import zipfile
from collections import deque
from collections.abc import Sequence

from apache_beam.options.pipeline_options import JobServerOptions, PipelineOptions, SparkRunnerOptions
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2 as api
from apache_beam.runners.portability.abstract_job_service import UberJarBeamJob as Layout
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.runners.portability.spark_runner import SPARK_JAR_JOB_SERVER_JVM_ARGS, SparkJarJobServer, SparkRunner
from apache_beam.runners.runner import PipelineResult, PipelineState
from google.protobuf.json_format import MessageToJson

from imaging_io.errors import JobError
from pipelines.runners.executor_jars import executor_jars

_JAVA_PACKAGE = "org.apache.beam.runners.spark"
_MAIN_CLASS = f"{_JAVA_PACKAGE}.SparkPipelineRunner"
_FAILED = 'Exception in thread "main"'
_DONE = re.compile(r"SparkPipelineRunner\b.*Job \S+ finished successfully")
_SECONDS_FOR_TRACE = 1
_REMEDY = "It needs Java 17, and a jar: see --spark_job_server_jar in docs/scale.md"
_LOG = logging.getLogger(__name__)


class SparkDriverRunner(SparkRunner):
    """Returns when the job has ended."""

    def run_portable_pipeline(self, pipeline: api.Pipeline, options: PipelineOptions) -> PipelineResult:
        java = options.view_as(JobServerOptions)
        try:
            beams_jar = SparkJarJobServer.local_jar(SparkJarJobServer(options).path_to_jar(), java.jar_cache_dir)
        except RuntimeError as error:
            raise JobError(f"Spark's driver did not start: {str(error).rstrip('.')}. {_REMEDY}") from None
        stop_loopback_workers = self.start_and_replace_loopback_environments(pipeline, options)
        try:
            # Only its owner can read the folder. The jar holds the options, and so any credentials among them.
            with tempfile.TemporaryDirectory(prefix="microtome-spark-") as folder:
                jar = os.path.join(folder, "job.jar")
                write_job(jar, self._optimize_pipeline(pipeline, options), options, executor_jars(beams_jar))
                flags = [*SPARK_JAR_JOB_SERVER_JVM_ARGS, *java.job_server_jvm_properties]
                _drive([java.job_server_java_launcher, *flags, "-cp", f"{jar}{os.pathsep}{beams_jar}", _MAIN_CLASS])
        finally:
            for stop in stop_loopback_workers:
                stop()
        return _Finished(PipelineState.DONE)


class _Finished(PipelineResult):
    def wait_until_finish(self, duration: int | None = None) -> str:
        return self.state


def write_job(
    path: str, pipeline: api.Pipeline, options: PipelineOptions, libraries: Sequence[str] | None = None
) -> None:
    """Also points the pipeline at the jar's copies of the files that workers install."""
    master = options.view_as(SparkRunnerOptions).spark_master_url
    values = options.get_all_options() | {"runner": f"{_JAVA_PACKAGE}.SparkRunner", "spark_master": master}
    values["files_to_stage"] = [path, *libraries] if libraries else None  # for executors; None is the whole class path
    staged = (file for environment in pipeline.components.environments.values() for file in environment.dependencies)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as jar:
        for number, file in enumerate(staged):
            if file.type_urn == common_urns.artifact_types.FILE.urn:
                payload = api.ArtifactFilePayload.FromString(file.type_payload)
                jar.write(payload.path, name := f"{Layout.ARTIFACT_FOLDER}/{number}")
                payload.path = f"classpath://{name}"
                file.type_payload = payload.SerializeToString()
        jar.writestr(Layout.PIPELINE_PATH, MessageToJson(pipeline))
        jar.writestr(Layout.PIPELINE_OPTIONS_PATH, MessageToJson(JobServiceHandle.encode_pipeline_options(values)))
        jar.writestr(Layout.PIPELINE_MANIFEST, json.dumps({"defaultJobName": Layout.PIPELINE_NAME}))


def _drive(command: Sequence[str]) -> None:
    """Raises RuntimeError with Java's trace, which holds that of the worker that failed."""
    try:
        driver = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    except OSError as error:
        raise JobError(f"Spark's driver did not start: {error}. {_REMEDY}") from None
    last, trace, is_done = deque[str](maxlen=3), list[str](), False
    with driver:
        try:
            # Java's idle threads would keep it alive for a minute after the job, so it is stopped then.
            for line in driver.stdout or ():
                _LOG.info("%s", line.rstrip())
                last.append(line.strip())
                if not trace and _FAILED in line:
                    threading.Timer(_SECONDS_FOR_TRACE, driver.terminate).start()
                if trace or _FAILED in line:
                    trace.append(line)
                elif _DONE.search(line):
                    is_done = True
                    driver.terminate()
        except BaseException:
            driver.terminate()  # Spark then releases its executors and deletes its scratch files
            raise
    if trace:
        raise RuntimeError("".join(trace))
    if driver.returncode and not is_done:
        remedy = _REMEDY if driver.returncode == 1 else "Something stopped it, perhaps for want of memory"
        raise JobError(f"Spark's driver ended with status {driver.returncode}: {' '.join(last).rstrip('.')}. {remedy}")
