"""From listed files to series: each header is parsed once, and what planning needs of it is grouped and ordered."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from imaging_io import storage
from imaging_io.dicom.copies import find_copies
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.header import read_header
from imaging_io.dicom.keywords import TAGS
from imaging_io.dicom.screening import find_bolus_tracking
from imaging_io.dicom.series import stacks
from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.listing import obstacle_error
from imaging_io.names import find_column
from imaging_io.storage import FileInfo
from imaging_io.tables.labels import LabelTable
from transforms.cohort.labels import Labels
from transforms.core.batch import Outcome
from transforms.core.inputs import Listing
from transforms.core.packed import Packed
from transforms.core.run import Run, digest
from transforms.dicom.content import is_annotation, match_stored, pixel_difference, study_of
from transforms.dicom.selection import screen_stack, selection_of
from transforms.dicom.settings import DicomSettings
from transforms.output.append.earlier import Earlier, Settled

T = TypeVar("T")
# What a label table may be keyed by unasked, from fine to coarse.
ID_KEYWORDS = ("SOPInstanceUID", "SeriesInstanceUID", "AccessionNumber", "StudyInstanceUID", "PatientID")
PLACE = "FrameOfReferenceUID"
_CHUNK_FILES = 128
# A trial must not wait for every header of a large archive.
_TRIAL_FILES_PER_SERIES = 5000

# A listed file, an earlier source, or both at one path. A FileInfo is a plain tuple, which pickles five times as fast.
Chunk = list[tuple[tuple[Any, ...] | str | None, Settled | None]]


@dataclass
class _Found:
    """What one chunk holds of one study."""

    files: list[list[Frame]] = field(default_factory=list)
    left_out: list[Outcome] = field(default_factory=list)
    at_path: dict[str, Settled] = field(default_factory=dict)
    elsewhere: list[Settled] = field(default_factory=list)  # earlier sources that may have moved


class Series(NamedTuple):
    """The files of one series; or, with no stacks, files that belong to none."""

    key: str  # a hash that includes the patient's id, so never to be stored
    stacks: list[list[Frame]]
    left_out: list[Outcome]
    settled: dict[str, Settled]  # under --mode=append, the files that an earlier run dealt with

    def files(self) -> dict[str, Frame]:
        """One frame of each file, by path."""
        return {frame.path: frame for stack in self.stacks for frame in stack}

    def has_settled(self, stack: Sequence[Frame]) -> bool:
        """Whether an earlier run took some of this stack."""
        return any((old := self.settled.get(frame.path)) and old.holds(frame.number) for frame in stack)

    def without(self, errors: Mapping[int, SourceError]) -> "Series":
        """Leaves out the stacks with these numbers. A file is skipped only if no other stack has frames of it."""
        kept = self._replace(stacks=[stack for number, stack in enumerate(self.stacks) if number not in errors])
        gone = {frame.path: error for number, error in errors.items() for frame in self.stacks[number]}
        paths = sorted(gone.keys() - kept.files().keys() - self.settled.keys())
        return kept._replace(left_out=[*self.left_out, *(Outcome(path).stopped(gone[path]) for path in paths)])


@functools.cache
def keyword_named(name: str | None) -> str | None:
    return find_column(name, TAGS) if name else None


def keywords(settings: DicomSettings, table: LabelTable | None) -> tuple[str, ...]:
    """Those whose values are kept, in the order of Frame.values."""
    named = map(keyword_named, (*(table.spec.key_columns if table else ()), settings.group_by))
    place = [PLACE] if settings.annotations else []
    return tuple(dict.fromkeys((*ID_KEYWORDS, *place, *filter(None, named), *settings.tags)))


def id_of(frame: Frame, keyword: str) -> str:
    """The value of one of ID_KEYWORDS; or, under --annotations, of PLACE."""
    return frame.values[len(ID_KEYWORDS) if keyword == PLACE else ID_KEYWORDS.index(keyword)]


def study_key(frame: Frame) -> str:
    return _uid_key(id_of(frame, "StudyInstanceUID") or frame.instance.series_uid)


_uid_key = functools.lru_cache(maxsize=64)(digest)


class ChunkFiles(beam.DoFn):
    """Keeps neighbouring files together, so that a study crosses the shuffle as a few elements."""

    def __init__(self, run: Run[DicomSettings]) -> None:
        self._run = run

    def start_bundle(self) -> None:
        self._unlisted = {p: old for p, old in Earlier(self._run).settled.items() if not is_annotation(old.stamp)}
        self._chunk: Chunk = []
        self._taken, self._folder = 0, ""

    def process(self, listing: Listing) -> Iterator[Packed[Chunk]]:
        # The best series of a study may lie anywhere in the listing.
        limit = not self._run.settings.best_series and self._run.settings.limit
        size = _chunk_size(listing.files)
        self._chunk += [
            (file if isinstance(file, str) else tuple(file), self._unlisted.pop(storage.path_of(file), None))
            for file in (self._enough_for(limit, listing.files) if limit else listing.files)
        ]
        filled = len(self._chunk) // size * size
        yield from (Packed(self._chunk[start : start + size]) for start in range(0, filled, size))
        del self._chunk[:filled]

    def _enough_for(self, series: int, files: Sequence[storage.Listed]) -> Iterator[storage.Listed]:
        """The first files, up to the end of a folder."""
        for file in files:
            folder = posixpath.dirname(storage.path_of(file))
            if self._taken < series * _TRIAL_FILES_PER_SERIES or folder == self._folder:
                self._taken, self._folder = self._taken + 1, folder
                yield file

    def finish_bundle(self) -> Iterator[Packed[Chunk]]:
        rest = [*self._chunk, *((None, settled) for settled in self._unlisted.values())]
        for start in range(0, len(rest), _CHUNK_FILES):
            yield GlobalWindows.windowed_value(Packed(rest[start : start + _CHUNK_FILES]))
        del self._unlisted


def _chunk_size(files: Sequence[storage.Listed]) -> int:
    """Requests to a store run dry at the end of each chunk, so a long listing gets longer ones."""
    is_remote = files and storage.is_remote(storage.path_of(files[0]))
    return min(max(len(files) // 16, _CHUNK_FILES), 4 * _CHUNK_FILES) if is_remote else _CHUNK_FILES


def try_each(read: Callable[[str], T], lengths: Mapping[str, int]) -> dict[str, T | SourceError]:
    """What each file gives, or why it cannot. `lengths` are as for `storage.map_files`."""

    def attempt(path: str) -> T | SourceError:
        try:
            with working_on(path):
                return read(path)
        except SourceError as error:
            return error

    return dict(zip(lengths, storage.map_files(attempt, lengths), strict=True))


def read_headers(
    run: Run[DicomSettings], packed: Packed[Chunk], labels: Labels
) -> Iterator[tuple[str, Packed[_Found]]]:
    settings = run.settings
    chunk = [(_file_info(file) if file else None, settled) for file, settled in packed.unpack()]
    selection = selection_of(settings, keywords(settings, labels.table()))
    found: dict[str, _Found] = defaultdict(_Found)
    files = {file.path: file for file, _ in chunk if file}

    def header(path: str) -> list[Frame]:
        if files[path].obstacle:
            raise obstacle_error(files[path])
        return read_header(files[path], selection)

    headers = try_each(header, {path: 0 if file.obstacle else storage.BLOCK for path, file in files.items()})
    for file, settled in chunk:
        is_untouched = file and settled and settled.stamp.files[0].is_untouched(file)
        if settled and not is_untouched:
            found[study_of(settled.stamp)].elsewhere.append(settled)
        if file is None:
            continue
        if isinstance(frames := headers[file.path], SourceError):
            # A narrower filter does not undo what the dataset holds.
            if not (is_untouched or (settled and settled.allows(file.path, settled.stamp.files[0].difference(file)))):
                found[digest(next(iter(files)))].left_out.append(Outcome(file.path).stopped(frames))
            continue
        study = found[study_key(frames[0])]
        study.files.append(frames)
        if settled:
            study.at_path[file.path] = settled
    for key, study in found.items():
        yield key, Packed(study)


def _file_info(file: tuple[Any, ...] | str) -> FileInfo:
    return storage.measured(file) if isinstance(file, str) else FileInfo(*file)


def order_series(run: Run[DicomSettings], grouped: tuple[str, Iterable[Packed[_Found]]]) -> Iterator[Packed[Series]]:
    """Gives each series of a study."""
    parts = [packed.unpack() for packed in grouped[1]]
    by_path = {frames[0].path: frames for part in parts for frames in part.files}  # a bundle may have run twice
    settled = _find_settled(by_path, parts)
    files_of = defaultdict(list)
    # Of two copies, the one in the dataset or else the first is kept.
    for path in sorted(by_path, key=lambda path: (path not in settled, path)):
        first = by_path[path][0]
        # With the patient and the study, since careless anonymisers give many series one UID.
        identity = first.instance.series_uid, id_of(first, "StudyInstanceUID"), id_of(first, "PatientID")
        files_of[identity].append(by_path[path])
    for identity, files in files_of.items():
        yield Packed(_series(digest(identity), files, settled, run.settings))
    if left_out := [outcome for part in parts for outcome in part.left_out]:
        yield Packed(Series(grouped[0], [], left_out, {}))


def _find_settled(files: Mapping[str, list[Frame]], parts: Sequence[_Found]) -> dict[str, Settled]:
    at_path = {path: old for part in parts for path, old in part.at_path.items()}
    elsewhere = [old for part in parts for old in part.elsewhere]
    if not at_path and not elsewhere:
        return {}
    found = match_stored({path: frames[0].instance for path, frames in files.items()}, at_path, elsewhere)
    differences = try_each(lambda path: pixel_difference(files[path][0].instance, found[path]), dict.fromkeys(found, 0))
    return {path: old for path, old in found.items() if old.allows(path, str(differences[path] or ""))}


def _series(key: str, files: Sequence[list[Frame]], settled: Mapping[str, Settled], settings: DicomSettings) -> Series:
    copies = find_bolus_tracking(files, settings.also_take) or find_copies(files)
    own = {frames[0].instance.file: settled[frames[0].path] for frames in files if frames[0].path in settled}
    left_out = [Outcome(path).stopped(error) for path, error in copies.items() if path not in settled]
    left_out += filter(None, (old.seen_at([file]) for file, old in own.items()))
    ordered = stacks(frame for frames in files if frames[0].path not in copies for frame in frames)
    series = Series(key, ordered, left_out, {file.path: old for file, old in own.items()})
    # A narrower choice does not undo what the dataset holds.
    errors = {
        number: error
        for number, stack in enumerate(ordered)
        if (error := screen_stack(stack, settings)) and not series.has_settled(stack)
    }
    return series.without(errors) if errors else series
