"""--patch_size: a resized volume as patches, each with its own affine, arrays and region."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from imaging_io.dataset.manifest import REGION
from transforms.core.sample import Sample
from transforms.volumes.features import PATCH_CORNER
from transforms.volumes.masks import count_voxels, region_of
from transforms.volumes.planes import scan_of

Corner = tuple[int, ...]


def patch_starts(shape: Sequence[int], size: Sequence[int]) -> list[list[int]]:
    """Along each axis: the fewest patches that cover it, evenly spread. So they overlap, and are not padded."""
    counts = [math.ceil(side / length) for side, length in zip(shape, size, strict=True)]
    return [
        [(side - length) * at // max(count - 1, 1) for at in range(count)]
        for side, length, count in zip(shape, size, counts, strict=True)
    ]


def patch_corners(shape: Sequence[int], size: Sequence[int]) -> list[Corner]:
    return list(itertools.product(*patch_starts(shape, size)))


def patch_id(volume_id: str, corner: Corner) -> str:
    return "_".join(map(str, (volume_id, *corner)))


def patch_of(values: np.ndarray, corner: Corner, size: Sequence[int], fill: float = 0) -> np.ndarray:
    """A view, unless the volume is smaller than a patch. Then `fill` lies beyond its far ends."""
    part = values[tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))]
    missing = [(0, length - side) for length, side in zip((*size, *part.shape[3:]), part.shape, strict=True)]
    return np.pad(part, missing, constant_values=fill) if np.any(missing) else part


def cut_patches(volume: Sample, size: tuple[int, int, int], fill: float, lists: Sequence[str]) -> Iterator[Sample]:
    """Those that planning kept. `lists` names the labels that have an item for each plane."""
    scan, whole = scan_of(volume), volume.features
    for corner in patch_corners(volume.image.shape[:3], size) if scan.patches is None else scan.patches:
        features = {**whole, "id": patch_id(whole["id"], corner), PATCH_CORNER: list(corner)}
        if whole["affine"] is not None:
            affine = np.array(whole["affine"]).reshape(4, 4)
            affine[:, 3] = affine @ (*corner, 1)
            features["affine"] = affine.ravel().tolist()
        first, planes = corner[whole["slice_axis"]], size[whole["slice_axis"]]
        features |= {name: whole[name][first : first + planes] for name in lists if whole.get(name)}
        arrays = {
            name: array if array.role == "vector" else array._replace(values=patch_of(array.values, corner, size))
            for name, array in volume.arrays.items()
        }
        if REGION in whole and (mask := arrays.get("mask")) and mask.classes:
            features |= region_of(count_voxels(mask.values[..., 0]), mask.classes)
        image = patch_of(volume.image, corner, size, fill)
        yield Sample(image, features, volume.source, scan.on_grid(size, features["affine"]), arrays)
