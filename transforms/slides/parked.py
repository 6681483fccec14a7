"""Leaves a unit's outlines and boxes in the work folder, since a local job holds every unit in memory."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from imaging_io import storage
from transforms.kernels.raster import Rings
from transforms.slides.marks import AreaMarks, BoxMarks, Marked, Marks

_CARRIED_BYTES = 4096  # so little travels with the unit


@dataclass(frozen=True)
class ParkedMarks(Marks):
    path: str

    def of(self, windows: np.ndarray, side: int) -> Iterator[Marked]:
        arrays = np.load(io.BytesIO(storage.read_bytes(self.path)))
        if "boxes" in arrays:
            return BoxMarks(self.classes, self.threshold, **arrays).of(windows, side)
        return AreaMarks(self.classes, self.threshold, Rings(**arrays)).of(windows, side)


def parked(marks: Marks, path: str) -> Marks:
    """Marks that are small to shuffle."""
    arrays = {}
    if isinstance(marks, BoxMarks):
        arrays = {"boxes": marks.boxes, "values": marks.values}
    elif isinstance(marks, AreaMarks):
        arrays = marks.rings._asdict()
    if sum(array.nbytes for array in arrays.values()) <= _CARRIED_BYTES:
        return marks
    np.savez(stream := io.BytesIO(), allow_pickle=False, **arrays)
    storage.write_bytes(path, stream.getvalue())
    return ParkedMarks(marks.classes, marks.threshold, path)
