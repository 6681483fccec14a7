"""ASAP's and Aperio's XML."""

from collections.abc import Iterator
from xml.etree import ElementTree

import numpy as np
import shapely

from imaging_io.annotations.shape import UNCLASSIFIED, Shape


def xml_shapes(data: bytes) -> list[Shape]:
    root = ElementTree.fromstring(data)
    if root.tag == "ASAP_Annotations":
        return list(_asap_shapes(root))
    if root.tag == "Annotations":
        return list(_aperio_shapes(root))
    raise ValueError("The XML is neither ASAP's nor Aperio's")


def _points(elements: list[ElementTree.Element]) -> np.ndarray:
    # Both programs write numbers in the user's locale.
    return np.array([[float(at.attrib[axis].replace(",", ".")) for axis in "XY"] for at in elements]).reshape(-1, 2)


def _shapes(name: str, points: np.ndarray, are_points: bool, is_line: bool) -> list[Shape]:
    if are_points:
        return [Shape.point(name, x, y) for x, y in points.tolist()]
    return [Shape(name, "lines") if is_line or len(points) < 3 else Shape(name, "outlines", shapely.Polygon(points))]


def _asap_shapes(root: ElementTree.Element) -> Iterator[Shape]:
    for annotation in root.iter("Annotation"):
        corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        kind, group = annotation.get("Type", "").lower(), annotation.get("PartOfGroup", "").strip()
        name = UNCLASSIFIED if group in ("", "None") else group
        yield from _shapes(name, _points(corners), kind in ("dot", "pointset"), kind == "measurement")


def _aperio_shapes(root: ElementTree.Element) -> Iterator[Shape]:
    for layer in root.iter("Annotation"):
        names, holes = set(), []
        for region in layer.iter("Region"):
            if region.get("NegativeROA", "0").lower() in ("1", "true"):
                holes += _aperio_region("", region)
            else:
                names.add(name := _aperio_class(layer, region))
                yield from _aperio_region(name, region)
        yield from (hole._replace(name=name, negative=True) for name in sorted(names) or [""] for hole in holes)


def _aperio_class(layer: ElementTree.Element, region: ElementTree.Element) -> str:
    values = (attribute.get("Value") for attribute in region.iter("Attribute"))
    stated = (text.strip() for text in (layer.get("Name"), region.get("Text"), *values) if text)
    return next(filter(None, stated), f"layer {layer.get('Id', '')}".strip())


def _aperio_region(name: str, region: ElementTree.Element) -> list[Shape]:
    points, kind = _points([*region.iter("Vertex"), *region.iter("V")]), region.get("Type", "0").lower()
    if len(points) >= 2 and kind in ("2", "ellipse"):  # given by the corners of its box
        low, high = points.min(axis=0), points.max(axis=0)
        angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
        points = (low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
    elif len(points) == 2 and kind in ("1", "rectangle"):
        return [Shape(name, "outlines", shapely.box(*points.ravel()))]
    # 5 is the counter; 3 and 4 are arrows and rulers.
    return _shapes(
        name, points, kind in ("5", "pin") or (kind == "0" and len(points) == 1), kind in ("3", "4", "ruler")
    )
