"""Runs cohorts from a bucket on this machine and from the disk: requests, bytes fetched, and the ratio of wall times.

    python -m benchmarks.remote FOLDER [--only svs dicom openslide ct] [--slide classic --slides 24 --slices 8000]

Each request is delayed by 30 ms, and the dataset is written to the bucket too. There are more slides than a worker
keeps headers of, and the download cache holds a quarter of them. Other flags go to the jobs.
The local job runs twice: with its files in the page cache, which is what the exit status goes by, and without.
Requests are plain HTTP, and unsigned unless the jobs are given keys. Without --server_core the server shares the job's
cores; its CPU time is given.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import tifffile
from pydicom import encaps, uid

from benchmarks import slide_inputs
from benchmarks.bucket import Bucket
from benchmarks.dicom_inputs import real_slices, write_scans
from benchmarks.measure import ROOT, Cost, in_turns, measure, microtome, print_table
from imaging_io import open_dataset
from imaging_io.slides import open_slide
from tests.cluster.spark_cluster import MASTER, MASTER_URL, secret_flag, spark_cluster
from tests.object_stores import without_cloud
from tests.slide_files import dicom_level, picture

MOST_BYTES, MOST_TIME = {"dicom": 2.2, "openslide": 1.2}, 1.5
KINDS = ("svs", "dicom", "openslide", "ct")
_ISOLATED = "MICROTOME_BENCHMARK_ISOLATED"


def write_as_dicom(slide: Path, folder: Path, count: int) -> None:
    """As the Imaging Data Commons converts an SVS: the same JPEG tiles, a file for each level, no offset table."""
    with open_slide(str(slide)) as opened, tifffile.TiffFile(slide) as tiff:
        for number, page in enumerate(level.keyframe for level in tiff.series[0].levels):
            stored = tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
            tiles = [page.jpegtables[:-2] + tile[2:] if page.jpegtables else tile for tile, _ in stored]
            mpp, side = opened.mpp[0] * round(opened.size[0] / page.imagewidth), page.tilewidth
            level = dicom_level(picture(side, side), "2.25.0", mpp=mpp, codec="rgb", tile=side)
            level.TotalPixelMatrixRows, level.TotalPixelMatrixColumns = page.shape[:2]
            level.NumberOfFrames, level.PixelData = len(tiles), encaps.encapsulate(tiles, has_bot=False)
            for copy in range(count):
                level.SeriesInstanceUID, level.PatientID = f"2.25.{copy + 1}", str(copy)
                (folder / str(copy)).mkdir(exist_ok=True)
                level.save_as(folder / str(copy) / f"{number}.dcm", enforce_file_format=True)


def write_cohort(kind: str, folder: Path, arguments: argparse.Namespace) -> None:
    folder.mkdir()
    if kind == "ct":
        syntax = uid.ExplicitVRLittleEndian if arguments.uncompressed else uid.JPEGLosslessSV1
        templates = real_slices(Path(os.environ["MICROTOME_SAMPLE_DATA"]), syntax)
        write_scans(folder, templates, arguments.slices)
        return
    slide = slide_inputs.slide(arguments.folder, arguments.slide)
    if kind == "dicom":
        write_as_dicom(slide, folder, arguments.slides)
        return
    for number in range(arguments.slides):  # OpenSlide goes by the content, and we by the extension
        shutil.copyfile(slide, folder / f"{number}.{'svs' if kind == 'svs' else 'ndpi'}")


def compare(kind: str, bucket: Bucket, flags: Sequence[str], repeats: int) -> tuple[list[object], bool]:
    """The table's row, and whether it meets the targets."""
    size = sum(file.stat().st_size for file in (bucket.folder / kind).rglob("*") if file.is_file())
    job, output = "dicom" if kind == "ct" else "wsi", bucket.folder / "out"

    def start_afresh() -> None:
        for folder in (output, os.environ["MICROTOME_CACHE"]):
            shutil.rmtree(folder, ignore_errors=True)
        bucket.log.clear()

    def run(command: Sequence[str], cold: Path | None = None) -> Cost:
        cost = measure([*command, *flags], before=start_afresh, cold=cold)
        records.add(tuple(sorted(open_dataset(str(output)).index["id"].to_pylist())))
        return cost

    def from_bucket() -> Cost:
        started = time.process_time() - time.thread_time()
        cost = run(microtome(job, input=f"s3://bucket/{kind}", output="s3://bucket/out", s3_endpoint_url=bucket.url))
        server_cpu.append(time.process_time() - time.thread_time() - started)
        return cost

    records, server_cpu = set[tuple[str, ...]](), list[float]()
    local = microtome(job, input=bucket.folder / kind, output=output)
    tools = {"cold": lambda: run(local, bucket.folder / kind), "warm": lambda: run(local), "remote": from_bucket}
    cold, warm, remote = in_turns(tools, repeats).values()
    if len(records) > 1:
        raise SystemExit(f"The {kind} cohort gave other records from the bucket.")
    reads = [request.sent for request in bucket.log if request.key.startswith(kind)]
    fetched, slowdown = sum(reads) / size, remote.wall / warm.wall
    row = [kind, round(size / 1e6), len(records.pop()), len(reads), len(bucket.log) - len(reads), fetched]
    row += [MOST_BYTES.get(kind, ""), warm.cpu, remote.cpu, statistics.median(server_cpu)]
    row += [cold.wall, warm.wall, remote.wall, remote.wall / cold.wall, slowdown]
    return row, fetched <= MOST_BYTES.get(kind, fetched) and slowdown <= MOST_TIME


@contextmanager
def core_set_aside() -> Iterator[None]:
    """Threads that start within the block get the last core. All that start after it get the others."""
    *others, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [last])
    yield
    os.sched_setaffinity(0, others)


def start_again_isolated() -> None:
    """The cluster and its bucket listen beyond loopback, so they get a network of their own, as in the tests."""
    if "SPARK_JOB_SERVER_JAR" not in os.environ:
        if not (jar := max((ROOT / "build" / "spark").glob("*/job-server.jar"), default=None)):
            raise SystemExit("Run make test-spark first, or set SPARK_HOME and SPARK_JOB_SERVER_JAR.")
        os.environ.update(SPARK_JOB_SERVER_JAR=str(jar), SPARK_HOME=str(jar.with_name("pyspark")))
    unshare = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = f'ip link set lo up && hostname localhost && {_ISOLATED}=1 "$@"; exit $?'
    os.execvp("unshare", [*unshare, "sh", "-c", script, "sh", *sys.orig_argv])


def spark_flags(work: Path) -> list[str]:
    server = [f"--spark_job_server_jar={os.environ['SPARK_JOB_SERVER_JAR']}", f"--spark_master_url={MASTER_URL}"]
    workers = ["--environment_type=EXTERNAL", "--environment_config=localhost:50000", "--num_workers=2"]
    return ["--runner=SparkRunner", *server, *workers, secret_flag(work)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="where the slide is made and kept")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--slide", choices=slide_inputs.RECIPES, default="classic", help="one in RGB JPEG")
    parser.add_argument("--slides", type=int, default=24)
    parser.add_argument("--slices", type=int, default=8000)
    parser.add_argument("--uncompressed", action="store_true", help="CT slices that are not in JPEG Lossless")
    parser.add_argument("--delay_ms", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--server_core", action="store_true", help="keep one core for the server, and jobs off it")
    parser.add_argument("--spark", action="store_true", help="on the cluster of two hosts that make test-spark sets up")
    arguments, flags = parser.parse_known_args()
    if arguments.spark and not os.environ.get(_ISOLATED):
        start_again_isolated()
    slide_gb = slide_inputs.slide(arguments.folder, arguments.slide).stat().st_size / 1e9
    results, address = [], "127.0.0.1"
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder.resolve())))
        stack.enter_context(without_cloud())
        os.environ.update(MICROTOME_CACHE=f"{work}/cache", MICROTOME_CACHE_GB=str(slide_gb * arguments.slides / 4))
        if arguments.spark:
            stack.enter_context(spark_cluster(work))
            address, flags, os.environ["SPARK_LOCAL_IP"] = MASTER, [*spark_flags(work), *flags], MASTER
        (work / "bucket").mkdir()
        with core_set_aside() if arguments.server_core else nullcontext():
            bucket = stack.enter_context(Bucket(work / "bucket", address, arguments.delay_ms / 1000).serving())
        for kind in arguments.only:
            write_cohort(kind, bucket.folder / kind, arguments)
            results.append(compare(kind, bucket, flags, arguments.repeats))
            shutil.rmtree(bucket.folder / kind)
    header = ["cohort", "MB", "records", "requests for input", "for output", "bytes fetched, x the input", "target"]
    header += ["CPU s, page cache", "bucket", "server", "wall s, disk", "page cache", "bucket"]
    header += ["x the disk's", f"x the page cache's (target {MOST_TIME})"]
    print_table(header, [row for row, _ in results])
    return 0 if all(is_met for _, is_met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
