"""Jobs started from a notebook, beside busy threads, or with nobody reading their output."""

import csv
import gc
import os
import subprocess
import sys

import apache_beam as beam
import cv2
import pytest
import threadpoolctl
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from imaging_io import open_dataset
from pipelines import dicom
from tests.cohorts import Series
from tests.commands import ROOT
from tests.dicom_files import noise, write_dicom
from transforms import DicomSettings

OWN_STEP = """
import apache_beam as beam
import pipelines
from pipelines.local_runner import LocalRunner
from transforms import DicomSettings, HounsfieldRescale, ListInputs, MapSamples, ReadDicom, WriteDataset

def marked(sample):
    print("a step's own output", flush=True)
    return sample.with_features(mark=7)

def build(pipeline, settings):
    scans = pipeline | ListInputs(settings) | ReadDicom(settings)
    scans | HounsfieldRescale(settings) | MapSamples(marked) | WriteDataset(settings)
"""
RUN = "status = pipelines.run(build, DicomSettings(input='scans', output='out', workers=2))\n"


@pytest.fixture
def python(tmp_path):
    """Runs the interpreter beside a folder of four slices, with `script` as job.py."""
    Series(tmp_path).add(1)

    def run(*arguments, script="", expect=0, **how):
        (tmp_path / "job.py").write_text(script)
        environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path), "PYTHONUNBUFFERED": ""}
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | how
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, timeout=120, **how)
        assert done.returncode == expect, done.stdout

    return run


def marks(folder):
    return [record["mark"] for record in open_dataset(str(folder))]


@pytest.mark.parametrize("has_pandas", [True, False])
def test_jobs_run_in_ipython(python, tmp_path, has_pandas):
    if not has_pandas:
        (tmp_path / "pandas.py").write_text("raise ModuleNotFoundError(name='pandas')")
    forms = """
with beam.Pipeline(LocalRunner(1)) as pipeline:
    build(pipeline, DicomSettings(input='scans', output='own'))
get_ipython().run_line_magic('run', '-m pipelines.dicom -- --input=scans --output=magic --workers=1')
open('still_here', 'w').close()
"""
    python("-m", "IPython", "-c", OWN_STEP + RUN + forms)
    assert marks(tmp_path / "out") == marks(tmp_path / "own") == [7] * 4
    assert len(open_dataset(str(tmp_path / "magic"))) == 4 and (tmp_path / "still_here").exists()


def test_an_unguarded_script_runs_beside_a_thread_that_multiplies_matrices(python, tmp_path):
    busy = """
import os, threading, typing
import numpy as np

def multiply(matrix=np.ones((600, 600))):
    while not done.is_set():
        matrix @ matrix

class Pair(typing.NamedTuple):
    left: int

os.register_at_fork(before=lambda: os._exit(9))  # whether a fork hangs is a matter of luck
done = threading.Event()
threading.Thread(target=multiply, daemon=True).start()
open('starts', 'a').write('x')

def build(pipeline, settings, build=build):
    build(pipeline, settings)
    pipeline | beam.Create([1, 2]) | beam.Map(Pair) | beam.Reshuffle() | beam.Map(lambda pair: pair.left)
"""
    python("job.py", script=OWN_STEP + busy + RUN + "done.set()")
    assert marks(tmp_path / "out") == [7] * 4 and (tmp_path / "starts").read_text() == "x"


@pytest.mark.parametrize("runner", [FnApiRunner, None], ids=["in_process", "local"])
def test_the_callers_threads_and_collector_stay_as_they_were(tmp_path, runner):
    def state():
        threads = {library["filepath"]: library["num_threads"] for library in threadpoolctl.threadpool_info()}
        return {"opencv": cv2.getNumThreads(), "gc": gc.get_threshold(), "frozen": gc.get_freeze_count() > 0} | threads

    cohort = Series(tmp_path).add(1)
    cv2.setNumThreads(3)
    limits = threadpoolctl.threadpool_limits(2)
    gc.freeze()
    try:
        before = state()
        if runner:
            with beam.Pipeline(runner()) as pipeline:
                dicom.build(pipeline, DicomSettings(input=cohort.scans, output=cohort.output))
        else:
            cohort.run()
        assert before.items() <= state().items() and cohort.is_finished
    finally:
        gc.unfreeze()
        limits.restore_original_limits()
        cv2.setNumThreads(-1)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("-u -m pipelines.dicom --input=scans --output=out", 3),
        ("job.py", 3),
        ("-m pipelines.wsi --help", 0),
        ("-m pipelines.demo --help", 0),
        ("-m pipelines.pca --components", 2),
    ],
)
def test_a_closed_pipe_leaves_the_jobs_own_status(python, tmp_path, arguments, status):
    cut = write_dicom(tmp_path / "scans" / "cut.dcm", noise())
    cut.write_bytes(cut.read_bytes()[:-100])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        python(*arguments.split(), script=OWN_STEP + RUN + "raise SystemExit(status)", expect=status, stdout=pipe)
    assert (tmp_path / "out" / "dataset.json").exists() == (status == 3)


def test_the_summary_counts_the_sources_that_have_a_warning(tmp_path, capsys):
    for z in (0, 2, 4, 8):
        write_dicom(tmp_path / "scans" / f"{z}.dcm", noise(z), z=z)
    assert dicom.main([f"--input={tmp_path / 'scans'}", f"--output={tmp_path / 'out'}", "--workers=1"]) == 0
    with (tmp_path / "out" / "sources.csv").open() as rows:
        warned = sum(bool(row["warning"]) for row in csv.DictReader(rows))
    assert warned and f"warnings  {warned} source" in capsys.readouterr().out
