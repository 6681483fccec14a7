"""Ventana's BIF, and its TIFF of the same layout.

Level 0 holds camera frames, in one rectangle for each scanned area. A joint says how far two neighbours overlap.
The frames of an iScan are placed as OpenSlide places them. It refuses the LEFT and DOWN joints of a DP scanner.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPage

from imaging_io.errors import SourceError
from imaging_io.slides.mosaic import Inset, MosaicSource
from imaging_io.slides.planes import Level, Size
from imaging_io.slides.source import positive_number, positive_pair
from imaging_io.slides.tiff import TiffSource
from imaging_io.slides.tiff_layout import TiffLayout, read_pages, tag_bytes

_LEVEL = re.compile(r"level=\d+ mag=([\d.]+)")
_Levels = list[tuple[float, TiffSource]]  # each with its downsample


class _Area(NamedTuple):
    element: ElementTree.Element
    tiles: np.ndarray  # the stored tile of each frame, by row and column


def open_ventana(path: str, tiff: TiffFile) -> MosaicSource | None:
    """None for a variant that is left to OpenSlide, such as a stack of focal planes."""
    pages = [(page, float(found[1])) for page in read_pages(tiff.pages) if (found := _LEVEL.search(page.description))]
    if not pages:
        return None
    if re.search(rb"""Direction\s*=\s*["'](LEFT|DOWN)""", tag_bytes(pages[0][0], "XMP")):
        return _described(_dp_mosaic(_levels(path, pages), _xmp(pages[0][0])), tiff)
    with suppress(SourceError, ValueError, KeyError, ArithmeticError, StopIteration, ElementTree.ParseError):
        levels = _levels(path, pages)
        if not tag_bytes(pages[0][0], "XMP"):
            return _described(_mosaic(levels[0][1].levels[0].size, [_whole(*level) for level in levels]), tiff)
        return _described(_iscan_mosaic(levels, _xmp(pages[0][0])), tiff)
    return None


def _levels(path: str, pages: list[tuple[TiffPage, float]]) -> _Levels:
    return [(pages[0][1] / power, TiffSource(path, TiffLayout([[[page]]]))) for page, power in pages]


def _xmp(page: TiffPage) -> ElementTree.Element:
    return ElementTree.fromstring(tag_bytes(page, "XMP").strip(b"\0 \r\n"))


def _described(mosaic: MosaicSource, tiff: TiffFile) -> MosaicSource:
    scan = next(_xmp(tiff.pages.first).iter("iScan"))
    mosaic.mpp = positive_pair(scan.get("ScanRes"), scan.get("ScanRes"))
    mosaic.objective_power = positive_number(scan.get("Magnification"))
    return mosaic


def _whole(factor: float, source: TiffSource) -> tuple[float, Inset]:
    return factor, Inset.at(source, 0, (0, 0))


def _mosaic(size: Size, levels: list[tuple[float, Inset]]) -> MosaicSource:
    return MosaicSource(size, [(factor, [inset]) for factor, inset in levels if factor <= min(size)])


def _areas(frames: Level, stitching: ElementTree.Element) -> Iterator[_Area]:
    tiles = np.arange(np.prod(frames.grid)).reshape(frames.grid[::-1])
    areas = stitching.findall("SlideStitchInfo/ImageInfo")
    for area, origin in zip(areas, stitching.findall("AoiOrigin/*"), strict=True):
        if area.get("AOIScanned") == "0":
            continue
        column, row = (
            int(origin.attrib[f"Origin{axis}"]) // side for axis, side in zip("XY", frames.tile, strict=True)
        )
        rows, columns = int(area.attrib["NumRows"]), int(area.attrib["NumCols"])
        if (own := tiles[row : row + rows, column : column + columns]).shape != (rows, columns):
            raise ValueError("A scanned area in the Ventana header lies outside the image")
        yield _Area(area, own)


def _iscan_mosaic(levels: _Levels, stitching: ElementTree.Element) -> MosaicSource:
    """All frames are one step apart, by the mean overlap. A smaller level holds them too, side by side.

    One in which a frame is no whole number of pixels is left out. A finer level stands in for it.
    """
    frames = levels[0][1].levels[0]
    areas = list(_areas(frames, stitching))
    if any((int(area.attrib["Width"]), int(area.attrib["Height"])) != frames.tile for area, _ in areas):
        raise ValueError("The Ventana header's frames are not the file's tiles")
    step = np.subtract(frames.tile, [_mean_overlap(areas, "RIGHT", "X"), _mean_overlap(areas, "UP", "Y")])
    # Pos-Y counts upwards, to the area's lower edge.
    starts = np.array([[float(area.attrib[f"Pos-{axis}"]) for axis in "XY"] for area, _ in areas]).astype(int)
    tops = starts[:, 1] + np.array([(len(own) - 1) * step[1] + frames.tile[1] for _, own in areas]).astype(int)
    starts[:, 1] = tops.max() - tops
    corners = np.vstack(
        [start + np.argwhere(own >= 0)[:, ::-1] * step for start, (_, own) in zip(starts, areas, strict=True)]
    )
    tiles = np.concatenate([own.ravel() for _, own in areas])
    origins, corners = frames.tile_boxes(np.sort(tiles))[:, :2], corners[np.argsort(tiles)]
    insets = [
        (factor, _shrunk(source, origins, corners, int(factor)))
        for factor, source in levels
        if source.levels[0].tile == frames.tile and factor.is_integer() and not np.mod(frames.tile, factor).any()
    ]
    width, height = np.ceil(corners.max(axis=0) + frames.tile).astype(int).tolist()
    return _mosaic((width, height), insets)


def _shrunk(source: TiffSource, origins: np.ndarray, corners: np.ndarray, factor: int) -> Inset:
    """A level's frames, from where they are stored and where they go at level 0."""
    level = source.levels[0]
    sizes = np.minimum(np.floor_divide(level.tile, factor), level.size - origins // factor)
    held = (sizes > 0).all(axis=1)
    return Inset(source, 0, np.hstack([origins // factor, sizes])[held], corners[held] / factor)


def _mean_overlap(areas: list[_Area], direction: str, axis: str) -> float:
    joints = [joint for area, _ in areas for joint in area.iterfind(f"TileJointInfo[@Direction='{direction}']")]
    weights = [int(joint.attrib["Confidence"]) for joint in joints]
    overlaps = [float(joint.attrib[f"Overlap{axis}"]) for joint in joints]
    return sum(weight * overlap for weight, overlap in zip(weights, overlaps, strict=True)) / sum(weights)


def _dp_mosaic(levels: _Levels, stitching: ElementTree.Element) -> MosaicSource:
    """Each frame moves by the overlaps to its left and above."""
    frames = levels[0][1].levels[0]
    boxes = frames.tile_boxes()
    corners, scanned = boxes[:, :2].copy(), np.zeros(len(boxes), bool)
    for area, tiles in _areas(frames, stitching):
        overlaps = _overlaps(area, *tiles.shape)
        corners[tiles] -= np.dstack([overlaps[..., 0].cumsum(axis=1), overlaps[..., 1].cumsum(axis=0)])
        scanned[tiles] = True
    insets = [(1.0, Inset(levels[0][1], 0, boxes[scanned], corners[scanned]))]
    # Readers disagree on whether the smaller levels are already stitched, so they serve only if nothing overlaps.
    if np.array_equal(corners, boxes[:, :2]):
        insets += [_whole(*level) for level in levels[1:]]
    width, height = (corners + boxes[:, 2:])[scanned].max(axis=0).tolist()
    return _mosaic((width, height), insets)


def _overlaps(area: ElementTree.Element, rows: int, columns: int) -> np.ndarray:
    """By row and column, what each frame shares with the one to its left and with the one above."""

    def place(number: str) -> tuple[int, int]:
        """Frames are numbered from 1 at the bottom left, turning round at the end of each row."""
        up, along = divmod(int(number) - 1, columns)
        if not 0 <= up < rows:
            raise ValueError("A joint in the Ventana header names a frame that is not there")
        return rows - 1 - up, columns - 1 - along if up % 2 else along

    overlaps = np.zeros((rows, columns, 2), np.int64)
    for joint in area.iterfind("TileJointInfo"):
        if joint.get("FlagJoined") == "0":
            continue
        first, second = sorted(place(joint.attrib[name]) for name in ("Tile1", "Tile2"))
        step = second[0] - first[0], second[1] - first[1]
        if step not in ((0, 1), (1, 0)):
            raise ValueError("A joint in the Ventana header joins frames that are not neighbours")
        axis = step[0]
        overlaps[(*second, axis)] = round(float(joint.attrib[f"Overlap{'XY'[axis]}"]))
    return overlaps
