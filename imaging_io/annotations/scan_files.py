"""Opens a scan's annotation, in any format."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from pydicom import uid

from imaging_io import storage
from imaging_io.annotations.drawing import References, ScanDrawing
from imaging_io.dicom.items import Walker, too_many
from imaging_io.dicom.keywords import TAGS
from imaging_io.dicom.parsing import Inflated, read_data_set, read_meta
from imaging_io.errors import SourceError, blame_source
from imaging_io.guard import working_on
from imaging_io.nifti.header import stem_of
from imaging_io.storage import FileInfo

RTSTRUCT, SEG, LABEL_MAP = "RTSTRUCT", "SEG", "label map"
MAX_BYTES = 2**28  # of an RTSTRUCT, a SEG's header, or a deflated file once it is inflated
_FIRST_READ = 2**22
_KINDS = {uid.RTStructureSetStorage: RTSTRUCT, uid.SegmentationStorage: SEG, "1.2.840.10008.5.1.4.1.1.66.7": SEG}
_IDS = frozenset(TAGS[name] for name in ("SOPClassUID", "PatientID", "StudyInstanceUID", "SpecificCharacterSet"))


def kind_of(file: FileInfo) -> str | None:
    """None for a file that is no annotation. Reads only the start of a DICOM image."""
    if stem_of(file.path) is not None:
        return LABEL_MAP
    try:
        with blame_source("bad_header", ""), storage.open_read(file.path) as stream:
            if sop_class := read_meta(stream).code("MediaStorageSOPClassUID"):
                return _KINDS.get(sop_class)
            stream.seek(0)
            return _KINDS.get(read_data_set(stream, file.size, _IDS).elements.code("SOPClassUID"))
    except SourceError:
        return None


def study_of_broken(file: FileInfo) -> References:
    """Whose a DICOM annotation is, as far as its start can be read."""
    try:
        with blame_source("bad_header", ""), storage.open_read(file.path) as stream:
            elements = read_data_set(stream, file.size, _IDS, stop_at=max(_IDS) + 1).elements
            return References(elements.text("PatientID"), elements.code("StudyInstanceUID"))
    except SourceError:
        return References()


@contextmanager
def blaming(file: FileInfo) -> Iterator[None]:
    """Wraps all work on an annotation. Its errors name the file, since they reach the rows of its series too."""
    try:
        with working_on(file.path), blame_source("bad_annotations", "Export it again."):
            try:
                yield
            except (EOFError, struct.error):
                raise SourceError("bad_annotations", "It is cut short. Copy or export it again.") from None
    except SourceError as error:
        named = "" if file.path in error.detail else f"The annotation {file.path} cannot be used. "
        raise SourceError(error.reason, named + error.detail, error.status) from None


def open_drawing(file: FileInfo, kind: str, structure: str = "", copy: str = "") -> ScanDrawing:
    """`structure` is what a label map is named for, and `copy` where it may leave a copy of its planes."""
    # Imported here, so that a job with no annotations does not wait for them.
    from imaging_io.annotations.placed_map import PlacedMap
    from imaging_io.annotations.rtstruct import StructureSet
    from imaging_io.annotations.seg import Segmentation
    from imaging_io.annotations.seg_frames import SegFrames

    if kind == LABEL_MAP:
        return PlacedMap(file.path, structure, copy)
    with storage.open_read(file.path) as stream:
        syntax = read_meta(stream).code("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
        is_deflated, start = syntax == uid.DeflatedExplicitVRLittleEndian, stream.tell()
        inflated = Inflated(stream).read(MAX_BYTES + 1) if is_deflated else b""
    size = len(inflated) or file.size
    if size > MAX_BYTES and (is_deflated or kind == RTSTRUCT):
        raise too_many("bytes", MAX_BYTES)
    if is_deflated:
        walker = Walker(inflated, 0, True)
    else:
        walker = _walk_header(file, start, syntax != uid.ExplicitVRBigEndian, _FIRST_READ if kind == SEG else size)
    if kind == RTSTRUCT:
        return StructureSet(walker.top)
    return Segmentation(walker.top, SegFrames(file, walker, syntax, is_deflated))


def _walk_header(file: FileInfo, start: int, little_endian: bool, length: int) -> Walker:
    """Reads more until the pixels begin, since those may take gigabytes."""
    while length < file.size:
        try:
            walker = Walker(storage.read_ranges(file.path, [(0, length)])[0], start, little_endian)
            if walker.pixels:
                return walker
        except (EOFError, struct.error):
            pass
        if (length := 4 * length) > MAX_BYTES:
            raise too_many("bytes in its header", MAX_BYTES)
    return Walker(storage.read_bytes(file.path), start, little_endian)
