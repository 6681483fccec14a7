"""LazySlide's way to embed a slide's first samples with a timm model. Prints the seconds that the feature step took.

run_lazyslide_features.py SLIDE MODEL COUNT
"""

import sys
import time

import lazyslide as zs
import timm
import torch
from torchvision.transforms import v2
from wsidata import open_wsi

slide, name, count = sys.argv[1:]
wsi = open_wsi(slide, store=None)
zs.pp.find_tissues(wsi)
zs.pp.tile_tissues(wsi, 224, mpp=0.5, background_fraction=0.5)
wsi.shapes["tiles"] = wsi.shapes["tiles"].iloc[: int(count)]
model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*statistics)])
started = time.perf_counter()
zs.tl.feature_extraction(wsi, model, transform=transform, device="cpu", batch_size=16, pbar=False)
print(time.perf_counter() - started)
