"""Leica SCN files that OpenSlide refuses, such as the Versa's, or of which it reads only the first focal plane."""

import math
from collections import defaultdict
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile

from imaging_io.errors import SourceError
from imaging_io.slides.mosaic import Inset, MosaicSource
from imaging_io.slides.planes import Size
from imaging_io.slides.source import positive_number
from imaging_io.slides.tiff import TiffSource
from imaging_io.slides.tiff_layout import TiffLayout

_MACRO_COARSENESS = 3.5  # a macro photograph's pixels are at least this many times a scan's
_SAME_SCALE = 0.02


class _Image(NamedTuple):
    element: ElementTree.Element
    corner: Size  # in nanometres, as is the extent
    extent: Size
    nm_per_pixel: float
    pages: dict[
        int, dict[int, list[int]]
    ]  # by focal plane and level's width; a level has three if each holds one colour

    @property
    def is_brightfield(self) -> bool:
        return self.element.findtext(".//{*}illuminationSource", "brightfield").strip() == "brightfield"

    def spans(self, whole: Size) -> bool:
        return (self.corner, self.extent) == ((0, 0), whole)

    def is_macro_of(self, other: "_Image", whole: Size) -> bool:
        middle = np.add(other.corner, np.divide(other.extent, 2)) - self.corner
        is_around = bool(((middle >= 0) & (middle <= self.extent)).all())
        least = 1 + _SAME_SCALE if self.spans(whole) else _MACRO_COARSENESS
        return is_around and self.nm_per_pixel >= least * other.nm_per_pixel


def open_leica(path: str, tiff: TiffFile) -> MosaicSource | None:
    """None for a file that OpenSlide reads well. Coordinates are the ones that it would give."""
    collection = ElementTree.fromstring(tiff.pages.first.description).find("{*}collection")
    if collection is None:
        return None
    whole, images = _pair(collection, "size"), [_read_image(each) for each in collection.iterfind("{*}image")]
    brightfield = [image for image in images if image.is_brightfield]
    macros = [image for image in brightfield if any(image.is_macro_of(other, whole) for other in images)]
    scans = [image for image in brightfield if image not in macros]
    if not scans:
        raise SourceError("unsupported", "The file holds no bright-field scan. Export the slide as one RGB image.")
    finest = min(scan.nm_per_pixel for scan in scans)
    if any(scan.nm_per_pixel > finest * (1 + _SAME_SCALE) for scan in scans):
        detail = "The file holds scans at several magnifications. Export each one to a file of its own."
        raise SourceError("unsupported", detail)
    # OpenSlide knows the macro photograph only by its spanning the collection, and needs one unless a scan is alone.
    finds_macro = macros == [image for image in brightfield if image.spans(whole)]
    if finds_macro and (len(macros) == 1 or len(images) == 1) and _are_flat_and_alike(scans):
        return None
    return _mosaic(path, tiff, scans, whole, finest)


def _are_flat_and_alike(scans: list[_Image]) -> bool:
    """Whether each has one focal plane, as many levels as the others, and one page for each level."""
    planes = [levels for scan in scans for levels in scan.pages.values()]
    one_page_each = all(len(pages) == 1 for levels in planes for pages in levels.values())
    return len(planes) == len(scans) and len(set(map(len, planes))) == 1 and one_page_each


def _mosaic(path: str, tiff: TiffFile, scans: list[_Image], whole: Size, nm_per_pixel: float) -> MosaicSource:
    sources = [TiffSource(path, _layout(tiff, scan)) for scan in scans]
    corners = np.array([scan.corner for scan in scans]) // nm_per_pixel
    levels = []
    for number, alike in enumerate(zip(*(source.levels for source in sources), strict=False)):
        factor = alike[0].downsample[0]
        if all(math.isclose(level.downsample[0], factor, rel_tol=_SAME_SCALE) for level in alike):
            placed = zip(sources, np.rint(corners / factor).astype(int).tolist(), strict=True)
            levels.append((factor, [Inset.at(source, number, corner) for source, corner in placed]))
    mosaic = MosaicSource((math.ceil(whole[0] / nm_per_pixel), math.ceil(whole[1] / nm_per_pixel)), levels)
    start = corners.min(axis=0).clip(0)
    end = (corners + [source.levels[0].size for source in sources]).max(axis=0).clip(max=mosaic.levels[0].size)
    x, y, width, height = map(int, (*start, *(end - start)))
    mosaic.bounds, mosaic.mpp = (x, y, width, height), (nm_per_pixel / 1000, nm_per_pixel / 1000)
    mosaic.objective_power = positive_number(scans[0].element.findtext(".//{*}objective"))
    return mosaic


def _layout(tiff: TiffFile, scan: _Image) -> TiffLayout:
    planes = [
        [[tiff.pages.get(page) for page in pages] for _, pages in sorted(levels.items(), reverse=True)]
        for _, levels in sorted(scan.pages.items())
    ]
    return TiffLayout(planes)


def _read_image(element: ElementTree.Element) -> _Image:
    view, dimensions = element.find("{*}view"), element.findall("{*}pixels/{*}dimension")
    if view is None or not dimensions:
        raise ValueError("An image in the Leica header has no place or no pixels")
    pages = defaultdict[int, dict[int, list[int]]](lambda: defaultdict(list))
    for dimension in sorted(dimensions, key=lambda dimension: int(dimension.get("c", 0))):
        pages[int(dimension.get("z", 0))][int(dimension.attrib["sizeX"])].append(int(dimension.attrib["ifd"]))
    extent, width = _pair(view, "size"), max(_pair(dimension, "size")[0] for dimension in dimensions)
    return _Image(element, _pair(view, "offset"), extent, extent[0] / width, pages)


def _pair(element: ElementTree.Element, name: str) -> Size:
    return int(element.attrib[f"{name}X"]), int(element.attrib[f"{name}Y"])
