"""Times the feed of an encoder that does nothing, and a real model on the CPU beside a bare loop.

python -m benchmarks.embed SLIDE
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import pipelines
from benchmarks.measure import Cost, in_turns, measure, microtome, print_table
from imaging_io import open_dataset
from transforms import Embed, ListInputs, ReadSlide, SlideSettings, TileAndFilter, WriteDataset

BATCH, FEW, MANY = 128, 32, 352
MODEL = "timm/resnet18.a1_in1k"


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
    def job(kind: str, most: int) -> Cost:
        command = [sys.executable, "-m", "benchmarks.embed", slide, "--job", output, kind, most]
        return measure(command, before=lambda: shutil.rmtree(output, ignore_errors=True))

    jobs = {(kind, most): lambda k=kind, m=most: job(k, m) for kind in ("read", "embed") for most in (1, 10**9)}
    costs = in_turns(jobs, 3)  # the model's process is no child of the command, so these leave it out
    seconds, sizes = np.stack([record["embedding"] for record in open_dataset(output)]).T
    read, feed = (1000 * costs[kind, 10**9].less(costs[kind, 1]).cpu / len(sizes) for kind in ("read", "embed"))
    rows = [
        ["reading a sample, CPU ms", "", read],
        ["reading, feeding and storing it, times that", "1.15", feed / read],
        ["the model's process, CPU ms a sample", "0.1", float(1000 * np.ptp(seconds) / len(sizes))],
        ["batches' fill", "97%", f"{len(sizes) / (1 / sizes).sum() / BATCH:.0%}"],
    ]
    print_table(["with an encoder that does nothing", "target", "measured"], rows)


def time_model(slide: str, output: Path) -> None:
    import timm
    import torch

    def job_seconds(count: int) -> float:
        flags = {"encoder": MODEL, "device": "cpu", "max_samples_per_slide": count, "mode": "overwrite"}
        started = time.perf_counter()
        subprocess.run(microtome("wsi", input=slide, output=output, **flags), check=True, capture_output=True)
        return time.perf_counter() - started

    model, images = timm.create_model(MODEL.partition("/")[2], num_classes=0).eval(), torch.rand(16, 3, 224, 224)
    bare, ours = [], []
    for _ in range(3):
        started = time.perf_counter()
        with torch.inference_mode():
            for _ in range((MANY - FEW) // len(images)):
                model(images)
        bare.append(time.perf_counter() - started)
        ours.append(job_seconds(MANY) - job_seconds(FEW))
    rates = [(MANY - FEW) / float(np.median(seconds)) for seconds in (bare, ours)]
    print_table([f"{MODEL}, bare: samples a second", "the job", "share (target 90%)"], [[*rates, rates[1] / rates[0]]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return run_job(arguments.slide, *arguments.job)
    with tempfile.TemporaryDirectory() as scratch:
        time_feed(arguments.slide, Path(scratch, "feed"))
        return time_model(arguments.slide, Path(scratch, "model"))


if __name__ == "__main__":
    main()
