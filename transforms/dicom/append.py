"""Which records of a series a run must make. A first run is an append to nothing."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from imaging_io.errors import SourceError
from transforms.core.batch import Outcome, Stamp
from transforms.core.run import digest
from transforms.dicom.content import file_stamp
from transforms.dicom.records import Record, Stacks
from transforms.dicom.series import Series, study_key

_PART_LISTED = SourceError(
    "series_in_dataset",
    "The dataset holds files of its series that this run does not take, so it cannot be ordered or told from a copy. "
    "List the whole series in --input, with the flags that took it before, or leave this file out.",
)
_WOULD_LOSE = SourceError(
    "series_in_dataset",
    "With the new files of its series, a volume in the dataset could no longer be made. Leave them out with "
    "--exclude, or use --mode=overwrite.",
)


class ToDo(NamedTuple):
    fresh: list[Record]
    remade: list[Record]  # in the dataset, but not as they would be now
    left_out: list[Outcome]


def choose_records(
    series: Series,
    records: Sequence[Record],
    stamps: Mapping[str, Stamp],
    error_of: Callable[[Record], SourceError | None],
    is_part_listed: bool,
    neighbors: int,
) -> ToDo:
    stacks = series.stacks
    for path, old in series.settled.items():
        if path in stamps and old.stamp.labels.partition("/")[2] != stamps[path].labels.partition("/")[2]:
            old.allows(path, "its series has other annotations")
    done = {path: old for path, old in series.settled.items() if path in stamps and old.has_labels(path, stamps[path])}
    stored = {path: old for path, old in done.items() if old.in_dataset}
    if not (new := stamps.keys() - done.keys()):
        return ToDo([], [], [])

    def is_held(record: Record) -> bool:
        return any(f.path in stored and stored[f.path].holds(f.number) for f in record.frames(stacks).values())

    held = list(filter(is_held, records)) if stored else []
    # Nothing is added to a series that could not be made again, since what the dataset holds must not be lost.
    obstacle = _PART_LISTED if is_part_listed else _WOULD_LOSE if any(map(error_of, held)) else None

    wanted, added, stopped = [], set[str](), []
    for record in records:
        if paths := [path for path in record.paths(stacks) if path in new]:
            if error := error_of(record) or obstacle:
                stopped += [Outcome(path).stopped(error) for path in paths]
            else:
                wanted.append(record)
                added.update(paths)
    # A file is not skipped if some of its frames give a record.
    left_out = [outcome for outcome in stopped if outcome.status == "failed" or outcome.source not in added]

    shifted = any(old.stamp.context != stamps[path].context for path, old in stored.items())
    beside_stored = (record for record in records if not stored.keys().isdisjoint(record.paths(stacks)))
    is_stale = shifted or any(not added.isdisjoint(record.paths(stacks, neighbors)) for record in beside_stored)
    return ToDo([r for r in wanted if not is_held(r)], held if is_stale and not obstacle else [], left_out)


def stamp_files(
    series: Series, records: Sequence[Record], labels_of: Mapping[str, dict[str, Any]], neighbors: int, drawn: str
) -> dict[str, Stamp]:
    """A file's context is all that the rest of its series adds to its records. `drawn` hashes the annotations."""
    contexts = defaultdict(list)
    for record in records:
        frames = record.frames(series.stacks, neighbors).values()
        shown = [(f.instance.header.crc, f.instance.file.size, f.number) for f in frames] if neighbors else len(frames)
        for path in record.paths(series.stacks):
            contexts[path].append((record.id, record.stack, record.level, shown))
    of_labels = functools.cache(digest)  # the files of a series mostly have the same
    return {
        path: file_stamp(
            frame.instance,
            study_key(frame),
            of_labels(*sorted(labels_of[path].items())) + (drawn and f"/{drawn}"),
            digest(contexts[path]),
        )
        for path, frame in series.files().items()
    }


def note_frames(stamps: Mapping[str, Stamp], stacks: Stacks, records: Iterable[Record]) -> dict[str, Stamp]:
    """Adds which frames of a multi-frame file these records hold, so that an append brings back no thinned one."""
    masks: dict[str, int] = defaultdict(int)
    for record in records:
        for frame in record.frames(stacks).values():
            if frame.instance.frames > 1:
                masks[frame.path] |= 1 << frame.number
    return {**stamps, **{path: stamps[path]._replace(frames=f"{mask:x}") for path, mask in masks.items()}}
