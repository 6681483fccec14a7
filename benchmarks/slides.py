"""Times whole slide commands beside their peers and their floor: python -m benchmarks.slides [SECTION ...]

Start-up is excluded by subtracting the time and the samples of the same command on a tiny slide.
"""

import argparse
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.measure import ROOT, Cost, in_turns, measure, microtome, print_table, with_worker_peak
from benchmarks.own_pipeline import WAYS
from benchmarks.slide_floor import floor_ms
from benchmarks.slide_inputs import annotations, as_frames, as_ndpi, cells, cohort, for_openslide, label_images, slide
from imaging_io import open_dataset

PEERS = ROOT / "benchmarks" / "peers"
TOOLS = ("lazyslide", "tiatoolbox", "slideflow", "cucim")
KINDS = ("40x", "20x", "0.2275", "ycbcr", "jpeg2000", "jpeg2000 ycbcr", "one level", "huge")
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
    {"mpp": 0.25},
    {"mpp": 1},
    {"mpp": 2},
    {"grayscale": "true"},
    {"tissue_filter": "edges"},
    {"max_samples_per_slide": 500},
]


class Result(NamedTuple):
    whole: Cost
    start_up: Cost

    @property
    def net(self) -> Cost:
        return self.whole.less(self.start_up)

    @property
    def samples(self) -> int:
        return _samples(self.whole)

    @property
    def ms_each(self) -> float:
        return 1000 * self.net.cpu / (self.samples - _samples(self.start_up))


def _samples(cost: Cost) -> int:
    return int(re.findall(r"samples=(\d+)", cost.output)[-1])


class Bench:
    def __init__(self, data: Path, peers: dict[str, str], repeats: int, python: str, spark_jar: str | None) -> None:
        self.data, self.peers, self.repeats, self.python, self.spark_jar = data, peers, repeats, python, spark_jar
        self.output, self.tiny = data / "output", slide(data, "tiny")

    def clear(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)

    def ours(self, slides: Path, **flags: object) -> Cost:
        return self._counted(microtome("wsi", self.python, input=slides, output=self.output, **flags))

    def _counted(self, command: list) -> Cost:
        return measure(command, before=self.clear)._replace(output=f"samples={len(open_dataset(self.output))}")

    def peer(self, name: str, path: Path) -> Cost:
        script = [self.peers[name], PEERS / f"run_{name}.py"] if name in self.peers else []
        script = script or [sys.executable, "-m", f"benchmarks.peers.run_{name}"]
        return measure([*script, path, self.output], before=self.clear)

    def race(self, path: Path, tools: Mapping[str, Callable[[Path], Cost]]) -> dict[str, Result]:
        """The last tool's dataset stays in the output folder."""
        runs = {(name, at): partial(tool, at) for name, tool in tools.items() for at in (self.tiny, path)}
        costs = in_turns(runs, self.repeats)
        return {name: Result(costs[name, path], costs[name, self.tiny]) for name in tools}

    def own_pipeline(self, way: str, slides: Path) -> Cost:
        return self._counted([self.python, "-m", "benchmarks.own_pipeline", way, slides, self.output])

    def beside_floor(self, path: Path, tool: Callable[[Path], Cost] | None = None, **flags: object) -> list[object]:
        (result,) = self.race(path, {"": tool or partial(self.ours, **flags)}).values()
        each, floor = result.ms_each, floor_ms(min(path.glob("*"), default=path), self.output)
        return [result.samples, result.whole.wall, each, floor, each / floor, round(result.whole.peak_mb)]

    def headline(self) -> None:
        path = slide(self.data, "40x")
        tools = {name: partial(self.peer, name) for name in self.peers}
        results = self.race(
            path, tools | {"Microtome, --workers=1": partial(self.ours, workers=1), "Microtome": self.ours}
        )
        print("Against the truth mask: precision {:.4f}, recall {:.4f}\n".format(*self.agreement(path)))
        ours = results["Microtome"]
        rows = [
            [name, r.samples, r.whole.wall, r.whole.wall / ours.whole.wall, r.ms_each, r.ms_each / ours.ms_each]
            for name, r in results.items()
        ]
        floor = floor_ms(path, self.output)
        rows.append(["our floor: the codecs alone", ours.samples, "", "", floor, floor / ours.ms_each])
        print_table(["tool", "samples", "wall s", "times ours", "CPU ms a sample", "times ours"], rows)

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

    def formats(self) -> None:
        """One scan in each container. BIF and MRXS hold a smaller one, since they are made in memory."""
        inputs = {"SVS": slide(self.data, "ycbcr"), "NDPI": as_ndpi(self.data, "ycbcr")}
        inputs["SVS, through OpenSlide"] = for_openslide(self.data, "ycbcr")
        inputs |= {name: as_frames(self.data, "medium", f".{name.lower()}") for name in ("BIF", "MRXS")}
        runs = {name: partial(self.ours, path, workers=1) for name, path in (inputs | {"": self.tiny}).items()}
        costs = in_turns(runs, self.repeats)
        each = {name: Result(costs[name], costs[""]).ms_each for name in inputs}
        rows = [[name, _samples(costs[name]), ms, ms / each["SVS"]] for name, ms in each.items()]
        print_table(["format", "samples", "CPU ms a sample", "times SVS"], rows)

    def variants(self) -> None:
        rows = []
        for flags in [{}, *VARIANTS]:
            # Enough samples that a worker's first use of its memory does not count as their cost.
            gives_few = flags.get("mpp", 0) > 0.5 or "max_samples_per_slide" in flags
            path = cohort(self.data, "40x", 6 if gives_few else 1)
            name = " ".join(f"--{name}={value}" for name, value in flags.items()) or "defaults"
            rows.append([name, *self.beside_floor(path, **flags)])
        print_table(["flags", *_FLOOR_COLUMNS], rows)

    def interfaces(self) -> None:
        path = cohort(self.data, "ycbcr", 3)
        tools = {"the command": self.ours} | {way: partial(self.own_pipeline, way) for way in WAYS}
        tools["--roi=label"] = partial(self.ours, annotations=annotations(path), roi="label", unannotated="keep")
        print_table(["run by", *_FLOOR_COLUMNS], [[k, *self.beside_floor(path, tool)] for k, tool in tools.items()])

    def masks(self) -> None:
        path = cohort(self.data, "40x", 1)
        jobs = {
            "no annotations": {},
            "--roi=mask, 200 outlines": {"annotations": annotations(path), "roi": "mask"},
            "--roi=mask, a label image": {"annotations": label_images(path), "roi": "mask"},
            "--roi=boxes, 500,000 cells": {"annotations": cells(path), "roi": "boxes"},
        }

        def job(flags: dict, slides: Path) -> Cost:
            return self.ours(slides, workers=1, **(flags if slides == path else {}))

        results = self.race(path, {name: partial(job, flags) for name, flags in jobs.items()})
        plain = results["no annotations"].ms_each
        rows = [[name, r.samples, r.ms_each, r.ms_each / plain, round(r.whole.peak_mb)] for name, r in results.items()]
        print_table(["job", "samples", "CPU ms a sample", "times the first", "peak MB"], rows)

    def scaling(self) -> None:
        tools = {f"--workers={count}": partial(self.ours, workers=count) for count in (1, 2)}
        if self.spark_jar:
            spark = {"runner": "SparkRunner", "spark_master_url": "local[2]", "spark_job_server_jar": self.spark_jar}
            tools["Spark, local[2]"] = partial(self.ours, **spark)
        results = self.race(cohort(self.data, "40x", 6), tools)
        one = results["--workers=1"].net.wall
        rows = [[name, r.start_up.wall, r.net.wall, one / r.net.wall] for name, r in results.items()]
        print_table(["6 slides", "start-up, wall s", "the rest", "speed, times one worker's"], rows)

    def tupac(self) -> None:
        tools = {
            "the plain recipe": partial(self.peer, "classic_slide"),
            "Microtome": partial(self.ours, preset="tupac"),
        }
        results = self.race(slide(self.data, "classic"), tools)
        rows = [[name, r.samples, r.ms_each, r.ms_each / results["Microtome"].ms_each] for name, r in results.items()]
        print_table(["tool", "samples", "CPU ms a sample", "times ours"], rows)

    def growth(self) -> None:
        """Many small slides with a table, so that the cost of each slide shows."""
        rows = []
        for count in (1000, 10_000):
            slides, table = cohort(self.data, "speck", count), self.data / "labels.csv"
            lines = (f"{path.stem},P{number // 2},{number // 2 % 3}\n" for number, path in enumerate(slides.iterdir()))
            table.write_text("slide,patient,grade\n" + "".join(lines))
            flags = {"labels_csv": table, "splits": "train=0.8,test=0.2", "stratify": "grade"}
            cost, worker_mb = with_worker_peak(
                microtome("wsi", self.python, input=slides, output=self.output, **flags), self.clear
            )
            report_mb = (self.output / "report.html").stat().st_size / 1e6
            each = cost.less(self.ours(self.tiny)).cpu * 1000 / count
            rows.append([f"{count:,}", each, round(worker_mb), round(cost.peak_mb), report_mb])
        print_table(["slides", "CPU ms a slide", "largest worker, MB", "with the launcher", "report MB"], rows)


_FLOOR_COLUMNS = ["samples", "wall s", "CPU ms a sample", "floor ms", "ratio", "peak MB"]
SECTIONS = ["headline", "kinds", "formats", "variants", "interfaces", "masks", "scaling", "tupac", "growth"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--data", type=Path, default=ROOT / "build" / "bench", help="where slides are made and kept")
    for name in TOOLS:
        parser.add_argument(f"--{name}", metavar="PYTHON", help=f"an interpreter with peers/{name}.txt")
    parser.add_argument("--spark_jar", help="a job server, for `scaling`; it listens on every interface")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs Microtome")
    parser.add_argument("--repeats", type=int, default=3, help="of each command; the median counts")
    args = parser.parse_args()
    peers = {name: python for name in TOOLS if (python := getattr(args, name))}
    bench = Bench(args.data.resolve(), peers, args.repeats, args.python, args.spark_jar)
    for section in args.sections or SECTIONS:
        getattr(bench, section)()
    bench.clear()


if __name__ == "__main__":
    main()
