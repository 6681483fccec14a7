"""One thing that was drawn on a slide, whatever the file's format."""

from typing import Literal, NamedTuple

import shapely

UNCLASSIFIED = "unclassified"
TMA_CORE = "tma_core"  # the class of a QuPath TMA core, whatever its own
NOT_PIXELS = "A coordinate is not a number of pixels"
NO_AREA = shapely.Polygon()

# In the plural, as the summary counts them. Detections are what a program found, such as QuPath's cells.
Kind = Literal["outlines", "points", "detections", "lines", "tiles", "missing_cores"]
Box = tuple[float, float, float, float]  # x0, y0, x1, y1


class Shape(NamedTuple):
    name: str  # its class
    kind: Kind
    geometry: shapely.Geometry = NO_AREA  # of an outline
    box: Box | None = None  # all that is kept of a point or a detection, since there may be millions
    negative: bool = False  # a hole in its own class; in every class, if its own has no other outline

    @classmethod
    def point(cls, name: str, x: float, y: float) -> "Shape":
        return cls(name, "points", box=(x, y, x, y))
