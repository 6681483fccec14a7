"""Finds a scan's label maps by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from imaging_io.errors import SourceError
from imaging_io.names import caseless
from imaging_io.nifti.header import stem_of
from imaging_io.storage import FileInfo

_MAP_WORD = r"(seg(mentations?)?|masks?|labels?|label[._ -]?map|gt)"
_MAP_SUFFIX = re.compile(rf"((^|[._ -]){_MAP_WORD})+$", re.IGNORECASE)
_NUMBERED_MAP = re.compile(rf"{_MAP_WORD}[._ -]?(?P<number>\d+)", re.IGNORECASE)
_SCAN_WORD = re.compile(r"imaging|image|img|volume|scan|ct|mri?|data", re.IGNORECASE)
_NUMBERED_SCAN = re.compile(rf"({_SCAN_WORD.pattern})[._ -]?(?P<number>\d+)", re.IGNORECASE)


class LabelFile(NamedTuple):
    file: FileInfo
    structure: str = ""  # what the file is named for, where a scan has a file for each structure


def without_map_word(stem: str) -> str:
    """case_7 for case_7_seg, and nothing for segmentation."""
    return _MAP_SUFFIX.sub("", stem)


def is_map_name(stem: str) -> bool:
    return without_map_word(stem) != stem or bool(_NUMBERED_MAP.fullmatch(stem))


def is_scan_word(stem: str) -> bool:
    """Whether the name says only that this is a scan, and leaves it to the folder to say which."""
    return bool(_SCAN_WORD.fullmatch(stem))


class LabelFiles:
    """The label maps among some files. For a scan called NAME they are, in this order of choice:

    NAME.nii.gz or NAME_seg.nii.gz; NAME/segmentation.nii.gz; or a file for each structure in NAME/ or NAME/masks/.
    """

    def __init__(self, files: Iterable[FileInfo]) -> None:
        self._whole: dict[str, list[FileInfo]] = defaultdict(list)
        self._numbered: dict[str, list[FileInfo]] = defaultdict(list)  # segmentation-7 goes with volume-7
        self._structures: dict[str, list[LabelFile]] = defaultdict(list)
        for file in sorted(files):
            if (stem := stem_of(file.path)) is None or is_scan_word(stem):
                continue
            folders, name = caseless(file.path).split("/")[-3:-1], without_map_word(stem)
            if folders and not without_map_word(folders[-1]):  # NAME/segmentations/
                folders.pop()
            for key in {caseless(stem), caseless(name)} if name else folders[-1:]:
                self._whole[key].append(file)
            if numbered := _NUMBERED_MAP.fullmatch(stem):
                self._numbered[numbered["number"]].append(file)
            if name and folders:
                self._structures[folders[-1]].append(LabelFile(file, name))

    def find(self, names: Sequence[str]) -> tuple[LabelFile, ...]:
        """Those of the first of a scan's names that has any."""
        for name in names:
            numbered = _NUMBERED_SCAN.fullmatch(name)
            files = self._whole.get(caseless(name)) or self._numbered.get(numbered["number"] if numbered else "", [])
            files = [file for file in files if f"/{name}" in file.path] or files  # case matters only to tell two apart
            if len(files) > 1:
                raise SourceError(
                    "ambiguous_file", f"Both {files[0].path} and {files[1].path} name this scan. Remove one."
                )
            if found := tuple(map(LabelFile, files)) or tuple(self._structures.get(caseless(name), ())):
                return found
        return ()
