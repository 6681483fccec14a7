"""Annotation files: QuPath GeoJSON, ASAP XML and Aperio XML."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely

from imaging_io import storage
from imaging_io.errors import SourceError, blame_source
from imaging_io.names import caseless
from imaging_io.storage import FileInfo

ANNOTATION_EXTENSIONS = (".geojson", ".json", ".xml")
MAX_ANNOTATION_BYTES = 64 * 2**20
UNCLASSIFIED = "unclassified"
TMA_CORE = "tma_core"  # the class of a QuPath TMA core, whatever its own

_NO_AREA = shapely.Polygon()
_DETECTIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
_CORES = ("tmaCore", "tma_core", "TMACoreObject")


class Shape(NamedTuple):
    name: str  # its class
    geometry: shapely.Geometry
    negative: bool = False  # a hole in its own class; in every class, if its own has no other outline


def read_annotations(
    file: FileInfo, origin: tuple[float, float] = (0, 0), named: Collection[str] = ()
) -> dict[str, shapely.Geometry]:
    """The area of each class in OpenSlide's level-0 pixels. Points and lines have none, and are left out.

    `origin` is the corner of the slide's bounds, from which QuPath counts. ASAP and Aperio count from (0, 0).
    A class of holes (Ignore*) or of frames (TMA cores) is returned only if it is among `named`.
    """
    with _shapes_of(file) as shapes:
        areas = _merge(shapes, named, file.path)
    shift = (0, 0) if _is_xml(file) else origin
    return {name: shapely.transform(area, lambda points: points + shift) for name, area in areas.items()}


def read_classes(file: FileInfo, named: Collection[str] = ()) -> set[str]:
    """The classes that have an outline. Several times quicker than working out their areas."""
    with _shapes_of(file) as shapes:
        return _regions(_roles(shapes), named)


def _roles(shapes: list[Shape]) -> dict[str, Literal["region", "hole", "frame"]]:
    """What each outlined class stands for. It goes by name in every format, since files are converted between them."""
    names = {shape.name for shape in shapes if not (shape.negative or shape.geometry.is_empty)}
    # The normal tissue inside a tumour is _2 in CAMELYON16, and "normal" beside "metastases" in CAMELYON17.
    holes = {"exclusion", "exclude", "_2"} | ({"normal"} if "metastases" in map(caseless, names) else set())

    def role(name: str) -> Literal["region", "hole", "frame"]:
        if name in (TMA_CORE, "region*"):  # QuPath draws these around the annotations
            return "frame"
        return "hole" if name in holes or name.endswith("*") else "region"  # a star is QuPath's mark for "ignore"

    return {name: role(caseless(name)) for name in names}


def _regions(roles: Mapping[str, str], named: Collection[str]) -> set[str]:
    return {name for name, role in roles.items() if role == "region" or caseless(name) in map(caseless, named)}


def _is_xml(file: FileInfo) -> bool:
    return file.path.lower().endswith(".xml")


@contextmanager
def _shapes_of(file: FileInfo) -> Iterator[list[Shape]]:
    """Whatever goes wrong within the block is the file's fault too."""
    if file.size > MAX_ANNOTATION_BYTES:
        detail = f"{file.path} is past the limit of {MAX_ANNOTATION_BYTES >> 20} MB. Export the regions without cells."
        raise SourceError("bad_annotations", detail)
    remedy = f"{file.path} cannot be used. Export it again as QuPath GeoJSON, ASAP XML or Aperio XML."
    with blame_source("bad_annotations", remedy):
        data = storage.read_bytes(file.path)
        shapes = _xml_shapes(ElementTree.fromstring(data)) if _is_xml(file) else _geojson_shapes(json.loads(data))
        yield [shape._replace(name=unicodedata.normalize("NFC", shape.name)) for shape in shapes]


def _merge(shapes: list[Shape], named: Collection[str], path: str) -> dict[str, shapely.Geometry]:
    drawn: dict[str, list[shapely.Geometry]] = defaultdict(list)
    cut: dict[str, list[shapely.Geometry]] = defaultdict(list)
    for name, geometry, negative in shapes:
        if not (np.abs(shapely.get_coordinates(geometry)) < 1e9).all():
            raise ValueError("A coordinate is not a number of pixels")
        # Freehand outlines cross themselves. "structure" keeps all that such a loop encloses.
        valid = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
        if valid.area:
            (cut if negative else drawn)[name].append(valid)
    if shapes and not drawn:
        raise ValueError("The file marks no area, only points, lines, detections or negative regions")
    roles = _roles(shapes)
    regions = sorted(_regions(roles, named) & drawn.keys())
    if drawn and not regions and not named:
        detail = f"{path} marks no area but {', '.join(sorted(drawn))}, which count as holes or frames."
        raise SourceError("bad_annotations", f"{detail} Name the classes that are regions in --roi_classes.")
    cut_from_all = [hole for name, holes in cut.items() if name not in drawn for hole in holes]
    excluded = [hole for name, holes in drawn.items() if roles[name] == "hole" for hole in holes]
    areas = {
        name: _area(drawn[name], cut.get(name, []) + cut_from_all + ([] if roles[name] == "hole" else excluded))
        for name in regions
    }
    return {name: area for name, area in areas.items() if area.area}


def _area(parts: list[shapely.Geometry], holes: list[shapely.Geometry]) -> shapely.Geometry:
    """The parts less the holes. A part drawn within a hole is an island, and keeps all but the holes within it."""
    if not holes:
        return shapely.union_all(parts)
    tree, kept = shapely.STRtree(holes), []
    for part in parts:
        cutting = [hole for hole in tree.geometries[tree.query(part)] if not hole.contains_properly(part)]
        kept.append(part.difference(shapely.union_all(cutting)) if cutting else part)
    return shapely.union_all(kept)


def _geojson_shapes(item: Any) -> Iterator[Shape]:
    if isinstance(item, list):
        for feature in item:
            yield from _geojson_shapes(feature)
    elif not isinstance(item, dict) or "type" not in item:
        raise ValueError("The JSON is not GeoJSON")
    elif item["type"] == "FeatureCollection":
        yield from _geojson_shapes(item["features"])
    else:
        geometry, properties = item.get("geometry", item), item.get("properties") or {}
        kind = properties.get("objectType") or properties.get("object_type") or item.get("id")
        if geometry:
            has_no_area = kind in _DETECTIONS or (kind in _CORES and properties.get("isMissing"))
            polygons = [] if has_no_area else list(_geojson_polygons(geometry))
            name = TMA_CORE if kind in _CORES else _geojson_class(properties)
            yield from (Shape(name, polygon) for polygon in polygons or [_NO_AREA])
        yield from _geojson_shapes(properties.get("childObjects") or [])  # QuPath can nest its hierarchy


def _geojson_polygons(geometry: dict[str, Any]) -> Iterator[shapely.Geometry]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _geojson_polygons(part)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in geometry["coordinates"] if kind == "MultiPolygon" else [geometry["coordinates"]]:
            if rings and len(rings[0]) >= 3:
                shell, *holes = (np.array(ring, float)[:, :2] for ring in rings if len(ring) >= 3)
                yield shapely.Polygon(shell, holes)
    elif kind not in ("Point", "MultiPoint", "LineString", "MultiLineString"):
        raise ValueError("The JSON holds a geometry that GeoJSON does not define")


def _geojson_class(properties: dict[str, Any]) -> str:
    # Not the object's own name, which is free text.
    stated = properties.get("classification") or properties.get("class") or properties.get("label")
    if isinstance(stated, dict):
        stated = stated.get("name") or ": ".join(stated.get("names", ()))
    return str(stated or "").strip() or UNCLASSIFIED


def _xml_shapes(root: ElementTree.Element) -> Iterator[Shape]:
    if root.tag == "ASAP_Annotations":
        return _asap_shapes(root)
    if root.tag == "Annotations":
        return _aperio_shapes(root)
    raise ValueError("The XML is neither ASAP's nor Aperio's")


def _points(elements: list[ElementTree.Element]) -> np.ndarray:
    # Both programs write numbers in the user's locale.
    return np.array([[float(at.attrib[axis].replace(",", ".")) for axis in "XY"] for at in elements]).reshape(-1, 2)


def _asap_shapes(root: ElementTree.Element) -> Iterator[Shape]:
    for annotation in root.iter("Annotation"):
        corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        is_area = annotation.get("Type", "").lower() not in ("dot", "pointset", "measurement") and len(corners) >= 3
        group = annotation.get("PartOfGroup", "").strip()
        geometry = shapely.Polygon(_points(corners)) if is_area else _NO_AREA
        yield Shape(UNCLASSIFIED if group in ("", "None") else group, geometry)


def _aperio_shapes(root: ElementTree.Element) -> Iterator[Shape]:
    for layer in root.iter("Annotation"):
        names, holes = set(), []
        for region in layer.iter("Region"):
            if region.get("NegativeROA", "0").lower() in ("1", "true"):
                holes.append(_aperio_geometry(region))
            else:
                names.add(name := _aperio_class(layer, region))
                yield Shape(name, _aperio_geometry(region))
        yield from (Shape(name, hole, negative=True) for name in sorted(names) or [""] for hole in holes)


def _aperio_class(layer: ElementTree.Element, region: ElementTree.Element) -> str:
    values = (attribute.get("Value") for attribute in region.iter("Attribute"))
    stated = (text.strip() for text in (layer.get("Name"), region.get("Text"), *values) if text)
    return next(filter(None, stated), f"layer {layer.get('Id', '')}".strip())


def _aperio_geometry(region: ElementTree.Element) -> shapely.Geometry:
    points, kind = _points([*region.iter("Vertex"), *region.iter("V")]), region.get("Type", "0").lower()
    if len(points) >= 2 and kind in ("2", "ellipse"):  # given by the corners of its box
        low, high = points.min(axis=0), points.max(axis=0)
        angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
        return shapely.Polygon((low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)]))
    if len(points) == 2 and kind in ("1", "rectangle"):
        return shapely.box(*points.ravel())
    is_area = kind not in ("3", "4", "5", "ruler", "pin")  # arrows, rulers and counters
    return shapely.Polygon(points) if is_area and len(points) >= 3 else _NO_AREA
