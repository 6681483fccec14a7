"""Files that exhaust the memory or kill their worker. Workers are forked, so they have each test's patches."""

import errno
import faulthandler
import os
import resource
import signal
from pathlib import Path

import cv2
import numpy as np
import psutil
import pyarrow as pa
import pytest
from pydicom.uid import JPEGLSLossless

from imaging_io import guard
from imaging_io.errors import SourceError, blame_source
from pipelines import dicom, wsi
from tests.cohorts import Series, Slides
from tests.dicom_files import write_series
from tests.jobs import logged, run_job
from transforms.dicom import block, series
from transforms.output import records
from transforms.slides import decode, planner
from transforms.volumes import rescale

TOO_MUCH = 2**50


def die(number):
    def fault():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        os.kill(os.getpid(), number)

    return fault


def strike(monkeypatch, owner, function, name, fault):
    """Has `fault` called whenever the function is given the file of that name."""
    sound = getattr(owner, function)

    def struck(*args, **options):
        if name in repr(args):
            fault()
        return sound(*args, **options)

    monkeypatch.setattr(owner, function, struck)


def failures(output):
    return {name: reason for name, (status, reason) in output.verdicts.items() if status != "ok"}


@pytest.mark.parametrize(
    ("module", "function", "fault", "reason"),
    [
        (series, "read_header", die(signal.SIGSEGV), "crashed"),
        (block, "read_stored", die(signal.SIGKILL), "out_of_memory"),
        (block, "read_stored", lambda: bytes(TOO_MUCH), "out_of_memory"),
    ],
)
def test_a_deadly_slice_fails_alone(tmp_path, monkeypatch, module, function, fault, reason):
    cohort = Series(tmp_path).add(1, 2)
    strike(monkeypatch, module, function, "2-1.dcm", fault)
    output = run_job(dicom, cohort.output, expect=3, input=cohort.scans, workers=2)
    assert failures(output) == {"2-1.dcm": reason} and len(output.records) == 7
    assert "--mode=append" in output.sources["2-1.dcm"]["detail"]


def test_a_bundle_that_runs_again_keeps_the_units_that_it_wrote(tmp_path, monkeypatch):
    cohort, log = Series(tmp_path).add(1, 2), tmp_path / "decoded"

    def die_in_the_second_unit():
        if len(log.read_text().splitlines()) == 5:
            die(signal.SIGKILL)()

    strike(monkeypatch, block, "read_stored", ".dcm", die_in_the_second_unit)
    monkeypatch.setattr(block, "read_stored", logged(log, block.read_stored, lambda frames, _: frames[0].path))
    assert len(run_job(dicom, cohort.output, input=cohort.scans).records) == 8
    assert len(log.read_text().splitlines()) == 8 + 1


@pytest.mark.parametrize("module", [planner, decode])
def test_a_deadly_slide_fails_alone(tmp_path, monkeypatch, module):
    cohort = Slides(tmp_path).add(1, 2)
    strike(monkeypatch, module, "open_slide", "2.svs", die(signal.SIGABRT))
    output = run_job(wsi, cohort.output, expect=3, input=cohort.scans, tissue_filter="none", stain="none")
    assert failures(output) == {"2.svs": "crashed"} and "SIGABRT" in output.sources["2.svs"]["detail"]
    assert {record["slide_id"] for record in output.records} == {"1"}


@pytest.mark.parametrize(("module", "function"), [(rescale, "_rescale_volume"), (records, "_encode")])
def test_a_volume_too_large_for_a_later_step_fails_alone(tmp_path, monkeypatch, module, function):
    cohort = Series(tmp_path).add(1, 2)
    strike(monkeypatch, module, function, "2-0.dcm', scan=", lambda: np.empty(TOO_MUCH, np.uint8))
    output = run_job(dicom, cohort.output, expect=3, input=cohort.scans, unit="volume")
    assert failures(output) == {f"2-{n}.dcm": "out_of_memory" for n in range(4)} and len(output.records) == 1


def limit_address_space(spare):
    limit = psutil.Process().memory_info().vms + spare
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def test_headers_that_ask_for_gigabytes_fail_under_a_limit(tmp_path, monkeypatch):
    cohort = Series(tmp_path).add(1)
    write_series(cohort.scans, 2, slices=14, syntax=JPEGLSLossless, Rows=8000, Columns=8000)
    strike(monkeypatch, series, "read_header", "2-0.dcm", lambda: limit_address_space(2**30))
    output = run_job(dicom, cohort.output, expect=3, input=cohort.scans, unit="volume")
    assert failures(output) == {f"2-{n}.dcm": "out_of_memory" for n in range(14)} and len(output.records) == 1


def test_no_file_is_blamed_for_workers_that_are_killed_from_outside(tmp_path, monkeypatch):
    cohort, kills = Series(tmp_path).add(1), [tmp_path / "first", tmp_path / "second"]

    def killed_twice():
        if kill := next((kill for kill in kills if not kill.exists()), None):
            kill.touch()
            die(signal.SIGKILL)()

    strike(monkeypatch, block, "read_stored", "1-2.dcm", killed_twice)
    assert len(run_job(dicom, cohort.output, input=cohort.scans).records) == 4 and all(map(Path.exists, kills))


def test_no_file_is_blamed_on_a_machine_with_no_room_for_ordinary_work(tmp_path, monkeypatch, capsys):
    cohort = Series(tmp_path, workers=2).add(1)
    monkeypatch.setattr(guard, "ORDINARY_BYTES", TOO_MUCH)
    strike(monkeypatch, block, "read_stored", ".dcm", lambda: bytes(TOO_MUCH))
    cohort.run(expect=1)
    assert "too little memory" in capsys.readouterr().err and not cohort.is_finished


def refuse_to_map():
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytes(TOO_MUCH),
        lambda: pa.allocate_buffer(TOO_MUCH),
        lambda: cv2.resize(np.zeros((2, 2), np.uint8), (2**25, 2**25)),
        refuse_to_map,
    ],
)
def test_a_worker_on_a_cluster_knows_each_librarys_failed_allocation(allocate):
    with pytest.raises(SourceError, match="more memory"), guard.working_on("a.svs"), blame_source("unreadable", ""):
        allocate()
