"""SVS, OME-TIFF and other TIFFs on the direct path. tifffile finds the tiles, and decodes the rarer codecs."""

import logging
import math

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFile, TiffPage

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides.planes import Level, Size, true_downsample
from imaging_io.slides.source import COPY_AGAIN, Decoder, RangeSource, TileTable
from imaging_io.slides.tiff_layout import Layout, needs_openslide, page_size, read_layout
from imaging_io.slides.tile_codecs import jpeg2000_decoder, jpeg_decoder, raw_decoder, shrink, ycbcr_to_rgb
from imaging_io.storage import FileInfo

_JPEG_2000 = (33003, 33004, 33005, 34712)
_APERIO_YCBCR, _APERIO_RGB = 33003, 33005
_RAW_STRIP_ROWS = 64
_READABLE_COLOURS = (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)

# What matters in tifffile's complaints about a broken file ends up in that file's SourceError.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(file: FileInfo) -> "TiffSource | None":
    """None for a TIFF that OpenSlide must read."""
    with storage.open_read(file.path) as stream, TiffFile(stream, name="slide", size=file.size) as tiff:
        if not tiff.pages:
            raise SourceError("unreadable", f"The TIFF's directory is missing, as in a cut file. {COPY_AGAIN}")
        return (
            None
            if needs_openslide(tiff) or _needs_libtiff(tiff.pages.first)
            else TiffSource(file.path, read_layout(tiff))
        )


class TiffSource(RangeSource):
    reader = "tiff"

    def __init__(self, path: str, layout: Layout) -> None:
        base = layout.levels[0][0]
        self.mpp, self.objective_power = layout.mpp, layout.objective_power
        self.icc_profile = base.iccprofile if base.samplesperpixel > 1 else None
        levels: list[Level] = []
        tables = []
        for pages in layout.levels:
            try:
                level, table = _read_level(path, pages, page_size(base))
            except (SourceError, ValueError, TypeError):
                if not levels:
                    raise
                continue  # a finer level can stand in for a broken one
            levels.append(level)
            tables.append(table)
        self.levels, self.tables = levels, tables


def _read_level(path: str, pages: list[TiffPage], base: Size) -> tuple[Level, TileTable]:
    page = pages[0]
    _check_pixels(page)
    width, height = size = page_size(page)
    separate = page.planarconfig == 2 and page.samplesperpixel > 1
    if len(pages) == 1 and _is_one_raw_run(page):
        level = Level(size, (width, min(height, _RAW_STRIP_ROWS)), true_downsample(base, size))
        edges = np.append(np.arange(0, height, _RAW_STRIP_ROWS), height) * width * page.samplesperpixel
        ranges = np.stack([page.dataoffsets[0] + edges[:-1], np.diff(edges)], axis=1)[:, None]
        return level, TileTable([path], ranges, [raw_decoder(width, page.samplesperpixel)])
    tile = (page.tilewidth, page.tilelength) if page.is_tiled else (width, min(page.rowsperstrip, height))
    level = Level(size, (int(tile[0]), int(tile[1])), true_downsample(base, size))
    parts = page.samplesperpixel if separate else 1
    ranges = np.concatenate([_ranges(each, parts, math.prod(level.grid)) for each in pages], axis=1)
    used = 1 if _colours(page) == 1 and len(pages) == 1 else 3
    decoders = [_decoder(each, level.tile, separate) for each in pages for _ in range(parts)]
    return level, TileTable([path], ranges[:, :used], decoders[:used])


def _has_rare_colours(page: TiffPage) -> bool:
    """Whether the page is in a colour space that tifffile does not turn into RGB."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.planarconfig == 2 or (page.is_subsampled and page.compression not in TIFF.IMAGE_COMPRESSIONS)
    return page.photometric not in _READABLE_COLOURS


def _needs_libtiff(page: TiffPage) -> bool:
    """OpenSlide has libtiff, which converts the rare colour spaces, but it takes only tiles."""
    return page.is_tiled and page.photometric in (5, 6, 8) and _has_rare_colours(page)  # CMYK, YCbCr, CIELAB


def _colours(page: TiffPage) -> int:
    return 3 if page.samplesperpixel >= 3 else 1


def _check_pixels(page: TiffPage) -> None:
    name = getattr(page.photometric, "name", page.photometric)
    deep_rgb = page.bitspersample == 16 and page.photometric == PHOTOMETRIC.RGB
    if page.sampleformat != 1 or not (page.bitspersample == 8 or deep_rgb):
        problem = f"has {page.bitspersample}-bit samples of type {page.dtype}"
    elif page.compression not in TIFF.DECOMPRESSORS:
        problem = f"uses compression {int(page.compression)}, for which there is no decoder"
    elif _has_rare_colours(page) or page.samplesperpixel > 4:
        problem = f"has {page.samplesperpixel} channels in the colour space {name}"
    elif page.imagedepth > 1:
        problem = "is a volume"
    else:
        return
    raise SourceError("unsupported", f"The TIFF {problem}. Export it as 8-bit RGB with JPEG or Deflate compression.")


def _is_one_raw_run(page: TiffPage) -> bool:
    """Whether the strips are plain rows, end to end. They can then be cut anywhere, however large they are."""
    plain = page.photometric == PHOTOMETRIC.RGB and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (
        3,
        8,
        1,
    )
    return bool(plain and not page.is_tiled and page.is_final and sum(page.databytecounts) >= page.nbytes)


def _ranges(page: TiffPage, parts: int, tiles: int) -> np.ndarray:
    # From the tags, since tifffile makes up for a missing table.
    names = ("TileOffsets", "TileByteCounts") if "TileOffsets" in page.tags else ("StripOffsets", "StripByteCounts")
    listed = [page.tags[name].count if name in page.tags else 0 for name in names]
    if listed != [tiles * parts] * 2:
        raise ValueError(
            f"The TIFF locates {min(listed):,} of its {tiles * parts:,} tiles, as in a cut or corrupt file"
        )
    table = np.array([page.dataoffsets, page.databytecounts], np.uint64).clip(0, 2**60).astype(np.int64)
    return table.reshape(2, parts, tiles).transpose(2, 1, 0)


def _decoder(page: TiffPage, tile: Size, separate: bool) -> Decoder:
    ordinary = page.bitspersample == 8 and page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
    if ordinary and page.compression == COMPRESSION.JPEG and (separate or page.samplesperpixel in (1, 3)):
        return jpeg_decoder(tile, page.photometric == PHOTOMETRIC.RGB and not separate, page.jpegtables)
    if ordinary and page.compression in _JPEG_2000:
        tagged = page.photometric == PHOTOMETRIC.YCBCR and page.compression != _APERIO_RGB
        return jpeg2000_decoder(tile, ycbcr=tagged or page.compression == _APERIO_YCBCR)
    return _tifffile_decoder(page)


def _tifffile_decoder(page: TiffPage) -> Decoder:
    unpack, tables, header = page.decode, page.jpegtables, page.jpegheader
    # tifffile takes a strip's height from its number. The last one may be shorter than the first.
    numbers = (0,) if page.is_tiled else (0, (page.imagelength - 1) // page.rowsperstrip)
    palette = (page.colormap.T >> 8).astype(np.uint8) if page.photometric == PHOTOMETRIC.PALETTE else None
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression not in TIFF.IMAGE_COMPRESSIONS
    channels = 4 if page.samplesperpixel == 4 and page.extrasamples in ((1,), (2,)) else _colours(page)

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        try:
            segment = unpack(data, numbers[0], jpegtables=tables, jpegheader=header)[0]
        except ValueError:
            segment = unpack(data, numbers[-1], jpegtables=tables, jpegheader=header)[0]
        pixels = segment[0, :, :, :channels]
        if pixels.dtype == np.uint16:
            pixels = (pixels >> 8).astype(np.uint8)
        elif palette is not None:
            pixels = palette[pixels[..., 0]]
        elif inverted:
            pixels = 255 - pixels
        elif ycbcr:
            pixels = ycbcr_to_rgb(pixels)
        return shrink(pixels, reduction)

    return decode
