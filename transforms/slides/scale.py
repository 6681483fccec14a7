"""Settles a slide's resolution, and which of its planes to read for the target."""

import math
from typing import NamedTuple

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.slides import Plane, Slide
from transforms.kernels.grid import Grid
from transforms.slides.settings import SlideSettings

# Outside these lie the defaults of image editors (72 dpi is 353 microns a pixel) and mistakes of unit.
PLAUSIBLE_MPP = (0.04, 40.0)
PLAUSIBLE_POWER = (0.5, 250.0)
MAX_GRID_SAMPLES = 20_000_000
MAX_TILE_READ_PIXELS = 8200**2
MAX_ENLARGEMENT = 1.1  # scanners sold as 20x give up to 0.55 microns a pixel
_MPP_AT_1X = 10.0


class Scale(NamedTuple):
    slide_mpp: tuple[float, float]  # at level 0
    origin: str  # of that resolution
    plane: Plane
    grid: Grid

    @property
    def sample_mpp(self) -> float:
        return float(np.multiply(self.slide_mpp, self.grid.downsample).dot(self.grid.scale)) / 2

    @property
    def level0_size(self) -> int:
        """A sample's side in level-0 pixels; the mean of its two, where those pixels are not square."""
        return round(self.grid.sample_size * float(np.dot(self.grid.downsample, self.grid.scale)) / 2)


def choose_scale(slide: Slide, table_mpp: float | None, settings: SlideSettings) -> Scale:
    mpp, origin = _resolution(slide, table_mpp, settings.assume_mpp)
    target = settings.mpp or mpp[0] * (_power(slide) or _MPP_AT_1X / mpp[0]) / (settings.magnification or 1)
    wanted = np.divide(target, mpp)
    plane, scale = _choose_plane(slide.planes, wanted, settings.mpp_tolerance)
    if plane is None:
        # Tiles that lie less than a stored pixel apart would share their position and id.
        most = min(MAX_ENLARGEMENT, settings.tile_size - settings.overlap)
        if min(scale) * most < 1 - 1e-6:
            flag = f"--mpp={settings.mpp:g}" if settings.mpp else f"--magnification={settings.magnification:g}"
            raise SourceError(
                "too_coarse",
                f"The scan has {max(mpp):.4g} microns per pixel ({origin}), which is too coarse to enlarge to {flag}. "
                f"Use --mpp={max(mpp):.4g} or more, or a larger --mpp_tolerance.",
            )
        plane = slide.planes[0]
    grid = _lay_grid(slide, plane, scale, settings)
    _check_limits(grid)
    return Scale(mpp, origin, plane, grid)


def _power(slide: Slide) -> float | None:
    power = slide.objective_power
    return power if power and PLAUSIBLE_POWER[0] <= power <= PLAUSIBLE_POWER[1] else None


def _resolution(slide: Slide, table_mpp: float | None, assumed: float | None) -> tuple[tuple[float, float], str]:
    if table_mpp:
        return (table_mpp, table_mpp), "table"
    if slide.mpp and all(PLAUSIBLE_MPP[0] <= value <= PLAUSIBLE_MPP[1] for value in slide.mpp):
        return slide.mpp, "file"
    if power := _power(slide):
        return (_MPP_AT_1X / power, _MPP_AT_1X / power), "objective power"
    if assumed:
        return (assumed, assumed), "assumed"
    remedy = "Give it with --assume_mpp, or in an mpp column of the label table."
    if slide.mpp:
        detail = f"The file states {slide.mpp[0]:.4g} x {slide.mpp[1]:.4g} microns per pixel, which is not plausible."
        raise SourceError("implausible_resolution", f"{detail} {remedy}")
    raise SourceError("no_resolution", f"The file does not state its resolution. {remedy}")


def _choose_plane(
    planes: tuple[Plane, ...], wanted: np.ndarray, tolerance: float
) -> tuple[Plane | None, tuple[float, float]]:
    """A plane that serves as it is, or else the nearest finer one and the scale to resample it by.

    Where even level 0 is too coarse, None and the scale that would enlarge it.
    """
    slack = tolerance + 1e-9
    usable = [plane for plane in planes if (plane.downsample <= wanted * (1 + slack)).all()]
    if not usable:
        return None, (float(wanted[0]), float(wanted[1]))
    # Of planes that are alike to a few per cent, the one on the smallest level is the cheapest to decode.
    if as_stored := [plane for plane in usable if (plane.downsample >= wanted * (1 - slack)).all()]:
        return min(as_stored, key=lambda p: (round(abs(math.log(p.downsample[0] / wanted[0])), 1), -p.level)), (1, 1)
    plane = max(usable, key=lambda plane: (round(math.log2(plane.downsample[0]), 1), plane.level))
    x, y = (wanted / plane.downsample).tolist()
    return plane, (x, y)


def _lay_grid(slide: Slide, plane: Plane, scale: tuple[float, float], settings: SlideSettings) -> Grid:
    corner, size = np.array(slide.bounds[:2]), np.array(slide.bounds[2:])
    start = np.ceil(corner / plane.downsample - 1e-6).astype(int)
    end = np.minimum(np.floor((corner + size) / plane.downsample + 1e-6).astype(int), plane.size)
    (x, y), (width, height) = start.tolist(), (end - start).tolist()
    return Grid(
        (x, y), (width, height), plane.downsample, scale, settings.tile_size, settings.sample_size, settings.overlap
    )


def _check_limits(grid: Grid) -> None:
    if not math.prod(grid.shape):
        width, height = np.divide(grid.extent, grid.scale).astype(int)
        detail = f"At the target resolution it is {width} x {height} pixels, less than one tile of {grid.tile_size}."
        raise SourceError("too_small", f"{detail} Use a smaller --sample_size or a finer --mpp.", "empty")
    if (samples := math.prod(grid.shape) * grid.samples_per_tile) > MAX_GRID_SAMPLES:
        detail = f"Its grid has {samples:,} samples, and the limit is {MAX_GRID_SAMPLES:,}."
        raise SourceError(
            "too_many_samples", f"{detail} Use less --overlap, a larger --sample_size or a coarser --mpp."
        )
    if math.prod(grid.tile_box_size) > MAX_TILE_READ_PIXELS:
        detail = "One tile would need {} x {} pixels of its smallest level.".format(*grid.tile_box_size)
        raise SourceError("tile_too_large", f"{detail} Use a smaller --tile_size or a finer --mpp.")
