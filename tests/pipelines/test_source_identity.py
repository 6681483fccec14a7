"""A source is its id and its content, wherever it lies and whatever its time."""

import ctypes
import os
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
from pydicom import uid

from imaging_io import open_dataset, storage
from imaging_io.storage import direct
from pipelines import dicom, repack, wsi
from tests.cohorts import Series, Slides
from tests.commands import contents, run_command
from tests.dicom_files import noise, write_dicom, write_series
from tests.jobs import Output, run_job
from tests.object_stores import object_store, upload
from tests.slide_files import picture, write_mrxs, write_svs
from transforms.core import dispatch

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH = 24, 1, 2


@pytest.fixture(params=[Slides, Series])
def cohort(request, tmp_path):
    return request.param(tmp_path).add(1, 2)


def after_planning(monkeypatch, change):
    check = dispatch._check_disk
    monkeypatch.setattr(dispatch, "_check_disk", lambda *plan: (change(), check(*plan)))


def keeping_its_time(path, change):
    before = path.stat()
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def anonymise(path, name):
    image = pydicom.dcmread(path)
    image.PatientName = name
    image.save_as(path)


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1, uid.DeflatedExplicitVRLittleEndian]
)
@pytest.mark.parametrize("name", ["Anonymous^Patient^Of^Site^One", "Secret^Same"], ids=["longer", "as long"])
def test_a_header_rewritten_after_planning_fails_its_file(tmp_path, monkeypatch, syntax, name):
    paths = [write_dicom(tmp_path / "in" / f"{n}.dcm", noise(n), syntax, z=n) for n in range(3)]
    after_planning(monkeypatch, lambda: keeping_its_time(paths[1], lambda: anonymise(paths[1], name)))
    out = run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in")
    assert out.verdicts == {"0.dcm": ("ok", ""), "1.dcm": ("failed", "changed"), "2.dcm": ("ok", "")}
    np.testing.assert_equal([record["image"][..., 0] for record in out.records], [noise(0) - 1024, noise(2) - 1024])


def write_uncompressed(path, seed):
    """Any two have the same size and the same header."""
    tifffile.imwrite(path, picture(seed=seed), tile=(256, 256), resolution=(20000, 20000), resolutionunit="CENTIMETER")


@pytest.mark.parametrize("write", [lambda path, seed: write_svs(path, picture(seed=seed)), write_uncompressed])
def test_a_slide_replaced_after_planning_fails_and_one_that_is_only_touched_does_not(tmp_path, monkeypatch, write):
    (tmp_path / "in").mkdir()
    replaced, touched = tmp_path / "in" / "a.tif", tmp_path / "in" / "b.tif"
    write(replaced, 1), write(touched, 2)
    after_planning(monkeypatch, lambda: (keeping_its_time(replaced, lambda: write(replaced, 3)), touched.touch()))
    out = run_job(wsi, tmp_path / "out", 3, input=tmp_path / "in", tissue_filter="none")
    assert out.verdicts == {"a.tif": ("failed", "changed"), "b.tif": ("ok", "")}
    assert {record["slide_id"] for record in out.records} == {"b"}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_slide_replaced_in_a_bucket_after_planning_fails(tmp_path, monkeypatch, scheme, is_direct):
    def change_the_header():  # every tile is where it was, and decodes
        data = bytearray(storage.read_bytes(f"{store.root}/in/a.svs"))
        data[data.index(b"MPP = 0.") + 8] ^= 1
        storage.write_bytes(f"{store.root}/in/a.svs", bytes(data))
        store.proxy.log.clear()

    (tmp_path / "in").mkdir()
    for seed, name in enumerate("ab"):
        write_svs(tmp_path / "in" / f"{name}.svs", picture(seed=seed))
    after_planning(monkeypatch, change_the_header)
    if not is_direct:
        monkeypatch.setattr(direct, "_request", lambda *_: None)
    with object_store(scheme) as store:
        upload(tmp_path / "in", f"{store.root}/in")
        out = run_job(wsi, tmp_path / "out", 3, input=f"{store.root}/in", tissue_filter="none", **store.options)
        asked = {path[-5:] for method, path, _ in store.proxy.log if method == "HEAD" and path.endswith(".svs")}
    assert out.verdicts == {"a.svs": ("failed", "changed"), "b.svs": ("ok", "")}
    assert {record["slide_id"] for record in out.records} == {"b"}
    if scheme == "s3":  # whose replies name the version, so that only a doubt costs a request
        assert asked == ({"a.svs"} if is_direct else {"a.svs", "b.svs"})


@pytest.mark.parametrize("how", ["moved", "copied", "touched"])
def test_an_append_after_the_scans_moved_adds_only_what_is_new(cohort, tmp_path, how):
    flags = ["--neighbors=1"] if isinstance(cohort, Series) else []
    (cohort.scans / "notes.md").write_text("Scanned in May")
    cohort.run(*flags)
    shards = cohort.shards()
    if how == "touched":
        for path in cohort.scans.rglob("*"):
            os.utime(path, (1, 1))
    elif how == "moved":
        cohort.scans = cohort.scans.rename(tmp_path / "moved")
    else:
        cohort.scans = shutil.copytree(cohort.scans, tmp_path / "copied", copy_function=shutil.copyfile)
    cohort.add(3).run("--mode=append", *flags)
    assert shards.items() < cohort.shards().items() and len(cohort.shards()) == 3
    assert contents(cohort.output) == cohort.undisturbed(*flags)
    files = sorted(str(path) for path in cohort.scans.rglob("*.*"))
    assert sorted(line.split(",")[0] for line in (cohort.output / "sources.csv").read_text().splitlines()[1:]) == files
    assert set(open_dataset(cohort.output).index["source"].to_pylist()) < set(files)
    assert (cohort.output / "report.html").read_text().count("<article") == 3
    assert run_job(repack, tmp_path / "copy", input=cohort.output).verdicts == Output(cohort.output).verdicts


def test_a_slice_joins_its_series_after_the_files_were_renamed_among_themselves(tmp_path):
    first, second, late = write_series(tmp_path / "in", 1, slices=3)
    held_back = late.rename(tmp_path / "late")
    flags = {"input": tmp_path / "in", "unit": "volume"}
    run_job(dicom, tmp_path / "out", **flags)
    first.rename(late), second.rename(first), late.rename(second), held_back.rename(late)
    (record,) = run_job(dicom, tmp_path / "out", mode="append", **flags).records
    np.testing.assert_equal(record["image"][..., 0], [noise(100 + n) - 1024 for n in range(3)])


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "moves", "said"),
    [
        (lambda path: anonymise(path, "Longer^Than^Before"), True, "bytes and now has"),
        (lambda path: anonymise(path, "Secret^Same"), True, "its content differs within bytes 0 to"),
        (lambda path: flip(path, -100_000), False, "its content differs"),
        (lambda path: flip(path, -64_000), True, "its content differs"),
        (lambda path: path.write_bytes(b""), False, "now has 0"),
    ],
)
def test_a_stored_dicom_file_that_changed_is_refused(tmp_path, capsys, change, moves, said):
    path = write_series(tmp_path / "in", 1, slices=2, shape=(256, 256))[0]
    before = run_job(dicom, tmp_path / "out", input=tmp_path / "in").manifest
    change(path)
    scans = (tmp_path / "in").rename(tmp_path / "moved") if moves else tmp_path / "in"
    assert run_job(dicom, tmp_path / "out", 2, input=scans, mode="append").manifest == before
    assert said in (error := capsys.readouterr().err) and path.name in error


@pytest.mark.parametrize(
    ("write", "change", "said"),
    [
        (write_uncompressed, lambda path: write_uncompressed(path, 2), "its content differs"),
        (write_uncompressed, lambda path: write_svs(path, picture()), "bytes and now has"),
        (
            lambda path, _: write_svs(path, picture()),
            lambda path: flip(path, path.read_bytes().index(b"MPP = 0.") + 8),
            "its content differs",
        ),
    ],
)
def test_a_stored_slide_that_changed_is_refused(tmp_path, capsys, write, change, said):
    (tmp_path / "in").mkdir()
    write(tmp_path / "in" / "a.tif", 1)
    flags = {"tissue_filter": "none", "mode": "append"}
    run_job(wsi, tmp_path / "out", input=tmp_path / "in", **flags)
    change((tmp_path / "in").rename(tmp_path / "moved") / "a.tif")
    run_job(wsi, tmp_path / "out", 2, input=tmp_path / "moved", **flags)
    assert f"is in the dataset as {tmp_path}/in/a.tif" in (error := capsys.readouterr().err) and said in error


def test_a_stored_slide_whose_companion_changed_is_refused(tmp_path, capsys):
    cohort = Slides(tmp_path)
    write_mrxs(cohort.scans / "a.mrxs")
    cohort.run()
    cohort.scans = shutil.copytree(cohort.scans, tmp_path / "copied", copy_function=shutil.copyfile)
    cohort.run("--mode=append")
    write_mrxs(tmp_path / "a.mrxs", picture(768, 512, seed=1))
    shutil.copytree(tmp_path / "a", cohort.scans / "a", dirs_exist_ok=True)
    cohort.run("--mode=append", expect=2)
    assert f"in {cohort.scans}/a/" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_slides_go_from_a_disk_to_a_bucket_and_on_by_its_checksums(tmp_path, scheme):
    cohort = Slides(tmp_path).add(1)
    cohort.run()
    shards, scans = cohort.shards(), cohort.scans
    with object_store(scheme) as store:
        for folder in ("first", "second"):
            upload(scans, f"{store.root}/{folder}")
            store.proxy.log.clear()
            cohort.scans = f"{store.root}/{folder}"
            cohort.run("--mode=append", *store.flags)
        assert store.proxy.traffic("1.svs") == (0, 0) and cohort.shards() == shards
        storage.write_bytes(
            f"{store.root}/second/1.svs", Path(write_svs(tmp_path / "other.svs", picture(seed=9))).read_bytes()
        )
        cohort.run("--mode=append", *store.flags, expect=2)


def heed_permissions():
    """Root may read anything, until it gives that up."""
    if os.geteuid() == 0:
        for capability in (CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH):
            ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)


def test_what_cannot_be_listed_gets_a_row(cohort):
    suffix = ".svs" if isinstance(cohort, Slides) else ".dcm"
    for closed in ("lost+found", "theirs", "excluded"):
        (cohort.scans / closed).mkdir(mode=0)
    (cohort.scans / f"itself{suffix}").symlink_to(f"itself{suffix}")
    (cohort.scans / "here").symlink_to(".")
    os.mkfifo(cohort.scans / f"pipe{suffix}")
    run_command(cohort.name, *cohort.flags("--exclude=excluded"), expect=3, preexec_fn=heed_permissions)
    verdicts = {name.removesuffix(suffix): verdict for name, verdict in Output(cohort.output).verdicts.items()}
    assert verdicts.pop("itself")[0] == "failed"
    assert {name: verdict for name, verdict in verdicts.items() if verdict[0] != "ok"} == {
        "lost+found": ("skipped", "no_permission"),
        "theirs": ("failed", "no_permission"),
        "here": ("skipped", "not_a_file"),
        "pipe": ("skipped", "not_a_file"),
    }
    assert len({record["group"] for record in contents(cohort.output)}) == 2
