"""Where the frames of a DICOM whole-slide file lie: in the file, on the slide, and in which focal plane."""

import math
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset

from imaging_io import storage
from imaging_io.dicom.fragments import ITEM
from imaging_io.errors import SourceError
from imaging_io.slides.dicom_series import check_is_level
from imaging_io.slides.planes import Level, Size
from imaging_io.slides.source import TileTable
from imaging_io.slides.tile_codecs import Decoder
from imaging_io.storage import FileInfo

_PIXEL_DATA = b"\xe0\x7f\x10\x00"
_FRAME_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff")
_LOST = (2**60, 1)  # a range past the end of any file, so the tile counts as damaged and not as absent


class WsiInstance(NamedTuple):
    path: str
    header: Dataset
    frames: np.ndarray  # (frames, 2) of offset and length


def matrix_size(header: Dataset) -> Size:
    return int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)


def first_item(header: Dataset, sequence: str) -> Dataset:
    """The first item of a DICOM sequence, or an empty dataset."""
    return (header.get(sequence) or [Dataset()])[0]


def read_instance(file: FileInfo) -> WsiInstance:
    with storage.open_read(file.path) as stream:
        header = pydicom.dcmread(stream, stop_before_pixels=True)
        check_is_level(header)
        count = int(header.get("NumberOfFrames") or 1)
        if stream.read(4) != _PIXEL_DATA or not 0 < count <= file.size:
            raise ValueError("The DICOM file does not hold the frames that its header lists")
        syntax = header.file_meta.TransferSyntaxUID
        stream.read(4 if syntax.is_implicit_VR else 8)
        if syntax.is_encapsulated:
            edges = _frame_edges(file, stream, header, count)
        else:
            samples = header.Rows * header.Columns * header.SamplesPerPixel
            edges = stream.tell() + np.arange(count + 1) * samples * (header.BitsAllocated // 8)
    frames = np.column_stack([edges[:-1], np.diff(edges)])[:count]
    frames[frames[:, 1] <= 0] = _LOST
    return WsiInstance(file.path, header, np.vstack([frames, np.full((count - len(frames), 2), _LOST)]))


def _items(stream: BinaryIO, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """The start, end and first bytes of each item from here on (PS3.5 A.4)."""
    while True:
        stream.seek(offset)
        head = stream.read(11)
        if len(head) < 8 or not head.startswith(ITEM):
            return
        start, offset = offset, offset + 8 + struct.unpack_from("<I", head, 4)[0]
        yield start, offset, head[8:]


def _frame_edges(file: FileInfo, stream: BinaryIO, header: Dataset, count: int) -> np.ndarray:
    """Where each frame's items start, and where the last one ends. With no offset table, every item is visited."""
    table_start, first, _ = next(_items(stream, stream.tell()))
    stream.seek(table_start + 8)
    offsets = np.frombuffer(stream.read(min(first - table_start - 8, 4 * count)), "<u4").astype(np.int64)
    if extended := header.get("ExtendedOffsetTable"):
        offsets = np.frombuffer(extended, "<u8").clip(0, 2**59).astype(np.int64)
    if len(offsets) == count and (np.diff(offsets) > 0).all():  # 32-bit offsets wrap round in a file past 4 GB
        last = first + int(offsets[-1])
        return np.append(first + offsets, max((end for _, end, _ in _items(stream, last)), default=last))
    with storage.reading_on(file, stream, first) as onward:
        items = list(_items(onward, first))
    if not items:
        raise ValueError("The DICOM file holds no frames")
    starts = [start for start, _, head in items if len(items) == count or head in _FRAME_STARTS]
    return np.array([*starts, items[-1][1]])


def focal_planes(parts: list[WsiInstance], level: Level, decoder: Decoder) -> list[TileTable]:
    """The tiles of each focal plane, of one instance or of a concatenation (PS3.3 C.7.6.16).

    The level may be smaller than the stored matrix, which then ends in padding.
    """
    header = parts[0].header
    stored = Level(matrix_size(header), level.tile)
    full = "PerFrameFunctionalGroupsSequence" not in header or header.get("DimensionOrganizationType") == "TILED_FULL"
    places, planes = _full_places(parts, stored) if full else _sparse_places(parts, stored)
    if len(parts) < int(header.get("InConcatenationTotalNumber") or 0):
        raise ValueError("A file of a level that is split over several is missing")
    frames = np.concatenate([part.frames for part in parts])
    files = np.repeat(np.arange(len(parts)), [len(part.frames) for part in parts])
    rows, columns = np.divmod(places, stored.grid[0])
    shown = (places >= 0) & (columns < level.grid[0]) & (rows < level.grid[1])
    tables = []
    for plane in np.unique(planes[shown]).tolist() or [0]:
        ranges = np.full((math.prod(level.grid), 1, 2), _LOST if full else (0, 0), np.int64)
        file_numbers, chosen = np.zeros(len(ranges), np.int32), shown & (planes == plane)
        tiles = rows[chosen] * level.grid[0] + columns[chosen]
        ranges[tiles, 0], file_numbers[tiles] = frames[chosen], files[chosen]
        tables.append(TileTable([part.path for part in parts], ranges, [decoder], file_numbers))
    return tables


def _full_places(parts: list[WsiInstance], stored: Level) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's tile number or -1, and its plane. They run by tile, plane and optical path (PS3.3 C.7.6.17.3)."""
    tiles = math.prod(stored.grid)
    if sum(len(part.frames) for part in parts) < tiles:
        raise ValueError(f"The series lacks frames of its {stored.size[0]} x {stored.size[1]} level, or a file of them")
    numbers = [int(header.get("ConcatenationFrameOffsetNumber") or 0) + np.arange(len(own)) for _, header, own in parts]
    planes, places = np.divmod(np.concatenate(numbers), tiles)
    return np.where(planes < _stated_planes(parts[0].header), places, -1), planes


def _sparse_places(parts: list[WsiInstance], stored: Level) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's tile number, or -1 outside the image or the first optical path; and its plane."""
    groups = [group for part in parts for group in part.header.PerFrameFunctionalGroupsSequence[: len(part.frames)]]
    if len(groups) < sum(len(part.frames) for part in parts):
        raise ValueError("The DICOM file does not say where each of its frames lies")
    positions = [group.PlanePositionSlideSequence[0] for group in groups]
    corners = [(at.ColumnPositionInTotalImagePixelMatrix, at.RowPositionInTotalImagePixelMatrix) for at in positions]
    cells, astray = np.divmod(np.array(corners) - 1, stored.tile)
    if astray.any():
        raise SourceError("unsupported", "The frames overlap or lie on no grid. Export the slide as TILED_FULL.")
    optics = (first_item(group, "OpticalPathIdentificationSequence") for group in groups)
    paths = [str(each.get("OpticalPathIdentifier")) for each in optics]
    shown = ((cells >= 0) & (cells < stored.grid)).all(axis=1) & (np.array(paths) == min(paths))
    places, planes = np.where(shown, cells[:, 1] * stored.grid[0] + cells[:, 0], -1), np.zeros(len(groups), int)
    heights = np.array([float(at.get("ZOffsetInSlideCoordinateSystem") or 0) for at in positions])
    planes[shown] = _plane_numbers(places[shown], heights[shown], _stated_planes(parts[0].header))
    return places, planes


def _stated_planes(header: Dataset) -> int:
    return int(header.get("TotalPixelMatrixFocalPlanes") or 1)


def _plane_numbers(places: np.ndarray, heights: np.ndarray, stated: int) -> np.ndarray:
    """Flat planes go by their Z. Where the focus follows the tissue, a frame goes by its rank among its tile's."""
    order = np.lexsort((heights, places))
    ranks = np.empty(len(places), int)
    ranks[order] = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    distinct, by_height = np.unique(heights, return_inverse=True)
    depth = ranks.max(initial=0) + 1
    return by_height if depth > 1 and depth <= len(distinct) <= max(depth, stated) else ranks
