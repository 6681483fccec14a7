"""The samples of a DICOM batch as 2-D planes. With --neighbors, several samples show the same plane."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.dicom.frames import Frame
from transforms.core.sample import Sample


class Scan(NamedTuple):
    """A DICOM sample's context."""

    frames: Sequence[Frame]  # behind each channel of a slice, or each slice of a volume
    air: float | None = None  # while its values are Hounsfield units
    shown: bool = False  # Window has run, so higher values are brighter

    @property
    def middle(self) -> Frame:
        return self.frames[len(self.frames) // 2]

    def frames_of(self, planes: int) -> Sequence[Frame]:
        """A frame for each plane, even if a step has changed their number."""
        return self.frames if len(self.frames) == planes else [self.middle] * planes


def as_channels(block: np.ndarray, indexes: Sequence[int]) -> np.ndarray:
    """Those planes of a block as (height, width, channels): a view, where they are adjacent."""
    first, count = indexes[0], len(indexes)
    is_run = list(indexes) == list(range(first, first + count))
    return (block[first : first + count] if is_run else block[list(indexes)]).transpose(1, 2, 0)


def map_planes(samples: Sequence[Sample], change: Callable[[np.ndarray, Frame, Scan], np.ndarray]) -> list[np.ndarray]:
    """The slices' images with each plane changed. A plane that samples share is changed once, and stays shared."""
    if all(sample.image.shape[-1] == 1 for sample in samples):
        return [change(sample.image[..., 0], sample.context.middle, sample.context)[..., None] for sample in samples]
    changed: list[np.ndarray] = []
    index_at: dict[int, int] = {}
    indexes: list[list[int]] = []
    for sample in samples:
        planes = sample.image.transpose(2, 0, 1)
        for plane, frame in zip(planes, sample.context.frames_of(len(planes)), strict=True):
            if index_at.setdefault(plane.ctypes.data, len(changed)) == len(changed):
                changed.append(change(np.ascontiguousarray(plane), frame, sample.context))
        indexes.append([index_at[plane.ctypes.data] for plane in planes])
    if len(changed) == sum(map(len, indexes)):  # none is shared, and so they need not be of one size
        return [np.stack([changed[index] for index in own]).transpose(1, 2, 0) for own in indexes]
    block = np.stack(changed)
    return [as_channels(block, own) for own in indexes]
