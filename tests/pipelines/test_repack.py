import csv
import os
from collections import Counter, defaultdict

import numpy as np
import pytest

from imaging_io import open_dataset
from imaging_io.dataset.arrays import encoded_arrays
from imaging_io.dataset.ledger import read_ledger, write_ledger
from imaging_io.dataset.manifest import Feature
from pipelines import repack
from tests.small_datasets import SLIDE_FEATURES, slide_records, write_dataset
from transforms.cohort.splits import group_key

SLIDES, PER_SLIDE = 12, 10


def records(patients=True):
    """Slides 2n and 2n+1 are one patient's, and the last two are the test split."""
    for number, record in enumerate(slide_records(SLIDES, PER_SLIDE)):
        slide = number // PER_SLIDE
        group = group_key("patient", f"p{slide // 2}") if patients else group_key("slide", record["slide_id"])
        yield record | {"group": group, "split": "test" if slide >= 10 else "train"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Makes these few records span several chunks, buckets and index files, as millions would."""
    monkeypatch.setattr("transforms.repack.plan.CHUNK_ROWS", 32)
    monkeypatch.setattr("transforms.repack.spill.BUCKET_ROWS", 25)


@pytest.fixture
def source(tmp_path):
    return write_dataset(tmp_path / "in, [1]", records(), encoding="jpeg")


def run(source, *flags, name="out", status=0):
    output = source.parent / name
    assert repack.main([f"--input={source}", f"--output={output}", "--workers=1", *flags]) == status
    return None if status == 2 else open_dataset(output, accept_failed=status == 3)


def column(dataset, name):
    return dataset.index[name].to_pylist()


def by_id(dataset, *names):
    return {record["id"]: [record[name] for name in names] for record in dataset}


def encoded(dataset):
    stored = encoded_arrays(dataset.folder, dataset.index, {"image": dataset.features["image"]})
    images = (bytes(image.data) for (image,) in stored)
    return dict(zip(column(dataset, "id"), images, strict=True))


def accounts(dataset):
    with open(f"{dataset.folder}/sources.csv", newline="") as file:
        return {row["source"]: (row["status"], row["reason"], int(row["records"])) for row in csv.DictReader(file)}


def spread(dataset, name):
    """For each patient, the values that its records have."""
    found = defaultdict(set)
    for slide, value in zip(column(dataset, "slide_id"), column(dataset, name), strict=True):
        found[int(slide[2:]) // 2].add(value)
    return list(found.values())


def table(source, header, row, slides=range(SLIDES)):
    path = source.parent / "labels.csv"
    path.write_text("\n".join([header, *(row(slide) for slide in slides)]))
    return f"--labels_csv={path}"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_copies_records_as_they_are_into_even_shards(source, format):
    before, original = snapshot(source), open_dataset(source)
    copy = run(source, f"--format={format}", "--shard_mb=0.04")
    copy.verify()
    assert (copy.manifest.kind, copy.manifest.format, copy.features) == ("slides", format, original.features)
    assert encoded(copy) == encoded(original)
    for name in {*SLIDE_FEATURES, "split", "source"} - {"group"}:
        assert sorted(zip(column(copy, "id"), column(copy, name), strict=True)) == sorted(
            zip(column(original, "id"), column(original, name), strict=True)
        )
    shards = copy.manifest.splits["train"]
    assert len(shards) > 2 and max(shard.bytes for shard in shards) <= 40_000
    assert max(shard.records for shard in shards) - min(shard.records for shard in shards) <= 2
    assert set(accounts(copy).values()) == {("ok", "", PER_SLIDE)}
    assert snapshot(source) == before


def test_a_record_larger_than_a_shard_goes_alone(source):
    copy = run(source, "--shard_mb=0.0001", "--fraction=0.1")
    assert [shard.records for shard in copy.manifest.splits["train"]] == [1] * 10


def test_shuffle_is_global_seeded_and_numbered_without_gaps(source):
    flags = ["--shuffle", "--row_numbers", "--shard_mb=0.02"]
    shuffled = run(source, *flags)
    assert column(shuffled, "row") == list(range(1, 121))
    assert encoded(shuffled) == encoded(open_dataset(source)) and shuffled.counts == {"train": 100, "test": 20}
    slides = [int(name[2:]) for name in column(shuffled.split("train"), "slide_id")]
    assert len(set(slides[:15])) >= 6 and abs(np.corrcoef(slides, range(100))[0, 1]) < 0.3
    assert run(source, *flags, "--workers=2", name="again").manifest.splits == shuffled.manifest.splits
    assert column(run(source, *flags, "--seed=1", name="other"), "id") != column(shuffled, "id")
    half = run(source.parent / "out", "--fraction=0.5", name="half")
    assert column(half, "row") == list(range(1, 61))
    assert column(half, "id") == [name for name in column(shuffled, "id") if name in column(half, "id")]


def test_fraction_keeps_the_same_share_of_each_class_and_accounts_for_the_rest(source):
    subset = run(source, "--fraction=0.1", "--stratify=Grade")
    found = Counter(zip(column(subset, "split"), column(subset, "grade"), strict=True))
    assert found == {("train", "low"): 5, ("train", "high"): 4, ("train", None): 1, ("test", "low"): 2}
    kept = Counter(column(subset, "source"))
    assert len(kept) < SLIDES
    assert accounts(subset) == {
        path: ("ok", "", kept[path]) if path in kept else ("skipped", "thinned", 0)
        for path in column(open_dataset(source), "source")
    }


def test_balance_and_keep_fraction_thin_only_train(source):
    balanced = run(source, "--balance=grade")
    assert Counter(column(balanced.split("train"), "grade")) == {"low": 40, "high": 40, None: 10}
    thinned = run(source, "--keep_fraction=grade:low=0", name="thinned")
    assert thinned.counts == {"train": 50, "test": 20}


def test_changes_encoding_and_layout_without_changing_pixels(source):
    pixels = by_id(open_dataset(source), "image")
    vectors = run(source, "--format=parquet", "--encoding=vector", "--layout=chw")
    np.testing.assert_equal(by_id(vectors, "image"), {k: [image.transpose(2, 0, 1)] for k, [image] in pixels.items()})
    pictures = run(source.parent / "out", "--encoding=png", "--shard_mb=0.03", name="png")
    np.testing.assert_equal(by_id(pictures, "image"), pixels)
    assert run(source.parent / "out", "--format=tfrecord", name="raw").features["image"].encoding == "raw"


def test_new_splits_and_folds_keep_patients_whole(source):
    split = run(source, "--splits=train=0.5,validation=0.5", "--folds=3", "--stratify=grade")
    assert split.counts == {"train": 60, "validation": 60}
    assert {len(values) for name in ("split", "fold") for values in spread(split, name)} == {1}
    relabelled = run(source.parent / "out", table(source, "slide,age", lambda n: f"s.{n},{n}"), name="relabelled")
    assert [column(relabelled, name) for name in ("id", "split", "fold")] == [
        column(split, name) for name in ("id", "split", "fold")
    ]


def test_new_splits_need_known_patients(tmp_path, capsys):
    source, splits = write_dataset(tmp_path / "in", records(patients=False)), "--splits=train=0.5,test=0.5"
    run(source, splits, status=2)
    assert "is not known" in capsys.readouterr().err
    assert run(source, splits, "--group_by=slide").counts == {"train": 60, "test": 60}
    run(tmp_path / "out", splits, name="twice", status=2)
    patients = table(source, "slide,patient,age", lambda n: f"s.{n},p{n // 2},{n}")
    assert {len(values) for values in spread(run(source, splits, patients, name="known"), "split")} == {1}
    assert run(tmp_path / "known", splits, "--seed=1", name="remembered").counts == {"train": 60, "test": 60}


def test_group_by_a_stored_feature_keeps_its_values_together(tmp_path):
    sited = [record | {"count": int(record["slide_id"][2:]) // 4} for record in records()]
    split = run(write_dataset(tmp_path / "in", sited), "--splits=train=0.5,test=0.5", "--group_by=count")
    assert len(set(zip(column(split, "count"), column(split, "split"), strict=True))) == 3


def test_new_splits_do_not_forget_what_tied_patients_together(source, capsys):
    table = source.parent / "families.csv"
    table.write_text("slide,family,grade\n" + "".join(f"s.{n},f{n // 4},low\n" for n in range(SLIDES)))
    splits, by_family = "--splits=train=0.67,test=0.33", (f"--labels_csv={table}", "--group_by=family")
    run(source, splits, *by_family, name="tied")
    assert "into 3 groups" in capsys.readouterr().out
    tied = source.parent / "tied"
    for seed in range(3):
        again = run(tied, splits, "--folds=2", f"--seed={seed}", name=f"again{seed}")
        assert len({(int(r["slide_id"][2:]) // 4, r["split"], r["fold"]) for r in again.index.to_pylist()}) == 3
    run(tied, splits, "--group_by=patient", name="loose")
    assert "into 6 groups" in capsys.readouterr().out


def test_a_group_by_that_the_splits_do_not_respect_is_refused(source, capsys):
    run(source, "--group_by=grade", status=2)
    assert "Pass --splits" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--splits=train=0.8,test=0.2", "--folds=2"])
def test_unlabelled_records_stay_out_of_new_splits_and_folds(tmp_path, flag):
    some = (r | {"split": "unlabelled"} if r["slide_id"] in ("s.0", "s.1") else r for r in records())
    result = run(write_dataset(tmp_path / "in", some), flag)
    assert result.counts == {"train": 80, "test": 20, "unlabelled": 20}
    assert set(column(result.split("unlabelled"), "slide_id")) == {"s.0", "s.1"}


def test_a_new_table_replaces_the_labels_and_keeps_the_splits(source):
    relabelled = run(source, table(source, "slide,stage", lambda n: f"s.{n},T{n % 2}"))
    assert [name for name, feature in relabelled.features.items() if feature.label] == ["stage"]
    assert relabelled.features["stage"].classes == ("T0", "T1") and relabelled.counts == {"train": 100, "test": 20}
    assert set(zip(column(relabelled, "slide_id"), column(relabelled, "stage"), strict=True)) == {
        (f"s.{n}", f"T{n % 2}") for n in range(SLIDES)
    }


def test_a_table_keyed_by_patient_finds_its_groups(source):
    relabelled = run(source, table(source, "patient_id,stage", lambda n: f"p{n},T{n}", range(6)))
    assert sorted(map(sorted, spread(relabelled, "stage"))) == [[f"T{n}"] for n in range(6)]


def test_a_tables_split_column_is_followed_unless_it_parts_a_patient(source, capsys):
    followed = run(source, table(source, "slide,age,split", lambda n: f"s.{n},{n},{'test' if n < 4 else 'train'}"))
    assert set(column(followed.split("test"), "slide_id")) == {"s.0", "s.1", "s.2", "s.3"}
    parted = table(source, "slide,age,split", lambda n: f"s.{n},{n},{'test' if n < 3 else 'train'}")
    run(source, parted, name="parted", status=2)
    assert "one patient" in capsys.readouterr().err


def test_a_table_that_reveals_a_leak_is_refused(source, capsys):
    run(source, table(source, "slide,patient,age", lambda n: f"s.{n},q{n % 10},{n}"), status=2)
    assert "different splits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("choice", "status", "account", "counts"),
    [
        ("fail", 3, ("failed", "unlabelled", 0), {"train": 70, "test": 20}),
        ("skip", 0, ("skipped", "unlabelled", 0), {"train": 70, "test": 20}),
    ],
)
def test_slides_with_no_row(source, choice, status, account, counts):
    labels = table(source, "slide,age", lambda n: f"s.{n},{n}", range(3, SLIDES))
    result = run(source, labels, f"--unlabelled={choice}", status=status)
    assert (accounts(result)["/scans/s.0.svs"], result.counts) == (account, counts)


def test_unlabelled_slides_that_get_labels_join_their_patient(source):
    some = table(source, "slide,age", lambda n: f"s.{n},{n}", range(2, SLIDES))
    assert run(source, some, "--unlabelled=keep").counts == {"train": 80, "test": 20, "unlabelled": 20}
    every = table(source, "slide,age", lambda n: f"s.{n},{n}")
    assert run(source.parent / "out", every, name="all").counts == {"train": 100, "test": 20}


def test_dicom_slices_take_labels_by_instance(tmp_path):
    features = {name: SLIDE_FEATURES[name] for name in ("id", "height", "width", "channels", "group")}
    features |= dict.fromkeys(("study_uid", "series_uid", "sop_uid"), Feature("bytes"))
    slices = [
        record | {"study_uid": f"1.{n // 20}", "series_uid": f"2.{n // 10}", "sop_uid": f"3.{n}", "source": f"/{n}.dcm"}
        for n, record in enumerate(records())
    ]
    source = write_dataset(tmp_path / "in", slices, features, kind="dicom")
    labels = table(source, "StudyInstanceUID,SOPInstanceUID,pe", lambda n: f"1.{n // 20},3.{n},{n % 3}", range(120))
    result = run(source, labels, "--splits=train=0.5,test=0.5")
    assert result.manifest.kind == "dicom"
    assert dict(by_id(result, "sop_uid", "pe").values()) == {f"3.{n}": n % 3 for n in range(120)}
    assert len(set(zip(column(result, "study_uid"), column(result, "split"), strict=True))) == 6


def test_a_dropped_volume_takes_all_of_its_files_along(tmp_path):
    source = write_dataset(tmp_path / "in", list(slide_records(4, 1))[:3], kind="dicom")
    ledger = str(source / "index/sources.jsonl")
    firsts = [row | {"volume": row["source"]} for row in read_ledger(ledger)]
    write_ledger(ledger, [row | {"source": f"{row['source']}+", "records": 0} for row in firsts] + firsts)
    found = accounts(run(source, "--fraction=0.3"))
    pairs = sorted((found[row["source"]], found[f"{row['source']}+"]) for row in firsts)
    assert pairs == [(("ok", "", 1), ("ok", "", 0))] + [(("skipped", "thinned", 0),) * 2] * 2


def test_failures_of_the_input_must_be_accepted_and_stay_on_record(tmp_path):
    source = write_dataset(tmp_path / "in", records(), too_many_failed=True, sources={"ok": 12, "failed": 1})
    ledger = str(source / "index/sources.jsonl")
    failure = {"source": "/bad.svs", "status": "failed", "records": 0, "reason": "cut", "detail": "Copy it again."}
    write_ledger(ledger, [*read_ledger(ledger), failure])
    run(source, status=2)
    assert accounts(run(source, "--accept_failed"))["/bad.svs"] == ("failed", "cut", 0)


def test_damaged_pixels_stop_the_job_and_it_resumes_once_they_are_mended(source, capsys):
    shard, whole = source / "test/11.tfrecord", (source / "test/11.tfrecord").read_bytes()
    shard.write_bytes(whole[:-20] + b"\xaa" * 20)
    run(source, status=2)
    assert "11.tfrecord is damaged" in capsys.readouterr().err
    [written] = (source.parent / "out/train").iterdir()
    stamp = written.stat().st_mtime_ns
    shard.write_bytes(whole)
    assert encoded(run(source)) == encoded(open_dataset(source)) and written.stat().st_mtime_ns == stamp


@pytest.mark.parametrize("output", ["in, [1]", "in, [1]/small", "link", "."])
def test_the_output_must_lie_apart_from_the_input(source, capsys, output):
    os.symlink(source, source.parent / "link")
    before = snapshot(source)
    run(source, "--mode=overwrite", name=output, status=2)
    assert "apart from --input" in capsys.readouterr().err and snapshot(source) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fraction=0.5 --stratify=grad", "Did you mean grade?"),
        ("--splits=a=0.5,b=0.5 --stratify=grad", "Did you mean grade?"),
        ("--balance=score", "needs classes"),
        ("--stratify=grade", "does nothing alone"),
        ("--keep_fraction=grade:middle=0.5", "names the class middle"),
        ("--encoding=vector", "needs --format=parquet"),
        ("--layout=chw", "needs --encoding=raw"),
        ("--mode=append", "--mode must be one of"),
        ("--fraction=0", "above 0"),
    ],
)
def test_bad_flags_are_refused(source, capsys, flags, cause):
    run(source, *flags.split(), status=2)
    assert cause in capsys.readouterr().err
