import io
import json
import re
import subprocess
import sys
import traceback
import zipfile
from importlib.metadata import version
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.internal.gcp import auth
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners import PipelineRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from imaging_io import storage
from imaging_io.errors import JobError, UsageError
from pipelines import flex, wsi
from pipelines.runners import cluster
from tests.cohorts import Series, Slides
from tests.commands import ROOT
from tests.dataflow import fake_dataflow
from tests.object_stores import upload

DATAFLOW = ["--runner=DataflowRunner", "--project=p", "--region=r", "--temp_location=gs://b/t"]


def prepared(*flags):
    options = PipelineOptions(list(flags))
    cluster.prepare(options, [])
    return options.get_all_options()


@pytest.fixture
def dataflow(monkeypatch):
    monkeypatch.setattr(auth, "get_service_credentials", lambda _: None)  # spares Beam half a minute's search
    with fake_dataflow() as service:
        yield service


def uploaded(kind, folder, bucket):
    cohort = kind(folder).add(1)
    upload(cohort.scans, f"{bucket}/scans")
    return [f"--input={bucket}/scans", f"--output={bucket}/out"]


def test_dataflow_gets_the_job_and_our_code(dataflow, tmp_path):
    flags, bucket, submitted = dataflow
    assert wsi.main([*uploaded(Slides, tmp_path, bucket), *flags, "--no_wait_until_finish"]) == 0
    ((path, job),) = submitted
    assert path == "/v1b3/projects/my-project/locations/my-region1/jobs"
    (pool,) = job["environment"]["workerPools"]
    assert pool["diskSizeGb"] == cluster.DATAFLOW_DISK_GB
    (staged,) = (file for file in storage.walk(f"{bucket}/staging") if file.path.endswith(".whl"))
    assert any(staged.path.endswith(package["name"]) for package in pool["packages"])
    with zipfile.ZipFile(io.BytesIO(storage.read_bytes(staged.path))) as wheel:
        assert wheel.read("transforms/output/write.py") == (ROOT / "transforms/output/write.py").read_bytes()
        assert any(name.endswith(".html") for name in wheel.namelist())
        (metadata,) = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA"))
    assert f"Requires-Dist: imagecodecs=={version('imagecodecs')}\n" in metadata
    assert "tensorflow" not in metadata


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (Slides, {"grayscale": "false", "icc": "true", "mpp": "1.0", "format": "parquet"}),
        (Series, {"window": "lung,-1000:400", "size": "224", "max_failed": "0.01"}),
    ],
)
def test_a_flex_launchers_call_writes_a_job_and_does_not_wait(dataflow, tmp_path, kind, parameters):
    flags, bucket, submitted = dataflow
    declared = {parameter["name"]: parameter for parameter in flex.metadata(kind.name)["parameters"]}
    parameters = parameters | {"sdk_container_image": "registry.example/microtome:1"}
    for name, value in parameters.items():
        assert all(re.fullmatch(regex, value) for regex in declared[name].get("regexes", ()))
    flags += [f"--{name}={value}" for name, value in parameters.items()]
    assert kind.job.main([*uploaded(kind, tmp_path, bucket), *flags, f"--template_location={bucket}/job"]) == 0
    (pool,) = json.loads(storage.read_bytes(f"{bucket}/job"))["environment"]["workerPools"]
    assert "registry.example/microtome:1" in json.dumps(pool)
    assert not submitted and storage.stat(f"{bucket}/out/dataset.json") is None


@pytest.mark.parametrize("job", flex.JOBS)
def test_flex_metadata_is_current(job):
    stored = json.loads((ROOT / "flex" / f"{job}.json").read_text())
    assert stored == flex.metadata(job), "Run: python -m pipelines.flex flex"
    required = [each["name"] for each in stored["parameters"] if not each["isOptional"]]
    assert required == ["input", "output", *["to"] * (job == "export")]


def test_the_dockerfile_passes_a_linter_and_has_our_beam():
    subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"], check=True)
    assert f"_sdk:{version('apache-beam')}\n" in (ROOT / "Dockerfile").read_text()


def test_dataflow_names_what_it_lacks():
    with pytest.raises(UsageError, match="needs --region and --temp_location"):
        prepared(*DATAFLOW[:2])


def test_dataflow_refuses_local_paths():
    cluster.prepare(PipelineOptions(DATAFLOW), ["gs://b/in", "s3://b/out"])
    with pytest.raises(UsageError, match="cannot reach /data/out"):
        cluster.prepare(PipelineOptions(DATAFLOW), ["gs://b/in", "/data/out"])


def test_a_custom_image_keeps_its_versions_and_a_users_package_is_kept():
    ours, theirs = prepared(*DATAFLOW, "--sdk_container_image=i", "--extra_package=steps.whl")["extra_packages"]
    assert theirs == "steps.whl"
    with zipfile.ZipFile(ours) as wheel:
        assert not any(b"==" in wheel.read(name) for name in wheel.namelist() if name.endswith("METADATA"))


@pytest.mark.parametrize(
    ("flags", "partitions", "processes"),
    [
        (["--spark_master_url=local[3]", "--environment_type=LOOPBACK"], 12, 3),
        (["--spark_master_url=spark://master:7077"], 64, 0),
        (["--spark_master_url=spark://master:7077", "--num_workers=100", "--sdk_worker_parallelism=1"], 400, 1),
        (["--spark_master_url=spark://master:7077", "--job_server_jvm_property=-Dspark.default.parallelism=7"], 7, 0),
    ],
)
def test_spark_defaults_yield_to_the_user(flags, partitions, processes):
    options = prepared("--runner=SparkRunner", *flags)
    assert options["job_server_jvm_properties"] == [
        f"-Dspark.default.parallelism={partitions}",
        "-Dspark.locality.wait=0",
    ]
    assert int(options["sdk_worker_parallelism"]) == processes


def test_a_missing_job_server_is_named():
    with pytest.raises(UsageError, match=r"absent\.jar, which is not a file"):
        prepared("--runner=SparkRunner", "--spark_job_server_jar=absent.jar")


class WrappingRunner(PipelineRunner):
    """Fails as Spark and Dataflow do, with a worker's traceback as text."""

    def run_pipeline(self, pipeline, options):
        try:
            return FnApiRunner().run_pipeline(pipeline, options)
        except Exception:
            trace = traceback.format_exc()
        raise RuntimeError(f"Pipeline failed in state FAILED: {trace}\n\tat org.apache.beam.Worker.run")


@pytest.mark.parametrize("runner", [WrappingRunner, FnApiRunner])
@pytest.mark.parametrize("kind", [UsageError, JobError])
def test_a_workers_error_reaches_the_launcher_in_its_own_words(runner, kind):
    def fail(_):
        raise kind("a.svs: no patient. Pass --group_by.")

    pipeline = beam.Pipeline(runner(), PipelineOptions([]))
    pipeline | beam.Impulse() | beam.Map(fail)
    with pytest.raises(kind) as raised:
        cluster.submit(pipeline)
    assert str(raised.value) == "a.svs: no patient. Pass --group_by."
