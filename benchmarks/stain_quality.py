"""Measures stain normalisation on real images, through the slide job, beside torchstain's per-tile Macenko.

    python -m benchmarks.stain_quality IMAGE [IMAGE ...]

Each image should be H&E at about 0.5 microns a pixel, and from another lab. Needs torchstain and scikit-image.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from skimage.color import rgb2lab
from skimage.metrics import structural_similarity
from torchstain.numpy.normalizers.macenko import NumpyMacenkoNormalizer

from benchmarks.measure import measure, microtome, print_table
from imaging_io import open_dataset

Samples = dict[tuple[str, int, int], np.ndarray]  # by slide, column and row

_SIDE = 256
_TISSUE_LIGHTNESS = 85  # CIELAB L*, in the original
_RECIPES = {
    "Macenko (the default)": {},
    "Reinhard": {"stain": "reinhard"},
    "Vahadane": {"stain": "vahadane"},
    "Macenko, `--stain_fit=sample`": {"stain_fit": "sample"},
}


def run(images: list[Path], **flags: str) -> Samples:
    with tempfile.TemporaryDirectory() as folder:
        inputs, output = ",".join(str(image.resolve()) for image in images), f"{folder}/dataset"
        common = {"assume_mpp": 0.5, "mpp_tolerance": 0.2, "encoding": "raw"}
        measure(microtome("wsi", input=inputs, output=output, **common, **flags))
        return {(r["slide_id"], r["x"] // _SIDE, r["y"] // _SIDE): r["image"] for r in open_dataset(output)}


def with_torchstain(originals: Samples) -> Samples:
    normalizer, normalized = NumpyMacenkoNormalizer(), {}
    for key, sample in originals.items():
        try:
            normalized[key] = normalizer.normalize(sample, stains=False)[0]
        except (np.linalg.LinAlgError, IndexError):
            print(f"torchstain failed on {key}, which counts as unchanged")
            normalized[key] = sample
    return normalized


def colour_spread(before: Samples, after: Samples) -> float:
    """The root mean square distance of the images' median tissue colours from their mean."""
    tissue: dict[str, list[np.ndarray]] = {}
    for key, lab in after.items():
        tissue.setdefault(key[0], []).append(lab[before[key][..., 0] < _TISSUE_LIGHTNESS])
    return float(np.linalg.norm(np.std([np.median(np.concatenate(p), axis=0) for p in tissue.values()], axis=0)))


def similarity(before: Samples, after: Samples) -> float:
    """The SSIM of lightness, as the mean over images."""
    scores: dict[str, list[float]] = {}
    for key, lab in after.items():
        scores.setdefault(key[0], []).append(structural_similarity(before[key][..., 0], lab[..., 0], data_range=100))
    return float(np.mean([np.mean(of_image) for of_image in scores.values()]))


def seam(samples: Samples) -> float:
    """The mean jump in colour across the border of two samples, as a multiple of that between two rows beside it."""
    across, beside = [], []
    for (slide, column, row), first in samples.items():
        for neighbour, axis in (((slide, column + 1, row), 1), ((slide, column, row + 1), 0)):
            if neighbour in samples:
                inner, last = (first.take(at, axis).mean(axis=0) for at in (-9, -1))
                next_inner, following = first.take(-8, axis).mean(axis=0), samples[neighbour].take(0, axis).mean(axis=0)
                across.append(np.linalg.norm(last - following))
                beside.append(np.linalg.norm(inner - next_inner))  # also the border of a JPEG block
    return float(np.mean(across) / np.mean(beside))


def worst_noise_gain(before: Samples, after: Samples) -> float:
    """The most by which the steps in lightness between neighbouring pixels grew, in any sample."""
    return max(float(np.diff(after[key][..., 0]).std() / np.diff(lab[..., 0]).std()) for key, lab in before.items())


def in_lab(samples: Samples) -> Samples:
    return {key: rgb2lab(sample).astype(np.float32) for key, sample in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, nargs="+")
    images = parser.parse_args().images
    originals = run(images, stain="none")
    results = {"As scanned": originals, "torchstain, per tile": with_torchstain(originals)}
    results |= {name: run(images, **flags) for name, flags in _RECIPES.items()}
    before, rows = in_lab(originals), []
    for name, samples in results.items():
        after = in_lab(samples)
        ssim = f"{similarity(before, after):.3f}"
        rows.append([name, colour_spread(before, after), ssim, seam(after), worst_noise_gain(before, after)])
    print(f"{len(originals)} samples of {len({key[0] for key in originals})} images\n")
    print_table(["method", "colour spread", "SSIM", "seam", "worst noise gain"], rows)


if __name__ == "__main__":
    main()
