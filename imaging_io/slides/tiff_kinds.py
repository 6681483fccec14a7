"""Tells from a TIFF's first page which reader it needs."""

import logging

from tifffile import TiffFile

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides.hamamatsu import open_ndpi
from imaging_io.slides.leica import open_leica
from imaging_io.slides.source import COPY_AGAIN, TileSource
from imaging_io.slides.tiff import TiffSource, needs_libtiff
from imaging_io.slides.tiff_layout import read_layout, restore_description, tag_bytes
from imaging_io.slides.ventana import open_ventana
from imaging_io.storage import FileInfo

_ARGOS_METADATA = 65000

# What matters in tifffile's complaints about a broken file ends up in that file's SourceError.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(file: FileInfo) -> TileSource | None:
    """None for a TIFF that OpenSlide must read: its tiles overlap, are padded or are placed by a maker's metadata."""
    with storage.open_read(file.path) as stream, TiffFile(stream, name="slide", size=file.size) as tiff:
        if not tiff.pages:
            raise SourceError("unreadable", f"The TIFF's directory is missing, as in a cut file. {COPY_AGAIN}")
        page = restore_description(tiff.pages.first)
        if "leica-microsystems.com/scn" in page.description and not page.is_ome:
            return open_leica(file.path, tiff)
        if b"<iScan" in tag_bytes(page, "XMP"):
            return open_ventana(file.path, tiff)
        if page.is_ndpi:
            return open_ndpi(file)
        trestle = page.software.startswith("MedScan")
        argos = b"Argos.Scan.Metadata" in tag_bytes(page, _ARGOS_METADATA)
        if page.is_philips or trestle or argos or needs_libtiff(page):
            return None
        return TiffSource(file.path, read_layout(tiff))
