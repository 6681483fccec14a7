"""DICOM whole-slide images (PS3.3 A.32.8) on the direct path: a frame is a tile."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from pydicom import Dataset, dcmread, uid

from imaging_io import storage
from imaging_io.dicom.fragments import split_fragments
from imaging_io.errors import SourceError
from imaging_io.slides.dicom_frames import WsiInstance, first_item, focal_planes, matrix_size, read_instance
from imaging_io.slides.jpeg2000 import has_colour_transform, jpeg2000_decoder
from imaging_io.slides.planes import Level, Size, true_downsample, whole_downsample
from imaging_io.slides.source import RangeSource, TileTable, positive_number, positive_pair
from imaging_io.slides.survey import halved_if_faithful, holds_ycbcr, sharpest_plane, significant_bits
from imaging_io.slides.tile_codecs import (
    Decoder,
    jpeg_decoder,
    portable,
    raw_decoder,
    shrink,
    ycbcr_to_rgb,
)
from imaging_io.storage import FileInfo

_YCBCR = ("YBR_FULL", "YBR_FULL_422")
_TRANSFORMED = ("YBR_ICT", "YBR_RCT")  # which a JPEG 2000 decoder undoes by itself
_SPACING_ERROR = 0.02  # a PixelSpacing may be written with few digits


class DicomSource(RangeSource):
    reader = "dicom"

    def __init__(self, files: Sequence[FileInfo]) -> None:
        pyramid = _by_level(list(storage.map_requests(read_instance, files, files[0].path)))
        base = pyramid[0][0].header
        self.mpp = _mpp(base)
        optics = first_item(base, "OpticalPathSequence")
        self.objective_power = positive_number(optics.get("ObjectiveLensPower"))
        self.icc_profile = _profile(base)
        self.read_profile = functools.partial(_read_profile, next(f for f in files if f.path == pyramid[0][0].path))
        levels, tables = [], []
        in_focus: dict[int, int] = {}  # the sharpest focal plane by number of planes, so that all levels agree
        for instances in pyramid:
            level = _level(base, instances[0].header)
            planes = [plane for parts in _images(instances) for plane in _planes(parts, level)]
            if len(planes) not in in_focus:
                in_focus[len(planes)] = sharpest_plane(level, planes)
            levels.append(level)
            tables.append(planes[in_focus[len(planes)]])
        stated = int(base.get("BitsStored") or 16)
        bits = (significant_bits(levels, tables, stated) or stated) if base.BitsAllocated == 16 else None
        if base.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes and not bits:
            tables[0] = halved_if_faithful(levels[0], tables[0], self.mpp)
        super().__init__(levels, tables, bits)


def _profile(header: Dataset) -> bytes | None:
    return first_item(header, "OpticalPathSequence").get("ICCProfile") or header.get("ICCProfile")


@functools.lru_cache(maxsize=8)
def _read_profile(file: FileInfo) -> bytes | None:
    with storage.open_read(file.path) as stream:
        return _profile(dcmread(stream, stop_before_pixels=True))


def _by_level(instances: list[WsiInstance]) -> list[list[WsiInstance]]:
    """Finest first. Padding can give two levels one size, so the spacing counts too, in steps of about a tenth."""
    finest = min((mpp[0] for instance in instances if (mpp := _mpp(instance.header))), default=1.0)
    levels = defaultdict(list)
    for instance in instances:
        (width, height), mpp = matrix_size(instance.header), _mpp(instance.header)
        levels[-width, -height, round(10 * math.log(mpp[0] / finest)) if mpp else 0].append(instance)
    return [levels[key] for key in sorted(levels)]


def _mpp(header: Dataset) -> tuple[float, float] | None:
    for groups in "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence":
        with suppress(AttributeError, TypeError, ValueError):
            between_rows, between_columns = first_item(first_item(header, groups), "PixelMeasuresSequence").PixelSpacing
            return positive_pair(between_columns * 1000, between_rows * 1000)
    return None


def _level(base: Dataset, header: Dataset) -> Level:
    full, size, tile = matrix_size(base), matrix_size(header), (header.Columns, header.Rows)
    fine, coarse = _mpp(base), _mpp(header)
    ratio = coarse[0] / fine[0] if fine and coarse else full[0] / size[0]
    stated = _snapped(ratio)
    padding = np.subtract(size, np.divide(full, stated))
    fits = any((np.abs(size - np.divide(full, factor)) <= tile).all() for factor in (ratio, stated))
    # A level's size may include padding to whole tiles, so its downsample comes from PixelSpacing instead.
    is_padded = (padding > 1).any() and not np.mod(size, tile)[padding > 1].any()
    whole = whole_downsample(full, size)
    is_exact = stated.is_integer() and math.isclose(stated, ratio, rel_tol=1e-3)
    if fine and coarse and fits and stated > 1 and (is_padded or (is_exact and not whole)):
        width, height = np.minimum(size, np.ceil(np.divide(full, stated))).astype(int).tolist()
        return Level((width, height), tile, (stated, stated))
    if not (whole or fits):
        raise SourceError(
            "unsupported", "The series holds scans of several regions. Give each region a series of its own."
        )
    return Level(size, tile, true_downsample(full, size))


def _snapped(ratio: float) -> float:
    """The ratio of two spacings, less the error of their rounding."""
    if math.isclose(ratio, halvings := 2.0 ** round(math.log2(ratio)), rel_tol=_SPACING_ERROR):
        return halvings
    return float(round(ratio)) if math.isclose(ratio, round(ratio), rel_tol=_SPACING_ERROR / 10) else ratio


def _images(instances: list[WsiInstance]) -> list[list[WsiInstance]]:
    """Instances of one level are focal planes, or the parts of a concatenation. Lowest plane first."""
    if len({_placement(instance.header) for instance in instances}) > 1:
        detail = "The series holds several channels or regions of one size. Export the slide as one RGB image."
        raise SourceError("unsupported", detail)
    images = defaultdict(list)
    for instance in sorted(instances, key=_stack_order):
        images[instance.header.get("ConcatenationUID") or instance.path].append(instance)
    return list(images.values())


def _stack_order(instance: WsiInstance) -> tuple[float, int, str]:
    height = first_item(instance.header, "TotalPixelMatrixOriginSequence").get("ZOffsetInSlideCoordinateSystem")
    return float(height or 0), int(instance.header.get("InstanceNumber") or 0), instance.path


def _placement(header: Dataset) -> tuple[object, ...]:
    origin = first_item(header, "TotalPixelMatrixOriginSequence")
    offsets = (origin.get(f"{axis}OffsetInSlideCoordinateSystem") for axis in "XY")
    return *offsets, first_item(header, "OpticalPathSequence").get("OpticalPathIdentifier")


def _planes(parts: list[WsiInstance], level: Level) -> list[TileTable]:
    header = parts[0].header
    colours = header.PhotometricInterpretation
    planes = focal_planes(parts, level, _decoder(header, ycbcr=colours in _YCBCR))
    # A header may name a transform that the stream does not have (against PS3.5 8.2.4). Converters have done that to
    # Aperio's YCbCr, and encoders to plain RGB, so only the pixels can tell.
    if colours in _TRANSFORMED and _lacks_transform(header, level, planes[0]) and holds_ycbcr(level, planes[0]):
        return [replace(plane, decoders=[_decoder(header, ycbcr=True)]) for plane in planes]
    return planes


def _lacks_transform(header: Dataset, level: Level, table: TileTable) -> bool:
    if header.file_meta.TransferSyntaxUID not in uid.JPEG2000TransferSyntaxes:
        return False
    [frame] = RangeSource([level], [table]).fetch(0, [int(np.argmax(table.ranges[:, 0, 1] > 0))])
    return frame is not None and not has_colour_transform(frame[0][0])


def _decoder(header: Dataset, ycbcr: bool) -> Decoder:
    syntax, colours = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    tile, channels = (header.Columns, header.Rows), header.SamplesPerPixel
    is_deep = header.BitsAllocated == 16 and channels == 3 and not ycbcr
    if not (header.BitsAllocated == 8 or is_deep) or (
        channels == 1 and int(header.get("NumberOfOpticalPaths") or 1) > 1
    ):
        raise SourceError("unsupported", "The slide has several channels, or more than 8 bits. Export it as 8-bit RGB.")
    dtype = "<u2" if is_deep else "u1"
    if colours in ("RGB", "MONOCHROME2", *_YCBCR, *_TRANSFORMED):
        if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and not is_deep:
            return _of_items(jpeg_decoder(tile, rgb=colours == "RGB"))
        if syntax in uid.JPEG2000TransferSyntaxes:
            return _of_items(jpeg2000_decoder(tile, ycbcr))
        if syntax in uid.JPEGLSTransferSyntaxes:
            return _of_items(_jpegls_decoder(tile, channels, dtype, ycbcr))
        if not (syntax.is_encapsulated or ycbcr or header.get("PlanarConfiguration")):
            return raw_decoder(header.Columns, channels, dtype)
    detail = f"{colours} frames in {syntax.name} cannot be read. Export the slide as JPEG or JPEG 2000."
    raise SourceError("unsupported", detail)


@portable
def _jpegls_decoder(tile: Size, channels: int, dtype: str, ycbcr: bool) -> Decoder:
    import imagecodecs

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        if not data.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise ValueError("A JPEG-LS frame is cut")
        pixels = np.empty((tile[1], tile[0], channels), dtype)
        imagecodecs.jpegls_decode(data, out=pixels)
        return shrink(ycbcr_to_rgb(pixels) if ycbcr else pixels, reduction)

    return decode


@portable
def _of_items(decoder: Decoder) -> Decoder:
    return lambda data, reduction, rough: decoder(b"".join(split_fragments(data)), reduction, rough)
