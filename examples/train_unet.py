"""Trains a small U-Net on the planes of volumes with masks, and puts its prediction back on a scan's own voxels.

python examples/train_unet.py DATASET --predict SERIES --output prediction
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

import pipelines
from imaging_io import open_dataset
from imaging_io.nifti.writing import write_nifti
from transforms.kernels.overlay import draw_mask

PLANES = 8  # in a batch


class UNet(nn.Module):
    def __init__(self, channels: int, classes: int, widths: Sequence[int] = (16, 32, 48, 64)) -> None:
        super().__init__()
        self.normalize = nn.BatchNorm2d(channels, momentum=None)
        self.down = nn.ModuleList(map(block, (channels, *widths), widths))
        self.up = nn.ModuleList(block(widths[n] + widths[n + 1], widths[n]) for n in reversed(range(len(widths) - 1)))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        levels = [self.down[0](self.normalize(planes.float()))]
        for layers in self.down[1:]:
            levels.append(layers(nn.functional.max_pool2d(levels[-1], 2, ceil_mode=True)))
        values = levels.pop()
        for layers, level in zip(self.up, reversed(levels), strict=True):
            values = layers(torch.cat([nn.functional.interpolate(values, level.shape[2:]), level], 1))
        return self.head(values)


def block(before: int, after: int) -> nn.Module:
    convolutions = (nn.Conv2d(width, after, 3, padding=1) for width in (before, after))
    return nn.Sequential(*(nn.Sequential(one, nn.BatchNorm2d(after), nn.ReLU()) for one in convolutions))


def batches(pairs: Any, epochs: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """A batch from each volume at each epoch. Half its planes show a region, where any does: most planes are empty."""
    for epoch in range(epochs):
        pairs.set_epoch(epoch)
        for image, mask in pairs:  # (channels, depth, height, width)
            drawn = mask[0].flatten(1).any(1).float()
            chosen = torch.multinomial(drawn / drawn.sum().clamp(min=1) + 1 / len(drawn), PLANES, replacement=True)
            yield image[:, chosen].transpose(0, 1), mask[0, chosen].long()


def loss_of(scores: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, and Dice so that small regions count."""
    shares, truth = scores.softmax(1), torch.zeros_like(scores).scatter_(1, masks[:, None], 1)
    dice = (2 * (shares * truth).sum((0, 2, 3)) + 1) / ((shares + truth).sum((0, 2, 3)) + 1)
    return nn.functional.cross_entropy(scores, masks) + 1 - dice[1:].mean()


@torch.no_grad()
def segment(model: nn.Module, image: torch.Tensor) -> np.ndarray:
    return torch.cat([model(planes).argmax(1).byte() for planes in image.transpose(0, 1).split(PLANES)]).numpy()


def foreground_dice(model: nn.Module, pairs: Any) -> float:
    agreeing = total = 0
    for image, mask in pairs:
        found, truth = segment(model, image), mask[0].numpy()
        agreeing += np.count_nonzero((found == truth) & (truth > 0))
        total += np.count_nonzero(found) + np.count_nonzero(truth)
    return 2 * agreeing / total if total else float("nan")


def put_back(mask: np.ndarray, record: Mapping[str, Any], source: Mapping[str, Any]) -> np.ndarray:
    """From the record's grid to the source's: each voxel takes the class at its centre, or 0 where that was cropped."""
    to_record = np.linalg.solve(record["affine"].reshape(4, 4), source["affine"].reshape(4, 4))
    shape = (source["depth"], source["height"], source["width"])
    return ndimage.affine_transform(mask, to_record[:3], output_shape=shape, order=0, mode="grid-constant")


def predict(model: nn.Module, scan: str, like: str, output: Path) -> None:
    # The scan as the model knows scans, and again with its own voxels. Each record's affine says where it lies.
    whole = {"like": like, "patch_size": "none", "layout": "hwc", "store": "image", "workers": 1}
    records = pipelines.preprocess(scan, **whole)
    sources = {
        one["id"]: one for one in pipelines.preprocess(scan, **whole, size="native", spacing=(), orientation="native")
    }
    for number, record in enumerate(records):  # a series with several phases has a volume for each
        source = sources[record["id"]]
        mask = put_back(segment(model, torch.from_numpy(record["image"]).movedim(-1, 0)), record, source)
        write_nifti(str(path := output / f"mask-{number}.nii.gz"), mask, source["affine"])
        plane = int(np.count_nonzero(mask, axis=(1, 2)).argmax())
        values = source["image"][plane, ..., 0].astype(float)
        grey = np.interp(values, np.percentile(values, [1, 99.5]), [0, 255]).astype(np.uint8)
        Image.fromarray(draw_mask(grey, mask[plane])).save(output / f"mask-{number}.png")
        print(f"Wrote {path}, and a picture of its plane {plane}, for {record['id']}")


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--predict", help="a scan to segment: a series' folder, or a NIfTI file")
    parser.add_argument("--output", type=Path, default="prediction", help="the folder for its mask and picture")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)

    dataset = open_dataset(arguments.dataset)
    features = dataset.features
    if not ({"image", "mask", "depth"} <= features.keys() and features["mask"].classes and "train" in dataset.counts):
        parser.error("The dataset needs a train split of volumes with masks: use --unit=volume and --annotations.")
    model = UNet(features["image"].shape[-1], len(features["mask"].classes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    steps = arguments.epochs * dataset.counts["train"]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for images, masks in batches(dataset.to_torch("train", label="mask"), arguments.epochs):
        optimizer.zero_grad()
        loss_of(model(images), masks).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    dice = {split: foreground_dice(model, dataset.to_torch(split, label="mask")) for split in dataset.counts}
    print(", ".join(f"{split} Dice {value:.2f}" for split, value in dice.items()))
    if arguments.predict:
        predict(model, arguments.predict, arguments.dataset, arguments.output)
    return dice


if __name__ == "__main__":
    main()
