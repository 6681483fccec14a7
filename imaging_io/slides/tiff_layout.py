"""Which pages of a TIFF make the pyramid, and what its header says of the scan."""

import math
import re
from collections import defaultdict
from typing import NamedTuple
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPage, TiffPages

from imaging_io.errors import SourceError
from imaging_io.slides.aperio import read_fields
from imaging_io.slides.planes import Size, is_reduction, whole_downsample
from imaging_io.slides.source import positive_number, positive_pair

_MAX_PAGES = 1024
# An image no larger than this, beside a much larger one, is a label or a preview even if it has no name.
_MAX_PREVIEW_SIDE = 4096
_PHOTOGRAPH = re.compile(r"\b(label|macro|overview|thumbnail)\b", re.IGNORECASE)
_MICRONS_PER_RESOLUTION_UNIT = {2: 25400.0, 3: 10000.0, 4: 1000.0, 5: 1.0}
_MICRONS_PER = {"nm": 1e-3, "\u00b5m": 1.0, "\u03bcm": 1.0, "um": 1.0, "micron": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}


Pyramid = list[list[TiffPage]]  # levels, largest first; a level has three pages if each holds one colour


class TiffLayout(NamedTuple):
    focal_planes: list[Pyramid]
    mpp: tuple[float, float] | None = None
    objective_power: float | None = None
    bits: int | None = None  # of a 16-bit sample, how many the header says are used
    is_aperio: bool = False


def page_size(page: TiffPage) -> Size:
    return int(page.imagewidth), int(page.imagelength)


def tag_bytes(page: TiffPage, tag: str | int) -> bytes:
    value = page.tags.valueof(tag, b"")
    return value if isinstance(value, bytes) else str(value).encode()


def restore_description(page: TiffPage) -> TiffPage:
    """tifffile leaves a description out if any byte of it is not text."""
    if not page.description:
        page.description = tag_bytes(page, "ImageDescription").rstrip(b"\0").decode(errors="replace")
    return page


def read_layout(tiff: TiffFile) -> TiffLayout:
    pages = read_pages(tiff.pages)
    first = pages[0]
    if first.is_ome:
        return _ome_layout(pages)
    base = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    if first.description.startswith("Aperio") or (base is first and first.is_tiled and read_fields(first.description)):
        planes = _aperio_planes(first, [page for page in pages[1:] if page.is_tiled])
        return TiffLayout(planes, *_stated_scale(first), is_aperio=True)
    if sum(page.shape == base.shape for page in pages) > 1:
        raise SourceError(
            "unsupported",
            "The TIFF is a stack of images, such as channels or focal planes. Export one 8-bit RGB image.",
        )
    _refuse_other_scans(base, [page for page in pages if not _is_photograph(page) and not page.is_reduced])
    # Labels are flagged as reduced too, but lie in strips.
    levels = _pyramid([base], [page for page in pages if page.is_reduced and page.is_tiled == base.is_tiled])
    return TiffLayout([levels], *_stated_scale(base))


def _aperio_planes(first: TiffPage, tiled: list[TiffPage]) -> list[Pyramid]:
    """In a stack, each focal plane has one page of each size."""
    by_size = defaultdict(list)
    for page in [first, *(page for page in tiled if not _is_photograph(page))]:
        by_size[page.shape].append(page)
    return [
        _pyramid([base], [pages[min(number, len(pages) - 1)] for pages in by_size.values()])
        for number, base in enumerate(by_size[first.shape])
    ]


def _stated_scale(page: TiffPage) -> tuple[tuple[float, float] | None, float | None]:
    """The resolution and the objective power."""
    fields = read_fields(page.description)
    return positive_pair(fields.get("mpp"), fields.get("mpp")) or tagged_mpp(page), fields.get("appmag")


def read_pages(chain: TiffPages) -> list[TiffPage]:
    """As far as they can be parsed: a cut file has lost its later pages, and may still hold all of level 0."""
    pages = [restore_description(chain.first)]
    try:
        while len(pages) < _MAX_PAGES:
            pages.append(restore_description(chain.get(len(pages))))
    except (IndexError, ValueError, TypeError):
        pass
    return pages


def _is_photograph(page: TiffPage) -> bool:
    # Aperio writes "label" or "macro" on the second line. The fields after a | may hold any word.
    return page.subfiletype == 9 or (
        len(words := page.description.split("|")[0]) < 200 and bool(_PHOTOGRAPH.search(words))
    )


def _pyramid(base: list[TiffPage], others: list[TiffPage]) -> Pyramid:
    first = base[0]
    if first.subifds:
        smaller = [list(level) for level in zip(*(read_pages(page.pages) for page in base), strict=False)]
    else:
        smaller = [[page] for page in others]
    levels = [base]
    for level in sorted(smaller, key=lambda level: -level[0].imagewidth):
        page = level[0]
        alike = (page.samplesperpixel, page.dtype) == (first.samplesperpixel, first.dtype)
        fits = is_reduction(page_size(first), page_size(page)) and page.imagewidth < levels[-1][0].imagewidth
        if alike and fits and not _is_photograph(page):
            levels.append(level)
    return levels


def _refuse_other_scans(base: TiffPage, images: list[TiffPage]) -> None:
    """Reading one scan of several would lose the others without a word."""
    for page in images:
        preview = max(page_size(page)) <= _MAX_PREVIEW_SIDE and 4 * math.prod(page_size(page)) <= math.prod(
            page_size(base)
        )
        level = page.imagewidth < base.imagewidth and whole_downsample(page_size(base), page_size(page))
        if page is not base and not preview and not level:
            raise SourceError("unsupported", "The file holds several scans. Export each one to a file of its own.")


def tagged_mpp(page: TiffPage) -> tuple[float, float] | None:
    microns = _MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit)
    if page.is_imagej and (unit := re.search(r"^unit=(.*)$", page.description, re.MULTILINE)):
        microns = _MICRONS_PER.get(unit[1].replace("\\u00B5", "u"), microns)
    stated = [page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution")]
    if not microns or not all(pixels and units for pixels, units in stated):
        return None
    x, y = (microns * units / pixels for pixels, units in stated)
    return None if x == _MICRONS_PER_RESOLUTION_UNIT[2] else (x, y)  # writers put 1 dpi for unknown


def _ome_layout(pages: list[TiffPage]) -> TiffLayout:
    root = ElementTree.fromstring(pages[0].description)
    scans, start = [], 0
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        planes, count = _focal_planes(pixels, start, pages)
        start += count
        scans.append((image, pixels, planes))
    scans = [scan for scan in scans if not _PHOTOGRAPH.match(scan[0].get("Name", ""))] or scans
    if not scans:  # the metadata lies in a companion file
        return TiffLayout([_pyramid(pages[:1], [])], tagged_mpp(pages[0]))
    image, pixels, planes = max(scans, key=lambda scan: int(scan[1].attrib["SizeX"]) * int(scan[1].attrib["SizeY"]))
    if max(planes[0]) >= len(pages):
        raise ValueError("The OME metadata names pages that the file does not hold")
    base = [pages[number] for number in planes[0]]
    channels = pixels.findall("{*}Channel")
    fluorescent = any(channel.get("Fluor") or channel.get("EmissionWavelength") for channel in channels)
    if len(base) != 1 and (len(base) != 3 or fluorescent):
        raise SourceError(
            "unsupported", f"The image has {len(base)} channels that are not red, green and blue. Export it as RGB."
        )
    _refuse_other_scans(base[0], [pages[first] for _, _, [[first, *_], *_] in scans if first < len(pages)])
    held = ([pages[number] for number in plane] for plane in planes if max(plane) < len(pages))
    pyramids = [_pyramid(plane, []) for plane in held if plane[0].shape == base[0].shape]
    bits = int(positive_number(pixels.get("SignificantBits")) or 0) or None
    return TiffLayout(pyramids, _ome_mpp(pixels) or tagged_mpp(base[0]), _ome_power(root, image), bits)


def _focal_planes(pixels: ElementTree.Element, start: int, pages: list[TiffPage]) -> tuple[list[list[int]], int]:
    """The page of each channel in each focal plane at the first time point, and how many pages the image has."""
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"}
    blocks = pixels.findall("{*}TiffData")
    start = int(blocks[0].get("IFD", 0)) if blocks else start
    sizes["C"] = min(max(1, sizes["C"] // pages[min(start, len(pages) - 1)].samplesperpixel), _MAX_PAGES)
    order = pixels.get("DimensionOrder", "XYCZT")[2:]
    z_step, c_step = (math.prod(sizes[axis] for axis in order.partition(along)[0]) for along in "ZC")
    listed = {
        (int(block.get("FirstZ", 0)), int(block.get("FirstC", 0))): int(block.get("IFD", 0))
        for block in blocks
        if block.get("FirstT", "0") == "0"
    }
    planes = [
        [listed.get((z, c), start + z * z_step + c * c_step) for c in range(sizes["C"])]
        for z in range(min(max(1, sizes["Z"]), len(pages)))
    ]
    if len(set(planes[0])) < len(planes[0]):
        raise SourceError("unsupported", "The image's channels lie in several files. Export it as one RGB file.")
    return planes, sizes["Z"] * sizes["C"] * sizes["T"]


def _ome_mpp(pixels: ElementTree.Element) -> tuple[float, float] | None:
    size = positive_pair(pixels.get("PhysicalSizeX"), pixels.get("PhysicalSizeY"))
    units = positive_pair(*(_MICRONS_PER.get(pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XY"))
    return (size[0] * units[0], size[1] * units[1]) if size and units else None


def _ome_power(root: ElementTree.Element, image: ElementTree.Element) -> float | None:
    used = [settings.get("ID") for settings in image.iterfind("{*}ObjectiveSettings")]
    objectives = [found for found in root.iterfind("{*}Instrument/{*}Objective") if not used or found.get("ID") in used]
    return positive_number(objectives[0].get("NominalMagnification")) if len(objectives) == 1 else None
