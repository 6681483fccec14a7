"""Settles every series' labels, group and split from headers alone."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from imaging_io.dataset.manifest import Feature
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.keywords import tag_feature
from imaging_io.errors import UsageError
from imaging_io.names import loose
from imaging_io.tables import keys
from imaging_io.tables.join import Join
from imaging_io.tables.keys import FILE_NAME, FOLDER, IdsByKind, Key, Matches, path_ids
from imaging_io.tables.labels import LabelTable
from transforms.cohort.append import stored_placements
from transforms.cohort.labels import Labels
from transforms.cohort.members import Subject
from transforms.cohort.placing import place_subjects
from transforms.cohort.splits import Placement
from transforms.core.packed import Packed
from transforms.core.run import Run, digest
from transforms.dicom.annotations.matching import NO_MARKS, CohortMarks
from transforms.dicom.features import FEATURES
from transforms.dicom.kinds import StackKind, kinds_note
from transforms.dicom.series import ID_KEYWORDS, Series, id_of, keyword_named, keywords
from transforms.dicom.settings import DicomSettings
from transforms.output.append.earlier import Earlier
from transforms.output.records import COMMON_FEATURES
from transforms.volumes.masks import declare_regions

_RSNA_COLUMN, _RSNA_FEATURE = "pe_present_on_image", "label"
_PARTS, _PART_FRAMES = 32, (2_000, 50_000)  # one worker finishes each part, and each is one more index file to open
_Uids = tuple[str | None, str]  # of a study, and of a series


class _Summary(NamedTuple):
    key: str
    uids: _Uids
    first_sop_uid: str
    frames: int
    is_pending: bool  # has files that no earlier run dealt with
    held: int | Fraction  # records that the dataset has from these files
    subject: Subject
    kinds: Sequence[tuple[StackKind, int]]  # of each stack, with its slices; only for --plan_only


class SeriesEntry(NamedTuple):
    """What planning one series must know of the whole listing."""

    placement: Placement  # with the `group` that its records store
    part: int
    rank: int  # in order of path
    name: str  # begins the ids of its records
    is_part_listed: bool  # the dataset holds records of this series whose files this run does not take
    series_in_study: int


@dataclass(frozen=True)
class SeriesCatalogue:
    entries: Mapping[str, SeriesEntry]  # by the key of each series that is within --limit
    key: Key | None
    features: Mapping[str, Feature]  # of a record, its image aside


@functools.lru_cache(maxsize=1)
def _join(table: LabelTable, key: Key, *reserved: str) -> Join:
    """Built once in each process and not for each series, since that checks the whole table."""
    return Join(table, key, reserved)


class SeriesLabels:
    """Finds DICOM files' rows and labels in the table, and adds the `label` of --preset=rsna."""

    def __init__(self, settings: DicomSettings, table: LabelTable, key: Key) -> None:
        named = {loose(feature) for feature, _ in settings.stored_columns()}
        self._rsna_column = table.column(_RSNA_COLUMN) if settings.preset and _RSNA_FEATURE not in named else None
        reserved = [*COMMON_FEATURES, *FEATURES[settings.unit], *settings.tags, *settings.region_features()]
        self.join = _join(table, key, *reserved, *([_RSNA_FEATURE] if self._rsna_column else []))
        self._keywords = keywords(settings, table)

    def rows(self, frames: Collection[Frame]) -> np.ndarray:
        return self.join.rows(_file_ids(frames, self.join.key.kinds, self._keywords))

    def labels(self, rows: np.ndarray) -> list[dict[str, Any]]:
        labels = self.join.labels(rows)
        if self._rsna_column:
            found = np.where(rows == self.join.zero_row, 0, np.array(self.join.values(self._rsna_column, rows), object))
            for values, label in zip(labels, found, strict=True):
                values[_RSNA_FEATURE] = None if label is None else int(label)
        return labels

    def preset_features(self) -> dict[str, Feature]:
        if not self._rsna_column:
            return {}
        if not set(self.join.distinct(self._rsna_column, 3)) <= {0, 1}:
            raise UsageError(f"--preset=rsna needs 0 or 1 in {self._rsna_column} of {self.join.table.spec.path}.")
        return {_RSNA_FEATURE: Feature("int64", classes=(0, 1), label=True)}


def _file_ids(frames: Collection[Frame], kinds: Iterable[str], names: Sequence[str]) -> IdsByKind:
    """`names` are the keywords of the frames' values."""

    def of_kind(kind: str) -> list[str | None]:
        if kind in (FOLDER, FILE_NAME):
            return path_ids((frame.path for frame in frames), kind)
        at = names.index(kind)
        return [frame.values[at] for frame in frames]

    return {kind: of_kind(kind) for kind in kinds}


def count_matches(run: Run[DicomSettings], packed: Packed[Series], labels: Labels) -> Iterator[Matches]:
    if (table := labels.table()) and (frames := packed.unpack().files().values()):
        named = table.spec.key_columns
        # Files are often called 1.dcm, 2.dcm and so on, so a name is an id only together with another column.
        kinds = [*filter(None, map(keyword_named, named)), *ID_KEYWORDS, FOLDER, *([FILE_NAME] if named[1:] else [])]
        yield keys.count_matches(table, _file_ids(frames, kinds, keywords(run.settings, table)))


def choose_key(_: Run[DicomSettings], matches: Sequence[Matches], labels: Labels) -> Iterator[Key | None]:
    table = labels.table()
    yield keys.choose_key(table, matches) if table and matches else None


def summarise(
    run: Run[DicomSettings], packed: Packed[Series], labels: Labels, key: Key | None
) -> Iterator[_Summary | None]:
    """What `settle` needs of a series. None where it has DICOM files but all were left out, unlike no DICOM at all."""
    series, table = packed.unpack(), labels.table()
    if not (files := series.files()):
        yield from [None] if any(outcome.reason != "not_dicom" for outcome in series.left_out) else []
        return
    first = files[min(files)]
    series_uid = first.instance.series_uid
    ids = {"study": id_of(first, "StudyInstanceUID") or None, "series": series_uid}
    if keyword := keyword_named(run.settings.group_by):
        ids[keyword] = first.values[keywords(run.settings, table).index(keyword)] or None
    rows = SeriesLabels(run.settings, table, key).rows(files.values()) if table and key else ()
    subject = Subject(first.path, rows, {"PatientID": id_of(first, "PatientID")}, ids)
    yield _Summary(
        series.key,
        (ids["study"], series_uid),
        min(frame.instance.sop_uid for frame in files.values()),
        sum(map(len, series.stacks)),
        bool(files.keys() - series.settled),
        sum(earlier.records for path, earlier in series.settled.items() if path in files),
        subject,
        [(StackKind.of(stack), len(stack)) for stack in series.stacks if run.settings.plan_only],
    )


def settle(
    run: Run[DicomSettings],
    found: Sequence[_Summary | None],
    labels: Labels,
    key: Key | None,
    marked: CohortMarks = NO_MARKS,
) -> Iterator[SeriesCatalogue]:
    settings = run.settings
    table, earlier = labels.table(), Earlier(run)
    summaries = sorted({s.key: s for s in found if s}.values(), key=lambda s: s.subject.name)
    if not found and not run.appending:
        raise UsageError(
            f"--input={','.join(settings.input)} holds no DICOM file. Check the path; unpack any archives."
        )
    if not summaries:
        run.note("cohort", {"notes": ["No image was taken. sources.csv says why, and which flag would take them."]})
        run.note_link(earlier.link)
        yield SeriesCatalogue({}, None, {})
        return
    if settings.plan_only:
        run.note("series", {"notes": [kinds_note(kind for summary in summaries for kind in summary.kinds)]})
    joined = SeriesLabels(settings, table, key) if table and key else None
    subjects = [summary.subject for summary in summaries]
    join = joined.join if joined else None
    stored = stored_placements(earlier, join, settings)
    placements, features, facts, link = place_subjects(subjects, join, settings, stored, settings.region_features())
    features |= joined.preset_features() if joined else {}
    if key and settings.unit == "volume" and _is_per_slice(key, subjects):
        features = {name: replace(f, shape=(None,)) if f.label else f for name, f in features.items()}
    features |= declare_regions(marked.classes) if settings.annotations else {}
    earlier.check_features(features)
    pending = [summary.key for summary in summaries if summary.is_pending]
    beyond = set(pending[settings.limit :] if settings.limit else ())
    facts["notes"] += [f"--limit took {settings.limit:,} series."] if beyond else []
    run.note("cohort", facts)
    link = earlier.link.updated(link).naming(
        (one.uids[1], place.group) for one, place in zip(summaries, placements, strict=True)
    )
    run.note_link(link)
    placements = [place._replace(group=link.groups[place.group], block="") for place in placements]

    unlisted: dict[Any, int | Fraction] = defaultdict(int, earlier.count_records("study_uid", "series_uid"))
    names = _series_names(summaries, unlisted)
    for summary in summaries:
        unlisted[summary.uids] -= summary.held
    in_study = Counter(study for study, _ in unlisted if study)
    starts = np.cumsum([0] + [summary.frames for summary in summaries])
    parts = (starts // np.clip(starts[-1] // _PARTS, *_PART_FRAMES)).tolist()
    entries = {
        summary.key: SeriesEntry(
            place, parts[rank], rank, names[rank], unlisted[summary.uids] > 0, in_study[summary.uids[0]] or 1
        )
        for rank, (summary, place) in enumerate(zip(summaries, placements, strict=True))
        if summary.key not in beyond
    }
    tags = {keyword: feature for keyword in settings.tags if (feature := tag_feature(keyword))}
    yield SeriesCatalogue(entries, key, FEATURES[settings.unit] | tags | features)


def _series_names(summaries: Sequence[_Summary], held: Iterable[_Uids]) -> list[str]:
    """Careless anonymisers give many series one UID, which must not give their records one id."""
    listed = [summary.uids for summary in summaries]
    owners = Counter(uid for _, uid in [*listed, *set(held).difference(listed)])
    seen, names = Counter[tuple[_Uids, str]](), dict[str, str]()
    for one in sorted(summaries, key=lambda one: not one.held):  # the stored ones first, to keep their names
        seen[mark := (one.uids, one.first_sop_uid)] += 1
        uid = one.uids[1]
        names[one.key] = uid if owners[uid] == 1 else f"{uid}-{digest(mark, seen[mark])[:8]}"
    return [names[one.key] for one in summaries]


def _is_per_slice(key: Key, subjects: Sequence[Subject]) -> bool:
    by_file = not {"SOPInstanceUID", "InstanceNumber", FILE_NAME}.isdisjoint(key.kinds)
    return by_file or any(len(set(subject.rows) - {-1}) > 1 for subject in subjects)
