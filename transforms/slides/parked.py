"""Leaves a unit's outlines and boxes in the work folder, since a local job holds every unit in memory."""

import io
from dataclasses import dataclass

import numpy as np
import shapely

from imaging_io import storage
from transforms.slides.marks import AreaMarks, BoxMarks, Marks

_CARRIED_BYTES = 4096  # so little travels with the unit


@dataclass(frozen=True)
class ParkedMarks(Marks):
    path: str

    def within(self, windows: np.ndarray) -> Marks:
        arrays = np.load(io.BytesIO(storage.read_bytes(self.path)))
        if "boxes" in arrays:
            return BoxMarks(self.classes, self.threshold, arrays["boxes"], arrays["values"])
        areas = {int(value): shapely.from_wkb(area.tobytes()) for value, area in arrays.items()}
        return AreaMarks(self.classes, self.threshold, areas)


def parked(marks: Marks, path: str) -> Marks:
    """Marks that are small to shuffle. Their `within` gives the real ones back."""
    arrays = {}
    if isinstance(marks, BoxMarks):
        arrays = {"boxes": marks.boxes, "values": marks.values}
    elif isinstance(marks, AreaMarks):
        arrays = {str(value): np.frombuffer(area.wkb, np.uint8) for value, area in marks.areas.items()}
    if sum(array.nbytes for array in arrays.values()) <= _CARRIED_BYTES:
        return marks
    np.savez(stream := io.BytesIO(), allow_pickle=False, **arrays)
    storage.write_bytes(path, stream.getvalue())
    return ParkedMarks(marks.classes, marks.threshold, path)
