import runpy
from pathlib import Path

import pytest

from tests.small_datasets import slide_records, write_dataset

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("script", "flags", "metric"), [("train_keras", [], "val_accuracy"), ("train_torch", ["--workers=0"], "validation")]
)
def test_an_example_learns_a_label_that_shows_in_the_pixels(tmp_path, script, flags, metric):
    records = list(slide_records(12, 16, (24, 24, 3)))
    for number, record in enumerate(records):
        record["image"] = record["image"] // 4 + (150 if record["grade"] == "high" else 0)
        record["split"] = "train" if number < 9 * 16 else "validation"
    main = runpy.run_path(str(EXAMPLES / f"{script}.py"))["main"]
    assert main([str(write_dataset(tmp_path, records)), "--label=grade", "--epochs=4", *flags])[metric][-1] == 1


def test_an_example_names_the_labels_that_it_can_learn(tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLES / "train_torch.py"))["main"]
    with pytest.raises(SystemExit):
        main([str(write_dataset(tmp_path, slide_records())), "--label=score"])
    assert "has: grade." in capsys.readouterr().err
