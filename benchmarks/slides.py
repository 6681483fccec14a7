"""Times whole slide commands beside their peers and their floor: python -m benchmarks.slides [SECTION ...]

Start-up is excluded by subtracting the time and the samples of the same command on a tiny slide.
"""

import argparse
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.measure import ROOT, Cost, measure, microtome, print_table
from benchmarks.slide_floor import floor_ms
from benchmarks.slide_inputs import cohort, for_openslide, slide
from imaging_io import open_dataset

PEERS = ROOT / "benchmarks" / "peers"
KINDS = ("40x", "20x", "0.2275", "ycbcr", "jpeg2000", "one level", "huge")
VARIANTS = [
    {"stain": "none"},
    {"stain": "reinhard"},
    {"stain": "vahadane"},
    {"stain_fit": "sample"},
    {"stain": "reinhard", "stain_fit": "sample"},
    {"stain": "vahadane", "stain_fit": "sample"},
    {"sample_size": 224},
    {"sample_size": 512},
    {"overlap": 64},
    {"encoding": "png"},
    {"encoding": "raw"},
    {"format": "parquet"},
    {"format": "webdataset"},
]


class Result(NamedTuple):
    cost: Cost
    samples: int

    def ms_each(self, start_up: "Result") -> float:
        return 1000 * (self.cost.cpu - start_up.cost.cpu) / (self.samples - start_up.samples)


class Bench:
    def __init__(self, data: Path, peers: dict[str, str], repeats: int, python: str) -> None:
        self.python = python
        self.data, self.peers, self.repeats, self.output = data, peers, repeats, data / "output"
        self.start_up = self.ours(slide(data, "tiny"))

    def clear(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)

    def ours(self, slides: Path, **flags: object) -> Result:
        command = microtome("wsi", self.python, input=slides, output=self.output, **flags)
        cost = measure(command, self.repeats, self.clear)
        return Result(cost, len(open_dataset(self.output)))

    def peer(self, name: str, path: Path) -> Result:
        script = [self.peers[name], PEERS / f"run_{name}.py"] if name in self.peers else []
        script = script or [sys.executable, "-m", f"benchmarks.peers.run_{name}"]
        cost = measure([*script, path, self.output], self.repeats, self.clear)
        return Result(cost, int(re.findall(r"samples=(\d+)", cost.output)[-1]))

    def beside_floor(self, path: Path, **flags: object) -> list[object]:
        result = self.ours(path, **flags)
        each, floor = result.ms_each(self.start_up), floor_ms(min(path.glob("*"), default=path), self.output)
        return [result.samples, result.cost.wall, each, floor, each / floor, round(result.cost.peak_mb)]

    def headline(self) -> None:
        path, tiny = slide(self.data, "40x"), slide(self.data, "tiny")
        ours = self.ours(path)
        each = ours.ms_each(self.start_up)
        print("Against the truth mask: precision {:.4f}, recall {:.4f}\n".format(*self.agreement(path)))
        rows = [["Microtome", ours.samples, ours.cost.wall, ours.cost.cpu, each, "", ""]]
        for name in self.peers:
            start_up, result = self.peer(name, tiny), self.peer(name, path)
            theirs, (wall, cpu, *_) = result.ms_each(start_up), result.cost
            rows.append([name, result.samples, wall, cpu, theirs, wall / ours.cost.wall, theirs / each])
        print_table(["tool", "samples", "wall s", "CPU s", "CPU ms a sample", "wall ratio", "CPU ratio"], rows)

    def agreement(self, path: Path) -> tuple[float, float]:
        truth = cv2.imread(str(path.with_suffix(".mask.png")), cv2.IMREAD_GRAYSCALE) > 0
        rows, columns = np.array(truth.shape) // 32  # a sample is 512 level-0 pixels, and the mask 16 times smaller
        tissue = truth[: rows * 32, : columns * 32].reshape(rows, 32, columns, 32).mean((1, 3)) >= 0.5
        index = open_dataset(self.output).index
        right = tissue[index["y"].to_numpy() // 512, index["x"].to_numpy() // 512].sum()
        return right / len(index), right / tissue.sum()

    def kinds(self) -> None:
        inputs = {name: slide(self.data, name) for name in KINDS}
        inputs |= {"200 biopsies": cohort(self.data, "biopsy", 200), "OpenSlide": for_openslide(self.data, "40x")}
        print_table(["slide", *_FLOOR_COLUMNS], [[name, *self.beside_floor(path)] for name, path in inputs.items()])

    def variants(self) -> None:
        path = slide(self.data, "40x")
        named = {" ".join(f"--{k}={v}" for k, v in flags.items()) or "defaults": flags for flags in [{}, *VARIANTS]}
        print_table(["flags", *_FLOOR_COLUMNS], [[k, *self.beside_floor(path, **flags)] for k, flags in named.items()])

    def scaling(self) -> None:
        slides, tiny = cohort(self.data, "40x", 6), slide(self.data, "tiny")
        one, two = (self.ours(slides, workers=n).cost.less(self.ours(tiny, workers=n).cost).wall for n in (1, 2))
        print_table(["cohort", "1 worker, s", "2 workers, s", "ratio"], [["6 slides", one, two, one / two]])

    def tupac(self) -> None:
        path, tiny = slide(self.data, "classic"), slide(self.data, "tiny")
        ours, start_up = self.ours(path, preset="tupac"), self.ours(tiny, preset="tupac")
        theirs = self.peer("classic_slide", path)
        each, plain = ours.ms_each(start_up), theirs.ms_each(self.peer("classic_slide", tiny))
        rows = [["--preset=tupac", ours.samples, each, ""], ["the plain recipe", theirs.samples, plain, plain / each]]
        print_table(["tool", "samples", "CPU ms a sample", "ratio"], rows)

    def growth(self) -> None:
        """Many small slides with a table, so that the cost of each slide shows."""
        rows = []
        for count in (1000, 10_000):
            slides, table = cohort(self.data, "speck", count), self.data / "labels.csv"
            lines = (f"{path.stem},P{number // 2},{number // 2 % 3}\n" for number, path in enumerate(slides.iterdir()))
            table.write_text("slide,patient,grade\n" + "".join(lines))
            cost = self.ours(slides, labels_csv=table, splits="train=0.8,test=0.2", stratify="grade").cost
            each, report = cost.less(self.start_up.cost).cpu * 1000 / count, self.output / "report.html"
            rows.append([f"{count:,}", each, round(cost.peak_mb), report.stat().st_size / 1e6])
        print_table(["slides", "CPU ms a slide", "peak MB", "report MB"], rows)

    def launch(self) -> None:
        commands = {
            "an empty Beam job on threads": [self.python, PEERS / "run_empty_beam.py"],
            "a job on one small slide": microtome(
                "wsi", self.python, input=slide(self.data, "speck"), output=self.output
            ),
            "--help": [*microtome("wsi", self.python), "--help"],
        }
        walls = {name: measure(command, 3 * self.repeats, self.clear).wall for name, command in commands.items()}
        empty = next(iter(walls.values()))
        print_table(["command", "wall s", "ratio"], [[name, wall, wall / empty] for name, wall in walls.items()])


_FLOOR_COLUMNS = ["samples", "wall s", "CPU ms a sample", "floor ms", "ratio", "peak MB"]
SECTIONS = ["headline", "kinds", "variants", "scaling", "tupac", "growth", "launch"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--data", type=Path, default=ROOT / "build" / "bench", help="where slides are made and kept")
    parser.add_argument("--lazyslide", metavar="PYTHON", help="an interpreter with peers/lazyslide.txt")
    parser.add_argument("--slideflow", metavar="PYTHON", help="an interpreter with peers/slideflow.txt")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs Microtome")
    parser.add_argument("--repeats", type=int, default=3, help="of each command; the median counts")
    args = parser.parse_args()
    peers = {name: python for name in ("lazyslide", "slideflow") if (python := getattr(args, name))}
    bench = Bench(args.data.resolve(), peers, args.repeats, args.python)
    for section in args.sections or SECTIONS:
        getattr(bench, section)()
    bench.clear()


if __name__ == "__main__":
    main()
