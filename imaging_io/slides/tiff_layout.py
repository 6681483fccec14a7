"""Which pages of a TIFF make the pyramid, and what its header says of the scan."""

import math
import re
from typing import NamedTuple
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPage, TiffPages

from imaging_io.errors import SourceError
from imaging_io.slides.planes import Size, is_reduction, whole_downsample
from imaging_io.slides.source import positive_number, positive_pair

_MAX_PAGES = 1024
# An image no larger than this, beside a much larger one, is a label or a preview even if it has no name.
_MAX_PREVIEW_SIDE = 4096
_PHOTOGRAPH = re.compile(r"\b(label|macro|overview|thumbnail)\b", re.IGNORECASE)
_MICRONS_PER_RESOLUTION_UNIT = {2: 25400.0, 3: 10000.0, 4: 1000.0, 5: 1.0}
_MICRONS_PER = {"nm": 1e-3, "\u00b5m": 1.0, "\u03bcm": 1.0, "um": 1.0, "micron": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}


class Layout(NamedTuple):
    levels: list[list[TiffPage]]  # largest first; a level has three pages if each holds one colour
    mpp: tuple[float, float] | None
    objective_power: float | None


def page_size(page: TiffPage) -> Size:
    return int(page.imagewidth), int(page.imagelength)


def needs_openslide(tiff: TiffFile) -> bool:
    """Whether tiles overlap, are padded or are placed by a maker's own metadata."""
    page = tiff.pages.first
    trestle = page.software.startswith("MedScan")
    ventana = b"<iScan" in _as_bytes(page.tags.valueof("XMP"))
    argos = b"Argos.Scan.Metadata" in _as_bytes(page.tags.valueof(65000))
    leica = "leica-microsystems.com/scn" in page.description and not page.is_ome
    return bool(page.is_ndpi or page.is_philips or leica or trestle or ventana or argos)


def _as_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


def read_layout(tiff: TiffFile) -> Layout:
    pages = _pages(tiff.pages)
    first = pages[0]
    if first.is_ome:
        return _ome_layout(pages)
    if first.description.startswith("Aperio"):
        fields = {k.strip(): v for k, _, v in (item.partition("=") for item in first.description.split("|")[1:])}
        mpp = positive_pair(fields.get("MPP"), fields.get("MPP")) or _tagged_mpp(first)
        return Layout(
            _pyramid([first], [page for page in pages if page.is_tiled]), mpp, positive_number(fields.get("AppMag"))
        )
    base = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    if sum(page.shape == base.shape for page in pages) > 1:
        raise SourceError(
            "unsupported",
            "The TIFF is a stack of images, such as channels or focal planes. Export one 8-bit RGB image.",
        )
    _refuse_other_scans(base, [page for page in pages if not _is_photograph(page) and not page.is_reduced])
    # Labels are flagged as reduced too, but lie in strips.
    levels = _pyramid([base], [page for page in pages if page.is_reduced and page.is_tiled == base.is_tiled])
    return Layout(levels, _tagged_mpp(base), None)


def _pages(chain: TiffPages) -> list[TiffPage]:
    """As far as they can be parsed: a cut file has lost its later pages, and may still hold all of level 0."""
    pages = [chain.first]
    try:
        while len(pages) < _MAX_PAGES:
            pages.append(chain.get(len(pages)))
    except (IndexError, ValueError, TypeError):
        pass
    return pages


def _is_photograph(page: TiffPage) -> bool:
    # Aperio names one on the second line; fields that follow a bar may hold any word.
    return page.subfiletype == 9 or (
        len(words := page.description.split("|")[0]) < 200 and bool(_PHOTOGRAPH.search(words))
    )


def _pyramid(base: list[TiffPage], others: list[TiffPage]) -> list[list[TiffPage]]:
    first = base[0]
    if first.subifds:
        smaller = [list(level) for level in zip(*(_pages(page.pages) for page in base), strict=False)]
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


def _tagged_mpp(page: TiffPage) -> tuple[float, float] | None:
    microns = _MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit)
    if page.is_imagej and (unit := re.search(r"^unit=(.*)$", page.description, re.MULTILINE)):
        microns = _MICRONS_PER.get(unit[1].replace("\\u00B5", "u"), microns)
    stated = [page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution")]
    if not microns or not all(pixels and units for pixels, units in stated):
        return None
    x, y = (microns * units / pixels for pixels, units in stated)
    return None if x == _MICRONS_PER_RESOLUTION_UNIT[2] else (x, y)  # one dot an inch is what writers put for none


def _ome_layout(pages: list[TiffPage]) -> Layout:
    root = ElementTree.fromstring(pages[0].description)
    scans, start = [], 0
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        numbers, count = _first_plane(pixels, start, pages)
        start += count
        scans.append((image, pixels, numbers))
    scans = [scan for scan in scans if not _PHOTOGRAPH.match(scan[0].get("Name", ""))] or scans
    if not scans:  # the metadata lies in a companion file
        return Layout(_pyramid(pages[:1], []), _tagged_mpp(pages[0]), None)
    image, pixels, numbers = max(scans, key=lambda scan: int(scan[1].attrib["SizeX"]) * int(scan[1].attrib["SizeY"]))
    if max(numbers) >= len(pages):
        raise ValueError("The OME metadata names pages that the file does not hold")
    base = [pages[number] for number in numbers]
    channels = pixels.findall("{*}Channel")
    fluorescent = any(channel.get("Fluor") or channel.get("EmissionWavelength") for channel in channels)
    if len(base) != 1 and (len(base) != 3 or fluorescent):
        raise SourceError(
            "unsupported", f"The image has {len(base)} channels that are not red, green and blue. Export it as RGB."
        )
    _refuse_other_scans(base[0], [pages[scan[2][0]] for scan in scans if scan[2][0] < len(pages)])
    levels = _pyramid(base, [])
    return Layout(levels, _ome_mpp(pixels) or _tagged_mpp(base[0]), _ome_power(root, image))


def _first_plane(pixels: ElementTree.Element, start: int, pages: list[TiffPage]) -> tuple[list[int], int]:
    """The pages of each channel at the first focal plane and time, and how many pages the image has."""
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"}
    blocks = pixels.findall("{*}TiffData")
    start = int(blocks[0].get("IFD", 0)) if blocks else start
    sizes["C"] = min(max(1, sizes["C"] // pages[min(start, len(pages) - 1)].samplesperpixel), _MAX_PAGES)
    stride = 1
    for axis in pixels.get("DimensionOrder", "XYCZT")[2:].partition("C")[0]:
        stride *= sizes[axis]
    listed = {
        int(block.get("FirstC", 0)): int(block.get("IFD", 0))
        for block in blocks
        if block.get("FirstZ", "0") == block.get("FirstT", "0") == "0"
    }
    numbers = [listed.get(channel, start + channel * stride) for channel in range(sizes["C"])]
    if len(set(numbers)) < len(numbers):
        raise SourceError("unsupported", "The image's channels lie in several files. Export it as one RGB file.")
    return numbers, sizes["Z"] * sizes["C"] * sizes["T"]


def _ome_mpp(pixels: ElementTree.Element) -> tuple[float, float] | None:
    size = positive_pair(pixels.get("PhysicalSizeX"), pixels.get("PhysicalSizeY"))
    units = positive_pair(*(_MICRONS_PER.get(pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XY"))
    return (size[0] * units[0], size[1] * units[1]) if size and units else None


def _ome_power(root: ElementTree.Element, image: ElementTree.Element) -> float | None:
    used = [settings.get("ID") for settings in image.iterfind("{*}ObjectiveSettings")]
    objectives = [found for found in root.iterfind("{*}Instrument/{*}Objective") if not used or found.get("ID") in used]
    return positive_number(objectives[0].get("NominalMagnification")) if len(objectives) == 1 else None
