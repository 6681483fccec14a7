"""What users call without Beam, on small and large inputs, beside the plain way: python -m benchmarks.kernels"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openslide
import simplejpeg
import threadpoolctl

from benchmarks.measure import ROOT, least_ms, measure, microtome, print_table
from benchmarks.slide_inputs import slide
from imaging_io import open_dataset
from imaging_io.dataset.arrays import encoded_arrays
from imaging_io.dataset.opening import Dataset
from imaging_io.slides import open_slide
from tests import classic
from transforms.kernels.classic_filter import classic_tissue
from transforms.kernels.hounsfield import rescale
from transforms.kernels.normalizer import Recipe, fit_normalizer
from transforms.kernels.resize import plan_resizing, resize
from transforms.kernels.window import window

# What is timed, ours, what it is set beside, that, and the inputs of both.
Pair = tuple[str, Callable[[Any], object], str, Callable[[Any], object], Sequence[Any]]


def _stains(samples: list[np.ndarray]) -> Iterator[Pair]:
    stains, strength = classic.macenko_fit(np.vstack(samples[:8]))
    plain = functools.partial(classic.macenko_apply, stains=stains, strength=strength)
    mosaic = np.vstack([np.hstack(samples[row : row + 8]) for row in range(0, 64, 8)])
    normalizer = fit_normalizer(samples[:24])
    for images in ([sample[:64, :64].copy() for sample in samples], samples[:40], [mosaic]):
        yield f"`Normalizer.apply`, {len(images[0])} px", normalizer.apply, "plain NumPy", plain, images
    each = fit_normalizer(samples[:24], recipe=Recipe(stain_fit="sample"))
    yield "the same, 256 px, fitting each", each.apply, "plain NumPy", classic.macenko, samples[:40]
    tissue = functools.partial(classic_tissue, threshold=0)
    yield "`classic_tissue`, 1024 px", tissue, "scikit-image", classic.tissue_coverage, [mosaic[:1024, :1024].copy()]


def _ct() -> Iterator[Pair]:
    def ours(stored: np.ndarray) -> np.ndarray:
        hounsfield = rescale(stored, 1, -1024, floor=-1000)
        layout = plan_resizing(stored.shape, (1, 1), (224, 224), None)
        return cv2.merge([window(resize(hounsfield, layout, "linear", -1000), -1000, 400, center=0.25)] * 3)

    plain = functools.partial(classic.ct_slice, slope=1, intercept=-1024)
    for side in (512, 2048):
        slices = list(np.random.default_rng(side).integers(0, 3000, (8, side, side), np.int16))
        yield f"`rescale`, `resize` and `window`, {side} px", ours, "plain NumPy", plain, slices


def _reading(path: Path, dataset: Dataset) -> Iterator[Pair]:
    corners = np.column_stack([dataset.index[axis] for axis in "xy"])
    with open_slide([str(path)]) as opened, openslide.OpenSlide(path) as peer:
        half = next(plane for plane in opened.planes if plane.downsample == (2, 2))

        def ours(some: np.ndarray) -> object:
            return opened.read(half, np.hstack([some // 2, np.full_like(some, 256)]))

        def theirs(some: np.ndarray) -> object:
            return [peer.read_region(corner, 0, (512, 512)).reduce(2) for corner in some.tolist()]

        yield "`Slide.read`, one box", ours, "OpenSlide", theirs, list(corners[::20, None])
        yield "the same, 200 boxes", ours, "OpenSlide", theirs, [corners[:200]]
    images = encoded_arrays(dataset.folder, dataset.index, {"image": dataset.features["image"]})
    stored = [bytes(image.data) for (image,) in images]

    def decode_all(_: object) -> None:
        for data in stored:
            simplejpeg.decode_jpeg(data)

    yield f"iterating {len(dataset):,} records", lambda _: all(dataset), "decoding alone", decode_all, [None]
    positions = np.random.default_rng(0).permutation(len(dataset))[:300].tolist()
    yield "`dataset[n]`", dataset.__getitem__, "decoding alone", lambda n: simplejpeg.decode_jpeg(stored[n]), positions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT / "build" / "bench", help="where slides are made and kept")
    path = slide(parser.parse_args().data.resolve(), "ycbcr")
    cv2.setNumThreads(1)
    threadpoolctl.threadpool_limits(1)
    rows = []
    with tempfile.TemporaryDirectory() as output:
        measure(microtome("wsi", input=path, output=output, stain="none"))
        dataset = open_dataset(output)
        for pairs in (_stains([record["image"] for record in dataset[::30]]), _ct(), _reading(path, dataset)):
            for name, ours, other, theirs, inputs in pairs:
                mine, beside = least_ms(ours, inputs), least_ms(theirs, inputs)
                rows.append([name, mine, other, beside, mine / beside])
    print_table(["call", "CPU ms", "beside", "CPU ms", "ours, times that"], rows)


if __name__ == "__main__":
    main()
