"""The slide job accounts for every input, and leaves the output folder as its mode promises."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.errors import SourceError
from pipelines import wsi
from tests.jobs import run_job
from tests.slide_files import damage_tile, picture, write_svs
from transforms.slides.plan import read_tiles


@pytest.fixture
def slides(tmp_path):
    folder = tmp_path / "slides"
    folder.mkdir()
    for seed, name in enumerate("abc"):
        write_svs(folder / f"{name}.svs", picture(512, 256, seed))
    return folder


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_bad_slides_get_a_reason_and_the_others_finish(slides, tmp_path, capsys):
    write_svs(slides / "Ünï [1] v.2.SVS", picture(256, 256))
    write_svs(slides / "unknown.svs", mpp=None, power=None)
    write_svs(slides / "absurd.svs", mpp=264.58, power=None)
    write_svs(slides / "power only.svs", picture(512, 512), mpp=None, power=40)
    write_svs(slides / "coarse.svs", mpp=1.0)
    write_svs(slides / "glass.svs", np.full((512, 512, 3), 243, np.uint8))
    write_svs(slides / "tiny.svs", picture(200, 200))
    (slides / "cut.svs").write_bytes((slides / "a.svs").read_bytes()[:6])
    (slides / "gone.svs").symlink_to(tmp_path / "nowhere")
    (slides / "notes.docx").write_text("notes")
    out = run_job(wsi, tmp_path / "out", expect=3, input=slides)
    verdicts = out.verdicts
    assert {name: verdicts.pop(name)[0] for name in ("cut.svs", "gone.svs", "notes.docx")} == {
        "cut.svs": "failed",
        "gone.svs": "failed",
        "notes.docx": "skipped",
    }
    assert verdicts == {
        **dict.fromkeys(["a.svs", "b.svs", "c.svs", "Ünï [1] v.2.SVS", "power only.svs"], ("ok", "")),
        "unknown.svs": ("failed", "no_resolution"),
        "absurd.svs": ("failed", "implausible_resolution"),
        "coarse.svs": ("failed", "too_coarse"),
        "glass.svs": ("empty", "no_tissue"),
        "tiny.svs": ("empty", "too_small"),
    }
    assert out.sources["power only.svs"]["mpp_origin"] == "objective power"
    assert "--assume_mpp" in out.sources["unknown.svs"]["detail"]
    assert Counter(r["slide_id"] for r in out.records) == {"a": 2, "b": 2, "c": 2, "Ünï [1] v.2": 1, "power only": 1}
    assert out.manifest["sources"] == {"ok": 5, "empty": 2, "skipped": 1, "failed": 5}
    summary = capsys.readouterr().out
    assert all(name in summary for name in ("unknown.svs", "cut.svs", "glass.svs"))
    run_job(wsi, tmp_path / "tolerant", input=slides, max_failed=0.5)


def test_a_name_that_is_not_utf8_still_gives_records(slides, tmp_path):
    (slides / "a.svs").rename(slides / os.fsdecode(b"caf\xe9.svs"))
    assert len(run_job(wsi, tmp_path / "out", input=slides).records) == 6


def test_the_tables_resolution_beats_the_files_and_the_flags(slides, tmp_path):
    write_svs(slides / "c.svs", picture(512, 256), mpp=None, power=None)
    write_svs(slides / "d.svs", picture(512, 256), mpp=None, power=None)
    (tmp_path / "labels.csv").write_text("slide,mpp,grade\na,0.495,1\nb,,1\nc,0.496,2\nd,,2\n")
    out = run_job(wsi, tmp_path / "out", input=slides, labels_csv=tmp_path / "labels.csv", assume_mpp=0.497)
    assert {r["slide_id"]: r["mpp"] for r in out.records} == {"a": 0.495, "b": 0.5, "c": 0.496, "d": 0.497}


@pytest.mark.parametrize(("tiles", "status", "records"), [([20], "ok", 127), ([20, 100], "failed", 0)])
def test_damaged_samples_are_dropped_up_to_one_per_cent(tmp_path, monkeypatch, tiles, status, records):
    monkeypatch.setattr("transforms.slides.plan.BATCH_BYTES", 32 * 64 * 64 * 3)  # so that some units are sound
    path = write_svs(tmp_path / "a.svs", picture(1024, 512), tile=64)
    flags = {"input": path, "sample_size": 64, "stain": "none", "encoding": "raw"}
    whole = {record["id"]: record["image"] for record in run_job(wsi, tmp_path / "whole", **flags).records}
    for tile in tiles:
        damage_tile(path, tile)
    out = run_job(wsi, tmp_path / "out", expect=0 if records else 3, **flags)
    row = out.sources["a.svs"]
    assert (row["status"], row["records"], row["damaged"]) == (status, str(records), str(len(tiles)))
    assert [(record["image"] == whole[record["id"]]).all() for record in out.records] == [True] * records
    assert bool(list(out.folder.rglob("*.tfrecord"))) == bool(records)


def test_a_slide_that_becomes_unreadable_within_a_unit_leaves_no_records(slides, tmp_path, monkeypatch):
    def cut_short(slide, scale, tiles):
        yield from read_tiles(slide, scale, tiles[:1])
        raise SourceError("unreadable", "The file went away.")

    monkeypatch.setattr("transforms.slides.decode._RUN_BYTES", 1)
    monkeypatch.setattr("transforms.slides.decode.read_tiles", cut_short)
    out = run_job(wsi, tmp_path / "out", expect=3, input=slides / "a.svs")
    assert (out.verdicts, out.records) == ({"a.svs": ("failed", "unreadable")}, [])
    assert not list(out.folder.rglob("*.tfrecord"))
    monkeypatch.undo()
    assert len(run_job(wsi, out.folder, input=slides / "a.svs", mode="append").records) == 2


def test_two_slides_with_one_id_are_refused(slides, tmp_path, capsys):
    shutil.copytree(slides, slides / "rescans", ignore=shutil.ignore_patterns("[bc].svs", "rescans"))
    run_job(wsi, tmp_path / "out", expect=2, input=slides)
    assert "rescans/a.svs both have the slide id 'a'" in capsys.readouterr().err
    out = run_job(wsi, tmp_path / "out", input=slides, exclude="rescans", limit=2)
    assert out.verdicts == {"a.svs": ("ok", ""), "b.svs": ("ok", ""), "c.svs": ("skipped", "limit")}


def test_plan_only_counts_and_writes_nothing(slides, tmp_path, capsys):
    write_svs(slides / "unknown.svs", mpp=None, power=None)
    run_job(wsi, tmp_path / "out", input=slides, plan_only="true", encoding="raw")
    printed = capsys.readouterr().out
    assert "3 ok, 1 failed" in printed and "6 records, about 1.2 MB" in printed and "unknown.svs" in printed
    assert not (tmp_path / "out").exists()


def test_shards_stay_under_their_bound(slides, tmp_path):
    out = run_job(wsi, tmp_path / "out", input=slides, sample_size=64, encoding="raw", layout="chw", shard_mb=0.05)
    sizes = [path.stat().st_size for path in out.folder.rglob("*.tfrecord")]
    assert 0.03e6 < max(sizes) <= 0.05e6
    open_dataset(out.folder).verify()


def test_records_do_not_depend_on_the_number_of_workers(slides, tmp_path):
    one, three = (run_job(wsi, tmp_path / str(n), input=slides, workers=n) for n in (1, 3))
    assert one.manifest["splits"] == three.manifest["splits"]


def test_a_job_too_large_for_the_disk_is_refused_before_it_decodes(slides, tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    out = run_job(wsi, tmp_path / "out", expect=2, input=slides, encoding="raw")
    assert "Free some space" in capsys.readouterr().err
    assert not list(out.folder.rglob("*.tfrecord"))


@pytest.mark.parametrize("mode", ["error", "overwrite", "append", "ignore"])
def test_every_mode_refuses_a_folder_that_is_not_ours(slides, mode):
    before = files_of(slides)
    run_job(wsi, slides, expect=2, input=slides, mode=mode)
    assert files_of(slides) == before


def test_error_and_ignore_leave_a_dataset_alone_and_overwrite_spares_the_users_files(slides, tmp_path):
    out = run_job(wsi, tmp_path / "out", input=slides)
    shutil.copytree(out.folder / "train", out.folder / "backup")
    (out.folder / "train" / "mine.tfrecord").write_text("mine")
    before = files_of(out.folder)
    run_job(wsi, out.folder, expect=2, input=slides)
    run_job(wsi, out.folder, input=slides, mode="ignore", sample_size=128)
    assert files_of(out.folder) == before
    assert len(run_job(wsi, out.folder, input=slides, mode="overwrite", sample_size=128).records) == 24
    assert len(list(out.folder.glob("train/*"))) == 4 and len(list(out.folder.glob("backup/*"))) == 3
    assert len(list(out.folder.glob("index/*.parquet"))) == 1


def test_append_refuses_what_would_change_or_repeat_records(slides, tmp_path, capsys):
    table = tmp_path / "labels.csv"
    table.write_text("slide,grade\na,1\nb,2\nc,1\n")
    flags = {"labels_csv": table, "mode": "append"}
    out = run_job(wsi, tmp_path / "out", input=slides, **flags)
    before = out.manifest
    run_job(wsi, out.folder, expect=2, input=slides, mpp=1, **flags)
    assert "--mpp was 0.5 and is now 1.0" in capsys.readouterr().err
    run_job(wsi, out.folder, expect=2, input=[slides, shutil.copytree(slides, tmp_path / "again")], **flags)
    assert "both have the slide id" in capsys.readouterr().err
    table.write_text("slide,grade\na,3\nb,2\nc,1\n")
    run_job(wsi, out.folder, expect=2, input=slides, **flags)
    assert "its labels differ" in capsys.readouterr().err
    assert out.manifest == before


def test_append_clears_a_failure_that_is_excluded(slides, tmp_path):
    (slides / "broken.svs").write_text("broken")
    out = run_job(wsi, tmp_path / "out", expect=3, input=slides)
    run_job(wsi, out.folder, input=slides, mode="append", exclude="broken.svs")
    assert out.verdicts["broken.svs"] == ("skipped", "withdrawn")
    assert len(open_dataset(out.folder)) == 6


def test_the_cap_and_balance_are_exact_even_when_the_filter_needs_full_resolution(slides, tmp_path):
    write_svs(slides / "c.svs", np.hstack([np.full((256, 384, 3), (236, 205, 225), np.uint8), picture(128, 256)]))
    (tmp_path / "labels.csv").write_text("slide,grade\na,1\nb,1\nc,2\n")
    flags = {"input": slides, "labels_csv": tmp_path / "labels.csv", "sample_size": 64, "min_sharpness": 0.05}
    capped = run_job(wsi, tmp_path / "capped", max_samples_per_slide=5, **flags)
    assert Counter(record["slide_id"] for record in capped.records) == {"a": 5, "b": 5, "c": 5}
    assert int(capped.sources["c.svs"]["dropped_blur"]) >= 20
    grades = Counter(record["grade"] for record in run_job(wsi, tmp_path / "even", balance="grade", **flags).records)
    assert grades[1] == grades[2] >= 8


def test_a_split_left_without_records_is_not_passed_over(slides, tmp_path, capsys):
    write_svs(slides / "c.svs", np.full((512, 512, 3), 243, np.uint8))
    (tmp_path / "labels.csv").write_text("slide,patient,split\na,p,train\nb,q,train\nc,r,test\n")
    run_job(wsi, tmp_path / "out", expect=2, input=slides, labels_csv=tmp_path / "labels.csv")
    assert "split test" in capsys.readouterr().err
