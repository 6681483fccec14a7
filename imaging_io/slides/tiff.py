"""SVS, OME-TIFF and other TIFFs on the direct path. tifffile finds the tiles, and decodes the rarer codecs."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffPage

from imaging_io.errors import SourceError
from imaging_io.slides.aperio import drop_spoilt_tiles
from imaging_io.slides.jpeg2000 import jpeg2000_decoder
from imaging_io.slides.planes import Level, Size, true_downsample
from imaging_io.slides.source import RangeSource, TileTable
from imaging_io.slides.survey import halved_if_faithful, sharpest_plane, significant_bits
from imaging_io.slides.tiff_layout import Pyramid, TiffLayout, page_size
from imaging_io.slides.tile_codecs import Decoder, jpeg_decoder, raw_decoder, shrink, ycbcr_to_rgb

_JPEG_2000 = (33003, 33004, 33005, 34712)
_APERIO_YCBCR, _APERIO_RGB = 33003, 33005
_RAW_STRIP_ROWS = 64
_READABLE_COLOURS = (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)


class TiffSource(RangeSource):
    reader = "tiff"

    def __init__(self, path: str, layout: TiffLayout) -> None:
        pyramid = _in_focus(path, layout.focal_planes)
        base = pyramid[0][0]
        self.mpp, self.objective_power = layout.mpp, layout.objective_power
        self.icc_profile = base.iccprofile if base.samplesperpixel > 1 else None
        levels, tables = zip(*_read_levels(path, pyramid), strict=True)
        if layout.is_aperio:
            drop_spoilt_tiles(levels, tables)
        bits = _bits(pyramid[0], layout.bits, levels, tables) if base.bitspersample > 8 else None
        if base.compression in _JPEG_2000 and not bits:
            tables = (halved_if_faithful(levels[0], tables[0], self.mpp), *tables[1:])
        super().__init__(levels, tables, bits)


def _read_levels(path: str, pyramid: Pyramid) -> list[tuple[Level, TileTable]]:
    size = page_size(pyramid[0][0])
    found = [_read_level(path, pyramid[0], size)]
    for pages in pyramid[1:]:
        with suppress(SourceError, ValueError, TypeError):  # a finer level can stand in for a broken one
            found.append(_read_level(path, pages, size))
    return found


def _in_focus(path: str, planes: list[Pyramid]) -> Pyramid:
    if len(planes) == 1:
        return planes[0]
    size = page_size(planes[0][0][0])
    level, first = _read_level(path, planes[0][0], size)
    usable = [(planes[0], first)]
    for plane in planes[1:]:
        with suppress(SourceError, ValueError, TypeError):  # a cut file may have lost its later planes
            if (found := _read_level(path, plane[0], size))[0] == level:
                usable.append((plane, found[1]))
    return usable[sharpest_plane(level, [table for _, table in usable])][0]


def _bits(base: list[TiffPage], stated: int | None, levels: Sequence[Level], tables: Sequence[TileTable]) -> int:
    page = base[0]
    if page.bitspersample < 16:
        return int(page.bitspersample)
    stated = stated or int(np.max(page.tags.valueof("MaxSampleValue", 0))).bit_length()
    bits = significant_bits(levels, tables, stated)
    if bits is None and len(base) > 1:
        detail = (
            "The image's three channels are blank, or lie on a dark ground as in fluorescence. Export it as 8-bit RGB."
        )
        raise SourceError("unsupported", detail)
    return bits or (stated if 8 <= stated < 16 else 16)


def _read_level(path: str, pages: list[TiffPage], base: Size) -> tuple[Level, TileTable]:
    page = pages[0]
    is_colour_jpeg = (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)
    _check_pixels(page, is_rgb=page.photometric == PHOTOMETRIC.RGB or is_colour_jpeg or len(pages) == 3)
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


def needs_libtiff(page: TiffPage) -> bool:
    """OpenSlide has libtiff, which converts the rare colour spaces, but it takes only tiles."""
    return page.is_tiled and page.photometric in (5, 6, 8) and _has_rare_colours(page)  # CMYK, YCbCr, CIELAB


def _colours(page: TiffPage) -> int:
    return 3 if page.samplesperpixel >= 3 else 1


def _check_pixels(page: TiffPage, is_rgb: bool) -> None:
    name = getattr(page.photometric, "name", page.photometric)
    deep_rgb = is_rgb and page.bitspersample in range(9, 17)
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
    # Read from the tags, since tifffile invents values where the table is missing.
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
        if palette is not None:
            pixels = palette[pixels[..., 0]]
        elif inverted:
            pixels = ~pixels
        elif ycbcr:
            pixels = ycbcr_to_rgb(pixels)
        return shrink(pixels, reduction)

    return decode
