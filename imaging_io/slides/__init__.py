"""Whole-slide images of every format, behind one interface. Each reader loads its libraries on first use."""

from imaging_io.slides.excerpt import Excerpt
from imaging_io.slides.listing import SlideFiles, companion_files, find_slides
from imaging_io.slides.opening import downloaded, keeping_headers, must_download, open_slide
from imaging_io.slides.planes import Plane
from imaging_io.slides.slide import Overview, Slide

__all__ = [
    "Excerpt",
    "Overview",
    "Plane",
    "Slide",
    "SlideFiles",
    "companion_files",
    "downloaded",
    "find_slides",
    "keeping_headers",
    "must_download",
    "open_slide",
]
