"""LazySlide's way to the default job: find tissue, tile at 0.5 mpp, Macenko, JPEG. Prints the number of samples.

run_lazyslide.py SLIDE OUTPUT
"""

import sys
from pathlib import Path

import cv2
import lazyslide as zs
import torch
from torchstain.torch.normalizers import TorchMacenkoNormalizer
from wsidata import open_wsi

slide, output = sys.argv[1:]
torch.set_num_threads(1)
wsi = open_wsi(slide, store=None)
zs.pp.find_tissues(wsi)
zs.pp.tile_tissues(wsi, 256, mpp=0.5, background_fraction=0.5)
normalizer, samples = TorchMacenkoNormalizer(), 0
quality = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
Path(output).mkdir(parents=True)
with Path(output, "samples").open("wb") as stream, torch.inference_mode():
    for tile in wsi.iter.tile_images("tiles"):
        image = normalizer.normalize(torch.from_numpy(tile.image).permute(2, 0, 1).float(), stains=False)[0]
        stream.write(cv2.imencode(".jpg", image.byte().numpy()[..., ::-1], quality)[1])
        samples += 1
print(f"samples={samples}")
