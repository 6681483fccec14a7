"""Sorts a listing into scans and their label maps, as the Decathlon, nnU-Net and KiTS lay them out."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from imaging_io.annotations.label_files import LabelFile, LabelFiles, is_map_name, is_scan_word, without_map_word
from imaging_io.annotations.tally import two_annotations
from imaging_io.errors import SourceError
from imaging_io.names import caseless
from imaging_io.nifti.header import stem_of
from imaging_io.storage import FileInfo

_LABEL_FOLDER = re.compile(r"labels(tr|ts|va|val|_.+)|instances", re.IGNORECASE)
_TEST_FOLDER = "imagests"
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_NOT_A_VOLUME = SourceError("not_nifti", "It is no .nii, .nii.gz or .nrrd file, or is macOS's note on one.", "skipped")
_UNMATCHED = SourceError("unmatched_annotation", "It is a label map by its name, and no scan took it.", "skipped")


class ScanFile(NamedTuple):
    file: FileInfo
    name: str  # of its case
    channel: int = 0
    maps: tuple[LabelFile, ...] = ()
    error: SourceError | None = None

    @property
    def id(self) -> str:
        return f"{self.name}_{self.channel}"

    @property
    def is_for_testing(self) -> bool:
        """Whether it lies where a challenge keeps the scans whose labels are secret."""
        return _folder(self.file).lower() == _TEST_FOLDER


def find_scans(
    files: Sequence[FileInfo], annotations: Collection[FileInfo] = ()
) -> tuple[list[ScanFile], list[tuple[FileInfo, SourceError]]]:
    """The scans, and why each other file is none. Where `annotations` are given, no other label map is used."""
    volumes = {file.path: file for file in files if stem_of(file.path) is not None}
    given = {file.path: file for file in annotations}
    if volumes.keys() <= given.keys():  # one folder holds both, so only names can tell them apart
        given = {path: file for path, file in given.items() if path not in volumes or _is_named_as_map(file)}
    maps = {path: file for path, file in volumes.items() if _is_named_as_map(file)} | given
    finder = LabelFiles((given if annotations else maps).values())
    images = [file for path, file in volumes.items() if path not in maps]
    stems = {(posixpath.dirname(file.path), stem_of(file.path) or "") for file in images}
    named = {folder for folder, stem in stems if not is_scan_word(stem)}
    unnamed = Counter(folder for folder, _ in stems if folder not in named)
    scans = [_scan(file, finder, stems, unnamed[posixpath.dirname(file.path)]) for file in images]
    scans = scans if annotations else _without_others_maps(scans)
    owners = {one.file.path: scan.file.path for scan in scans[::-1] for one in scan.maps}
    others = [(file, _NOT_A_VOLUME) for file in files if file.path not in volumes]
    for path, file in sorted(maps.items()):
        used = path in owners and SourceError("annotation", f"It is a label map of {owners[path]}.", "skipped")
        others.append((file, used or _UNMATCHED))
    return scans, others


def _without_others_maps(scans: Sequence[ScanFile]) -> list[ScanFile]:
    """A label map is of the scans that lie nearest to it. Another site's folder may well have a case of its name."""
    with_scans = {folder for scan in scans for folder in _folders_above(scan.file)}

    def is_near(scan: ScanFile, one: LabelFile) -> bool:
        nearest = next((folder for folder in _folders_above(one.file) if folder in with_scans), "")
        return scan.file.path.startswith(nearest)

    return [scan._replace(maps=tuple(one for one in scan.maps if is_near(scan, one))) for scan in scans]


def _folders_above(file: FileInfo) -> list[str]:
    """The nearest first, each with its last slash."""
    return [file.path[: slash.end()] for slash in re.finditer("/", file.path)][::-1]


def _folder(file: FileInfo) -> str:
    return posixpath.basename(posixpath.dirname(file.path))


def _is_named_as_map(file: FileInfo) -> bool:
    stem, folder = stem_of(file.path) or "", _folder(file)
    in_folder = _LABEL_FOLDER.fullmatch(folder) or (folder and not without_map_word(folder))
    return is_map_name(stem) or bool(in_folder and not is_scan_word(stem))


def _scan(file: FileInfo, finder: LabelFiles, stems: Collection[tuple[str, str]], unnamed: int) -> ScanFile:
    """`unnamed` counts the scans of its folder, if all are called only ct, imaging or the like: it is then a case's."""
    stem, folder = stem_of(file.path) or "", _folder(file)
    name, channel, maps, error = stem, 0, tuple[LabelFile, ...](), None
    try:
        if unnamed:
            name = folder if unnamed == 1 else f"{folder}_{stem}"
            maps = finder.find([name, folder])
        else:
            parts = re.fullmatch(r"(.+)[._ -](.+)", stem)  # case_7_ct goes with case_7_seg
            maps = finder.find([stem, parts[1]] if parts and is_scan_word(parts[2]) else [stem])
        # nnU-Net's case_0001 is a second channel, but another cohort's amos_0001 is a case.
        found = None if maps else _CHANNEL.fullmatch(stem)
        if found and (posixpath.dirname(file.path), f"{found[1]}_0000") in stems:
            maps = finder.find([found[1]])
            if maps or (folder.lower().startswith("images") and re.search(r"\d", found[1])):
                name, channel = found[1], int(found[2])
        _check_one_each(maps)
    except SourceError as caught:
        error = caught
    return ScanFile(file, name.encode(errors="backslashreplace").decode(), channel, maps, error)


def _check_one_each(maps: Sequence[LabelFile]) -> None:
    """Two files for one structure are two annotators', and their union is what neither drew."""
    paths: dict[str, str] = {}
    for file, structure in maps:
        if (other := paths.setdefault(caseless(structure), file.path)) != file.path:
            raise two_annotations(other, file.path, structure)
