"""DICOM whole-slide images (PS3.3 A.32.8) on the direct path: a frame is a tile."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset, uid

from imaging_io import storage
from imaging_io.dicom.fragments import ITEM, split_fragments
from imaging_io.errors import SourceError
from imaging_io.slides.dicom_series import check_is_level
from imaging_io.slides.planes import Level, Size, true_downsample, whole_downsample
from imaging_io.slides.source import Decoder, RangeSource, TileTable, positive_number, positive_pair
from imaging_io.slides.tile_codecs import jpeg2000_decoder, jpeg_decoder, raw_decoder, shrink, ycbcr_to_rgb
from imaging_io.storage import FileInfo

_PIXEL_DATA = b"\xe0\x7f\x10\x00"
_FRAME_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff")
_LOST = (2**60, 1)  # a range past the end of any file, so the tile counts as damaged and not as absent


class _Instance(NamedTuple):
    path: str
    header: Dataset
    frames: np.ndarray  # (frames, 2) of offset and length


class DicomSource(RangeSource):
    reader = "dicom"

    def __init__(self, files: Sequence[FileInfo]) -> None:
        by_size = defaultdict(list)
        for file in files:
            instance = _read_instance(file)
            by_size[_size(instance.header)].append(instance)
        pyramid = [_first_image(by_size[size]) for size in sorted(by_size, reverse=True)]
        base = pyramid[0][0].header
        self.mpp = _mpp(base)
        optics = (base.get("OpticalPathSequence") or [Dataset()])[0]
        self.objective_power = positive_number(optics.get("ObjectiveLensPower"))
        self.icc_profile = optics.get("ICCProfile") or base.get("ICCProfile")
        levels, tables = [], []
        for parts in pyramid:
            header = parts[0].header
            downsample = _downsample(base, header)
            if downsample is None:
                detail = "The series holds scans of several regions. Give each region a series of its own."
                raise SourceError("unsupported", detail)
            levels.append(Level(_size(header), (header.Columns, header.Rows), downsample))
            tables.append(_table(parts, levels[-1]))
        self.levels, self.tables = levels, tables


def _size(header: Dataset) -> Size:
    return int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)


def _mpp(header: Dataset) -> tuple[float, float] | None:
    try:
        between_rows, between_columns = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
        return positive_pair(between_columns * 1000, between_rows * 1000)
    except (AttributeError, IndexError, TypeError, ValueError):
        return None


def _downsample(base: Dataset, header: Dataset) -> tuple[float, float] | None:
    """None for an image that does not show what level 0 shows."""
    full, size, tile = _size(base), _size(header), (header.Columns, header.Rows)
    if whole := whole_downsample(full, size):
        return whole
    fine, coarse = _mpp(base), _mpp(header)
    ratio = coarse[0] / fine[0] if fine and coarse else full[0] / size[0]
    if any(abs(mine - theirs / ratio) > side for mine, theirs, side in zip(size, full, tile, strict=True)):
        return None
    if fine and coarse and math.isclose(ratio, round(ratio), rel_tol=1e-3):  # the level is padded to whole tiles
        return float(round(ratio)), float(round(ratio))
    return true_downsample(full, size)


def _first_image(instances: list[_Instance]) -> list[_Instance]:
    """Of instances of one size, which are focal planes or a concatenation (PS3.3 C.7.6.16), the first image's."""
    first = min(instances, key=lambda instance: (int(instance.header.get("InstanceNumber") or 0), instance.path))
    if len({_placement(instance.header) for instance in instances}) > 1:
        detail = "The series holds several channels or regions of one size. Export the slide as one RGB image."
        raise SourceError("unsupported", detail)
    if concatenation := first.header.get("ConcatenationUID"):
        return [instance for instance in instances if instance.header.get("ConcatenationUID") == concatenation]
    return [first]


def _placement(header: Dataset) -> tuple[object, ...]:
    origin = (header.get("TotalPixelMatrixOriginSequence") or [Dataset()])[0]
    optics = (header.get("OpticalPathSequence") or [Dataset()])[0]
    offsets = (origin.get(f"{axis}OffsetInSlideCoordinateSystem") for axis in "XY")
    return *offsets, optics.get("OpticalPathIdentifier")


def _read_instance(file: FileInfo) -> _Instance:
    with storage.open_read(file.path) as stream:
        header = pydicom.dcmread(stream, stop_before_pixels=True)
        check_is_level(header)
        count = int(header.get("NumberOfFrames") or 1)
        if stream.read(4) != _PIXEL_DATA or not 0 < count <= file.size:
            raise ValueError("The DICOM file does not hold the frames that its header lists")
        syntax = header.file_meta.TransferSyntaxUID
        stream.read(4 if syntax.is_implicit_VR else 8)
        if syntax.is_encapsulated:
            edges = _frame_edges(stream, header, count)
        else:
            edges = stream.tell() + np.arange(count + 1) * (header.Rows * header.Columns * header.SamplesPerPixel)
    frames = np.column_stack([edges[:-1], np.diff(edges)])[:count]
    frames[frames[:, 1] <= 0] = _LOST
    return _Instance(file.path, header, np.vstack([frames, np.full((count - len(frames), 2), _LOST)]))


def _items(stream: BinaryIO, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """The start, end and first bytes of each item from here on (PS3.5 A.4)."""
    while True:
        stream.seek(offset)
        head = stream.read(11)
        if len(head) < 8 or not head.startswith(ITEM):
            return
        start, offset = offset, offset + 8 + struct.unpack_from("<I", head, 4)[0]
        yield start, offset, head[8:]


def _frame_edges(stream: BinaryIO, header: Dataset, count: int) -> np.ndarray:
    """Where each frame's items start, and where the last one ends. With no offset table, every item is visited."""
    table_start, first, _ = next(_items(stream, stream.tell()))
    stream.seek(table_start + 8)
    offsets = np.frombuffer(stream.read(min(first - table_start - 8, 4 * count)), "<u4").astype(np.int64)
    if extended := header.get("ExtendedOffsetTable"):
        offsets = np.frombuffer(extended, "<u8").clip(0, 2**59).astype(np.int64)
    if len(offsets) == count and (np.diff(offsets) > 0).all():  # 32-bit offsets wrap round in a file past 4 GB
        last = first + int(offsets[-1])
        return np.append(first + offsets, max((end for _, end, _ in _items(stream, last)), default=last))
    items = list(_items(stream, first))
    if not items:
        raise ValueError("The DICOM file holds no frames")
    starts = [start for start, _, head in items if len(items) == count or head in _FRAME_STARTS]
    return np.array([*starts, items[-1][1]])


def _table(parts: list[_Instance], level: Level) -> TileTable:
    tiles = math.prod(level.grid)
    full = "PerFrameFunctionalGroupsSequence" not in parts[0].header
    full = full or parts[0].header.get("DimensionOrganizationType") == "TILED_FULL"
    if full and sum(len(part.frames) for part in parts) < tiles:
        raise ValueError(f"The series lacks frames of its {level.size[0]} x {level.size[1]} level, or a file of them")
    if _lacks_a_part(parts):
        raise ValueError("A file of a level that is split over several is missing")
    ranges = np.full((tiles, 1, 2), _LOST if full else (0, 0), np.int64)
    file_numbers = np.zeros(tiles, np.int32)
    for number, (_, header, frames) in enumerate(parts):
        if full:  # further focal planes follow the first
            places = int(header.get("ConcatenationFrameOffsetNumber") or 0) + np.arange(len(frames))
        else:
            places = _sparse_places(header, level)
        places, chosen = np.unique(places, return_index=True)
        inside = (places >= 0) & (places < tiles)
        ranges[places[inside], 0], file_numbers[places[inside]] = frames[chosen[inside]], number
    return TileTable([part.path for part in parts], ranges, [_decoder(parts[0].header)], file_numbers)


def _lacks_a_part(parts: list[_Instance]) -> bool:
    return len(parts) < int(parts[0].header.get("InConcatenationTotalNumber") or 0)


def _sparse_places(header: Dataset, level: Level) -> np.ndarray:
    """Each frame's tile number, or -1 outside the image."""
    positions = [group.PlanePositionSlideSequence[0] for group in header.PerFrameFunctionalGroupsSequence]
    corners = [(at.ColumnPositionInTotalImagePixelMatrix, at.RowPositionInTotalImagePixelMatrix) for at in positions]
    cells, astray = np.divmod(np.array(corners) - 1, level.tile)
    if astray.any():
        raise SourceError("unsupported", "The frames overlap or lie on no grid. Export the slide as TILED_FULL.")
    return np.where(((cells >= 0) & (cells < level.grid)).all(axis=1), cells[:, 1] * level.grid[0] + cells[:, 0], -1)


def _decoder(header: Dataset) -> Decoder:
    syntax, colours = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    tile, channels = (header.Columns, header.Rows), header.SamplesPerPixel
    if header.BitsAllocated != 8 or (channels == 1 and int(header.get("NumberOfOpticalPaths") or 1) > 1):
        raise SourceError("unsupported", "The slide has several channels, or more than 8 bits. Export it as 8-bit RGB.")
    ycbcr = colours in ("YBR_FULL", "YBR_FULL_422")  # a JPEG 2000 decoder undoes YBR_ICT and YBR_RCT itself
    if ycbcr or colours in ("RGB", "MONOCHROME2", "YBR_ICT", "YBR_RCT"):
        if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
            return _of_items(jpeg_decoder(tile, rgb=colours == "RGB"))
        if syntax in uid.JPEG2000TransferSyntaxes:
            return _of_items(jpeg2000_decoder(tile, ycbcr))
        if syntax in uid.JPEGLSTransferSyntaxes:
            return _of_items(_jpegls_decoder(tile, channels, ycbcr))
        if not (syntax.is_encapsulated or ycbcr or header.get("PlanarConfiguration")):
            return raw_decoder(header.Columns, channels)
    detail = f"{colours} frames in {syntax.name} cannot be read. Export the slide as JPEG or JPEG 2000."
    raise SourceError("unsupported", detail)


def _jpegls_decoder(tile: Size, channels: int, ycbcr: bool) -> Decoder:
    import imagecodecs

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        if not data.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise ValueError("A JPEG-LS frame is cut")
        pixels = np.empty((tile[1], tile[0], channels), np.uint8)
        imagecodecs.jpegls_decode(data, out=pixels)
        return shrink(ycbcr_to_rgb(pixels) if ycbcr else pixels, reduction)

    return decode


def _of_items(decoder: Decoder) -> Decoder:
    return lambda data, reduction, rough: decoder(b"".join(split_fragments(data)), reduction, rough)
