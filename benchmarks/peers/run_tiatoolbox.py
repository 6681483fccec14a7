"""TIAToolbox's way to the default job: Otsu's mask, patches at 0.5 mpp, Macenko, JPEG. Prints the number of samples.

run_tiatoolbox.py SLIDE OUTPUT
"""

import sys
from pathlib import Path

import cv2
from tiatoolbox.tools.patchextraction import SlidingWindowPatchExtractor
from tiatoolbox.tools.stainnorm import MacenkoNormalizer

slide, output = sys.argv[1:]
patches = SlidingWindowPatchExtractor(
    slide, 256, input_mask="otsu", resolution=0.5, units="mpp", min_mask_ratio=0.5, within_bound=True
)
normalizer = MacenkoNormalizer()
normalizer.fit(patches[len(patches) // 2])
quality = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
Path(output).mkdir(parents=True)
with Path(output, "samples").open("wb") as stream:
    for patch in patches:
        stream.write(cv2.imencode(".jpg", normalizer.transform(patch)[..., ::-1], quality)[1])
print(f"samples={len(patches)}")
