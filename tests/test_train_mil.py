import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipelines.demo_slides import draw_tissue, write_svs

pytestmark = pytest.mark.frameworks

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tumour slides have crowded nuclei on their right side alone. The docs' example embeds them."""
    folder = tmp_path_factory.mktemp("mil")
    (folder / "slides").mkdir()
    rows = ["slide,patient,diagnosis"]
    for number in range(12):
        image = draw_tissue(1280, 1024, number, tumour=0)
        if number % 2:
            image[:, 768:] = draw_tissue(1280, 1024, number, tumour=1)[:, 768:]
        write_svs(folder / f"slides/s{number}.svs", image)
        rows.append(f"s{number},P{number},{'tumour' if number % 2 else 'benign'}")
    (folder / "slides.csv").write_text("\n".join(rows))
    (folder / "embed.py").write_text(re.findall(r"```python\n(.*?)```", (ROOT / "docs/bags.md").read_text(), re.S)[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path("embed.py", run_name="__main__")
    return folder


def train(folder, *flags):
    return runpy.run_path(str(ROOT / "examples/train_mil.py"))["main"]([str(folder / "bags"), *flags])


def test_it_learns_the_label_and_attends_to_the_tumour(folder, tmp_path, capsys):
    result = train(folder, "--label=diagnosis", "--slide=s3", f"--heatmap={tmp_path / 'heat.png'}")
    assert result["scores"] == [1, 1]
    assert "fold 1: balanced accuracy 1.00 on 6 slide(s)" in capsys.readouterr().out
    in_tumour = result["bag"]["coordinates"][:, 0] >= 768
    assert in_tumour.mean() < 0.4 and result["attention"][in_tumour].sum() > 0.8
    assert np.asarray(Image.open(tmp_path / "heat.png")).std() > 10


@pytest.mark.parametrize(("flag", "message"), [("--label=stage", "has: diagnosis"), ("--slide=z", "slide_id 'z'")])
def test_a_wrong_flag_is_explained_before_training(folder, capsys, flag, message):
    with pytest.raises(SystemExit):
        train(folder, "--label=diagnosis", flag)
    assert message in capsys.readouterr().err
