"""Writes annotations as QuPath, ASAP and ImageScope do."""

import json

import numpy as np
import tifffile


def square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side]]


def feature(name, *rings, kind="annotation"):
    properties = {"objectType": kind} | ({"classification": {"name": name, "color": [200, 0, 0]}} if name else {})
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}, indent=1))
    return path


def write_asap(path, *shapes):
    """Each shape is a group's name and a ring."""
    lines = ['<?xml version="1.0"?>', "<ASAP_Annotations>", "<Annotations>"]
    for group, ring in shapes:
        lines.append(f'<Annotation Name="Annotation 0" Type="Polygon" PartOfGroup="{group}"><Coordinates>')
        lines += [f'<Coordinate Order="{order}" X="{x}" Y="{y}" />' for order, (x, y) in enumerate(ring)]
        lines.append("</Coordinates></Annotation>")
    path.write_text("\n".join([*lines, "</Annotations>", "</ASAP_Annotations>"]), encoding="utf-8")
    return path


def write_aperio(path, *layers):
    """Each layer is a name, then regions as pairs of attributes and a ring."""
    lines = ['<Annotations MicronsPerPixel="0.5">']
    for number, (name, *regions) in enumerate(layers, 1):
        lines.append(f'<Annotation Id="{number}" Name="{name}"><Regions>')
        for attributes, ring in regions:
            vertices = (f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in ring)
            lines += [f"<Region {attributes}><Vertices>", *vertices, "</Vertices></Region>"]
        lines.append("</Regions></Annotation>")
    path.write_text("\n".join([*lines, "</Annotations>"]), encoding="utf-8")
    return path


def points(name, *places):
    geometry = {"type": "MultiPoint", "coordinates": places}
    return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}


def write_label_tiff(path, labels, **options):
    """As PANDA's: the class in the red channel. Its small level is wrong, as an average would be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.dstack([labels, *[np.zeros_like(labels)] * 2])
    with tifffile.TiffWriter(path) as tiff:
        for level in pixels, np.full_like(pixels[::4, ::4], 99):
            tiff.write(level, photometric="rgb", **{"tile": (96, 80), "compression": "zlib"} | options)
    return path
