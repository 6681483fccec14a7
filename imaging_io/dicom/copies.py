"""Files that hold the same image. UIDs do not settle it: an image may be sent again under a new one, and some
anonymisers give many images one UID."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pydicom import uid

from imaging_io import storage
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.pixels import read_encoded, read_stored
from imaging_io.errors import SourceError, blame_source
from imaging_io.guard import working_on

_DEFLATED = uid.DeflatedExplicitVRLittleEndian
_GLIMPSE_BYTES = 4096
_REMEDY = "Copy or export the file again."
File = Sequence[Frame]


class _Pixels(NamedTuple):
    digest: bytes
    is_blank: bool


def find_copies(files: Sequence[File]) -> dict[str, SourceError]:
    """Why to leave out each file that repeats an earlier one, or that proved broken on the way, by path."""
    by_place = defaultdict(list)
    for frames in files:
        by_place[_place(frames)].append(frames)
    found: dict[str, SourceError] = {}
    blanks: list[tuple[list[File], str]] = []
    for alike in by_place.values():
        for suspects in _suspects(alike) if len(alike) > 1 else ():
            for path, error, may_be_phase in _compare(suspects):
                found[path] = error
                blanks += [(alike, path)] if may_be_phase else []

    def kept(alike: list[File]) -> int:
        return sum(frames[0].path not in found for frames in alike)

    # A blank slice looks the same in every phase, so it is a copy only where all phases have theirs.
    phases = max(map(kept, by_place.values())) if blanks else 0
    for alike, path in blanks:
        if kept(alike) < phases:
            del found[path]
    return found


def _place(frames: File) -> Hashable:
    """What copies share in their headers. Without a position, only the UID says that two images are of one place."""
    first = frames[0]
    meanings = tuple([(frame.position, frame.plane, frame.turn, frame.calibration[:4]) for frame in frames])
    return meanings, None if first.position else first.instance.sop_uid


def _suspects(files: Sequence[File]) -> list[list[File]]:
    """Groups of files that may be copies, so that a series of many phases need not be decoded to find that none is."""
    first_with_uid: dict[str, Frame] = {}
    by_moment = defaultdict(list)
    for frames in files:
        first = first_with_uid.setdefault(frames[0].instance.sop_uid, frames[0])
        by_moment[first.phase, first.time].append(frames)
    return [group for alike in by_moment.values() if len(alike) > 1 for group in _by_glimpse(alike) if len(group) > 1]


def _by_glimpse(files: list[File]) -> Iterable[list[File]]:
    """Files in one format whose pixel data differs in the middle differ in their pixels."""
    instances = [frames[0].instance for frames in files]
    is_comparable = len({each.format for each in instances}) == 1 and instances[0].format.syntax != _DEFLATED
    if not is_comparable or len({each.sop_uid for each in instances}) < len(files):
        return [files]
    middle, groups = min(frames[0].length for frames in files) // 2, defaultdict(list)
    for frames in files:
        span = frames[0].offset + middle, min(_GLIMPSE_BYTES, middle // 2)
        try:
            with blame_source("bad_pixels", _REMEDY):
                groups[bytes(storage.read_ranges(frames[0].path, [span])[0])].append(frames)
        except SourceError:  # the full comparison will say what is wrong with it
            return [files]
    return groups.values()


def _compare(files: Sequence[File]) -> Iterator[tuple[str, SourceError, bool]]:
    """Each file to leave out, why, and whether it is a blank image with a UID of its own."""
    pixels_of: dict[bytes, _Pixels] = {}  # so that a plain copy is not decoded
    first_with: dict[_Pixels, str] = {}
    seen_uids = set[str]()
    for frames in files:
        path, sop_uid = frames[0].path, frames[0].instance.sop_uid
        try:
            with working_on(path):
                encoded = _encoded_digest(frames)
                pixels = pixels_of[encoded] = pixels_of.get(encoded) or _pixels(frames)
        except SourceError as error:
            yield path, error, False
            continue
        if (original := first_with.setdefault(pixels, path)) != path:
            copy = SourceError("duplicate", f"The same position and pixels as {original}.", "skipped")
            yield path, copy, pixels.is_blank and sop_uid not in seen_uids
        seen_uids.add(sop_uid)


def _encoded_digest(frames: File) -> bytes:
    digest = hashlib.sha256(repr(frames[0].instance.format).encode())
    with blame_source("bad_pixels", _REMEDY):
        for data in read_encoded(frames):
            digest.update(data)
    return digest.digest()


def _pixels(frames: File) -> _Pixels:
    format = frames[0].instance.format
    pixels = np.empty((format.rows, format.columns), np.int64)
    digest, is_blank = hashlib.sha256(repr(pixels.shape).encode()), True
    for frame in frames:
        read_stored([frame], [pixels])
        digest.update(pixels.data)
        is_blank &= len(np.unique(pixels)) <= 2  # air, and padding
    return _Pixels(digest.digest(), is_blank)
