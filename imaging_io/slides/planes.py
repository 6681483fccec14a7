"""The geometry of a pyramid: its stored levels, and the planes that can be read from them."""

import math
from dataclasses import dataclass

import numpy as np

from imaging_io.errors import SourceError

MAX_SIDE = 1_000_000
MAX_PIXELS = 10**11
MAX_TILES = 8_000_000
# What is decoded in one piece: a tile, a strip or a whole plain image.
MAX_TILE_PIXELS = 100_000_000

Size = tuple[int, int]


@dataclass(frozen=True)
class Plane:
    """A stored level, as it is or shrunk by a power of two. Pairs are (x, y)."""

    level: int
    reduction: int
    size: Size
    downsample: tuple[float, float]  # level-0 pixels per plane pixel
    tile: Size  # what is decoded together, in plane pixels: one stored tile, or a few if its side does not divide


@dataclass(frozen=True)
class Level:
    """A stored level. Its tiles are numbered row by row."""

    size: Size
    tile: Size
    downsample: tuple[float, float] = (1.0, 1.0)

    def __post_init__(self) -> None:
        (width, height), (tile_width, tile_height) = self.size, self.tile
        if min(width, height, tile_width, tile_height) < 1:
            raise ValueError(f"The header claims {width} x {height} pixels in tiles of {tile_width} x {tile_height}")
        if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS or math.prod(self.grid) > MAX_TILES:
            raise SourceError(
                "too_large",
                f"The header claims {width} x {height} pixels in {math.prod(self.grid):,} tiles. The limits are "
                f"{MAX_SIDE:,} pixels a side, {MAX_PIXELS:,} in all and {MAX_TILES:,} tiles. Export the slide again.",
            )
        if tile_width * tile_height > MAX_TILE_PIXELS:
            raise SourceError(
                "too_large",
                f"The image is stored in one piece of {tile_width} x {tile_height} pixels, past the limit of "
                f"{MAX_TILE_PIXELS:,}. Convert it to a tiled TIFF, as with `vips tiffsave --tile --pyramid`.",
            )

    @property
    def grid(self) -> Size:
        """Columns and rows of tiles."""
        return -(-self.size[0] // self.tile[0]), -(-self.size[1] // self.tile[1])

    def tile_boxes(self, tiles: np.ndarray | None = None) -> np.ndarray:
        """The (x, y, width, height) of these tiles, or of all, less what lies past the edge."""
        rows, columns = np.divmod(np.arange(math.prod(self.grid)) if tiles is None else tiles, self.grid[0])
        corners = np.column_stack([columns, rows]) * self.tile
        return np.hstack([corners, np.minimum(self.tile, self.size - corners)])

    def span(self, reduction: int) -> Size:
        """The fewest columns and rows of tiles that shrink to a whole number of pixels."""
        across, down = (min(n, reduction // math.gcd(reduction, t)) for n, t in zip(self.grid, self.tile, strict=True))
        return across, down

    def plane(self, level: int, reduction: int) -> Plane:
        # Sizes round down, since a part pixel at the edge would mix in the tile's padding.
        size = self.size[0] // reduction, self.size[1] // reduction
        across, down = self.span(reduction)
        tile = -(-self.tile[0] * across // reduction), -(-self.tile[1] * down // reduction)
        return Plane(level, reduction, size, (self.downsample[0] * reduction, self.downsample[1] * reduction), tile)


def whole_downsample(base: Size, size: Size) -> tuple[float, float] | None:
    """The whole factor that gives `size` from `base` but for rounding, if there is one."""
    ratio = max(base) / max(*size, 1)
    for factor in (2.0 ** round(math.log2(ratio)), float(round(ratio))):
        if factor >= 1 and all(abs(full / factor - side) <= 1 for full, side in zip(base, size, strict=True)):
            return factor, factor
    return None


def true_downsample(base: Size, size: Size) -> tuple[float, float]:
    """Level-0 pixels per pixel of a level. The bare ratio of rounded sizes would drift across the slide."""
    return whole_downsample(base, size) or (base[0] / size[0], base[1] / size[1])


def is_reduction(base: Size, size: Size) -> bool:
    """Whether `size` is `base` made smaller at the same aspect, but for rounding."""
    return 0 < size[0] < base[0] and abs(size[0] * base[1] - size[1] * base[0]) <= 1.5 * sum(base)
