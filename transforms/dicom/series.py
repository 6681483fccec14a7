"""From listed files to series: each header is parsed once, and what planning needs of it is grouped and ordered."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from imaging_io import storage
from imaging_io.dicom.copies import find_copies
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.header import Selection, read_header
from imaging_io.dicom.keywords import TAGS
from imaging_io.dicom.series import stacks
from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.labels import LabelTable
from imaging_io.names import find_column
from imaging_io.storage import FileInfo
from transforms.batch import Outcome
from transforms.dicom.settings import DicomSettings
from transforms.earlier import Earlier, Settled
from transforms.labels import Labels
from transforms.packed import Packed
from transforms.run import Run, digest

T = TypeVar("T")
# What a label table may be keyed by unasked, from fine to coarse.
ID_KEYWORDS = ("SOPInstanceUID", "SeriesInstanceUID", "AccessionNumber", "StudyInstanceUID", "PatientID")
_CHUNK_FILES = 128
_REMOTE_READS = 8
# A trial must not wait for every header of a large archive.
_TRIAL_FILES_PER_SERIES = 5000

Chunk = list[tuple[FileInfo, Settled | None]]


@dataclass
class _Found:
    """What one chunk holds of one series."""

    files: list[list[Frame]] = field(default_factory=list)
    left_out: list[Outcome] = field(default_factory=list)
    settled: dict[str, Settled] = field(default_factory=dict)


class Series(NamedTuple):
    """The files of one series; or, with no stacks, files that belong to none."""

    key: str
    stacks: list[list[Frame]]
    left_out: list[Outcome]
    settled: dict[str, Settled]  # under --mode=append, the files that an earlier run dealt with

    def files(self) -> dict[str, Frame]:
        """One frame of each file, by path."""
        return {frame.path: frame for stack in self.stacks for frame in stack}


@functools.cache
def keyword_named(name: str | None) -> str | None:
    return find_column(name, TAGS) if name else None


def keywords(settings: DicomSettings, table: LabelTable | None) -> tuple[str, ...]:
    """Those whose values are kept, in the order of Frame.values."""
    named = (keyword_named(table.spec.key if table else None), keyword_named(settings.group_by))
    return tuple(dict.fromkeys((*ID_KEYWORDS, *filter(None, named), *settings.tags)))


def id_of(frame: Frame, keyword: str) -> str:
    """The value of one of ID_KEYWORDS."""
    return frame.values[ID_KEYWORDS.index(keyword)]


class ChunkFiles(beam.DoFn):
    """Keeps neighbouring files together, so that a series crosses the shuffle as a few elements."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def start_bundle(self) -> None:
        self._earlier = Earlier(self._run)
        self._chunk: Chunk = []
        self._taken, self._folder = 0, ""

    def process(self, file: FileInfo) -> Iterator[Chunk]:
        if limit := self._run.settings.limit:
            folder = posixpath.dirname(file.path)
            if self._taken >= limit * _TRIAL_FILES_PER_SERIES and folder != self._folder:
                return
            self._taken, self._folder = self._taken + 1, folder
        self._chunk.append((file, self._earlier.settled(file.path)))
        if len(self._chunk) == _CHUNK_FILES:
            yield self._chunk
            self._chunk = []

    def finish_bundle(self) -> Iterator[Chunk]:
        if self._chunk:
            yield GlobalWindows.windowed_value(self._chunk)
        del self._earlier


def try_each(read: Callable[[str], T], paths: Collection[str]) -> dict[str, T | SourceError]:
    """What each file gives, or why it cannot. Remote files are read several at a time, since each means a wait."""

    def attempt(path: str) -> T | SourceError:
        try:
            with working_on(path):
                return read(path)
        except SourceError as error:
            return error

    if not any(map(storage.is_remote, paths)):
        return {path: attempt(path) for path in paths}
    with ThreadPoolExecutor(_REMOTE_READS) as pool:
        return dict(zip(paths, pool.map(attempt, paths), strict=True))


def read_headers(run: Run, chunk: Chunk, labels: Labels) -> Iterator[tuple[str, Packed[_Found]]]:
    settings: DicomSettings = run.settings
    selection = Selection(
        settings.modalities(), settings.filters(), keywords(settings, labels.table()), settings.assume_rescale
    )
    found: dict[tuple[str, ...], _Found] = defaultdict(_Found)
    files = {file.path: file for file, _ in chunk}
    headers = try_each(lambda path: read_header(files[path], selection), files)
    for file, settled in chunk:
        if isinstance(frames := headers[file.path], SourceError):
            if settled is None:  # a narrower filter does not undo what the dataset holds
                found[chunk[0][0].path,].left_out.append(Outcome(file.path).stopped(frames))
            continue
        # With the patient and the study, since careless anonymisers give many series one UID.
        series = found[
            frames[0].instance.series_uid, id_of(frames[0], "StudyInstanceUID"), id_of(frames[0], "PatientID")
        ]
        series.files.append(frames)
        if settled:
            series.settled[file.path] = settled
    for identity, series in found.items():
        yield digest(identity), Packed(series)


def order_series(_: Run, grouped: tuple[str, Iterable[Packed[_Found]]]) -> Iterator[Packed[Series]]:
    key, parts = grouped[0], [packed.unpack() for packed in grouped[1]]
    settled = {path: earlier for part in parts for path, earlier in part.settled.items()}
    # By path, as a bundle may have run twice. Of two copies, the one in the dataset or else the first is kept.
    by_path = {frames[0].path: frames for part in parts for frames in part.files}
    files = [by_path[path] for path in sorted(by_path, key=lambda path: (path not in settled, path))]
    copies = find_copies(files)
    left_out = [outcome for part in parts for outcome in part.left_out]
    left_out += [Outcome(path).stopped(error) for path, error in copies.items() if path not in settled]
    ordered = stacks(frame for frames in files if frames[0].path not in copies for frame in frames)
    yield Packed(Series(key, ordered, left_out, settled))
