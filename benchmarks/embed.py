"""Times the feed of an encoder that does nothing, and a real model on the CPU beside a bare loop and LazySlide.

python -m benchmarks.embed SLIDE [--lazyslide=PYTHON]
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import pipelines
from benchmarks.measure import ROOT, Cost, in_turns, measure, microtome, print_table
from imaging_io import open_dataset
from transforms import Embed, ListInputs, ReadSlide, SlideSettings, TileAndFilter, WriteDataset

BATCH, FEW, MANY, SLIDES = 128, 32, 1056, 12
MODEL, LARGE_MODEL = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"


def idle_model() -> Any:
    import torch

    class Idle(torch.nn.Module):
        """Its vector is the process's CPU time so far, and the batch's size."""

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return torch.tensor([time.process_time(), len(images)]).expand(len(images), -1)

    return Idle()


def run_job(slide: str, output: str, kind: str, most: str) -> None:
    def build(pipeline: Any, settings: SlideSettings) -> None:
        samples = pipeline | ListInputs(settings) | ReadSlide(settings) | TileAndFilter(settings)
        (samples | Embed(settings, idle_model) if kind == "embed" else samples) | WriteDataset(settings)

    store = "embedding" if kind == "embed" else "none"
    options = {"sample_size": 224, "max_samples_per_slide": int(most), "batch_size": BATCH, "store": store}
    pipelines.run(build, SlideSettings(input=slide, output=output, **options))


def time_feed(slide: str, output: Path) -> None:
    (cohort := output.with_name("cohort")).mkdir()
    for number in range(SLIDES):
        (cohort / f"{number}{Path(slide).suffix}").symlink_to(Path(slide).resolve())

    def job(kind: str, most: int) -> Cost:
        command = [sys.executable, "-m", "benchmarks.embed", cohort, "--job", output, kind, most]
        return measure(command, before=lambda: shutil.rmtree(output, ignore_errors=True))

    jobs = {(kind, most): lambda k=kind, m=most: job(k, m) for kind in ("read", "embed") for most in (1, 10**9)}
    costs = in_turns(jobs, 3)  # the model's process is no child of the command, so these leave it out
    seconds, sizes = np.stack([record["embedding"] for record in open_dataset(output)]).T
    read, feed = (1000 * costs[kind, 10**9].less(costs[kind, 1]).cpu / len(sizes) for kind in ("read", "embed"))
    rows = [
        ["reading a sample, CPU ms", "", read],
        ["reading, feeding and storing it, times that", "1.15", feed / read],
        ["the model's process, CPU ms a sample", "0.1", f"{1000 * np.ptp(seconds) / len(sizes):.3f}"],
        ["batches' fill", "97%", f"{len(sizes) / (1 / sizes).sum() / BATCH:.0%}"],
    ]
    print_table(["with an encoder that does nothing", "target", "measured"], rows)


def time_model(slide: str, output: Path, lazyslide: str | None) -> None:
    import timm
    import torch

    def job_seconds(count: int) -> float:
        flags = {"encoder": MODEL, "device": "cpu", "max_samples_per_slide": count, "mode": "overwrite"}
        started = time.perf_counter()
        subprocess.run(microtome("wsi", input=slide, output=output, **flags), check=True, capture_output=True)
        return time.perf_counter() - started

    model, images = timm.create_model(MODEL.partition("/")[2], num_classes=0).eval(), torch.rand(16, 3, 224, 224)
    seconds = defaultdict[str, list[float]](list)
    for _ in range(3):
        started = time.perf_counter()
        with torch.inference_mode():
            for _ in range((MANY - FEW) // len(images)):
                model(images)
        seconds["the bare model"].append(time.perf_counter() - started)
        seconds["Microtome"].append(job_seconds(MANY) - job_seconds(FEW))
        if lazyslide:
            command = [lazyslide, ROOT / "benchmarks/peers/run_lazyslide_features.py", slide, MODEL, str(MANY - FEW)]
            printed = subprocess.run(command, check=True, capture_output=True).stdout
            seconds["LazySlide's feature step"].append(float(printed.split()[-1]))
    rates = {name: (MANY - FEW) / float(np.median(runs)) for name, runs in seconds.items()}
    rows = [[name, rate, f"{rate / rates['the bare model']:.0%}"] for name, rate in rates.items()]
    print_table([MODEL, "samples a second", "share of the bare model (target 90%)"], rows)


def weigh_model(slide: str, output: Path) -> None:
    rows = []
    for workers in (1, 4):
        flags = {"encoder": LARGE_MODEL, "device": "cpu", "max_samples_per_slide": 64, "mode": "overwrite"}
        command = microtome("wsi", input=slide, output=output, workers=workers, **flags)
        job, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), {}
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                for one in job.children(recursive=True):
                    key = "transforms.embed.server" in one.cmdline(), one.pid
                    peaks[key] = max(peaks.get(key, 0), one.memory_info().rss // 10**6)
            time.sleep(0.05)
        models, others = ([mb for (is_model, _), mb in peaks.items() if is_model == kind] for kind in (True, False))
        rows.append([workers, len(models), sum(models), max(others)])
    print_table([f"{LARGE_MODEL}: workers", "models", "their peak MB", "the largest worker's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide")
    parser.add_argument("--lazyslide", help="the Python of an environment that has LazySlide")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return run_job(arguments.slide, *arguments.job)
    with tempfile.TemporaryDirectory() as scratch:
        time_feed(arguments.slide, Path(scratch, "feed"))
        time_model(arguments.slide, Path(scratch, "model"), arguments.lazyslide)
        return weigh_model(arguments.slide, Path(scratch, "memory"))


if __name__ == "__main__":
    main()
