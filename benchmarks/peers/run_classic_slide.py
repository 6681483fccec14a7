"""The classic TUPAC16 recipe as plain code, on one core. Prints the number of samples.

python -m benchmarks.peers.run_classic_slide SLIDE OUTPUT
"""

import sys
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import openslide

from tests import classic

slide, output = openslide.OpenSlide(sys.argv[1]), Path(sys.argv[2])
side, samples = 1024 * round(float(slide.properties["openslide.objective-power"]) / 20), 0
output.mkdir(parents=True)
with (output / "samples").open("wb") as stream:
    for y in range(0, slide.dimensions[1] - side + 1, side):
        for x in range(0, slide.dimensions[0] - side + 1, side):
            tile = np.asarray(slide.read_region((x, y), 0, (side, side)).convert("RGB"))
            tile = cv2.resize(tile, (1024, 1024), interpolation=cv2.INTER_AREA)
            if min(classic.tissue_coverage(tile)) >= 0.9:
                for sample in classic.split(tile, 256):
                    with suppress(IndexError, np.linalg.LinAlgError):  # the recipe raises on glass
                        sample = classic.macenko(sample)
                    stream.write(cv2.imencode(".png", sample[..., ::-1])[1])
                    samples += 1
print(f"samples={samples}")
