"""Signals and a full disk, against the real commands on the local runner."""

import functools
import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.cohorts import Series, Slides
from tests.commands import contents, finish, started, survivors, wait_for

UNITS = 10


@pytest.fixture(params=[Slides, Series])
def cohort(request, tmp_path):
    made = request.param(tmp_path, workers=2).add(*range(1, UNITS + 1))
    made.own_flags += made.slow
    return made


def test_kills_at_random_moments_lose_no_finished_unit(cohort):
    seed = random.randrange(10**6)
    print("seed", seed)
    moments, finished = random.Random(seed), {}
    began = time.monotonic()
    expected = cohort.undisturbed()
    duration = time.monotonic() - began
    for kill in (os.killpg, os.kill, os.killpg):  # the whole job, or the launcher alone
        with started(cohort.name, *cohort.flags()) as job:
            wait_for(job.children)
            time.sleep(moments.uniform(0, duration / 2 / cohort.workers))
            kill(job.pid, signal.SIGKILL)
            wait_for(lambda: not survivors(job), seconds=5)
        assert finished.items() <= cohort.shards().items()
        finished = cohort.finished_shards()
        if cohort.is_finished:
            break
    else:
        cohort.run()
    assert finished.items() <= cohort.shards().items()
    assert contents(cohort.output) == expected
    assert len(cohort.shards()) == UNITS


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_stops_the_job_within_seconds(cohort, send, number):
    # A job that is started in the background inherits an ignored SIGINT; one in a terminal does not.
    as_in_a_terminal = functools.partial(signal.signal, number, signal.SIG_DFL)
    with started(cohort.name, *cohort.flags(), held=True, preexec_fn=as_in_a_terminal) as job:
        wait_for(cohort.receipts)
        send(job.pid, number)
        printed = finish(job, expect=128 + number, seconds=5)
        assert survivors(job) == []
    assert "Run the same command to resume" in printed and "Traceback" not in printed
    assert not cohort.is_finished


def test_killing_the_process_that_starts_the_workers_ends_the_job(cohort):
    with started(cohort.name, *cohort.flags(), held=True) as job:
        wait_for(cohort.receipts)
        job.children()[0].kill()
        job.wait(10)
        assert survivors(job) == []
        assert "error: A worker was killed" in finish(job, expect=1)
    assert not cohort.is_finished


def test_a_disk_that_fills_up_gives_a_clear_error_and_the_job_resumes(cohort, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    expected = cohort.undisturbed()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120m", "tmpfs", disk], check=True)  # in run.sh's namespace
    cohort.output = disk / "out"
    with started(cohort.name, *cohort.flags(), held=True) as job:
        wait_for(cohort.receipts)
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(120 << 20))
        (tmp_path / "go").touch()
        printed = finish(job, expect=1)
    assert "error: The disk is full" in printed and "Traceback" not in printed
    assert not cohort.is_finished
    (disk / "filler").unlink()
    cohort.run()
    assert contents(cohort.output) == expected
    subprocess.run(["umount", disk], check=True)
