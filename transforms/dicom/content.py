"""Knows a DICOM file by its UIDs and its content, wherever it lies."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from imaging_io import storage
from imaging_io.content import Content
from imaging_io.dicom.frames import Instance
from transforms.core.batch import Stamp
from transforms.output.append.earlier import Settled

ANNOTATION = "annotation"  # begins the id in an annotation's stamp, where an image's has its study


def is_annotation(stamp: Stamp) -> bool:
    return study_of(stamp) == ANNOTATION


def file_stamp(instance: Instance, study: str, labels: str, context: str) -> Stamp:
    """`study` is the key under which the files of one study meet."""
    return Stamp(f"{study}/{instance.sop_uid}", (Content.of(instance.file, [instance.header]),), labels, context)


def study_of(stamp: Stamp) -> str:
    return stamp.id.partition("/")[0]


def match_stored(
    instances: Mapping[str, Instance], at_path: Mapping[str, Settled], elsewhere: Collection[Settled]
) -> dict[str, Settled]:
    """For each of a study's files, what an earlier run made of it, going by the header. Refuses a stored one's change.

    `at_path` has the earlier sources at these very paths, and `elsewhere` those of the study that may have moved.
    """
    found = {path: old for path, old in at_path.items() if _header_mark(old) == _own_mark(instances[path])}
    unclaimed = defaultdict[tuple[int, ...], list[Settled]](list)
    for old in sorted(set(elsewhere).difference(found.values()), key=lambda old: (old.in_dataset, old.source)):
        unclaimed[_header_mark(old)].append(old)
    for path in sorted(instances.keys() - found.keys(), reverse=True):
        if alike := unclaimed[_own_mark(instances[path])]:
            found[path] = alike.pop()
    by_uid = {old.stamp.id.partition("/")[2]: old for alike in unclaimed.values() for old in alike}
    for path in sorted(instances.keys() - found.keys()):
        instance = instances[path]
        namesake = at_path.get(path) or by_uid.get(instance.sop_uid)
        # A UID alone proves little: if the stored file is still in its place, this is another.
        if namesake and (namesake.source == path or not _is_in_place(namesake)):
            namesake.allows(path, namesake.stamp.files[0].difference(instance.file) or "its header differs")
    return found


def pixel_difference(instance: Instance, old: Settled) -> str | None:
    """For a file with the same header. One that was written to in its place is read whole, and a copy only in part."""
    content, file = old.stamp.files[0], instance.file
    if content.is_untouched(file):
        return None
    return content._replace(probes=content.probes[1:]).difference(file, moved=file.path != old.source)


def _header_mark(old: Settled) -> tuple[int, ...]:
    return old.stamp.files[0].size, *old.stamp.files[0].probes[0]


def _own_mark(instance: Instance) -> tuple[int, ...]:
    return instance.file.size, *instance.header


def _is_in_place(old: Settled) -> bool:
    file = storage.stat(old.source)
    return file is not None and not old.stamp.files[0].difference(file, moved=True)
