"""Neither a patient's id nor a patient's pixels get where they must not."""

import shutil
import stat
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from imaging_io import open_dataset
from imaging_io.dataset.copies import find_copies
from imaging_io.dataset.manifest import Manifest
from pipelines import dicom, repack
from tests.cohorts import Series, Slides
from tests.commands import contents
from tests.dicom_files import noise, write_dicom, write_series
from tests.jobs import Output, run_job
from tests.small_datasets import slide_records, write_dataset
from transforms.cohort.splits import group_key

HALVES = "train=0.5,test=0.5"


def everything_but_the_link(folder):
    (link,) = folder.glob("_patients-*.json")
    assert stat.S_IMODE(link.stat().st_mode) == 0o600
    files = [path for path in folder.rglob("*") if path.is_file() and path != link]
    indexes = (str(pq.read_table(path).to_pylist()) for path in folder.glob("index/*.parquet"))
    return " ".join([*(path.read_text("latin-1") for path in files), *indexes])


@pytest.mark.parametrize("kind", [Slides, Series])
def test_nothing_but_the_link_depends_on_the_patients_ids(tmp_path, kind):
    """With other ids for the same patients, the names of groups and records are the same, so they test no id."""
    cohort, table, names = kind(tmp_path).add(1, 2, 3), tmp_path / "labels.csv", []
    for base in (4700, 8100):
        key = "slide" if kind is Slides else "SeriesInstanceUID"
        scans = [number if kind is Slides else f"1.2.{number}.1" for number in (1, 2, 3)]
        table.write_text(
            f"{key},patient,ward,grade\n"
            + "".join(f"{s},{base + n // 2},{base - n // 2},0\n" for n, s in enumerate(scans))
        )
        cohort.run(f"--labels_csv={table}", f"--splits={HALVES}", "--group_by=ward", "--mode=overwrite")
        copy = run_job(repack, tmp_path / f"copy{base}", input=cohort.output, splits=HALVES, seed=1).folder
        for folder in (cohort.output, copy):
            text = everything_but_the_link(folder)
            keys = [group_key(kind, str(base + n)) for kind in ("patient", "ward") for n in (-1, 0, 1)]
            assert not [key for key in [*keys, group_key("patient", "SECRET-1")] if key in text]
            names.append(sorted((record["id"], record["group"]) for record in contents(folder)))
    assert all(one == names[0] for one in names) and len({group for _, group in names[0]}) == 2


def test_ids_of_series_that_share_a_uid_do_not_depend_on_the_patients_ids(tmp_path):
    ids = []
    for base in (4700, 8100):
        for number in (1, 2):
            write_series(tmp_path / "in", number, 2, SeriesInstanceUID="1.1", PatientID=str(base + number))
        ids.append([record["id"] for record in run_job(dicom, tmp_path / str(base), input=tmp_path / "in").records])
    assert ids[0] == ids[1] and len(set(ids[0])) == 4


def test_only_an_append_and_regrouping_need_the_link(tmp_path, capsys):
    cohort = Series(tmp_path).add(1, 2)
    cohort.run(f"--splits={HALVES}")
    before = contents(cohort.output)
    next(cohort.output.glob("_patients-*.json")).unlink()
    assert contents(cohort.output) == before
    copy = run_job(repack, tmp_path / "copy", input=cohort.output, format="parquet").folder
    assert contents(copy) == before
    for folder in (cohort.output, copy):
        run_job(repack, tmp_path / "resplit", 2, input=folder, splits=HALVES)
    cohort.add(3).run(f"--splits={HALVES}", "--mode=append", expect=2)
    assert capsys.readouterr().err.count("links patients to groups") == 3


def write_copy(folder, number, of, slices=4, **elements):
    """The pixels of `write_series(..., of)`, anonymised anew."""
    ids = {"StudyInstanceUID": f"1.2.{number}", "SeriesInstanceUID": f"1.2.{number}.9", "PatientID": f"SECRET-{number}"}
    for n in range(slices):
        write_dicom(folder / f"copy{number}" / f"copy{number}-{n}.dcm", noise(100 * of + n), z=2 * n, **ids | elements)


def sides_of_pixels(folder):
    sides = defaultdict(set)
    for record in contents(folder):
        sides[record["image"]].add((record["split"], record.get("fold")))
    return list(sides.values())


@pytest.mark.parametrize("flags", [{"splits": HALVES}, {"folds": 2}, {"splits": HALVES, "unit": "volume"}])
def test_a_series_anonymised_twice_lies_on_one_side(tmp_path, flags):
    write_series(tmp_path / "in", 1)
    write_copy(tmp_path / "in", 2, of=1)
    out = run_job(dicom, tmp_path / "out", input=tmp_path / "in", **flags)
    assert sorted(out.verdicts.values()) == [("ok", "")] * 4 + [("skipped", "duplicate")] * 4
    assert {len(sides) for sides in sides_of_pixels(out.folder)} == {1}
    assert len(list(out.folder.glob("*/*.tfrecord"))) == 1


def test_a_slide_in_two_collections_lies_on_one_side_and_the_stored_one_stays(tmp_path):
    cohort, table = Slides(tmp_path).add(1, 2), tmp_path / "labels.csv"
    table.write_text("slide,split\n1,train\n2,test\nagain,test\n")
    cohort.run(f"--labels_csv={table}")
    before = contents(cohort.output)
    shutil.copy(cohort.scans / "1.svs", cohort.scans / "again.svs")
    cohort.run(f"--labels_csv={table}", "--mode=append")
    assert contents(cohort.output) == before
    assert "1.svs, which lies in another split" in Output(cohort.output).sources["again.svs"]["detail"]


def test_the_other_scans_of_a_copied_patient_join_the_original_in_an_append(tmp_path):
    for number in (1, 2):
        write_series(tmp_path / "in", number)
    write_copy(tmp_path / "in", 2, of=1)
    flags = {"input": tmp_path / "in", "splits": HALVES}
    first = run_job(dicom, tmp_path / "out", 0, max_failed=1, **flags)
    assert len(open_dataset(first.folder).counts) == 1 and len(first.records) < 12
    again = run_job(dicom, tmp_path / "out", mode="append", **flags)
    assert len(again.records) == 12 and len({(r["split"], r["group"]) for r in contents(again.folder)}) == 1


def test_blank_slices_are_not_copies(tmp_path):
    field = np.where(np.hypot(*np.indices((128, 128)) - 64) < 60, 24, 0).astype(np.int16)  # air within the padding
    for number in (1, 2):
        ids = {"StudyInstanceUID": f"1.{number}", "SeriesInstanceUID": f"1.{number}.1", "PatientID": str(number)}
        for z, pixels in enumerate([field, 0 * field, noise(number, field.shape)]):
            write_dicom(tmp_path / "in" / f"{number}-{z}.dcm", pixels, z=z, **ids)
    assert open_dataset(run_job(dicom, tmp_path / "out", input=tmp_path / "in", splits=HALVES).folder).counts == {
        "train": 3,
        "test": 3,
    }


def test_checksums_that_agree_by_chance_are_not_copies(tmp_path):
    records = list(slide_records(slides=2, per_slide=1))
    other = records[0]["image"].copy()
    other.ravel()[:5] ^= np.frombuffer(bytes.fromhex("f176ec0501"), np.uint8)  # CRC-32C's own polynomial
    for image, expected in ((other, []), (records[0]["image"], [{"g0", "g1"}])):
        folder = write_dataset(tmp_path / str(len(expected)), [records[0], records[1] | {"image": image}])
        assert len(set(open_dataset(folder).index["crc32c"].to_pylist())) == 1
        assert find_copies(str(folder), Manifest.read(str(folder)), ["split"]) == expected


def test_new_splits_keep_copies_together(tmp_path):
    for number in (1, 2):
        write_series(tmp_path / "in", number)
    write_copy(tmp_path / "in", 3, of=1)
    whole = run_job(dicom, tmp_path / "whole", input=tmp_path / "in").folder
    for seed in range(4):
        out = run_job(repack, tmp_path / f"out{seed}", input=whole, splits=HALVES, seed=seed)
        assert len(out.records) == 12 and {len(sides) for sides in sides_of_pixels(out.folder)} == {1}
