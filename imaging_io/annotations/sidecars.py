"""Finds the file that is named after a slide, such as its annotations or its mask."""

import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from imaging_io import storage
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import caseless
from imaging_io.storage import FileInfo

# What exporters put between a slide's id and their own extension: the slide's extension, or a word for the content.
_SUFFIX = re.compile(
    r"(\.ome)?(\.(svs|tiff?|ndpi|mrxs|scn|bif|vms|vmu|czi|qptiff|png|jpe?g))?"
    r"([._ -](annotations?|(tissue[._ -])?mask))?$"
)
# A folder's listing is cached, and for longer the longer it took. So a large cohort spends little time on listing,
# and a long-lived process still sees new files.
_SECONDS_PER_FILE = 0.005
_listings: dict[tuple[str, tuple[str, ...]], tuple[float, dict[str, list[FileInfo]]]] = {}


def list_sidecars(folder: str, extensions: tuple[str, ...]) -> list[FileInfo]:
    """The files at or below `folder` with one of these extensions. To find none is a UsageError."""
    files = storage.files_at(storage.absolute(folder))
    found = [file for file in files if file.path.lower().endswith(extensions) and "/._" not in file.path]
    if not found:
        raise UsageError(
            f"There is no {', '.join(extensions[:-1])} or {extensions[-1]} file in {folder}. Check the path."
        )
    return sorted(found)


def find_sidecar(
    folder: str, slide_id: str, *kinds: tuple[str, ...], other_than: Collection[str] = ()
) -> FileInfo | None:
    """The slide's file, of the first kind (of extensions) that it has. Letter case only tells two files apart."""
    named = [
        file for file in _by_slide(folder, sum(kinds, ())).get(caseless(slide_id), []) if file.path not in other_than
    ]
    files = next(filter(None, ([file for file in named if file.path.lower().endswith(kind)] for kind in kinds)), [])
    files = [file for file in files if posixpath.basename(file.path).startswith(slide_id)] or files
    if len(files) > 1:
        raise SourceError("ambiguous_file", f"Both {files[0].path} and {files[1].path} name this slide. Remove one.")
    return storage.stat(files[0].path) if files else None


def sidecars_of(folder: str, slide_ids: Iterable[str], extensions: tuple[str, ...]) -> set[str]:
    """The paths of the files that are named after these slides to the letter."""
    index = _by_slide(folder, extensions)
    named = ((name, file.path) for name in slide_ids for file in index.get(caseless(name), ()))
    return {path for name, path in named if posixpath.basename(path).startswith(name)}


def _by_slide(folder: str, extensions: tuple[str, ...]) -> dict[str, list[FileInfo]]:
    key = storage.absolute(folder), extensions
    expires, index = _listings.get(key, (0.0, {}))
    if time.monotonic() >= expires:
        files, index = list_sidecars(folder, extensions), defaultdict(list)
        for file in files:
            stem = caseless(posixpath.splitext(posixpath.basename(file.path))[0])
            for name in {stem, _SUFFIX.sub("", stem, count=1)}:
                index[name].append(file)
        _listings[key] = time.monotonic() + _SECONDS_PER_FILE * (len(files) - 1), index
    return index
