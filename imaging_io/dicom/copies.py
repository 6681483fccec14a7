"""Files that hold the same instance. A UID alone does not prove it: some anonymisers give many images one UID."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.pixels import read_encoded, read_stored
from imaging_io.errors import SourceError, blame_source


def find_copies(files: Sequence[Sequence[Frame]]) -> dict[str, SourceError]:
    """Why to leave out each file that repeats an earlier one, or that proved broken on the way, by path."""
    suspects = defaultdict(list)
    for frames in files:
        meanings = tuple((frame.position, frame.plane, frame.calibration[:4]) for frame in frames)
        suspects[frames[0].instance.sop_uid, meanings].append(frames)
    return dict(found for alike in suspects.values() if len(alike) > 1 for found in _compare(alike))


def _compare(files: Sequence[Sequence[Frame]]) -> Iterator[tuple[str, SourceError]]:
    pixels_of: dict[bytes, bytes] = {}  # so that a plain copy is not decoded
    first_with: dict[bytes, str] = {}
    for frames in files:
        path = frames[0].path
        try:
            encoded = _encoded_digest(frames)
            pixels_of[encoded] = pixels_of.get(encoded) or _pixel_digest(frames)
        except SourceError as error:
            yield path, error
            continue
        if (original := first_with.setdefault(pixels_of[encoded], path)) != path:
            yield path, SourceError("duplicate", f"The same instance and pixels as {original}.", "skipped")


def _encoded_digest(frames: Sequence[Frame]) -> bytes:
    digest = hashlib.sha256(repr(frames[0].instance.format).encode())
    with blame_source("bad_pixels", "Copy or export the file again."):
        for data in read_encoded(frames):
            digest.update(data)
    return digest.digest()


def _pixel_digest(frames: Sequence[Frame]) -> bytes:
    format = frames[0].instance.format
    pixels = np.empty((format.rows, format.columns), np.int64)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    for frame in frames:
        read_stored([frame], [pixels])
        digest.update(pixels.data)
    return digest.digest()
