"""What benchmarks/nifti.py compares with: `python run_monai_nifti.py TASK`. It writes nothing."""

import sys
from pathlib import Path

import torch
from monai import transforms

if __name__ == "__main__":
    torch.set_num_threads(1)
    task, keys = Path(sys.argv[1]), ("image", "label")
    recipe = transforms.Compose(
        [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.Orientationd(keys, axcodes="LPS"),
            transforms.Spacingd(keys, (1, 1, 1), mode=("bilinear", "nearest"), dtype=torch.float32),
        ]
    )
    for image in sorted((task / "imagesTr").iterdir()):
        case = recipe({"image": image, "label": task / "labelsTr" / image.name})
        assert case["image"].shape == case["label"].shape
