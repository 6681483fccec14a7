"""Finds the annotations among the files of --annotations, and what each says that it was drawn on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from imaging_io import storage
from imaging_io.annotations.drawing import References
from imaging_io.annotations.label_files import LabelFiles
from imaging_io.annotations.scan_files import LABEL_MAP, blaming, kind_of, open_drawing, study_of_broken
from imaging_io.content import Content
from imaging_io.errors import SourceError, UsageError
from imaging_io.listing import is_excluded
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import Probe, crc32c
from transforms.core.batch import Stamp
from transforms.core.run import Run
from transforms.dicom.content import ANNOTATION
from transforms.dicom.series import try_each
from transforms.dicom.settings import DicomSettings

_CHUNK_FILES = 16
_READ_BYTES = 2**24


class Annotation(NamedTuple):
    """One file."""

    file: FileInfo
    kind: str
    crc: int = 0
    references: References = References()
    names: frozenset[str] = frozenset()  # a label map's depend on how a series finds it
    error: SourceError | None = None

    @property
    def stamp(self) -> Stamp:
        content = Content.of(self.file, [Probe(0, self.file.size, self.crc)])
        return Stamp(f"{ANNOTATION}/{self.file.size}-{self.crc:x}", (content,))


class AnnotationIndex:
    """By each id that they name."""

    def __init__(self, annotations: Iterable[Annotation]) -> None:
        self.by_path = dict(sorted({one.file.path: one for one in annotations}.items()))
        self.label_files = LabelFiles(one.file for one in self.by_path.values() if one.kind == LABEL_MAP)
        self._naming = defaultdict[tuple[str, str], list[str]](list)
        for path, one in self.by_path.items():
            patient, study, series, images, places = one.references
            # Careless anonymisers give all patients one frame of reference.
            ids = {"series": series, "images": images, "place": [f"{place}/{patient}" for place in places]}
            for kind, uids in (ids | {"broken": [study] if one.error and study else []}).items():
                for uid in uids:
                    self._naming[kind, uid].append(path)

    def naming(self, kind: str, uids: Iterable[str]) -> list[Annotation]:
        return [self.by_path[path] for path in sorted({p for uid in uids for p in self._naming.get((kind, uid), ())})]


def list_annotations(run: Run[DicomSettings], _: bytes) -> Iterator[list[FileInfo]]:
    settings, output = run.settings, f"{storage.absolute(run.settings.output)}/"
    files = sorted(
        file
        for file in storage.files_at(settings.annotations or "")
        if not (file.path.startswith(output) or is_excluded(file.path, settings.exclude))
    )
    yield from (files[at : at + _CHUNK_FILES] for at in range(0, len(files), _CHUNK_FILES))


def survey(_: Run[DicomSettings], chunk: Sequence[FileInfo]) -> Iterator[Annotation]:
    files = {file.path: file for file in chunk}
    for path, kind in try_each(lambda path: kind_of(files[path]), dict.fromkeys(files, 0)).items():
        if isinstance(kind, str):
            yield _surveyed(files[path], kind)


def _surveyed(file: FileInfo, kind: str) -> Annotation:
    found = Annotation(file, kind)
    try:
        with blaming(file):
            found = found._replace(crc=file_crc(file.path))
            if kind == LABEL_MAP:
                return found
            drawing = open_drawing(file, kind)
            return found._replace(references=drawing.references(), names=frozenset(drawing.names.values()))
    except SourceError as error:
        return found._replace(references=study_of_broken(file), error=error)


def file_crc(path: str) -> int:
    crc = 0
    with storage.open_read(path) as stream:
        while data := stream.read(_READ_BYTES):
            crc = crc32c(data, crc)
    return crc


def index_annotations(run: Run[DicomSettings], annotations: Sequence[Annotation]) -> Iterator[AnnotationIndex]:
    if not annotations:
        raise UsageError(
            f"--annotations={run.settings.annotations} holds no RTSTRUCT, SEG, NIfTI or NRRD file. Check the path."
        )
    yield AnnotationIndex(annotations)
