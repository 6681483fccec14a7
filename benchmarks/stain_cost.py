"""What each stain method costs the slide job, and what share of the default job the quality checks take.

python -m benchmarks.stain_cost SLIDE.svs
"""

import argparse
import shutil
import tempfile
import time
import timeit
from collections.abc import Callable

import cv2
import threadpoolctl

from benchmarks.measure import measure, microtome, print_table
from imaging_io import open_dataset
from imaging_io.slides import open_slide
from transforms.kernels.normalizer import fit_normalizer
from transforms.kernels.sharpness import sharpness
from transforms.kernels.tissue import find_tissue, overview_downsample
from transforms.slides.stain_patches import MAX_PATCHES, PATCH_SIDE


def cpu_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def cost_of_checks(path: str, output: str) -> dict[str, float]:
    dataset = open_dataset(output)
    samples = [dataset[at]["image"] for at in range(0, len(dataset), max(1, len(dataset) // MAX_PATCHES))]
    patches = [sample[:PATCH_SIDE, :PATCH_SIDE] for sample in samples]
    with open_slide([path], False) as slide:
        mpp = slide.mpp[0]
        overview = slide.overview(overview_downsample(slide.size, mpp))
    per_sample = cpu_seconds(lambda: [sharpness(sample) for sample in samples]) / len(samples)
    return {
        "tissue, ink, edges and dust": cpu_seconds(lambda: find_tissue(overview.pixels, mpp * overview.downsample[0])),
        "the H&E check and the guarded fit": cpu_seconds(lambda: fit_normalizer(patches)),
        "sharpness": per_sample * len(dataset),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    threadpoolctl.threadpool_limits(1)
    with tempfile.TemporaryDirectory() as folder:
        output, jobs = f"{folder}/dataset", {}
        for stain in ("none", "reinhard", "vahadane", "macenko"):
            command = microtome("wsi", input=args.slide, output=output, stain=stain, workers=1)
            jobs[stain] = measure(command, args.repeats, lambda: shutil.rmtree(output, ignore_errors=True)).cpu
        checks = cost_of_checks(args.slide, output)
    print_table(["--stain", "CPU s", "x Macenko"], [[name, cpu, cpu / jobs["macenko"]] for name, cpu in jobs.items()])
    rows = [[name, 1000 * cpu, 100 * cpu / jobs["macenko"]] for name, cpu in checks.items()]
    print_table(["check", "CPU ms", "% of the default job"], rows)


if __name__ == "__main__":
    main()
