"""Where the slices of a stack lie in the patient."""

import math
from statistics import median_low
from typing import NamedTuple

import numpy as np

_WIDEST_STEP_MM = 10  # between the slices of any protocol


class Geometry(NamedTuple):
    """Where the slices of a stack lie."""

    axes: np.ndarray  # 3 x 3; its columns are the unit normal, the direction down a column and that along a row
    origin: np.ndarray  # the first slice's corner
    offsets: np.ndarray  # of each slice from there along those axes, in mm
    rounding: float = 0  # how far the rounding of positions may have moved a slice along the normal, in mm

    @property
    def gaps(self) -> np.ndarray:
        return np.diff(self.offsets[:, 0])

    @property
    def is_even(self) -> bool:
        return len(self.offsets) < 3 or self._fitted(np.arange(len(self.offsets))) is not None

    @property
    def heights(self) -> np.ndarray:
        """Along the normal. Where the slices are evenly spaced but for missing ones, these are their even places."""
        gaps = self.gaps
        usual = gaps[gaps < 1.5 * median_low(gaps)].mean()
        fitted = self._fitted(np.cumsum([0, *np.maximum(np.rint(gaps / usual), 1)]))
        return self.offsets[:, 0] if fitted is None else fitted

    def _fitted(self, places: np.ndarray) -> np.ndarray | None:
        """Heights in proportion to `places`, if each slice is within a tenth of a gap, or rounding, of its own."""
        heights = self.offsets[:, 0]
        gap = heights[-1] / places[-1]
        tolerance = max(gap / 10, min(self.rounding, 0.4 * gap))
        return places * gap if np.abs(heights - places * gap).max() <= tolerance else None

    @property
    def usual_gaps(self) -> np.ndarray:
        """What each gap would be with no slice missing. That goes by the gaps around it, as protocols change step."""
        gaps = self.gaps.tolist()
        sides = ((gaps[max(at - 3, 0) : at], gaps[at + 1 : at + 4]) for at in range(len(gaps)))
        usual = [max(map(median_low, filter(None, both)), default=gaps[0]) for both in sides]
        return np.minimum(usual, gaps)

    def long_gaps(self, most_missing: int) -> list[int]:
        """The slices above which more than this many are missing."""
        if self.is_even:
            return []
        gaps = self.gaps
        # Two equal gaps in a row are a step of their own, however few slices have it.
        repeats = np.isclose(gaps[1:], gaps[:-1], rtol=0.05) & (gaps[1:] <= _WIDEST_STEP_MM)
        is_step = np.append(repeats, False) | np.append(False, repeats)
        return np.flatnonzero((np.rint(gaps / self.usual_gaps) - 1 > most_missing) & ~is_step).tolist()

    @property
    def tilt(self) -> float:
        """Degrees between the slices' normal and the line that they follow."""
        along, down, across = self.offsets[-1]
        return math.degrees(math.atan2(math.hypot(down, across), along))


def plane_corners(planes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The centres of the four outermost pixels of planes that each have a first pixel and two steps: down, across."""
    pixels = [(1, row, column) for row in (0, shape[0] - 1) for column in (0, shape[1] - 1)]
    return (np.array(pixels) @ planes).reshape(-1, 3)
