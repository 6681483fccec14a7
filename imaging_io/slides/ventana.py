"""BIF files of Ventana's DP scanners, whose LEFT and DOWN joints OpenSlide refuses.

Level 0 holds camera frames, in one rectangle for each scanned area. A joint says how far two neighbours overlap.
"""

import re
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPage

from imaging_io.slides.mosaic import Inset, MosaicSource
from imaging_io.slides.planes import Level
from imaging_io.slides.source import positive_number, positive_pair
from imaging_io.slides.tiff import TiffSource
from imaging_io.slides.tiff_layout import TiffLayout, read_pages, tag_bytes

_LEVEL = re.compile(r"level=\d+ mag=([\d.]+)")


def open_ventana(path: str, tiff: TiffFile) -> MosaicSource | None:
    """None for a file that OpenSlide reads."""
    pages = [(page, float(found[1])) for page in read_pages(tiff.pages) if (found := _LEVEL.search(page.description))]
    if not pages or not re.search(rb"""Direction\s*=\s*["'](LEFT|DOWN)""", tag_bytes(pages[0][0], "XMP")):
        return None
    sources = [(TiffSource(path, TiffLayout([[[page]]])), pages[0][1] / power) for page, power in pages]
    frames = sources[0][0].levels[0]
    boxes = _place_frames(frames, _xmp(pages[0][0]))
    levels = [(1.0, [Inset(sources[0][0], 0, boxes)])]
    # Readers disagree on whether the smaller levels are already stitched, so they serve only if nothing overlaps.
    if np.array_equal(boxes[:, :2], frames.tile_boxes()[:, :2]):
        levels += [(factor, [Inset.at(source, 0, (0, 0))]) for source, factor in sources[1:]]
    shown = boxes[boxes[:, 2] > 0]
    width, height = (shown[:, :2] + shown[:, 2:]).max(axis=0).tolist()
    mosaic = MosaicSource((width, height), [level for level in levels if level[0] <= min(width, height)])
    scan = next(_xmp(tiff.pages.first).iter("iScan"))
    mosaic.mpp = positive_pair(scan.get("ScanRes"), scan.get("ScanRes"))
    mosaic.objective_power = positive_number(scan.get("Magnification"))
    return mosaic


def _xmp(page: TiffPage) -> ElementTree.Element:
    return ElementTree.fromstring(tag_bytes(page, "XMP").strip(b"\0 \r\n"))


def _place_frames(frames: Level, stitching: ElementTree.Element) -> np.ndarray:
    """Each frame's box once its overlaps are taken out. A frame outside the scanned areas has no width."""
    boxes = frames.tile_boxes().reshape(*frames.grid[::-1], 4)
    scanned = np.zeros(boxes.shape[:2], bool)
    areas = stitching.findall("SlideStitchInfo/ImageInfo")
    for area, origin in zip(areas, stitching.findall("AoiOrigin/*"), strict=True):
        if area.get("AOIScanned") == "0":
            continue
        column, row = (
            int(origin.attrib[f"Origin{axis}"]) // side for axis, side in zip("XY", frames.tile, strict=True)
        )
        rows, columns = int(area.attrib["NumRows"]), int(area.attrib["NumCols"])
        window = slice(row, row + rows), slice(column, column + columns)
        if scanned[window].shape != (rows, columns):
            raise ValueError("A scanned area in the Ventana header lies outside the image")
        overlaps = _overlaps(area, rows, columns)
        boxes[window][..., 0] -= overlaps[..., 0].cumsum(axis=1)
        boxes[window][..., 1] -= overlaps[..., 1].cumsum(axis=0)
        scanned[window] = True
    boxes[~scanned, 2] = 0
    return boxes.reshape(-1, 4)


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
