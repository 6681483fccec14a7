"""What is peculiar to Aperio's SVS, and to the makers who copy it."""

import re
from collections.abc import Sequence

import numpy as np

from imaging_io.slides.planes import Level
from imaging_io.slides.source import TileTable, positive_number

# Stray bytes may lie on either side of a field.
_FIELD = re.compile(r"\|[^\w|]*(MPP|AppMag)\s*=\s*([\d.,]+(?:e[-+]?\d+)?)", re.ASCII | re.IGNORECASE)
# If level 0 lacks more tiles than this, the slide was scanned only in part, and the gaps are not damage.
_MOST_LOST_AT_LEVEL_0 = 64


def read_fields(description: str) -> dict[str, float | None]:
    """`mpp` and `appmag`, from "maker's words|AppMag = 20|MPP = 0.499"."""
    return {name.lower(): positive_number(value) for name, value in _FIELD.findall(description)}


def drop_spoilt_tiles(levels: Sequence[Level], tables: Sequence[TileTable]) -> None:
    """Marks the tiles that a scanner's fault has scrambled as absent, so that they are drawn from a finer level.

    Where a small level has an empty tile at its right or bottom edge, others along that edge decode without error
    but are scrambled. The scanner makes each level from the one before, so the smaller levels are scrambled there too.
    """
    empty = [table.ranges[:, 0, 1] == 0 for table in tables]
    if not any(each.any() for each in empty):
        return
    lost = empty[0] & (empty[0].sum() <= _MOST_LOST_AT_LEVEL_0)
    for number, level in enumerate(levels[1:], 1):
        own = empty[number] & _touched(level, levels[0], ~empty[0])
        rows, columns = np.divmod(np.arange(len(own)), level.grid[0])
        edges = [edge for edge in (columns == level.grid[0] - 1, rows == level.grid[1] - 1) if (own & edge).any()]
        lost = np.logical_or.reduce([own, *edges, _touched(level, levels[number - 1], lost)])
        tables[number].ranges[lost] = 0


def _touched(level: Level, finer: Level, marked: np.ndarray) -> np.ndarray:
    """Which of a level's tiles lie over the middle of a marked tile of a finer one."""
    boxes = finer.tile_boxes(np.flatnonzero(marked))
    middles = (boxes[:, :2] + boxes[:, 2:] / 2) * finer.downsample / level.downsample
    columns, rows = np.minimum(middles // level.tile, np.subtract(level.grid, 1)).astype(int).T
    return np.bincount(rows * level.grid[0] + columns, minlength=level.grid[0] * level.grid[1]) > 0
