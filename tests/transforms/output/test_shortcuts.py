"""The flag on labels that a site or scanner nearly predicts, and the report's folds."""

import re
from collections import Counter

import numpy as np
import pytest

from imaging_io.dataset.ledger import read_ledger
from imaging_io.dataset.manifest import Manifest
from pipelines import repack
from tests.jobs import run_job
from tests.small_datasets import slide_records, write_dataset
from transforms.output.sheets import Sheet
from transforms.output.shortcuts import MIN_ACCURACY, best_guess, with_shortcuts

PATIENTS = 24


def guess(classes, sites):
    return best_guess(*({str(patient): {one} for patient, one in enumerate(column)} for column in (classes, sites)))


def test_the_accuracy_is_that_of_guessing_from_a_sites_other_patients():
    assert guess("a" * 9 + "b" + "a" + "b" * 9, "x" * 10 + "y" * 10).accuracy == 0.9
    # A rare class that lies at one site, though it is not the commonest there.
    assert guess("a" * 10 + "b" * 200, "x" * 30 + "y" * 180) == (0.95, "a")


def test_lone_patients_and_small_classes_prove_nothing():
    assert guess("ab" * 50, range(100)).accuracy == 0.5
    assert guess("a" * 9 + "b" * 90, "x" * 9 + "y" * 90) is None


@pytest.mark.parametrize(("patients", "sites"), [(20, 2), (20, 10), (40, 15), (100, 60)])
def test_labels_that_ignore_the_site_are_seldom_flagged(patients, sites):
    rng = np.random.default_rng(0)
    found = [guess(np.arange(patients) % 2, rng.integers(sites, size=patients)) for _ in range(300)]
    assert sum(one.accuracy >= MIN_ACCURACY for one in found) <= 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Six sites of four patients. `stage` follows the site, and `sex` does not."""
    folder = tmp_path_factory.mktemp("shortcuts")
    names = [f"TCGA-S{number // 4}-{number:04}" for number in range(PATIENTS)]
    records = [record | {"slide_id": names[number // 2]} for number, record in enumerate(slide_records(PATIENTS, 2))]
    write_dataset(folder / "in", records)
    rows = [
        f"{name},{'fm'[n % 2]},Secret{n // 4},{'<b>late</b>,h1,lung' if n < 12 else 'early,h2,skin'}"
        for n, name in enumerate(names)
    ]
    (folder / "labels.csv").write_text("\n".join(["slide,sex,surgeon,stage,Hospital ID,tumour_site", *rows]))
    return folder


@pytest.fixture(scope="module")
def dataset(folder):
    flags = {"labels_csv": folder / "labels.csv", "group_by": "surgeon", "stratify": "stage", "splits": "train=1"}
    return run_job(repack, folder / "out", input=folder / "in", folds=3, **flags)


def test_the_flag_names_each_origin_and_no_private_value(dataset):
    stage, place = dataset.manifest["facts"]["shortcuts"]
    assert stage.startswith("Label stage is nearly predicted by the column Hospital ID,") and "100%" in stage
    assert "It also follows the TCGA site and the --group_by value." in stage
    assert place.startswith("Label tumour_site ")
    page = (dataset.folder / "report.html").read_text()
    assert page.count("Label stage is nearly") == 1 and "<b>" not in page and "Secret" not in page


def test_the_report_counts_each_folds_patients_and_classes(dataset):
    patients = {record["group"]: (record["fold"], record["stage"]) for record in dataset.records}
    assert sorted(Counter(patients.values()).values()) == [4] * 6
    folds = (dataset.folder / "report.html").read_text().partition('id="folds"')[2]
    rows = re.findall(r'<td>train (\d)</td>\s*<td class="number">(\d+)</td><td class="number">(\d+)<', folds)
    assert rows == [(fold, "16", "8") for fold in "012"]
    assert re.findall(r'title="early: (\d+)"', folds) == ["4"] * 3


def test_a_repack_judges_anew_and_prints_the_flag(dataset, folder, capsys):
    run_job(repack, folder / "again", input=dataset.folder, shuffle=True)
    assert "note      Label stage is nearly predicted" in capsys.readouterr().out
    flags = {"labels_csv": folder / "labels.csv", "label_columns": "sex"}
    assert "shortcuts" not in run_job(repack, folder / "other", input=dataset.folder, **flags).manifest["facts"]


def test_a_slides_resolution_stands_for_its_scanner(tmp_path):
    folder = write_dataset(tmp_path / "in", slide_records(36, 1), facts={"notes": []})
    manifest = Manifest.read(str(folder))
    ledger = str(folder / manifest.ledger)
    rows = [
        row | {"reader": "tiff", "slide_mpp": 0.25 if n % 3 else 0.2527} for n, row in enumerate(read_ledger(ledger))
    ]
    (found,) = with_shortcuts(str(folder), manifest, None, [Sheet(rows)]).facts["shortcuts"]
    assert found.startswith("Label grade is nearly predicted by the scanner") and "tells high from" in found
