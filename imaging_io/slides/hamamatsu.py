"""Hamamatsu's NDPI on the direct path.

Each level is one JPEG. Restart markers cut it into ribbons, 8 pixels high and up to thousands wide, and a tag lists
where they start. A ribbon decodes on its own, so a few that lie one above another make a tile.
"""

import re
import struct

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage

from imaging_io import storage
from imaging_io.slides.planes import Level, Size, is_reduction, true_downsample
from imaging_io.slides.source import RangeSource, TileTable, positive_number
from imaging_io.slides.tiff_layout import page_size, read_pages, tagged_mpp
from imaging_io.slides.tile_codecs import END_OF_IMAGE, Decoder, jpeg_decoder, portable
from imaging_io.storage import FileInfo

_LENS, _FOCAL_PLANE = 65421, 65424  # tags; the lens is negative for the photograph and the map of scanned areas
_RIBBON_HEIGHT, _RIBBONS_A_TILE = 8, 8
_CHECKED_MARKERS = 8  # of a level, when it is opened
_RESTARTS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]  # a JPEG takes them in turn
_END_OF_RIBBON = re.compile(rb"\xff[\xd0-\xd7\xd9]")


class NdpiSource(RangeSource):
    reader = "tiff"

    def __init__(self, base: TiffPage, levels: list[tuple[Level, TileTable]]) -> None:
        self.mpp, self.objective_power = tagged_mpp(base), positive_number(base.tags.valueof(_LENS))
        super().__init__([level for level, _ in levels], [table for _, table in levels])


def open_ndpi(file: FileInfo) -> NdpiSource | None:
    """None where OpenSlide must try, as when level 0 does not list its ribbons, or lists them wrongly."""
    with storage.open_read(file.path) as stream:
        try:
            tiff = TiffFile(stream, name="slide.ndpi", size=file.size)  # the name tells tifffile of 64-bit offsets
            pages = [page for page in read_pages(tiff.pages) if positive_number(page.tags.valueof(_LENS))]
        except (ValueError, IndexError, TypeError, struct.error):
            return None
        # Plane 0 is the one that the scanner focused on, and the one that OpenSlide shows.
        in_focus = [page for page in pages if page.tags.valueof(_FOCAL_PLANE) == 0]
        if not in_focus or in_focus[0].imagewidth < max(page.imagewidth for page in pages):
            return None
        base, *others = in_focus
        size = page_size(base)
        if not (first := _read_level(file.path, base, size)):
            return None
        if not all(page.imagewidth < finer.imagewidth for finer, page in zip(in_focus, others, strict=False)):
            return None
        # A finer level stands in for one that is left out. The smallest often have no restart markers.
        smaller = (_read_level(file.path, page, size) for page in others if is_reduction(size, page_size(page)))
        return NdpiSource(base, [first, *filter(None, smaller)])


def _read_level(path: str, page: TiffPage, base: Size) -> tuple[Level, TileTable] | None:
    # tifffile has made each ribbon a tile, and the JPEG's header that of one ribbon.
    header, width, size = page.jpegheader, page.tilewidth, page_size(page)
    is_usual = header and page.compression == COMPRESSION.JPEG and page.samplesperpixel == 3
    if not is_usual or not 0 < width < 2**16 or _frame(width, _RIBBON_HEIGHT) not in header:
        return None
    level = Level(size, (width, _RIBBON_HEIGHT * _RIBBONS_A_TILE), true_downsample(base, size))
    columns, rows = level.grid
    ribbons = _ribbons(path, page)
    fills_rows = columns * width - size[0] < 8
    if ribbons is None or not fills_rows or len(ribbons) != columns * -(-size[1] // _RIBBON_HEIGHT):
        return None
    padded = np.pad(ribbons, ((0, rows * _RIBBONS_A_TILE * columns - len(ribbons)), (0, 0)))
    ranges = padded.reshape(rows, _RIBBONS_A_TILE, columns, 2).swapaxes(1, 2).reshape(-1, _RIBBONS_A_TILE, 2)
    return level, TileTable([path], ranges, [_ribbon_decoder(header, width)])


def _ribbons(path: str, page: TiffPage) -> np.ndarray | None:
    """The offset and length of each ribbon, with the marker that ends it. None if the file does not bear them out."""
    start, length = (np.ravel(page.tags.valueof(name, 0))[0] for name in ("StripOffsets", "StripByteCounts"))
    # Some files past 4 GB list only the lower 32 bits of each start. No ribbon is that long.
    lengths = np.array(page.databytecounts, np.int64) % 2**32
    ends = start + len(page.jpegheader) + lengths.cumsum()
    if ends[-1] != start + length or page.dataoffsets[0] != ends[0] - lengths[0] or lengths.min() <= 2:
        return None
    checked = np.unique(np.linspace(0, len(ends) - 1, _CHECKED_MARKERS).astype(int)).tolist()
    expected = [END_OF_IMAGE if number == len(ends) - 1 else _RESTARTS[number % 8] for number in checked]
    if storage.read_ranges(path, [(int(ends[number]) - 2, 2) for number in checked]) != expected:
        return None
    return np.column_stack([ends - lengths, lengths])


def _frame(width: int, height: int) -> bytes:
    """The start of the SOF0 segment of a JPEG with three components of 8 bits (T.81 B.2.2)."""
    return b"\xff\xc0\x00\x11\x08" + struct.pack(">2H", height, width)


@portable
def _ribbon_decoder(header: bytes, width: int) -> Decoder:
    """Makes a JPEG of a tile's ribbons, which come end to end."""
    decode_jpeg = jpeg_decoder((width, _RIBBON_HEIGHT * _RIBBONS_A_TILE), rgb=False)
    before, _, after = header.rpartition(_frame(width, _RIBBON_HEIGHT))

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        *ribbons, rest = _END_OF_RIBBON.split(data)
        if rest or not 0 < len(ribbons) <= _RIBBONS_A_TILE:
            raise ValueError("A tile's restart markers are not where the header says")
        body = [part for pair in zip(ribbons, _RESTARTS, strict=False) for part in pair][:-1]
        frame = _frame(width, _RIBBON_HEIGHT * len(ribbons))
        return decode_jpeg(b"".join([before, frame, after, *body, END_OF_IMAGE]), reduction, rough)

    return decode
