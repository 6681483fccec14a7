"""Cohorts in a bucket that are larger than the caches: the same records as from a disk, and each byte fetched once."""

import functools
import os

import numpy as np
import pytest
from pydicom import uid

from imaging_io import storage
from imaging_io.slides import opening
from pipelines import demo_slides, dicom, wsi
from tests.commands import contents
from tests.dicom_files import write_series
from tests.jobs import run_job
from tests.ndpi_files import write_ndpi
from tests.object_stores import object_store, upload
from tests.slide_files import write_dicom_slide, write_mrxs, write_svs
from transforms.core.batch import Batch
from transforms.slides import overlap, plan
from transforms.slides.read import SlideSource
from transforms.slides.remote import needs_own_download


@pytest.fixture(scope="module")
def server():
    with object_store("s3") as running:
        yield running


@pytest.fixture(autouse=True)
def small_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("MICROTOME_CACHE", str(tmp_path))
    monkeypatch.setenv("MICROTOME_CACHE_GB", "0")
    monkeypatch.setattr(opening, "_read_header", functools.lru_cache(1)(opening._read_header.__wrapped__))
    monkeypatch.setattr(plan, "BATCH_BYTES", 2**20)  # several units a slide


def tissue(seed):
    return demo_slides.draw_tissue(1536, 1280, seed)


def fetched(server, tmp_path, **flags):
    """Runs the job from the disk and from the bucket. Returns the bytes fetched, as a multiple of the input's."""
    folder, url = tmp_path / "in", f"{server.root}/{tmp_path.name}"
    flags |= {"sample_size": 128, "stain": "none"}
    upload(folder, url)
    local = run_job(wsi, tmp_path / "local", input=folder, **flags)
    server.proxy.log.clear()
    remote = run_job(wsi, tmp_path / "remote", input=url, **server.options, **flags)
    # In a bucket, units are cut as bands, so the records come in another order.
    assert sorted(contents(remote.folder), key=str) == sorted(contents(local.folder), key=str)
    assert remote.verdicts == local.verdicts
    assert len(remote.manifest["splits"]["train"]["shards"]) >= 6
    return server.proxy.traffic(f"/{tmp_path.name}/")[1] / sum(map(os.path.getsize, folder.rglob("*.*")))


def test_ct_takes_two_requests_a_file_and_none_for_receipts_that_cannot_exist(server, tmp_path):
    folder, url = tmp_path / "in", f"{server.root}/{tmp_path.name}"
    for number, syntax in enumerate((uid.ExplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian)):
        write_series(folder, number, shape=(160, 160), syntax=syntax)
    write_series(folder, 3, shape=(160, 160), ICCProfile=bytes(2 * storage.BLOCK))  # a header of three blocks
    upload(folder, url)
    local = run_job(dicom, tmp_path / "local", input=folder)
    server.proxy.log.clear()
    assert dicom.main([f"--input={url}", f"--output={url}-out", "--workers=1", *server.flags]) == 0
    assert [server.proxy.traffic(f"/series{number}/")[0] for number in range(4)] == [8, 8, 8, 16]
    assert [method for method, path, _ in server.proxy.log if "/receipts/0" in path] == ["PUT"] * 4 + ["GET"] * 4
    assert contents(f"{url}-out") == contents(local.folder)


def test_slides_that_are_planned_side_by_side_keep_their_own_records_and_faults(server, tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_MOST_SLIDES", 3)
    (tmp_path / "in").mkdir()
    for seed in range(3):
        write_svs(tmp_path / "in" / f"{seed}.svs", tissue(seed))
    (tmp_path / "in" / "1-cut.svs").write_bytes(b"II*\0")
    fetched(server, tmp_path, max_failed=0.5)
    assert (tmp_path / "remote" / "report.html").read_text().count("<h3 title=") == 3


def test_dicom_with_no_offset_table_is_searched_once(server, tmp_path):
    for seed in range(2):
        write_dicom_slide(tmp_path / "in" / str(seed), tissue(seed), table="none", codec="jpegls")
    # The search and the tiles; on so small a slide, headers and stain patches add a third. Another search would add 1.
    assert 1 < fetched(server, tmp_path) < 2.5


def test_an_ndpi_is_read_in_place(server, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for seed in range(2):
        write_ndpi(tmp_path / "in" / f"{seed}.ndpi", {0: tissue(seed)}, mpp=0.5, ribbon=512)
    monkeypatch.delattr(storage, "local_copy")
    assert fetched(server, tmp_path) < 2.5  # on so small a slide, the stain patches touch most ribbons too


def test_a_slide_for_openslide_is_downloaded_once(server, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(3):
        write_mrxs(tmp_path / "in" / f"{seed}.mrxs", tissue(seed))
    (tmp_path / "in" / "cut.ndpi").write_bytes(b"II*\0")
    (tmp_path / "labels.csv").write_text("slide_id,grade\n0,a\n1,a\n2,b\ncut,b\n")
    thinning = {"labels_csv": tmp_path / "labels.csv", "keep_fraction": "grade:a=0.5"}
    assert 1 <= fetched(server, tmp_path, max_failed=0.5, **thinning) <= 1.2


def test_balance_downloads_a_slide_twice_at_most(server, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(3):
        write_mrxs(tmp_path / "in" / f"{seed}.mrxs", tissue(seed))
    (tmp_path / "labels.csv").write_text("slide_id,grade\n0,a\n1,a\n2,b\n")
    assert 1 < fetched(server, tmp_path, labels_csv=tmp_path / "labels.csv", balance="grade") <= 2.2


def test_slides_planned_late_show_progress_and_an_empty_split(server, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    write_mrxs(tmp_path / "in" / "tissue.mrxs", tissue(0))
    write_mrxs(tmp_path / "in" / "glass.mrxs", np.full_like(tissue(0), 245))
    write_svs(tmp_path / "in" / "plain.svs", np.full_like(tissue(0), 245))
    upload(tmp_path / "in", url := f"{server.root}/{tmp_path.name}")
    (tmp_path / "labels.csv").write_text("slide_id,split\ntissue,train\nglass,val\nplain,test\n")
    flags = {"input": url, "labels_csv": tmp_path / "labels.csv", "group_by": "slide", "stain": "none"}
    run_job(wsi, tmp_path / "out", expect=2, **flags, **server.options)
    assert "The split test would have no records" in capsys.readouterr().err
    output = run_job(wsi, tmp_path / "out", exclude="plain.svs", **flags, **server.options)
    printed = capsys.readouterr()
    assert "The split val has no records" in printed.out
    assert "split train has" not in printed.out
    assert f"Writing, {len(output.manifest['splits']['train']['shards'])} batches" in printed.err


@pytest.mark.parametrize(
    ("name", "on_one_machine", "expected"), [("a.avs", False, True), ("a.avs", True, False), ("a.svs", False, False)]
)
def test_on_a_cluster_every_download_waits_for_its_worker(server, tmp_path, name, on_one_machine, expected):
    storage.write_bytes(url := f"{server.root}/{name}", storage.read_bytes(write_svs(tmp_path / name)))
    source = SlideSource(Batch(()), (storage.stat(url),), cache_holds_cohort=True)
    assert needs_own_download(source, on_one_machine) == expected
