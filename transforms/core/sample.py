"""One record to be: its arrays and its features."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from imaging_io.dataset.manifest import BOX_CLASSES, BOXES, Role
from imaging_io.errors import UsageError
from imaging_io.volumes.scan import Scan

_ARRAY_NAME = re.compile(r"[a-z][a-z0-9_]{0,15}")  # it is part of a file's name in a WebDataset, which lowers its case


class Array(NamedTuple):
    """An array beside a sample's image. Intensities and labels lie on the image's grid, with channels last."""

    values: np.ndarray
    role: Role
    classes: tuple[str, ...] | None = None  # of labels: the name of each value, from 0


class BoxList(list[float]):
    """A sample's `boxes` as a job gives them. It knows its image's size, which shows when a step has left it behind."""

    grid: tuple[int, ...]

    @classmethod
    def of(cls, corners: np.ndarray, grid: Sequence[int]) -> "BoxList":
        # As float32, which a TFRecord holds, so that every format and the index agree.
        boxes = cls(corners.astype(np.float32).ravel().tolist())
        boxes.grid = tuple(grid)
        return boxes


class Sample(NamedTuple):
    """Pixels of shape ([depth,] height, width, channels), other arrays by name, and the record's features."""

    image: np.ndarray
    features: Mapping[str, Any]  # int, float, str or a list of one of these; None is an absent feature
    source: str = ""
    scan: Scan | None = None  # of CT and MR, for later steps; never stored
    arrays: Mapping[str, Array] = {}

    def with_image(self, image: np.ndarray) -> "Sample":
        return Sample(image, *self[1:])

    def with_features(self, **features: Any) -> "Sample":
        return self._replace(features={**self.features, **features})

    def without_stale_affine(self) -> "Sample":
        """A step that crops the image and leaves `affine` as it was has made that untrue."""
        if not self.scan or self.image.shape[:-1] == self.scan.grid or self.scan.affine is None:
            return self
        is_stale = np.array_equal(self.features.get("affine", ()), self.scan.affine)
        return self.with_features(affine=None) if is_stale else self

    def with_checked_boxes(self) -> "Sample":
        """For a job that has boxes. A step may have given new ones, flat or as (n, 4)."""
        boxes, name, grid = self.features.get(BOXES), self.features.get("id"), self.image.shape[:-1]
        if not isinstance(boxes, BoxList):
            boxes = BoxList.of(np.asarray(() if boxes is None else boxes), grid)
        if boxes and boxes.grid != grid:
            raise UsageError(
                f"The boxes of {name} lie on the grid {boxes.grid}, but a step has changed its image's to {grid}. "
                "Move them in that step too, with sample.with_features(boxes=...)."
            )
        classes = np.ravel(self.features.get(BOX_CLASSES, ())).tolist()
        if len(boxes) != 4 * len(classes):
            raise UsageError(f"A step must leave {name} four numbers in {BOXES} for each item of {BOX_CLASSES}.")
        return self.with_features(**{BOXES: boxes, BOX_CLASSES: classes})

    def with_array(
        self, name: str, values: ArrayLike, role: Role | None = None, classes: Sequence[str] | None = None
    ) -> "Sample":
        """With another array to store.

        Without a `role`, a flat array is a vector. A boolean one, one with `classes` and one named `mask` hold labels.
        Any other holds intensities.
        """
        if not _ARRAY_NAME.fullmatch(name) or name == "image":
            raise UsageError(f"An array cannot be named {name!r}. Use up to 16 of a-z, 0-9 and _, and not 'image'.")
        array, known = np.asarray(values), self.arrays.get(name)
        classes = known.classes if known and classes is None else classes
        is_labels = name == "mask" or array.dtype == bool or classes is not None
        role = role or (
            known.role if known else "vector" if array.ndim == 1 else "labels" if is_labels else "intensities"
        )
        if role not in get_args(Role) or array.dtype.kind not in "biuf" or not array.size:
            raise UsageError(f"The array {name!r} must hold numbers, with a role among {', '.join(get_args(Role))}.")
        array = _vector(name, array) if role == "vector" else _on_grid(name, array, self.image.shape[:-1])
        array = _labels(name, array, classes) if role == "labels" else array
        return self._replace(arrays={**self.arrays, name: Array(array, role, tuple(classes) if classes else None)})


def _vector(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim != 1:
        raise UsageError(f"The vector {name!r} has the shape {array.shape}. Flatten it.")
    return array.astype(np.float32)


def _on_grid(name: str, array: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    array = array[..., None] if array.shape == grid else array
    if array.shape[:-1] != grid:
        raise UsageError(
            f"The array {name!r} has the shape {array.shape}, but its image's grid is {grid}. Give it that grid, or "
            "flatten it to a vector."
        )
    return array


def _labels(name: str, array: np.ndarray, classes: Sequence[str] | None) -> np.ndarray:
    labels, count = array.astype(np.uint8), min(len(classes or ()) or 256, 256)
    if (
        array.shape[-1] != 1
        or labels.max() >= count
        or (array.dtype not in (bool, np.uint8) and (labels != array).any())
    ):
        raise UsageError(f"The labels {name!r} must be one channel of whole numbers from 0 to {count - 1}.")
    return labels
