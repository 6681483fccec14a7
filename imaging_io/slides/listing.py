"""Sorts a listing of files into slides and the rest."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides.source import CONVERT
from imaging_io.storage import FileInfo

OPENSLIDE_EXTENSIONS = (".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs")
_TIFF_EXTENSIONS = (".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
_PLAIN_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2")
_EXTENSIONS = (*_TIFF_EXTENSIONS, *OPENSLIDE_EXTENSIONS, *_PLAIN_EXTENSIONS)
_NAME = re.compile(rf"(.+?)(?:\.ome)?({'|'.join(map(re.escape, _EXTENSIONS))})", re.IGNORECASE | re.DOTALL)
# DICOM files are named .dcm, by a bare UID, or with no extension at all.
_DICOM_NAME = re.compile(r".*\.(dcm|dicom|\d+)|[^.]+", re.IGNORECASE | re.DOTALL)
# Slides that we cannot read. They fail, since skipping one would let a job succeed without it.
_CLOSED_FORMATS = (".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".tmap", ".mdsx")


class SlideFiles(NamedTuple):
    slide_id: str
    files: tuple[FileInfo, ...]  # several only for a DICOM series, largest level first
    patient: str | None = None  # a DICOM series' PatientID, for grouping and labels; never to be stored


def find_slides(files: Sequence[FileInfo]) -> tuple[list[SlideFiles], list[tuple[FileInfo, SourceError]]]:
    """The slides in order of path, and every other file with the reason why it is not a slide.

    Goes by name, but for DICOM files, whose headers are read to make one slide of each series.
    """
    stems = defaultdict(set)
    for file in files:
        stem, extension = posixpath.splitext(file.path)
        stems[extension.lower()].add(stem)
    hamamatsu = stems[".vms"] | stems[".vmu"]
    slides, others, dicom = [], [], []
    for file in sorted(files):
        folder, name = posixpath.split(file.path)
        if folder in stems[".mrxs"] or (hamamatsu and _is_hamamatsu_part(file.path, hamamatsu)):
            others.append((file, SourceError("companion", "The file is read as part of its slide.", "skipped")))
        elif name.startswith("._"):
            others.append((file, SourceError("not_a_slide", "The file holds macOS metadata.", "skipped")))
        elif named := _NAME.fullmatch(name):
            slides.append(SlideFiles(named[1], (file,)))
        elif name.lower().endswith(_CLOSED_FORMATS):
            detail = f"No open reader for this format is included. {CONVERT}"
            others.append((file, SourceError("unsupported", detail)))
        elif _DICOM_NAME.fullmatch(name):
            dicom.append(file)
        else:
            others.append((file, SourceError("not_a_slide", "The name has no slide's extension.", "skipped")))
    if dicom:
        from imaging_io.slides.dicom_series import group_series

        series, rest = group_series(dicom)
        slides += [SlideFiles(*found) for found in series]
        others += rest
    return sorted(slides, key=lambda slide: slide.files), others


def _is_hamamatsu_part(path: str, stems: set[str]) -> bool:
    """The scanner names a VMS or VMU file's images after it: a.jpg, a(1,0).jpg, a_macro.jpg, a.opt."""
    stem, extension = posixpath.splitext(path)
    cuts = [found.start() for found in re.finditer(r"[(_](?=[^/]*$)|$", stem)]
    return extension.lower() in (".jpg", ".opt", ".ngr") and any(stem[:cut] in stems for cut in cuts)


def companion_files(path: str) -> list[FileInfo]:
    """The files that `companions` names, with their present size and time."""
    return sorted(file for name in companions(path) for file in storage.files_at(name))


def companions(path: str) -> list[str]:
    """The files and folders that OpenSlide needs beside this one."""
    stem, extension = posixpath.splitext(path)
    if extension.lower() == ".mrxs":
        return [stem]
    if extension.lower() in (".vms", ".vmu"):
        [text] = storage.read_ranges(path, [(0, 2**16)])
        names = re.findall(r"^(?:\w+File[^=\n]*|MacroImage)=\s*([^/\\\r\n]+?)\s*$", text.decode(errors="replace"), re.M)
        return [storage.join(posixpath.dirname(path), name) for name in names]
    return []
