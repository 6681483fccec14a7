import io
import json
import re
import subprocess
import sys
import traceback
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.internal.gcp import auth
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners import PipelineRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from imaging_io import storage
from imaging_io.errors import JobError, UsageError
from pipelines import flex, spark_jar, wsi
from pipelines.runners import cluster, shipping, spark_driver
from tests.cohorts import Series, Slides
from tests.commands import ROOT
from tests.dataflow import fake_dataflow
from tests.object_stores import upload
from transforms.core.run import PACKAGES

# With --dry_run, Beam checks these options as it would for the real service, and calls nothing.
DATAFLOW = [
    "--runner=DataflowRunner",
    "--project=my-project",
    "--region=r",
    "--temp_location=gs://bucket/t",
    "--dry_run=true",
]


def prepared(*flags, **settings):
    settings = wsi.SlideSettings(**{"input": "gs://b/in", "output": "gs://b/out"} | settings)
    return cluster.new_pipeline(settings, PipelineOptions(list(flags))).options.get_all_options()


def requirements(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("METADATA"))
    return re.findall("Requires-Dist: (.*)", metadata)


@pytest.fixture
def dataflow(monkeypatch):
    monkeypatch.setattr(auth, "get_service_credentials", lambda _: None)  # spares Beam half a minute's search
    with fake_dataflow() as service:
        yield service


def uploaded(kind, folder, bucket):
    cohort = kind(folder).add(1)
    upload(cohort.scans, f"{bucket}/scans")
    return [f"--input={bucket}/scans", f"--output={bucket}/out"]


def test_dataflow_gets_the_job_and_our_code(dataflow, tmp_path, capsys):
    flags, bucket, submitted = dataflow
    assert wsi.main([*uploaded(Slides, tmp_path, bucket), *flags, "--no_wait_until_finish"]) == 0
    ((path, job),) = submitted
    assert path == "/v1b3/projects/my-project/locations/my-region1/jobs"
    (pool,) = job["environment"]["workerPools"]
    assert pool["diskSizeGb"] == 60
    assert (
        "job-1: https://console.cloud.google.com/dataflow/jobs/my-region1/job-1?project=my-project"
        in capsys.readouterr().out
    )
    (staged,) = (file for file in storage.walk(f"{bucket}/staging") if file.path.endswith(".whl"))
    assert any(staged.path.endswith(package["name"]) for package in pool["packages"])
    with zipfile.ZipFile(io.BytesIO(storage.read_bytes(staged.path))) as wheel:
        assert wheel.read("transforms/output/write.py") == (ROOT / "transforms/output/write.py").read_bytes()
        assert any(name.endswith(".html") for name in wheel.namelist())
    needed = requirements(io.BytesIO(storage.read_bytes(staged.path)))
    assert {f"imagecodecs=={version('imagecodecs')}", f"apache-beam[aws]=={version('apache-beam')}"} <= set(needed)
    assert not re.search("tensorflow|torch", " ".join(needed))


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
    text = (ROOT / "Dockerfile").read_text()
    assert f"_sdk:{version('apache-beam')}\n" in text and f"apache-beam[aws]=={version('apache-beam')}" in text


def test_dataflow_names_what_it_lacks():
    with pytest.raises(UsageError, match="needs --region and --temp_location"):
        prepared(*DATAFLOW[:2])


def test_dataflow_refuses_local_paths():
    prepared(*DATAFLOW, output="s3://b/out")
    with pytest.raises(UsageError, match="cannot reach /data/out"):
        prepared(*DATAFLOW, output="/data/out")


def test_an_encoders_own_files_must_be_in_an_image(tmp_path):
    weights = {"encoder": "uni", "encoder_weights": "/models/uni"}
    for settings in (weights, {"encoder": tmp_path, "sample_size": 224}):
        with pytest.raises(UsageError, match="cannot reach"):
            prepared(*DATAFLOW, **settings)
        prepared(*DATAFLOW, "--sdk_container_image=i", **settings)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--project=", "Dataflow needs --project"),
        ("--project=123456", "Project ID, not project number"),
        ("--job_name=My_Job", "Invalid job_name"),
        ("--temp_location=/tmp/x", "cannot use --temp_location=/tmp/x"),
        ("--temp_location=gs://bucket", "cannot use --temp_location=gs://bucket."),
        ("--num_workers=-1", "num_workers"),
    ],
)
def test_a_launch_that_dataflow_would_refuse_gets_a_message_and_status_2(capsys, flag, message):
    assert wsi.main(["--input=gs://b/in", "--output=gs://b/out", *DATAFLOW, flag]) == 2
    assert message in capsys.readouterr().err


def test_a_flex_launch_that_ignores_a_finished_dataset_writes_an_idle_job_and_like_may_be_local(dataflow, tmp_path):
    flags, bucket, submitted = dataflow
    (cohort := Series(tmp_path).add(1)).run("--workers=1", "--size=16")
    upload(tmp_path, bucket)
    flags += [f"--input={bucket}/scans", f"--template_location={bucket}/job"]

    def staged_steps():
        job = json.loads(storage.read_bytes(f"{bucket}/job"))
        url = job["environment"]["sdkPipelineOptions"]["options"]["pipelineUrl"]
        return " ".join(
            step.unique_name
            for step in beam_runner_api_pb2.Pipeline.FromString(storage.read_bytes(url)).components.transforms.values()
        )

    assert cohort.job.main([*flags, f"--output={bucket}/out", "--mode=ignore"]) == 0
    assert "Nothing to do" in staged_steps() and "WriteDataset" not in staged_steps()
    assert cohort.job.main([*flags, f"--output={bucket}/other", f"--like={cohort.output}"]) == 0
    assert "WriteDataset" in staged_steps() and not submitted


@pytest.mark.parametrize("installed", [False, True])
def test_workers_get_the_extras_that_the_job_needs(monkeypatch, tmp_path, installed):
    if installed:  # the requirements then come from the package's metadata
        monkeypatch.setattr(shipping, "ROOT", tmp_path)

    def needed(**settings):
        return " ".join(requirements(prepared(*DATAFLOW, "--sdk_container_image=i", **settings)["extra_packages"][0]))

    assert not re.search("aws|torch|extra", needed())
    assert "apache-beam[aws]" in needed(output="s3://b/out")
    assert "torch" in needed(encoder="uni") and "extra" not in needed(encoder="uni")


def test_the_shipped_code_runs_in_a_folder_that_holds_an_older_copy(tmp_path):
    venv.create(tmp_path / "worker", symlinks=True)
    (site,) = (tmp_path / "worker").glob("lib/*/site-packages")
    with zipfile.ZipFile(shipping.build_wheel(tmp_path, pin=False)) as wheel:
        wheel.extractall(site)
    for package in PACKAGES:
        (tmp_path / "image" / package).mkdir(parents=True)
        (tmp_path / "image" / package / "__init__.py").touch()
    (tmp_path / "image" / "own.py").write_text(
        f"import importlib.util as u\nfor p in {PACKAGES}: print(u.find_spec(p).origin)"
    )
    found = subprocess.check_output([tmp_path / "worker/bin/python", "-m", "own"], cwd=tmp_path / "image", text=True)
    assert found.splitlines() == [str(site / package / "__init__.py") for package in PACKAGES]


def test_a_custom_image_keeps_its_versions_and_a_users_package_is_kept():
    ours, theirs = prepared(*DATAFLOW, "--sdk_container_image=i", "--extra_package=steps.whl")["extra_packages"]
    assert theirs == "steps.whl"
    assert "==" not in " ".join(requirements(ours))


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
    java = dict(flag.removeprefix("-Dspark.").split("=") for flag in options["job_server_jvm_properties"])
    assert (java["default.parallelism"], java["locality.wait"], java["ui.enabled"]) == (str(partitions), "0", "false")
    assert ("authenticate" in java) == ("local" in flags[0])  # a cluster's secret is its owner's to give
    assert int(options["sdk_worker_parallelism"]) == processes


def test_a_job_jar_holds_the_files_that_workers_install(tmp_path):
    options = PipelineOptions(["--runner=SparkRunner", "--spark_master_url=spark://m:7077", "--sdk_location=container"])
    pipeline = cluster.new_pipeline(wsi.SlideSettings(input="in", output="out"), options)
    pipeline | beam.Impulse() | beam.Map(len)
    graph = pipeline.to_runner_api(default_environment=pipeline.runner.default_environment(options))
    spark_driver.write_job(tmp_path / "job.jar", graph, options)
    (environment,) = graph.components.environments.values()
    with zipfile.ZipFile(tmp_path / "job.jar") as jar:
        paths = (
            beam_runner_api_pb2.ArtifactFilePayload.FromString(file.type_payload).path
            for file in environment.dependencies
        )
        staged = [jar.read(path.removeprefix("classpath://")) for path in paths]
    assert Path(options.get_all_options()["extra_packages"][0]).read_bytes() in staged


def test_the_job_servers_jar_needs_a_spark(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        spark_jar.main([str(tmp_path), str(tmp_path / "out")])
    assert "Give the folder of a Spark 3.5" in capsys.readouterr().err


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
