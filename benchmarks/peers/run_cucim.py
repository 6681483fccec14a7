"""A loop on cuCIM's CPU reader that only reads, shrinks and encodes. Prints the number of samples.

run_cucim.py SLIDE OUTPUT

It is spared finding the tissue: it takes the mask that make_slide.py wrote. It normalises no stain and keeps no index.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from cucim import CuImage

CuImage.cache("per_process", memory_capacity=256)  # MiB of decoded tiles, which neighbouring samples share
slide, output = map(Path, sys.argv[1:])
mask = cv2.imread(str(slide.with_suffix(".mask.png")), cv2.IMREAD_GRAYSCALE) > 0
rows, columns = np.array(mask.shape) // 32  # a sample is 512 level-0 pixels, and the mask 16 times smaller
tissue = mask[: rows * 32, : columns * 32].reshape(rows, 32, columns, 32).mean((1, 3)) >= 0.5
corners = (np.argwhere(tissue)[:, ::-1] * 512).tolist()
quality = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
output.mkdir(parents=True)
with (output / "samples").open("wb") as stream:
    for region in CuImage(str(slide)).read_region(corners, (512, 512), num_workers=1):
        image = cv2.resize(np.asarray(region), (256, 256), interpolation=cv2.INTER_AREA)
        stream.write(cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), quality)[1])
print(f"samples={len(corners)}")
