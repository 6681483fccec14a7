"""What travels with a slice or a volume, so that the steps after its reader need know nothing of its format."""

from collections.abc import Sequence
from typing import NamedTuple

from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.geometry import Geometry


class Scan(NamedTuple):
    calibrations: Sequence[Calibration]  # of each channel of a slice, or each slice of a volume
    spacing: tuple[float, float] | None  # mm between rows, mm between columns
    geometry: Geometry | None  # of a volume's slices
    grid: tuple[int, ...]  # the image's shape less its channels, as the last of our steps left it
    affine: Sequence[float] | None = None  # on that grid
    air: float | None = None  # the value of air, while the values are Hounsfield units
    shown: bool = False  # Window has run, so higher values are brighter
    patches: Sequence[tuple[int, ...]] | None = None  # the corners of those to cut, where planning thinned them

    def on_grid(self, grid: tuple[int, ...], affine: Sequence[float] | None) -> "Scan":
        return Scan(*self[:3], grid, affine, *self[5:])

    def with_values(self, air: float | None, shown: bool) -> "Scan":
        return Scan(*self[:5], air, shown, self.patches)

    @property
    def calibration(self) -> Calibration:
        """That of the middle plane."""
        return self.calibrations[len(self.calibrations) // 2]

    def calibrations_of(self, planes: int) -> Sequence[Calibration]:
        """One for each plane, even if a step has changed their number."""
        return self.calibrations if len(self.calibrations) == planes else [self.calibration] * planes
