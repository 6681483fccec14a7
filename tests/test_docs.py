"""Runs the docs' examples on inputs like the demo's, and follows their links."""

import importlib
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_iris

from pipelines import wsi
from pipelines.demo_ct import write_ct_study
from pipelines.demo_slides import write_cohort
from tests.annotation_files import feature, square, write_geojson
from tests.encoders import save_timm
from tests.jobs import run_job
from tests.nifti_files import write_decathlon
from tests.scan_annotations import outline_each_series

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Python blocks, and the arguments of each command that runs on this machine, in the page's order."""
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "python":
            yield code
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("python -m pipelines.") and "--runner" not in line and "://" not in line:
                yield shlex.split(line, comments=True)[2:]


def with_tiny_encoder(flag):
    """The presets are large, and most are gated."""
    if not flag.startswith("--encoder="):
        return flag
    save_timm(Path("tiny-encoder"), size=224)
    return "--encoder=tiny-encoder"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    slides, table = write_cohort(folder)
    write_decathlon(folder / "Task03_Liver")
    outline_each_series(write_ct_study(folder)[0])
    (folder / "masks").mkdir()
    for slide in slides.iterdir():
        write_geojson(folder / "drawn" / f"{slide.stem}.geojson", feature("Tumor", square(1000, 800, 900)))
        Image.fromarray(np.pad(np.full((3, 4), 255, np.uint8), ((3, 3), (4, 4)))).save(
            folder / f"masks/{slide.stem}.png"
        )
    iris = load_iris(as_frame=True).frame.rename(columns={"target": "species"})
    iris.to_csv(folder / "iris.csv", index=False)
    iris[::2].to_csv(folder / "new.csv", index=False)
    run_job(wsi, folder / "out", input=slides, labels_csv=table, splits="train=0.75,test=0.25", stratify="diagnosis")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    for example in examples(page):
        if isinstance(example, str):
            Path("example.py").write_text(example)
            runpy.run_path("example.py", run_name="__main__")
        else:
            assert importlib.import_module(example[0]).main(list(map(with_tiny_encoder, example[1:]))) == 0, example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
