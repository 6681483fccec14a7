"""Annotation files (QuPath GeoJSON, ASAP XML, Aperio XML) and mask images, found by their slide's name."""

import functools
import io
import json
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely

from imaging_io import storage
from imaging_io.errors import SourceError, UsageError, blame_source
from imaging_io.storage import FileInfo

ANNOTATION_EXTENSIONS = (".geojson", ".json", ".xml")
MASK_EXTENSIONS = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".npy")
MAX_ANNOTATION_BYTES = 256 * 2**20
MAX_MASK_PIXELS = 100_000_000
UNCLASSIFIED = "unclassified"

# What exporters put between a slide's id and their own extension: the slide's extension, or a word for the content.
_SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|ndpi|mrxs|scn|bif|vms|vmu|czi|qptiff|png|jpe?g)$|[._ -](annotations?|(tissue[_-])?mask|tissue)$"
)
# A listing serves this long, so that a cohort costs a few listings, and a long-lived process still sees new files.
_LISTING_SECONDS = 60


class Shape(NamedTuple):
    name: str  # its class
    geometry: shapely.Geometry
    negative: bool = False  # cut out of its class


def find_file(folder: str, slide_id: str, extensions: tuple[str, ...]) -> FileInfo | None:
    """The file at or below `folder` that is named after this slide, in any letter case."""
    for attempt in range(2):
        listed_at, index = _index(folder, extensions)
        age, matches = time.monotonic() - listed_at, index.get(slide_id.casefold(), [])
        found = [storage.stat(path) for rank, path in matches if rank == min(matches)[0]]
        if attempt or age < (_LISTING_SECONDS if all(found) and found else 0.001 * len(index)):
            break
        _index.cache_clear()
    files = [file for file in found if file]
    if len(files) > 1:
        files = [file for file in files if posixpath.basename(file.path).startswith(slide_id)] or files
    if len(files) > 1:
        raise SourceError("ambiguous_file", f"Both {files[0].path} and {files[1].path} name this slide. Remove one.")
    return files[0] if files else None


@functools.lru_cache(maxsize=4)
def _index(folder: str, extensions: tuple[str, ...]) -> tuple[float, dict[str, list[tuple[int, str]]]]:
    """The paths that may belong to each id, with how many suffixes had to go."""
    index = defaultdict(list)
    single = storage.stat(folder)
    for file in sorted([single] if single else storage.walk(folder)):
        stem, extension = posixpath.splitext(posixpath.basename(file.path).casefold())
        if extension in extensions:
            for rank in range(3):
                index[stem].append((rank, file.path))
                stem, changed = _SUFFIX.subn("", stem)
                if not changed:
                    break
    if not index:
        raise UsageError(f"There is no {', '.join(extensions)} file in {folder}. Check the path.")
    return time.monotonic(), dict(index)


def read_annotations(file: FileInfo, origin: tuple[float, float] = (0, 0)) -> dict[str, shapely.Geometry]:
    """The area of each class in OpenSlide's level-0 pixels. Points and lines have none, and are left out.

    `origin` is the corner of the slide's bounds, from which QuPath counts. ASAP and Aperio count from (0, 0).
    """
    if file.size > MAX_ANNOTATION_BYTES:
        detail = f"{file.path} is past the limit of {MAX_ANNOTATION_BYTES >> 20} MB. Export the regions without cells."
        raise SourceError("bad_annotations", detail)
    remedy = f"Export {file.path} again as QuPath GeoJSON, ASAP XML or Aperio XML."
    with blame_source("bad_annotations", remedy):
        data = storage.read_bytes(file.path)
        is_xml = file.path.lower().endswith(".xml")
        areas = _merge(_xml_shapes(ElementTree.fromstring(data)) if is_xml else _geojson_shapes(json.loads(data)))
        return (
            areas if is_xml else {name: shapely.transform(area, lambda xy: xy + origin) for name, area in areas.items()}
        )


def _merge(shapes: Iterator[Shape]) -> dict[str, shapely.Geometry]:
    drawn, cut = defaultdict(list), defaultdict(list)
    for name, geometry, negative in shapes:
        if not (np.abs(shapely.get_coordinates(geometry)) < 1e9).all():
            raise ValueError("A coordinate is not a number of pixels")
        # Freehand outlines cross themselves. "structure" keeps all that such a loop encloses.
        valid = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
        if valid.area:
            (cut if negative else drawn)[name].append(valid)
    areas = {}
    for name in sorted(drawn):
        # A shape that lies within a negative one is an island, and stays.
        holes = shapely.union_all(cut[name])
        islands = [part for part in drawn[name] if holes.contains_properly(part)] if cut[name] else []
        outer = shapely.union_all(drawn[name])
        area = shapely.union_all([outer.difference(holes), *islands]) if cut[name] else outer
        if area.area:
            areas[name] = area
    return areas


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
        if geometry and kind not in ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject"):
            for polygon in _geojson_polygons(geometry):
                yield Shape(_geojson_class(properties), polygon)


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
    stated = properties.get("classification")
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
    shapes, holes = [], []
    for annotation in root.iter("Annotation"):
        corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        if annotation.get("Type", "").lower() not in ("dot", "pointset", "measurement") and len(corners) >= 3:
            group = annotation.get("PartOfGroup", "").strip()
            shape = Shape(UNCLASSIFIED if group in ("", "None") else group, shapely.Polygon(_points(corners)))
            (holes if group.lower() in ("exclusion", "exclude") else shapes).append(shape)
    names = {shape.name for shape in shapes}
    # CAMELYON16 draws tumour in the groups _0 and _1, and the normal tissue inside it in _2.
    if "_2" in names and names <= {"_0", "_1", "_2"}:
        holes += [shape for shape in shapes if shape.name == "_2"]
        shapes = [shape for shape in shapes if shape.name != "_2"]
    yield from shapes
    yield from (Shape(name, hole.geometry, negative=True) for name in names for hole in holes)


def _aperio_shapes(root: ElementTree.Element) -> Iterator[Shape]:
    for layer in root.iter("Annotation"):
        for region in layer.iter("Region"):
            if (geometry := _aperio_geometry(region)) is not None:
                name = layer.get("Name", "").strip() or f"layer {layer.get('Id', '')}".strip()
                yield Shape(name, geometry, negative=region.get("NegativeROA", "0").lower() in ("1", "true"))


def _aperio_geometry(region: ElementTree.Element) -> shapely.Geometry | None:
    points, kind = _points([*region.iter("Vertex"), *region.iter("V")]), region.get("Type", "0").lower()
    if len(points) >= 2 and kind in ("2", "ellipse"):  # given by the corners of its box
        low, high = points.min(axis=0), points.max(axis=0)
        angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
        return shapely.Polygon((low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)]))
    if len(points) == 2 and kind in ("1", "rectangle"):
        return shapely.box(*points.ravel())
    is_area = kind not in ("3", "4", "5", "ruler", "pin")  # arrows, rulers and counters
    return shapely.Polygon(points) if is_area and len(points) >= 3 else None


def read_mask(file: FileInfo) -> np.ndarray:
    """True where a mask image is neither black nor transparent."""
    with blame_source("bad_mask", f"Save {file.path} again as a PNG of at most {MAX_MASK_PIXELS:,} pixels."):
        if file.path.lower().endswith(".npy"):
            if file.size > 8 * MAX_MASK_PIXELS:
                raise ValueError("The mask is too large")
            array = np.load(io.BytesIO(storage.read_bytes(file.path)))
            if array.ndim != 2 or not array.size:
                raise ValueError(f"The mask has the shape {array.shape}, not (height, width)")
            return array > 0
        with storage.open_read(file.path) as stream:
            return _image_mask(stream)


def _image_mask(stream: Any) -> np.ndarray:
    from PIL import Image

    image = Image.open(stream, formats=("PNG", "TIFF", "JPEG", "BMP"))
    if image.width * image.height > MAX_MASK_PIXELS:
        raise ValueError(f"The mask has {image.width} x {image.height} pixels")
    # A palette of classes has its background at index 0, whatever its colour. One of greys is a picture.
    if image.mode == "P" and len({*map(len, map(set, np.reshape(image.getpalette(), (-1, 3)).tolist()))} - {1}) == 0:
        image = image.convert("LA")
    pixels = np.atleast_3d(np.asarray(image))
    opaque = True
    if image.mode in ("RGBA", "LA"):
        pixels, opaque = pixels[..., :-1], pixels[..., -1] > 0
    return (pixels.max(axis=2) > (127 if image.format == "JPEG" else 0)) & opaque  # JPEG leaves ripples round an edge
