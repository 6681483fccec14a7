"""Two jobs on one output, and what a job may touch there."""

import json
import shutil
import time
from contextlib import ExitStack

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imaging_io import open_dataset, storage
from imaging_io.errors import UsageError
from pipelines import dicom, repack
from pipelines.cli.beam_options import beam_options
from pipelines.local_runner import LocalRunner
from tests.cohorts import Series, Slides
from tests.commands import contents, finish, run_command, started, wait_for
from tests.dicom_files import write_series
from tests.jobs import run_job
from tests.object_stores import object_store
from transforms import DicomSettings


@pytest.fixture(params=["disk", "s3", "gs"])
def place(request, tmp_path):
    """An output's path, and the flags that reach it."""
    for number in (1, 2, 3):
        write_series(tmp_path, number, slices=2)
    with ExitStack() as stack:
        store = None if request.param == "disk" else stack.enter_context(object_store(request.param))
        yield f"{store.root if store else tmp_path}/out", store.flags if store else []


def launched(scans, output, flags):
    """A job that has looked at its output, and has yet to run."""
    pipeline = beam.Pipeline(LocalRunner(1), beam_options(flags))
    dicom.build(pipeline, DicomSettings(input=scans, output=output, mode="append", recipe_version="built-in"))
    return pipeline


def assert_holds_just(output, *numbers):
    assert [record["series_uid"] for record in contents(output)[::2]] == [f"1.2.{number}.1" for number in numbers]
    manifest = open_dataset(output).manifest
    present = {file.path.removeprefix(f"{output}/") for file in storage.walk(output)}
    assert {name for name in present if name.startswith(("train/", "index/"))} == manifest.files()
    accounts = storage.read_bytes(f"{output}/sources.csv").decode()
    assert [number for number in (1, 2, 3) if f"series{number}/" in accounts] == list(numbers)


def test_of_two_jobs_that_start_on_an_empty_output_the_later_is_refused(tmp_path, place):
    first, second = (launched(tmp_path / f"series{number}", *place) for number in (1, 2))
    first.run()
    with pytest.raises(UsageError, match="Another job finished"):
        second.run()
    assert_holds_just(place[0], 1)


def test_an_append_that_is_overtaken_at_its_very_commit_leaves_the_other_whole(tmp_path, place, monkeypatch):
    output, flags = place
    launched(tmp_path / "series1", *place).run()
    swap = storage.swap

    def swap_after_a_rival(*arguments):
        run_command(
            "dicom", f"--input={tmp_path}/series2", f"--output={output}", "--mode=append", "--workers=1", *flags
        )
        storage.write_bytes(f"{output}/sources.csv", b"series3/")  # as if this job's own had landed last
        return swap(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="Another job finished"):
        patch.setattr(storage, "swap", swap_after_a_rival)  # workers are forked, so they have it too
        launched(tmp_path / "series3", *place).run()
    assert_holds_just(output, 1, 2)
    launched(tmp_path / "series3", *place).run()
    assert_holds_just(output, 1, 2, 3)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("before", [None, b"old"])
def test_the_store_itself_turns_away_a_write_that_came_second(scheme, before):
    with object_store(scheme) as store:
        path, rivals = f"{store.root}/dataset.json", [b"rival"]
        if before:
            storage.write_bytes(path, before)
            time.sleep(scheme == "gs")  # the emulator's generations count seconds

        def let_a_rival_in(method, _):
            if method in ("PUT", "POST") and rivals:
                storage.write_bytes(path, rivals.pop())

        store.proxy.next_fault = let_a_rival_in
        assert not storage.swap(path, before, b"mine", "")
        assert storage.read_bytes(path) == b"rival"
        assert storage.swap(path, b"rival", b"mine", "")


def test_on_a_disk_a_second_job_is_refused_before_any_work(tmp_path, capsys):
    cohort = Series(tmp_path).add(1, 2)
    with started(cohort.name, *cohort.flags(), held=True) as first:
        wait_for(cohort.receipts)
        cohort.run("--window=bone", expect=2)
        assert "Another job is writing" in capsys.readouterr().err and len(cohort.shards()) == 1
        (tmp_path / "go").touch()
        finish(first)
    assert contents(cohort.output) == cohort.undisturbed()


def test_the_sweep_does_not_follow_links(tmp_path):
    cohort = Series(tmp_path).add(1)
    cohort.run()
    other = shutil.copytree(cohort.output, tmp_path / "other")
    before = contents(other)
    (cohort.output / "_work" / "x").symlink_to(other)
    (cohort.output / "old").symlink_to(other)
    cohort.run("--mode=overwrite")
    assert contents(other) == before == contents(cohort.output)


@pytest.mark.parametrize("linked", ["train", "index", "_work"])
def test_nothing_is_written_through_a_link(tmp_path, capsys, linked):
    cohort = Series(tmp_path).add(1)
    cohort.run()
    first = shutil.copytree(cohort.output, tmp_path / "v1")
    shutil.rmtree(cohort.output / linked)
    (cohort.output / linked).symlink_to(first / linked)
    before = sorted(storage.walk(str(first)))
    cohort.add(2).run("--mode=overwrite", expect=2)
    assert f"{linked} leads out of" in capsys.readouterr().err
    assert sorted(storage.walk(str(first))) == before


@pytest.mark.parametrize("outside", ["../v1/{}", "{root}/v1/{}"])
@pytest.mark.parametrize("where", ["manifest", "index"])
def test_a_dataset_cannot_point_outside_its_folder(tmp_path, where, outside):
    cohort = Series(tmp_path).add(1)
    cohort.run()
    shutil.copytree(cohort.output, tmp_path / "v1")
    stored = json.loads((cohort.output / "dataset.json").read_text())
    shard = stored["splits"]["train"]["shards"][0]
    shard["path"] = outside.format(shard["path"], root=tmp_path)
    index = pq.read_table(path := cohort.output / stored["index"][0])
    pq.write_table(index.drop_columns("shard").append_column("shard", pa.array([shard["path"]] * len(index))), path)
    if where == "manifest":
        (cohort.output / "dataset.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match=r"outside the dataset's folder|does not match"):
        open_dataset(cohort.output)[0]
    run_job(repack, tmp_path / "copy", 2, input=cohort.output)


@pytest.mark.parametrize("kind", [Slides, Series])
def test_an_overwrite_that_would_lose_stored_sources_leaves_the_dataset_and_keeps_its_work(tmp_path, capsys, kind):
    cohort = kind(tmp_path).add(1, 2)
    cohort.run()
    before, old_shards = contents(cohort.output), cohort.shards()
    accounts = (cohort.output / "sources.csv").read_text()
    scans = {path: path.read_bytes() for path in sorted(cohort.scans.rglob("*.*"))}
    for broken in (scans, [path for path in scans if path.name.startswith("2")]):
        for path in broken:
            path.unlink()
            path.symlink_to(tmp_path / "unmounted" / path.name)
        cohort.run("--mode=overwrite", expect=2)
        assert "was left as it is" in capsys.readouterr().err
        assert (contents(cohort.output), (cohort.output / "sources.csv").read_text()) == (before, accounts)
        for path in broken:
            path.unlink()
            path.write_bytes(scans[path])
    (done,) = cohort.shards().items() - old_shards.items()
    cohort.run("--mode=overwrite")
    assert done in cohort.shards().items() and contents(cohort.output) == before


def test_an_overwrite_goes_ahead_where_only_a_new_source_fails(tmp_path):
    cohort = Slides(tmp_path).add(1)
    cohort.run()
    (cohort.scans / "new.svs").write_text("broken")
    cohort.run("--mode=overwrite", "--grayscale", expect=3)
    assert contents(cohort.output)[0]["channels"] == 1
