"""Knows a slide by its content: notes it while planning, and checks it after decoding and in an append."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from imaging_io.content import Content, check_unchanged
from imaging_io.errors import SourceError, blame_source
from imaging_io.guard import working_on
from imaging_io.slides import companion_files, open_slide
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import Probe, taking_probes
from transforms.core.batch import Outcome, Stamp
from transforms.output.append.earlier import Earlier
from transforms.slides.plan import SlidePlan

_HEADER_PROBES, _TILE_PROBES = 96, 8  # of a file, at most
_UNIT_PROBES = 4  # the launcher holds every unit, and tiles that have shifted show in any probe behind them


def stamped(files: Sequence[FileInfo], make_plan: Callable[[], SlidePlan]) -> SlidePlan:
    """The plan, with probes of the header and the tiles that were read to make it."""
    with taking_probes() as header, suppress(SourceError), working_on(files[0].path), open_slide(files):
        pass  # the header is cached for planning, which also reports any error
    with taking_probes() as read:
        plan = make_plan()
    if not plan.files:
        return plan
    contents = tuple(Content.of(file, _chosen(header, read, file.path)) for file in _with_companions(files))
    return plan.with_outcome(stamp=plan.batch.outcomes[0].stamp._replace(files=contents))


def for_later_unit(stamp: Stamp) -> Stamp:
    return stamp._replace(files=tuple(one._replace(probes=_spread(one.probes, _UNIT_PROBES)) for one in stamp.files))


def check_slide_unchanged(files: Sequence[FileInfo], stamp: Stamp) -> None:
    with blame_source("unreadable", "Check the file's permissions."):
        for file, content in zip(files, stamp.files, strict=False):
            check_unchanged(file.path, content)


class StoredSlides:
    """The slides that earlier runs dealt with, wherever they lay."""

    def __init__(self, earlier: Earlier) -> None:
        self._by_path = earlier.settled
        self._by_id = {one.stamp.id: one for one in sorted(self._by_path.values(), key=lambda one: one.in_dataset)}

    def account_for(self, files: Sequence[FileInfo], outcomes: Sequence[Outcome]) -> list[Outcome] | None:
        """What there is to say of a slide that needs no work, or None for one that does."""
        path, stamp = files[0].path, outcomes[0].stamp
        if (stored := self._by_id.get(stamp.id)) is None:
            if other := self._by_path.get(path):
                other.allows(path, "it holds another series")
            return None
        files = _with_companions(files)
        if not (stored.allows(path, _difference(stored.stamp.files, files)) and stored.has_labels(path, stamp)):
            return None
        return [moved, *outcomes[1:]] if (moved := stored.seen_at(files)) else []


def _with_companions(files: Sequence[FileInfo]) -> list[FileInfo]:
    return [*files, *companion_files(files[0].path)]


def _difference(contents: Sequence[Content], files: Sequence[FileInfo]) -> str | None:
    if len(contents) != len(files):
        return f"it had {len(contents)} file(s) and now has {len(files)}"
    for content, file in zip(contents, files, strict=True):
        if not content.is_untouched(file) and (difference := content.difference(file)):
            return difference if file is files[0] else f"in {file.path}, {difference}"
    return None


def _chosen(header: Mapping[str, list[Probe]], read: Mapping[str, list[Probe]], path: str) -> list[Probe]:
    longest = sorted(set(header[path]), key=lambda probe: (-probe.length, probe))[:_HEADER_PROBES]
    tiles = sorted(set(read[path]).difference(header[path]))
    return sorted([*longest, *_spread(tiles, _TILE_PROBES)])


def _spread(probes: Sequence[Probe], most: int) -> tuple[Probe, ...]:
    """An even few, which end with the last."""
    return tuple(probes[::-1][:: len(probes) // most + 1][::-1])
