"""What a slide's annotation file marks: areas, and objects such as cells."""

import functools
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Literal

import numpy as np
import shapely

from imaging_io import storage
from imaging_io.annotations.geojson import geojson_shapes
from imaging_io.annotations.shape import NOT_PIXELS, TMA_CORE, Shape
from imaging_io.annotations.slide_xml import xml_shapes
from imaging_io.errors import SourceError, blame_source
from imaging_io.names import caseless
from imaging_io.storage import FileInfo

ANNOTATION_EXTENSIONS = (".geojson", ".json", ".xml")
MAX_XML_BYTES, MAX_GEOJSON_BYTES = 64 * 2**20, 2048 * 2**20
MAX_OUTLINES = 200_000  # that are merged into areas
MAX_TANGLES = 100_000  # pairs of edges near each other, in an outline that crosses itself


class Drawing:
    """The shapes of one file. Its areas and objects are in OpenSlide's level-0 pixels.

    `origin` is the corner of the slide's bounds, from which QuPath counts. ASAP and Aperio count from (0, 0).
    A class of holes (Ignore*) or of frames (TMA cores) marks something only if it is among `named`.
    `shapes` are those of an earlier Drawing of the file, which is then not read.
    """

    def __init__(
        self,
        file: FileInfo,
        origin: tuple[float, float] = (0, 0),
        named: Collection[str] = (),
        shapes: Sequence[Shape] | None = None,
    ) -> None:
        is_xml = file.path.lower().endswith(".xml")
        self._path, self._shift, self._named = file.path, (0, 0) if is_xml else origin, set(map(caseless, named))
        if file.size > (limit := MAX_XML_BYTES if is_xml else MAX_GEOJSON_BYTES):
            raise self._refusal(f"is past the limit of {limit >> 20:,} MB. Export it as GeoJSON without measurements.")
        if shapes is None:
            with self._blame(), storage.open_through(file.path) as stream:
                shapes = xml_shapes(stream.read()) if is_xml else geojson_shapes(stream, file.path)
        names = {name: unicodedata.normalize("NFC", name) for name in {shape.name for shape in shapes}}
        self.shapes = [one if names[one.name] == one.name else one._replace(name=names[one.name]) for one in shapes]
        self._outlines = [shape for shape in self.shapes if shape.kind == "outlines"]
        self._roles = _roles({shape.name for shape in self._outlines if not shape.negative})

    def is_region(self, name: str) -> bool:
        return self._roles.get(name, "region") == "region" or caseless(name) in self._named

    def area_classes(self) -> set[str]:
        """The classes that have an outline. Several times quicker than working out their areas."""
        return set(filter(self.is_region, self._roles))

    def areas(self) -> dict[str, shapely.Geometry]:
        """Of each class, less its holes."""
        if len(self._outlines) > MAX_OUTLINES:
            raise self._refusal(f"is past the limit of {MAX_OUTLINES:,} outlines. Export fewer, or use --roi=boxes.")
        with self._blame():
            return {name: shapely.transform(area, lambda xy: xy + self._shift) for name, area in self._merged().items()}

    def unused_in_areas(self) -> Counter[str]:
        """How many shapes of each kind no area takes. Holes are used: they are cut out."""
        unused = Counter[str](shape.kind for shape in self.shapes if shape.kind != "outlines")
        names = (shape.name for shape in self._outlines if not self.is_region(shape.name))
        return unused + Counter(frames=sum(self._roles[name] == "frame" for name in names))

    @functools.cached_property
    def objects(self) -> tuple[np.ndarray, list[str], Counter[str]]:
        """A box (x0, y0, x1, y1) and a class for each point, detection and outline, and the count of other shapes.

        An outline around points or detections is where they were looked for, unless its own class is named.
        """
        small = [shape for shape in self.shapes if shape.box and not shape.negative]
        drawn = [shape for shape in self._outlines if not shape.negative and self.is_region(shape.name)]
        unused = Counter[str](shape.kind for shape in self.shapes if not shape.box and shape.kind != "outlines")
        unused["holes_and_frames"] = len(self.shapes) - len(small) - len(drawn) - unused.total()
        with self._blame():
            boxes = np.array([shape.box for shape in small], float).reshape(-1, 4)
            geometries = np.array([shape.geometry for shape in drawn], object)
            _check_coordinates(boxes, shapely.get_coordinates(geometries))
            is_object = np.ones(len(drawn), bool)
            if small and drawn:
                tree = shapely.STRtree(shapely.points((boxes[:, :2] + boxes[:, 2:]) / 2))
                wanted = self._named - set(map(caseless, {shape.name for shape in small}))
                is_object[:] = [
                    caseless(one.name) in wanted or not len(tree.query(one.geometry, "intersects")) for one in drawn
                ]
        unused["outlines_around_objects"] = int((~is_object).sum())
        names = [shape.name for shape in small] + [one.name for one, kept in zip(drawn, is_object, strict=True) if kept]
        return np.vstack([boxes, shapely.bounds(geometries[is_object])]) + np.tile(self._shift, 2), names, +unused

    def _merged(self) -> dict[str, shapely.Geometry]:
        drawn: dict[str, list[shapely.Geometry]] = defaultdict(list)
        cut: dict[str, list[shapely.Geometry]] = defaultdict(list)
        for shape in self._outlines:
            _check_coordinates(shapely.get_coordinates(shape.geometry))
            if _is_scribble(shape.geometry):
                raise self._refusal("has an outline that is past the limit of crossings with itself. Draw it again.")
            # Freehand outlines cross themselves. "structure" keeps all that such a loop encloses.
            valid = shapely.make_valid(shape.geometry, method="structure", keep_collapsed=False)
            if valid.area:
                (cut if shape.negative else drawn)[shape.name].append(valid)
        if self.shapes and not drawn:
            raise self._refusal(
                "marks no area, only points, lines, detections or negative regions. Use --roi=boxes for points and "
                "detections."
            )
        regions = sorted(filter(self.is_region, drawn))
        if drawn and not regions and not self._named:
            raise self._refusal(
                f"marks no area but {', '.join(sorted(drawn))}, which count as holes or frames. Name the classes that "
                "are regions in --roi_classes."
            )
        is_hole = {name: role == "hole" for name, role in self._roles.items()}
        cut_from_all = [hole for name, holes in cut.items() if name not in drawn for hole in holes]
        excluded = [hole for name, holes in drawn.items() if is_hole[name] for hole in holes]
        areas = {
            name: _area(drawn[name], cut.get(name, []) + cut_from_all + ([] if is_hole[name] else excluded))
            for name in regions
        }
        return {name: area for name, area in areas.items() if area.area}

    def _blame(self) -> AbstractContextManager[None]:
        remedy = f"{self._path} cannot be used. Export it again as QuPath GeoJSON, ASAP XML or Aperio XML."
        return blame_source("bad_annotations", remedy)

    def _refusal(self, cause: str) -> SourceError:
        return SourceError("bad_annotations", f"{self._path} {cause}")


def _roles(names: set[str]) -> dict[str, Literal["region", "hole", "frame"]]:
    """What each outlined class stands for. It goes by name in every format, since files are converted between them."""
    # The normal tissue inside a tumour is _2 in CAMELYON16, and "normal" beside "metastases" in CAMELYON17.
    holes = {"exclusion", "exclude", "_2"} | ({"normal"} if "metastases" in map(caseless, names) else set())

    def role(name: str) -> Literal["region", "hole", "frame"]:
        if name in (TMA_CORE, "region*"):  # QuPath draws these around the annotations
            return "frame"
        return "hole" if name in holes or name.endswith("*") else "region"  # a star is QuPath's mark for "ignore"

    return {name: role(caseless(name)) for name in names}


def _check_coordinates(*arrays: np.ndarray) -> None:
    if not all((np.abs(array) < 1e9).all() for array in arrays):
        raise ValueError(NOT_PIXELS)


def _is_scribble(outline: shapely.Geometry) -> bool:
    """Whether mending it could take minutes: n edges may cross n * n / 2 times."""
    points = shapely.get_coordinates(outline)
    if len(points) ** 2 <= MAX_TANGLES or outline.is_valid:
        return False
    edges = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1))
    tree, step = shapely.STRtree(edges), max(1, 100 * MAX_TANGLES // len(edges))
    pairs = itertools.accumulate(tree.query(edges[at : at + step]).shape[1] for at in range(0, len(edges), step))
    return any(count > MAX_TANGLES + 10 * len(edges) for count in pairs)


def _area(parts: list[shapely.Geometry], holes: list[shapely.Geometry]) -> shapely.Geometry:
    """The parts less the holes. A part drawn within a hole is an island, and keeps all but the holes within it."""
    if not holes:
        return shapely.disjoint_subset_union_all(parts)  # quicker, as most outlines touch no other
    tree, kept = shapely.STRtree(holes), []
    for part in parts:
        cutting = [hole for hole in tree.geometries[tree.query(part)] if not hole.contains_properly(part)]
        kept.append(part.difference(shapely.union_all(cutting)) if cutting else part)
    return shapely.disjoint_subset_union_all(kept)
