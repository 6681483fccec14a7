"""Times the slide readers alone: python -m benchmarks.slide_reading SLIDE...

Reads a band of 256 px samples through the middle of each slide, at half scale, beside OpenSlide and a resize.
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import openslide

from imaging_io.slides import open_slide

SIDE, SAMPLES = 256, 300


def cpu_ms(action: Callable[[], object], repeats: int = 1) -> float:
    """The least of a few runs."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        action()
        times.append(time.process_time() - started)
    return 1000 * min(times)


def measure(path: str) -> str:
    first, again = (cpu_ms(lambda: open_slide([path])) for _ in range(2))
    with open_slide([path]) as slide, openslide.OpenSlide(path) as reference:
        plane = slide.planes[1]
        columns, rows = (side // SIDE for side in plane.size)
        count = min(SAMPLES, columns * rows)
        row, column = np.divmod((columns * rows - count) // 2 + np.arange(count), columns)
        boxes = np.column_stack([column, row, np.ones((count, 2), int)]) * SIDE

        def usual_way() -> None:
            for x, y, _, _ in (2 * boxes).tolist():
                region = reference.read_region((x, y), 0, (2 * SIDE, 2 * SIDE)).convert("RGB")
                cv2.resize(np.asarray(region), (SIDE, SIDE), interpolation=cv2.INTER_AREA)

        ours, theirs = cpu_ms(lambda: slide.read(plane, boxes), 3) / count, cpu_ms(usual_way) / count
        overview = cpu_ms(lambda: slide.overview(32))
    return (
        f"{Path(path).name}: {ours:.2f} ms a sample (OpenSlide {theirs:.2f}), open {first:.0f} ms, "
        f"reopen {again:.2f} ms, overview {overview:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", nargs="+")
    cv2.setNumThreads(1)
    for path in parser.parse_args().slides:
        print(measure(path))
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")


if __name__ == "__main__":
    main()
