"""Groups DICOM whole-slide files into one slide for each series."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from imaging_io import storage
from imaging_io.errors import SourceError, blame_source
from imaging_io.guard import working_on
from imaging_io.slides.source import COPY_AGAIN
from imaging_io.storage import FileInfo

_LAST_TAG_NEEDED = 0x00480007  # TotalPixelMatrixRows


class _FileIdentity(NamedTuple):
    series: str
    uid: str
    patient: str | None
    width: int


def check_is_level(header: Dataset) -> None:
    """Raises for a DICOM object that is no level of a slide's pyramid."""
    if header.get("SOPClassUID", header.file_meta.get("MediaStorageSOPClassUID")) != VLWholeSlideMicroscopyImageStorage:
        detail = "The DICOM file is not a whole-slide image. For CT, use pipelines.dicom."
        raise SourceError("not_a_slide", detail, "skipped")
    if {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"} & set(header.get("ImageType") or ()):
        raise SourceError("companion", "The file is a slide's label, overview or thumbnail.", "skipped")


def group_series(
    files: Sequence[FileInfo],
) -> tuple[list[tuple[str, tuple[FileInfo, ...], str | None]], list[tuple[FileInfo, SourceError]]]:
    """Each series' UID, files (largest level first) and patient; and the files that belong to none."""
    found = list(storage.map_requests(_identify, files, files[-1].path))
    series: dict[str, dict[str, tuple[_FileIdentity, FileInfo]]] = defaultdict(dict)
    others = []
    # Of two copies the larger is kept, since the other may be cut.
    for file, instance in sorted(zip(files, found, strict=True), key=lambda pair: -pair[0].size):
        if isinstance(instance, SourceError):
            others.append((file, instance))
        elif instance.uid in series[instance.series]:
            detail = f"The file is a copy of {series[instance.series][instance.uid][1].path}."
            others.append((file, SourceError("duplicate", detail, "skipped")))
        else:
            series[instance.series][instance.uid] = instance, file
    slides = []
    for uid, members in series.items():
        ordered = sorted(members.values(), key=lambda member: (-member[0].width, member[1]))
        slides.append((uid, tuple(file for _, file in ordered), ordered[0][0].patient))
    return slides, others


def _identify(file: FileInfo) -> _FileIdentity | SourceError:
    try:
        with working_on(file.path), blame_source("unreadable", COPY_AGAIN), storage.open_read(file.path) as stream:
            if stream.read(132)[128:] != b"DICM":
                if file.path.lower().endswith((".dcm", ".dicom")):
                    raise ValueError("The file does not start as a DICOM file does")
                raise SourceError("not_a_slide", "The file is not DICOM, and has no slide's extension.", "skipped")
            stream.seek(0)
            header = read_partial(stream, stop_when=lambda tag, *_: tag > _LAST_TAG_NEEDED)
            check_is_level(header)
            patient = str(header.get("PatientID") or "").strip() or None
            width = int(header.TotalPixelMatrixColumns)
            return _FileIdentity(str(header.SeriesInstanceUID), f"{header.SOPInstanceUID} {width}", patient, width)
    except SourceError as error:
        return error
