"""Hugging Face's `load_dataset` sees the dataset's own splits."""

import pytest

from tests.cohorts import Slides

SPLITS = ["test", "external_test", "holdout", "site-2", "2020", "all"]


@pytest.mark.parametrize("format", ["parquet", "webdataset"])
def test_every_split_is_found_under_its_name(tmp_path, format):
    import datasets

    cohort, table = Slides(tmp_path).add(*range(len(SPLITS))), tmp_path / "labels.csv"
    table.write_text("slide,split\n" + "".join(f"{number},{split}\n" for number, split in enumerate(SPLITS)))
    cohort.run(f"--labels_csv={table}", f"--format={format}", "--max_samples_per_slide=1")
    loaded = datasets.load_dataset(str(cohort.output), cache_dir=str(tmp_path / "cache"))
    slides = {name: [row.get("json", row)["slide_id"] for row in rows] for name, rows in loaded.items()}
    assert slides == {
        "test": ["0"],
        "external_test": ["1"],
        "holdout": ["2"],
        "site_2": ["3"],
        "2020": ["4"],
        "all_": ["5"],
    }


def test_a_readme_of_the_users_own_stays(tmp_path):
    cohort = Slides(tmp_path).add(1)
    cohort.run()
    (cohort.output / "README.md").write_text("Ours")
    cohort.run("--mode=overwrite")
    assert (cohort.output / "README.md").read_text() == "Ours"
