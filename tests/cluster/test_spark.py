"""The real commands on real Spark. Their records must equal the local runner's."""

import json
import os
import tempfile
from pathlib import Path

import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest
from apache_beam.portability.api import beam_job_api_pb2, beam_job_api_pb2_grpc

from imaging_io import open_dataset
from pipelines import demo_ct, demo_slides, dicom, pca, wsi
from tests.cluster.spark_cluster import MASTER, MASTER_URL, secret_flag, spark_cluster
from tests.commands import contents, finish, run_command, started, survivors, wait_for
from tests.every_job import CASES, case_names, local_output, write_inputs
from tests.object_stores import object_store, upload
from tests.pipelines.test_export import contents as files
from tests.servers import listening

SPARK = ["--runner=SparkRunner", f"--spark_job_server_jar={os.environ['SPARK_JOB_SERVER_JAR']}"]
ON_LOCAL = [*SPARK, "--spark_master_url=local[2]"]
ON_CLUSTER = [
    *SPARK,
    f"--spark_master_url={MASTER_URL}",
    "--environment_type=EXTERNAL",
    "--environment_config=localhost:50000",
    "--num_workers=2",
]
SPLITS = "--splits=train=0.6,test=0.4"
SPARKS_PORTS = {"spark.driver.port": 21001, "spark.blockManager.port": 21002}  # fixed, to tell them from Beam's


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with spark_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def on_cluster(hosts, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_IP", MASTER)
    return [*ON_CLUSTER, secret_flag(tmp_path_factory.mktemp("home"))]


def local_contents(job, output, *flags):
    assert job.main([*flags, f"--output={output}"]) == 0
    return contents(output)


def check_what_listens(job):
    """There is no job server, and only Beam's ports for its workers face the network."""
    wait_for(lambda: any("spark_pool" in " ".join(child.cmdline()) for child in job.children()), seconds=240)
    (java,) = (child for child in job.children() if child.name() == "java")
    assert "-Dspark.authenticate=true" in java.cmdline()
    assert set(listening(job).values()) == {"127.0.0.1"}
    assert not any(listening(child) for child in job.children() if child != java)
    beams = listening(java)
    assert [beams.pop(port) for port in SPARKS_PORTS.values()] == ["127.0.0.1"] * 2
    assert len(beams) >= 6 and set(beams.values()) <= {"::", "0.0.0.0"}, "docs/scale.md describes these"
    for port in beams:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            beam_job_api_pb2_grpc.JobServiceStub(channel).GetJobs(beam_job_api_pb2.GetJobsRequest(), timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_slides_on_local_spark_from_and_to_s3(tmp_path):
    folder, table = demo_slides.write_cohort(tmp_path / "in", patients=3)
    expected = local_contents(wsi, tmp_path / "local", f"--input={folder}", f"--labels_csv={table}", SPLITS)
    with object_store("s3") as store:
        upload(tmp_path / "in", store.root)
        flags = [f"--input={store.root}/slides", f"--labels_csv={store.root}/slides.csv", f"--output={store.root}/out"]
        flags += [f"--job_server_jvm_property=-D{name}={port}" for name, port in SPARKS_PORTS.items()]
        with started("wsi", *flags, SPLITS, *store.flags, *ON_LOCAL) as job:
            check_what_listens(job)
            printed = finish(job)
            assert "Traceback" not in printed, printed
            wait_for(lambda: not survivors(job), seconds=10)
        assert contents(f"{store.root}/out") == expected


def test_a_refusal_on_a_worker_reaches_the_user(tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        demo_slides.write_svs(tmp_path / folder / "same.svs", demo_slides.draw_tissue(512, 512))
    flags = [f"--input={tmp_path}/a,{tmp_path}/b", f"--output={tmp_path}/out"]
    printed = run_command("wsi", *flags, *ON_LOCAL, expect=2)
    assert "same" in printed.rpartition("error: ")[2]
    assert "Traceback" not in printed, printed


def test_a_job_server_that_cannot_start_gets_a_remedy(tmp_path):
    (tmp_path / "cut.jar").write_bytes(b"PK")
    flags = [f"--input={tmp_path}/cut.jar", f"--output={tmp_path}/out", f"--spark_job_server_jar={tmp_path}/cut.jar"]
    printed = run_command("wsi", *ON_LOCAL, *flags, expect=1)
    assert "It needs Java 17" in printed.rpartition("error: ")[2]


def test_dicom_on_the_cluster(hosts, on_cluster, tmp_path):
    scans, table = demo_ct.write_ct_study(tmp_path)
    (scans / "exam-1" / "003.dcm").write_bytes((scans / "exam-1" / "003.dcm").read_bytes()[:-3000])
    flags = [f"--input={scans}", f"--labels_csv={table}", "--preset=rsna", "--max_failed=0.1", SPLITS]
    run_command("dicom", *flags, f"--output={tmp_path}/spark", *on_cluster)
    assert contents(tmp_path / "spark") == local_contents(dicom, tmp_path / "local", *flags)
    accounts = (tmp_path / "spark" / "sources.csv").read_text()
    assert accounts == (tmp_path / "local" / "sources.csv").read_text()
    assert accounts.count(",failed,") == 1
    assert all("Finished task" in host.log() and "Exception in task" not in host.log() for host in hosts)


def test_one_slide_reaches_both_executors_and_outlives_one(hosts, on_cluster, tmp_path):
    demo_slides.write_svs(tmp_path / "one.svs", demo_slides.draw_tissue(3072, 2304))
    flags = [f"--input={tmp_path}/one.svs", "--overlap=236"]  # the overlap makes many units of a small slide
    expected = local_contents(wsi, tmp_path / "local", *flags)
    shards = len(list((tmp_path / "local").glob("*/*.tfrecord")))

    output = tmp_path / "spark"
    with started("wsi", *flags, f"--output={output}", *on_cluster) as job:
        wait_for(lambda: all(host.wrote(output) for host in hosts) or job.poll() is not None, seconds=240)
        assert all(host.wrote(output) for host in hosts)
        hosts[0].executor().kill()
        assert sum(len(host.wrote(output)) for host in hosts) < shards
        finish(job)
    assert contents(output) == expected
    assert len(list(output.glob("train/*"))) == shards


def test_pca_on_the_cluster(on_cluster, tmp_path):
    rows = np.random.default_rng(0).normal(size=(500, 4)) @ np.triu(np.ones((4, 4)))
    np.savetxt(tmp_path / "table.csv", rows, delimiter=",", header="a,b,c,d", comments="")
    assert pca.main([f"--input={tmp_path}/table.csv", f"--output={tmp_path}/local"]) == 0
    run_command("pca", f"--input={tmp_path}/table.csv", f"--output={tmp_path}/spark", *on_cluster)
    local, spark = (pq.read_table(tmp_path / name / "scores") for name in ("local", "spark"))
    assert len(spark) == 500
    assert spark.equals(local)
    local, spark = (json.loads((tmp_path / name / "model.json").read_text()) for name in ("local", "spark"))
    assert spark["explained_variance_ratio"] == local["explained_variance_ratio"]


def model_folders():
    return set(Path(tempfile.gettempdir()).glob("microtome-model-*"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.mark.parametrize("name", case_names(but=("repack", "pca")))
def test_each_job_gives_the_local_runners_output_on_the_cluster(on_cluster, inputs, name, tmp_path):
    earlier = model_folders()  # a model that is killed leaves its own behind
    case, local = CASES[name], local_output(inputs, name)
    # Starting executors is most of the time, so an export gets one.
    sizes = {"default.parallelism": 2, "cores.max": 1 if case.job == "export" else 2}
    small = [f"--job_server_jvm_property=-Dspark.{setting}={size}" for setting, size in sizes.items()]
    run_command(case.job, *case.arguments(inputs, inputs), f"--output={tmp_path}", *on_cluster, *small)
    wait_for(lambda: model_folders() <= earlier, seconds=60)
    if case.job == "export":
        assert len(files(local)) > 2 and files(tmp_path) == files(local)
        return
    found, expected = (list(open_dataset(folder)) for folder in (tmp_path, local))
    assert any(record["mask"].any() for record in expected)
    if "embedding" in expected[0]:  # the last bits depend on which images shared a batch
        vectors = ([record.pop("embedding") for record in records] for records in (found, expected))
        np.testing.assert_allclose(*vectors, atol=1e-5)
    np.testing.assert_equal(found, expected)
    assert (tmp_path / "sources.csv").read_text() == (local / "sources.csv").read_text()
