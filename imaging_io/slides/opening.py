"""Chooses a slide's reader by the file's content, and remembers the last few headers."""

import functools
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from imaging_io import storage
from imaging_io.errors import SourceError, blame_source
from imaging_io.slides.excerpt import Excerpt, ExcerptSource
from imaging_io.slides.listing import OPENSLIDE_EXTENSIONS, companions
from imaging_io.slides.slide import Slide
from imaging_io.slides.source import COPY_AGAIN, TileSource
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import SHORT_BYTES, Probe, note_probes, taking_probes

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PLAIN_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"RIFF", b"\0\0\0\x0cjP  ")
_CACHED_SLIDES = 8

_Header = tuple[TileSource | None, dict[str, list[Probe]]]
_kept: ContextVar[Callable[[tuple[FileInfo, ...]], _Header]] = ContextVar("kept headers")


def open_slide(paths: Sequence[str | FileInfo], icc: bool = False, excerpt: Excerpt | None = None) -> Slide:
    """Opens one file, or the files of one DICOM series. With `icc`, pixels are converted to sRGB.

    Use the result in a `with` block. Raises SourceError for a file that cannot be read.
    An `excerpt` of the same files stands in for their header.
    """
    with blame_source("unreadable", COPY_AGAIN), ExitStack() as resources:
        files = tuple(_stat(path) for path in ([paths] if isinstance(paths, str) else paths))
        if excerpt:
            return Slide(ExcerptSource(excerpt, lambda: _header(files)[0], icc), icc, resources)
        source, probes = _header(files)
        note_probes(probes)
        if source is None:
            path = resources.enter_context(downloaded(files[0].path))
            source = _openslide_source(path, files[0], os.getpid())
        return Slide(source, icc, resources)


def must_download(files: Sequence[FileInfo]) -> bool:
    """Whether the slide is remote, and in a format that opens only from a disk."""
    with blame_source("unreadable", COPY_AGAIN):
        return storage.is_remote(files[0].path) and _header(tuple(files))[0] is None


@contextmanager
def downloaded(path: str) -> Iterator[str]:
    """A local path to the slide, with its companion files beside it. It stays in the cache within the block."""
    with ExitStack() as held:
        with blame_source("unreadable", COPY_AGAIN):
            copy = held.enter_context(storage.local_copy(path, companions(path)))
        yield copy


@contextmanager
def keeping_headers() -> Iterator[None]:
    """Within the block this thread reads no header twice, however many slides other threads open meanwhile."""
    token = _kept.set(functools.cache(_read_header))
    try:
        yield
    finally:
        _kept.reset(token)


def _header(files: tuple[FileInfo, ...]) -> _Header:
    return _kept.get(_read_header)(files)


def _stat(path: str | FileInfo) -> FileInfo:
    if isinstance(path, FileInfo):
        return path
    if (found := storage.stat(str(path))) is None:
        raise SourceError("missing", "The file is no longer there. Restore it, or run again without it.")
    return found


@functools.lru_cache(maxsize=_CACHED_SLIDES)
def _read_header(files: tuple[FileInfo, ...]) -> _Header:
    """Cached by path, size and time. Also gives the checksums of what it read, since a cache hit reads nothing."""
    with taking_probes() as probes:
        # One request then serves both the look at the file's type and the start of its header.
        [source] = storage.map_files(lambda _: _direct_source(files), {files[0].path: storage.BLOCK})
        if source is None:  # we cannot probe OpenSlide's reads, so probe both ends, where headers lie
            storage.read_ranges(files[0].path, [(0, SHORT_BYTES), (max(files[0].size - SHORT_BYTES, 0), SHORT_BYTES)])
    return source, probes


def _direct_source(files: tuple[FileInfo, ...]) -> TileSource | None:
    """None for a format that OpenSlide must read."""
    path = files[0].path
    [start] = storage.read_ranges(path, [(0, 132)])
    if not start:
        raise SourceError("unreadable", f"The file is empty. {COPY_AGAIN}")
    extension = posixpath.splitext(path)[1].lower()
    if extension == ".ndpi" and start.startswith(_TIFF_SIGNATURES):
        from imaging_io.slides.hamamatsu import open_ndpi

        return open_ndpi(files[0])
    # OpenSlide cannot read some Leica and Ventana files. Their headers tell which.
    if extension in OPENSLIDE_EXTENSIONS and not (extension in (".scn", ".bif") and start.startswith(_TIFF_SIGNATURES)):
        return None
    if start[128:] == b"DICM":  # first, since a DICOM file's preamble may be a TIFF header
        from imaging_io.slides.dicom import DicomSource

        return DicomSource(files)
    if start.startswith(_TIFF_SIGNATURES):
        from imaging_io.slides.tiff_kinds import open_tiff

        return open_tiff(files[0])
    if start.startswith(_PLAIN_SIGNATURES):
        from imaging_io.slides.plain import PlainSource

        return PlainSource(files[0])
    raise SourceError("unreadable", f"The file does not start as a TIFF, DICOM or plain image does. {COPY_AGAIN}")


@functools.lru_cache(maxsize=_CACHED_SLIDES)
def _openslide_source(local_path: str, _original: FileInfo, _process: int) -> TileSource:
    """A forked process opens its own handles, since OpenSlide's threads and locks do not survive a fork."""
    from imaging_io.slides.vendor import OpenSlideSource

    return OpenSlideSource(local_path)
