"""Faults that a long job meets. Signals, kills at random moments and a really full disk are in tests/cluster."""

import itertools
import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager

import cv2
import numpy as np
import pytest

from imaging_io import guard, storage
from imaging_io.storage import sending
from pipelines.runners.worker_pool import WorkerPool
from tests.cohorts import Series, Slides
from tests.commands import contents, started, wait_for
from tests.object_stores import object_store, upload
from tests.slide_files import picture, write_mrxs
from transforms.output import description, write


@pytest.fixture(params=[Slides, Series])
def cohort(request, tmp_path):
    return request.param(tmp_path, workers=2).add(1, 2, 3)


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def worker_dies_in(module, function):
    with pytest.MonkeyPatch.context() as patch:  # workers are forked, so they have the patch too
        patch.setattr(module, function, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        patch.setattr(guard, "ORDINARY_BYTES", 2**20)  # each new worker fills that much, to see that it has room
        yield


def assert_only_listed_shards(cohort):
    splits = json.loads((cohort.output / "dataset.json").read_text())["splits"]
    present = {str(path.relative_to(cohort.output)) for split in splits for path in (cohort.output / split).iterdir()}
    assert present == {shard["path"] for split in splits.values() for shard in split["shards"]}


def test_a_killed_command_redoes_only_its_unfinished_units(tmp_path):
    cohort = Slides(tmp_path, workers=2).add(1, 2, 3)
    with started(cohort.name, *cohort.flags("--workers=1"), held=True) as job:
        wait_for(cohort.receipts)
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    finished = cohort.finished_shards()
    assert len(finished) == 1 and not cohort.is_finished
    cohort.run()
    assert finished.items() < cohort.shards().items()
    assert contents(cohort.output) == cohort.undisturbed()
    assert_only_listed_shards(cohort)


def test_bundles_that_run_twice_leave_no_duplicates(cohort, monkeypatch):
    expected, run_once = cohort.undisturbed(), WorkerPool.run
    monkeypatch.setattr(WorkerPool, "run", lambda *bundle: (run_once(*bundle), run_once(*bundle))[1])
    cohort.run()
    assert contents(cohort.output) == expected
    assert_only_listed_shards(cohort)


def test_a_dead_worker_ends_the_job_which_then_resumes(cohort, capsys):
    with worker_dies_in(description, "render_report"):
        cohort.run(expect=1)
    assert "error: A worker was killed" in capsys.readouterr().err
    assert not cohort.is_finished
    written = cohort.shards()
    cohort.run()
    assert cohort.shards() == written
    assert contents(cohort.output) == cohort.undisturbed()


@pytest.mark.parametrize("change", ["settings", "file"])
def test_a_change_never_mixes_with_old_shards(cohort, change):
    with worker_dies_in(description, "render_report"):
        cohort.run(expect=1)
    old, flags = cohort.shards(), [cohort.other_settings] if change == "settings" else []
    if change == "file":
        cohort.write(2, variant=1)
    cohort.run(*flags)
    assert len(old.items() & cohort.shards().items()) == (2 if change == "file" else 0)
    assert contents(cohort.output) == cohort.undisturbed(*flags)
    assert_only_listed_shards(cohort)


def test_a_changed_companion_file_never_mixes_with_old_shards(tmp_path):
    cohort = Slides(tmp_path)
    write_mrxs(cohort.scans / "a.mrxs")
    with worker_dies_in(description, "render_report"):
        cohort.run("--stain=none", expect=1)  # a new stain fit would give the change away
    write_mrxs(tmp_path / "a.mrxs", picture(768, 512, seed=1))
    shutil.copytree(tmp_path / "a", cohort.scans / "a", dirs_exist_ok=True)
    cohort.run("--stain=none")
    assert contents(cohort.output) == cohort.undisturbed("--stain=none")


def test_a_disk_that_takes_no_more_gives_an_error_and_no_dataset(cohort, capsys):
    with files_limited_to(20_000):
        cohort.run("--workers=1", expect=1)  # another worker would be stopped in the middle of its own file
    error = capsys.readouterr().err.rpartition("error: ")[2]
    assert "File too large" in error and "resumes" in error
    assert not cohort.is_finished
    assert not list(cohort.output.rglob("*.partial"))


def test_append_adds_only_new_sources_and_keeps_old_splits(cohort):
    splits = "--splits=train=0.5,test=0.5"
    cohort.run(splits)
    old_records, old_shards = contents(cohort.output), cohort.shards()
    cohort.add(0, 4, 5).run(splits, "--mode=append")
    records = contents(cohort.output)
    assert [record for record in records if record in old_records] == old_records
    assert len({record["id"] for record in records}) == len(records) == 2 * len(old_records)
    assert old_shards.items() < cohort.shards().items()
    assert len(cohort.shards()) == 6


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_failed_change_leaves_the_earlier_dataset(cohort, mode):
    cohort.run()
    earlier = contents(cohort.output)
    accounts = (cohort.output / "sources.csv").read_text()
    cohort.add(4)
    for fault in (
        files_limited_to(20_000),
        worker_dies_in(write, "write_unit"),
        worker_dies_in(description, "render_report"),
    ):
        with fault:
            cohort.run(f"--mode={mode}", expect=1)
        assert contents(cohort.output) == earlier
        assert (cohort.output / "sources.csv").read_text() == accounts
    cohort.run(f"--mode={mode}")
    assert contents(cohort.output) == cohort.undisturbed()
    assert_only_listed_shards(cohort)


def test_append_after_mending_does_only_the_failed_source(cohort):
    broken = cohort.write(2)
    whole = broken.read_bytes()
    broken.write_bytes(whole[: len(whole) // 20])
    cohort.run(expect=3)
    old = cohort.shards()
    broken.write_bytes(whole)
    cohort.run("--mode=append")
    assert len(old.items() & cohort.shards().items()) == 2 and len(cohort.shards()) == 3
    assert sorted(contents(cohort.output), key=str) == sorted(cohort.undisturbed(), key=str)


def test_workers_start_after_the_caller_has_used_opencvs_threads(tmp_path):
    cv2.setNumThreads(2)
    cv2.resize(np.zeros((2000, 2000), np.uint8), (1500, 1500))
    Slides(tmp_path).add(1).run()


@pytest.fixture(params=[(Slides, "gs"), (Series, "s3")], ids=["slides-gs", "dicom-s3"])
def stored(request, tmp_path, monkeypatch):
    """A cohort whose scans and dataset lie in an object store, and that store."""
    kind, scheme = request.param
    cohort = kind(tmp_path).add(1)
    expected = cohort.undisturbed()
    monkeypatch.setattr(sending, "RETRY_SECONDS", (0,) * 5)
    with object_store(scheme) as store:
        upload(cohort.scans, f"{store.root}/scans")
        cohort.scans, cohort.output = f"{store.root}/scans", f"{store.root}/out"
        cohort.own_flags = (*cohort.own_flags, *store.flags)
        yield cohort, store, expected


def test_a_flaky_network_changes_nothing(stored):
    cohort, store, expected = stored
    faults = itertools.cycle([None, 503, None, None, "drop", None, None, "cut", None])
    store.proxy.next_fault = lambda *_: next(faults)
    cohort.run()
    assert contents(cohort.output) == expected
    assert not any(b"a-test-secret" in storage.read_bytes(file.path) for file in storage.walk(cohort.output))


def test_an_outage_at_any_read_of_a_scan_fails_the_job_and_not_the_scan(stored, capsys):
    cohort, store, expected = stored
    for allowed in itertools.count():
        reads, refused = itertools.count(), []

        def outage(method, path, allowed=allowed, reads=reads, refused=refused):
            if method == "GET" and (".svs" in path or ".dcm" in path) and next(reads) >= allowed:
                refused.append(path)
                return 503
            return None

        store.proxy.next_fault = outage
        status = cohort.job.main(cohort.flags())
        if not refused:
            break
        assert status == 1
        assert f"error: Cannot read {cohort.scans}" in capsys.readouterr().err
        assert storage.stat(f"{cohort.output}/dataset.json") is None
    assert allowed > 2 and status == 0
    assert contents(cohort.output) == expected
