"""GeoJSON, as QuPath writes it."""

import codecs
import functools
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import shapely

from imaging_io.annotations.json_stream import load_blocks
from imaging_io.annotations.shape import NOT_PIXELS, TMA_CORE, UNCLASSIFIED, Kind, Shape
from imaging_io.errors import SourceError

MAX_SHAPES = 2_000_000
MAX_VERTICES = 10_000_000  # of outlines; a detection's are not kept
MAX_FEATURE_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**20

_DETECTIONS = ("detection", "cell", "PathDetectionObject", "PathCellObject")
_TILES = ("tile", "PathTileObject")
_CORES = ("tmaCore", "tma_core", "TMACoreObject")


def geojson_shapes(stream: BinaryIO, path: str) -> list[Shape]:
    """Each feature becomes shapes as soon as it is parsed. Parsed whole, a file takes ten times its size in memory."""
    shapes = vertices = 0

    def too_much(what: str) -> SourceError:
        return SourceError("bad_annotations", f"{path} is past the limit of {what}. Export fewer or simpler shapes.")

    def counted(item: Any) -> tuple[Shape, ...]:
        nonlocal shapes, vertices
        found = []
        for shape in _own_shapes(item):
            found.append(shape)
            shapes += 1
            vertices += shapely.get_num_coordinates(shape.geometry) if shape.kind == "outlines" else 0
            if shapes > MAX_SHAPES or vertices > MAX_VERTICES:
                raise too_much(f"{MAX_SHAPES:,} shapes, or {MAX_VERTICES:,} vertices in outlines")
        children = (item.get("properties") or {}).get("childObjects")  # QuPath can nest its hierarchy
        return (*found, *gathered(children)) if children else tuple(found)

    def gathered(item: Any) -> Iterator[Shape]:
        if isinstance(item, tuple):
            yield from item
        elif isinstance(item, list):
            for feature in item:
                yield from gathered(feature)
        elif not isinstance(item, dict) or "type" not in item:
            raise ValueError("The JSON is not GeoJSON")
        else:
            yield from gathered(item["features"]) if item["type"] == "FeatureCollection" else counted(item)

    def blocks() -> Iterator[str]:
        pieces, since_feature = iter(functools.partial(stream.read, _BLOCK_BYTES), b""), 0
        first = next(pieces, b"")
        for text in codecs.iterdecode(itertools.chain([first], pieces), json.detect_encoding(first), "surrogatepass"):
            if (since_feature := 0 if '"Feature"' in text else since_feature + len(text)) > MAX_FEATURE_BYTES:
                raise too_much(f"{MAX_FEATURE_BYTES >> 20} MB for one feature")
            yield text

    def shrunk(item: Any) -> Any:
        return counted(item) if isinstance(item, dict) and item.get("type") == "Feature" else item

    return list(gathered(load_blocks(blocks(), _BLOCK_BYTES, shrunk)))


def _own_shapes(item: dict[str, Any]) -> Iterator[Shape]:
    geometry, properties = item.get("geometry", item), item.get("properties") or {}
    if not geometry:
        return
    kind = properties.get("objectType") or properties.get("object_type") or item.get("id")
    name = TMA_CORE if kind in _CORES else _class(properties)
    if kind in _TILES or (kind in _CORES and properties.get("isMissing")):
        unused: Kind = "tiles" if kind in _TILES else "missing_cores"
        yield Shape(name, unused)
    elif kind in _DETECTIONS:
        yield from _detection(name, list(_parts(geometry)))
    else:
        yield from (_drawn(name, *part) for part in _parts(geometry))


def _parts(geometry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The type and the coordinates of each single point, line and polygon."""
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _parts(part)
    elif kind in ("Point", "LineString", "Polygon"):
        yield kind, geometry["coordinates"]
    elif kind in ("MultiPoint", "MultiLineString", "MultiPolygon"):
        yield from ((kind.removeprefix("Multi"), part) for part in geometry["coordinates"])
    else:
        raise ValueError("The JSON holds a geometry that GeoJSON does not define")


def _drawn(name: str, kind: str, coordinates: Any) -> Shape:
    if kind == "Point" and coordinates:
        return Shape.point(name, *_numbers(coordinates[:2]))
    if kind == "Polygon" and coordinates and len(coordinates[0]) >= 3:
        shell, *holes = (_corners(ring) for ring in coordinates if len(ring) >= 3)
        return Shape(name, "outlines", shapely.Polygon(shell, holes))
    return Shape(name, "lines")


def _detection(name: str, parts: list[tuple[str, Any]]) -> Iterator[Shape]:
    """One box around all of its polygons."""
    if corners := [corner for kind, rings in parts if kind == "Polygon" and rings for corner in rings[0]]:
        xs, ys, *_ = map(sorted, map(_numbers, zip(*corners, strict=False)))  # quicker than min and max
        yield Shape(name, "detections", box=(xs[0], ys[0], xs[-1], ys[-1]))
    yield from (_drawn(name, *part) for part in parts if part[0] != "Polygon" or not corners)


def _numbers(values: Iterable[Any]) -> list[float]:
    try:
        numbers = list(map(float, values))
    except (TypeError, ValueError):
        raise ValueError(NOT_PIXELS) from None
    if not math.isfinite(sum(numbers)):
        raise ValueError(NOT_PIXELS)
    return numbers


def _corners(ring: Sequence[Sequence[Any]]) -> np.ndarray:
    xs, ys, *_ = zip(*ring, strict=False)
    return np.column_stack([_numbers(xs), _numbers(ys)])


def _class(properties: dict[str, Any]) -> str:
    # Not the object's own name, which is free text.
    stated = properties.get("classification") or properties.get("class") or properties.get("label")
    if isinstance(stated, dict):
        stated = stated.get("name") or ": ".join(stated.get("names", ()))
    return sys.intern(str(stated or "").strip() or UNCLASSIFIED)
