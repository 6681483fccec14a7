import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from imaging_io.dataset.ledger import read_ledger
from imaging_io.dataset.manifest import Manifest
from pipelines import wsi
from tests.jobs import run_job
from tests.slide_files import picture, write_svs
from transforms.core.previews import preview_name
from transforms.core.run import Run
from transforms.output.report import render_report
from transforms.output.sheets import sheets_of

MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Six ordinary slides, a faded one, a blank one and a broken one, with names and labels that look like code."""
    folder = tmp_path_factory.mktemp("report")
    (folder / "in").mkdir()
    names = [MARKUP, "=SUM(A1)", "c", "d", "e", "f"]
    for seed, name in enumerate(names):
        write_svs(folder / "in" / f"{name}.svs", picture(512, 256, seed))
    write_svs(folder / "in" / "faded.svs", (243 * (picture(512, 256) / 243) ** 0.5).astype(np.uint8))
    write_svs(folder / "in" / "blank.svs", np.full((256, 256, 3), 243, np.uint8))
    (folder / "in" / "broken.svs").write_text("broken")
    rows = [f"{name},{'<b>high</b>' if name in 'cd' else 'low'}" for name in [*names, "faded", "blank", "broken"]]
    (folder / "labels.csv").write_text("\n".join(["slide,grade", *rows]))
    return run_job(wsi, folder / "out", expect=3, input=folder / "in", labels_csv=folder / "labels.csv")


def test_problems_come_first_and_outliers_are_flagged(dataset):
    page = (dataset.folder / "report.html").read_text()
    sections = re.findall(r'<section id="(\w+)"', page)
    assert sections == ["failed", "empty", "splits", "notes", "pictures", "settings"]
    flagged = re.findall(r'<article class="flagged">\s*<h3[^>]*>(\w+)</h3>\s*<p>(.*?)</p>', page, re.DOTALL)
    assert [name for name, _ in flagged] == ["faded", "blank"] and "weak haematoxylin" in flagged[0][1]
    assert 'title="&lt;b&gt;high&lt;/b&gt;: 4">28.6%' in page
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_a_spreadsheet_shows_names_as_text(dataset):
    assert dataset.sources["=SUM(A1).svs"]["slide_id"] == "'=SUM(A1)"
    assert "=SUM(A1)" in {record["slide_id"] for record in dataset.records}


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_shows_names_as_text_and_decodes_every_picture(dataset, tmp_path):
    # The probe frames the page, whose own policy forbids scripts.
    shutil.copy(dataset.folder / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text("""<iframe src=report.html width=1200 height=9000 onload="
        const page = this.contentDocument;
        document.body.textContent = [
            [...page.images].filter(image => image.naturalWidth).length,
            page.querySelectorAll('b').length,
            page.documentElement.scrollWidth <= 1200,
            [...page.querySelectorAll('h3')].some(title => title.textContent.startsWith('<img src=x'))]"></iframe>""")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*quiet.split(), "disable-sync", "allow-file-access-from-files", "dump-dom"]
    flags += [f"user-data-dir={tmp_path}/profile", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "probe.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert f"<body>{7 * 9 + 1},0,true,true</body>" in shown  # each slide has a thumbnail and four patches, twice


def test_a_large_cohort_gets_a_bounded_page_with_the_worst_in_it(dataset, tmp_path):
    folder = shutil.copytree(dataset.folder, tmp_path / "out")
    manifest = Manifest.read(str(folder))
    run = Run(None, str(folder), 0, manifest.facts["runs"][0], appending=False)
    model = next(row for row in read_ledger(run.path(manifest.ledger)) if row["slide_id"] == "c")
    rows = [model | {"source": f"/slides/{number}.svs"} for number in range(10_000)]
    rows[7777]["eosin"] *= 3
    for row in rows:
        os.link(*(run.work_path("previews", preview_name(one["source"])) for one in (model, row)))
    manifest = replace(manifest, sources=manifest.sources | {"ok": len(rows)})
    page = render_report(run, manifest, list(sheets_of(rows))).decode()
    shown = re.findall(r'<h3 title="/slides/(\d+)', page)
    assert len(shown) == 120 and shown[0] == "7777" and int(shown[-1]) > 9900
    assert len(page) < 25e6
