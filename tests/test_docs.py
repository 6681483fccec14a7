"""Runs the docs' examples on the demo's inputs, and follows their links.

A `python` block is run, and so is each local command of an `sh` block. A `bash` block is only shown. A `text` block
has lines that the block before it must print.
"""

import importlib
import inspect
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
from tests.commands import ROOT
from tests.jobs import run_job
from tests.nifti_files import write_decathlon

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """(language, code) for each block or command, in the page's order."""
    for language, code in re.findall(r"^```(python|sh|text)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language != "sh":
            yield language, code
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if re.match(r"python (-m pipelines\.|\S*examples/)", line) and not re.search(r"--runner|://", line):
                yield language, line


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """What the demo leaves, and the other files that the pages name."""
    folder = tmp_path_factory.mktemp("inputs")
    slides, table = write_cohort(folder)
    write_ct_study(folder, outlined=True)
    write_decathlon(folder / "Task03_Liver")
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


@pytest.fixture(scope="session")
def earlier():
    """The output folder and the summary of each job that has run, since several pages open with the same one."""
    return {}


def needs_frameworks(page):
    return any(re.search(r"torch|tensorflow|--encoder=|examples/", code) for _, code in examples(page))


@pytest.fixture
def one_thread(page):
    """On a busy machine, PyTorch's threads wait for one another, and take ten times as long."""
    if not needs_frameworks(page):
        yield
        return
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def save_tiny_encoder():
    """Random convolutions, which see enough of a texture to tell the drawn tumour from stroma."""
    import timm
    import torch
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    model.pretrained_cfg["input_size"] = (3, 224, 224)
    save_for_hf(model, "tiny-encoder", safe_serialization=True)


def run_command(line, inputs, earlier, capsys):
    """Runs it in this process, and returns what it printed. The encoder is a tiny one: the real ones are downloads."""
    words = tuple(shlex.split(re.sub(r"--encoder=\S+", "--encoder=tiny-encoder", line), comments=True))
    if words[1] != "-m":
        runpy.run_path(str(ROOT / "examples" / Path(words[1]).name))["main"](words[2:])
        return capsys.readouterr().out
    flags = dict(word.partition("=")[::2] for word in words[3:])
    output = Path(flags["--output"]).absolute()
    if words in earlier:
        shutil.copytree(earlier[words][0], output)
        return earlier[words][1]
    if "--encoder" in flags:
        save_tiny_encoder()
    assert importlib.import_module(words[2]).main([*words[3:], "--workers=1"]) == 0, line
    printed = capsys.readouterr().out
    if output.exists() and (inputs / flags["--input"]).exists():
        earlier[words] = output, printed
    return printed


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.frameworks] if needs_frameworks(page) else [])
        for page in PAGES
        if any(examples(page))
    ],
)
def test_the_examples_run_and_print_what_is_shown(page, inputs, earlier, one_thread, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    printed = ""
    for language, code in examples(page):
        if language == "sh":
            printed = run_command(code, inputs, earlier, capsys)
        elif language == "python":
            Path("example.py").write_text(code)
            runpy.run_path("example.py", run_name="__main__")
            printed = capsys.readouterr().out
        else:
            assert set(code.splitlines()) <= {line.strip() for line in printed.splitlines()}, printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def as_documented(value):
    """Its parameters without their types, as in `(fn, *, size=None)`."""
    parameters = [one for one in inspect.signature(value).parameters.values() if one.name != "self"]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


@pytest.mark.parametrize("heading", ["imaging_io", "pipelines", "transforms", "Dataset"])
def test_the_api_page_has_every_public_name_and_no_other(heading):
    if heading == "Dataset":
        owner = importlib.import_module("imaging_io").Dataset
        public = [name for name in vars(owner) if not name.startswith("_")]
    else:
        owner = importlib.import_module(heading)
        public = owner.__all__
    section = (ROOT / "docs/api.md").read_text().partition(f"# `{heading}`\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `(\w+)(\(.*?\))?` \|", section, re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(public)
    for name, parameters in rows:
        assert not parameters or parameters == as_documented(getattr(owner, name)), name
