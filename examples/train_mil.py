"""Trains attention MIL (Ilse et al., 2018) on each fold of a dataset's embeddings, and draws a slide's attention.

python examples/train_mil.py DATASET --label diagnosis --heatmap attention.png
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader

from imaging_io import open_dataset
from imaging_io.dataset.bags import Bags
from imaging_io.errors import SourceError, UsageError
from imaging_io.slides import open_slide

PICTURE_SIDE = 1024


class AttentionMIL(nn.Module):
    def __init__(self, some_vectors: torch.Tensor, classes: int, hidden: int = 128) -> None:
        super().__init__()
        # Encoders differ widely in scale, so that no one learning rate would suit their raw vectors.
        self.register_buffer("mean", some_vectors.mean(0))
        self.register_buffer("deviation", some_vectors.std(0, correction=0) + 1e-6)
        self.project = nn.Sequential(nn.Linear(some_vectors.shape[1], hidden), nn.ReLU())
        self.attend = nn.Sequential(nn.Linear(hidden, hidden // 2), nn.Tanh(), nn.Linear(hidden // 2, 1))
        self.classify = nn.Linear(hidden, classes)

    def forward(self, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A score for each class, and each vector's share of the attention."""
        hidden = self.project((vectors - self.mean) / self.deviation)
        attention = self.attend(hidden)[:, 0].softmax(0)
        return self.classify(attention @ hidden), attention


def train(bags: Bags, label: str, classes: Sequence[Any], epochs: int, rate: float) -> AttentionMIL:
    loader = DataLoader(bags.to_torch(), batch_size=None, shuffle=True)
    some = torch.cat([bag["embedding"][:: len(bag["embedding"]) // 64 + 1].clone() for bag in loader])
    model = AttentionMIL(some, len(classes))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for epoch in range(epochs):
        loader.dataset.set_epoch(epoch)
        for bag in loader:
            # A text label arrives as the position of its class, and a number as itself.
            target = bag[label] if isinstance(classes[0], str) else torch.tensor(classes.index(bag[label].item()))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(bag["embedding"])[0], target).backward()
            optimizer.step()
    return model.requires_grad_(False)


def balanced_accuracy(model: AttentionMIL, bags: Bags, label: str, classes: Sequence[Any]) -> float:
    right: dict[Any, list[bool]] = {}
    for bag in bags:
        scores, _ = model(torch.from_numpy(bag["embedding"]))
        right.setdefault(bag[label], []).append(classes[scores.argmax()] == bag[label])
    return float(np.mean([np.mean(hits) for hits in right.values()]))


def draw_heatmap(bag: dict[str, Any], attention: np.ndarray, title: str, path: str) -> None:
    width, height, side = bag["level0_width"], bag["level0_height"], bag["level0_size"]
    scale = max(1, max(width, height) / PICTURE_SIDE)
    total, count = np.zeros((2, round(height / scale), round(width / scale)))
    for corner, share in zip(bag["coordinates"], attention * len(attention), strict=True):
        (left, top), (right, bottom) = np.round([corner / scale, (corner + side) / scale]).astype(int).clip(0)
        total[top:bottom, left:right] += share
        count[top:bottom, left:right] += 1  # samples may overlap
    figure = Figure((11, 1 + 4.8 * min(height / width, 2)), layout="constrained")
    panels, extent = figure.subplots(1, 2), (0, width, height, 0)
    try:
        with open_slide([bag["source"]]) as slide:
            pixels = slide.overview(scale).pixels
        for panel in panels:
            panel.imshow(pixels, extent=extent)
    except SourceError as error:
        print(f"The heatmap has no tissue under it, since {bag['source']} cannot be read: {error}")
    heat = panels[1].imshow(np.ma.divide(total, count), "viridis", vmin=0, alpha=0.7, extent=extent)
    figure.colorbar(heat, ax=panels, shrink=0.8, label="attention, in times the mean")
    for panel in panels:
        panel.set_axis_off()
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def cross_validate(arguments: argparse.Namespace) -> dict[str, Any]:
    dataset, label = open_dataset(arguments.dataset), arguments.label
    labels = {name: feature.classes for name, feature in dataset.features.items() if feature.label and feature.classes}
    if not (classes := labels.get(label)):
        raise UsageError(
            f"--label must name a label with classes. {dataset.folder} has: {', '.join(labels) or 'none'}."
        )
    if "level0_size" not in dataset.features:
        raise UsageError(f"{dataset.folder} has no level0_size to draw by. Make it with pipelines.wsi.")
    dataset = dataset.split(arguments.split).filter(pc.field(label).is_valid())
    slides = dataset.bags(labels=[label]).index.to_pylist()
    folds = sorted({slide.get("fold") for slide in slides} - {None})
    if len(folds) < 2:
        raise UsageError(f"{dataset.folder} has no two folds with a {label}. Make it with --folds=5.")
    name = arguments.slide or max(slides, key=lambda slide: classes.index(slide[label]))["slide_id"]
    shown = dataset.slide(name).bags(labels=[label])[0]

    result: dict[str, Any] = {"scores": []}
    for fold in folds:
        rest = dataset.filter(pc.field("fold") != fold).bags(labels=[label], max_size=arguments.max_size)
        held_out = dataset.filter(pc.field("fold") == fold).bags(labels=[label])
        model = train(rest, label, classes, arguments.epochs, arguments.learning_rate)
        result["scores"].append(balanced_accuracy(model, held_out, label, classes))
        print(f"fold {fold}: balanced accuracy {result['scores'][-1]:.2f} on {len(held_out)} slide(s)")
        if fold == shown["fold"]:  # the one model that has not seen the slide
            scores, attention = model(torch.from_numpy(shown["embedding"]))
            title = f"{name}: {label} {shown[label]}, predicted {classes[scores.argmax()]}"
            draw_heatmap(shown, attention.numpy(), title, arguments.heatmap)
            result |= {"bag": shown, "attention": attention.numpy()}
    print(f"mean {np.mean(result['scores']):.2f}; the attention on {name} is in {arguments.heatmap}")
    return result


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--label", required=True, help="a label with classes")
    parser.add_argument("--split", default="train", help="the split whose folds are used")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--learning_rate", type=float, default=5e-4)
    parser.add_argument("--max_size", type=int, default=4096, help="vectors drawn from a slide at each training step")
    parser.add_argument("--slide", help="the slide_id to draw; by default the first of the label's last class")
    parser.add_argument("--heatmap", default="attention.png")
    torch.manual_seed(0)
    try:
        return cross_validate(parser.parse_args(argv))
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
