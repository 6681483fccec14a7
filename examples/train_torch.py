"""Trains a small classifier in PyTorch on a dataset of slices or tissue samples.

python examples/train_torch.py DATASET --label diagnosis
"""

import argparse
from collections.abc import Sequence

import torch
from torch import nn
from torch.utils.data import DataLoader

from imaging_io import open_dataset


def main(argv: Sequence[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--label", required=True, help="a label with classes")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)

    dataset = open_dataset(arguments.dataset)
    labels = {name: feature.classes for name, feature in dataset.features.items() if feature.label and feature.classes}
    if not (classes := labels.get(arguments.label)):
        parser.error(f"--label must name a label with classes. {arguments.dataset} has: {', '.join(labels) or 'none'}.")
    # A text label arrives as the position of its class, and a number as itself.
    outputs = len(classes) if isinstance(classes[0], str) else max(classes) + 1
    loaders = {
        split: DataLoader(dataset.to_torch(split, label=arguments.label), batch_size=16, num_workers=arguments.workers)
        for split in ("train", "validation", "test")
        if split in dataset.counts
    }

    channels = dataset.features["image"].shape[-1]
    model = nn.Sequential(
        nn.BatchNorm2d(channels, momentum=None),
        nn.Conv2d(channels, 16, 5, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, outputs),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    accuracy: dict[str, list[float]] = {split: [] for split in loaders}
    for epoch in range(arguments.epochs):
        loaders["train"].dataset.set_epoch(epoch)
        for split, loader in loaders.items():
            if split == "test" and epoch + 1 < arguments.epochs:
                continue
            model.train(split == "train")
            right = 0
            for images, labels in loader:
                with torch.set_grad_enabled(model.training):
                    scores = model(images.float())
                if model.training:
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(scores, labels).backward()
                    optimizer.step()
                right += (scores.argmax(1) == labels).sum().item()
            accuracy[split].append(right / len(loader.dataset))
        print(f"epoch {epoch + 1}:", ", ".join(f"{split} accuracy {a[-1]:.2f}" for split, a in accuracy.items() if a))
    return accuracy


if __name__ == "__main__":
    main()
