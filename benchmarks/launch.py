"""Each command on a tiny input, beside a Beam job that does nothing: python -m benchmarks.launch"""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT, in_turns, measure, microtome, print_table
from pipelines import demo_ct, demo_slides


def _commands(python: str, work: Path) -> dict[str, list]:
    demo_slides.write_svs(work / "a.svs", demo_slides.draw_tissue(768, 512))
    (work / "a.csv").write_text("slide,patient,grade\na,p,1\n")
    scans, labels = demo_ct.write_ct_study(work)
    for file in sorted(scans.rglob("*.dcm"))[4:]:
        file.unlink()
    rows = np.random.default_rng(0).normal(size=(150, 4))
    np.savetxt(work / "rows.csv", rows, delimiter=",", header="a,b,c,d", comments="")
    measure(microtome("wsi", python, input=work / "a.svs", output=work / "dataset"))
    job = partial(microtome, output=work / "out")
    return {
        "an empty Beam job on threads": [python, ROOT / "benchmarks" / "peers" / "run_empty_beam.py"],
        "one small slide, with labels": job("wsi", python, input=work / "a.svs", labels_csv=work / "a.csv"),
        "four CT slices, with labels": job("dicom", python, input=scans, labels_csv=labels),
        "repacking that slide's records": job("repack", python, input=work / "dataset"),
        "PCA of 150 rows, with its plot": job("pca", python, input=work / "rows.csv"),
        "--help": [*microtome("wsi", python), "--help"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs every command")
    parser.add_argument("--repeats", type=int, default=15, help="of each command; the median counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        clear = partial(shutil.rmtree, Path(work, "out"), ignore_errors=True)
        runs = {name: partial(measure, words, 1, clear) for name, words in _commands(args.python, Path(work)).items()}
        costs = in_turns(runs, args.repeats)
    empty = next(iter(costs.values())).wall
    print_table(["command", "wall s", "ratio"], [[name, cost.wall, cost.wall / empty] for name, cost in costs.items()])


if __name__ == "__main__":
    main()
