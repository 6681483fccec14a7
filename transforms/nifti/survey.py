"""Reads each scan's header and label maps, so that what cannot be used is known before any voxel is decoded."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from imaging_io import storage
from imaging_io.annotations.label_maps import LabelMap, planes_of, read_label_map, spanned
from imaging_io.annotations.sidecars import list_sidecars
from imaging_io.annotations.tally import unannotated_error
from imaging_io.content import Content
from imaging_io.errors import SourceError, UsageError, blame_source
from imaging_io.guard import working_on
from imaging_io.listing import as_file, is_excluded, obstacle_error
from imaging_io.nifti.header import EXTENSIONS
from imaging_io.nifti.reading import read_header
from imaging_io.nifti.slices import Slices
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import SHORT_BYTES, Probe, crc32c
from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.scan import Scan
from transforms.core.batch import Outcome
from transforms.core.run import Run, digest
from transforms.nifti.layouts import ScanFile, find_scans
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.task_file import read_task_file
from transforms.volumes.sizes import resized_shape

_PROBES = 8  # the last one holds gzip's checksum of the whole file
_NO_ORIENTATION = SourceError(
    "no_orientation",
    "Its header does not say which way the patient lies. Export it again, or pass --orientation=native to take it as "
    "it is stored.",
)
_FOR_TESTING = SourceError(
    "no_annotations", "It is a test scan with no label map. Give imagesTs a job of its own, with --like.", "skipped"
)


class SurveyedMap(NamedTuple):
    file: FileInfo
    names: Mapping[int, str]  # of the values that it holds
    digest: str
    span: range  # nothing is drawn on the scan's slices beyond these


class Survey(NamedTuple):
    scan: ScanFile
    known: Mapping[int, str]  # the names that dataset.json gives the values of label maps
    channel_names: tuple[str, ...] = ()  # and those that it gives the channels
    content: Content | None = None
    slices: Slices | None = None
    shape: tuple[int, ...] = ()  # of its volume or of each slice, after Resize and Window
    maps: tuple[SurveyedMap, ...] = ()


def sort_listing(run: Run[NiftiSettings], files: Sequence[FileInfo | str]) -> Iterator[Survey | Outcome]:
    """A survey yet to be made for each scan, and an outcome for each other file."""
    settings, listed = run.settings, sorted(set(map(as_file, files)))
    given = list_sidecars(settings.annotations, EXTENSIONS) if settings.annotations else []
    given = [file for file in given if not is_excluded(file.path, settings.exclude)]
    scans, others = find_scans([file for file in listed if not file.obstacle], given)
    others += [(file, obstacle_error(file)) for file in listed if file.obstacle]
    if not scans:
        example = f" For example, {others[0][0].path}: {others[0][1]}" if others else ""
        raise UsageError(f"--input holds no NIfTI or NRRD scan.{example}")
    is_annotated = settings.annotations or any(error.reason.endswith("annotation") for _, error in others)
    task_of, paths = cache(read_task_file), dict[str, str]()
    for scan in scans:
        if (first := paths.setdefault(scan.id, scan.file.path)) != scan.file.path:
            raise UsageError(
                f"{first} and {scan.file.path} are both the case {scan.name!r}. Rename one, or leave it out with "
                "--exclude."
            )
        if is_annotated and not scan.maps and not scan.error:
            error = unannotated_error(settings.unannotated, f"No label map is named after {scan.name}.")
            scan = scan._replace(error=_FOR_TESTING if scan.is_for_testing else error)
        whole = [one.file.path for one in scan.maps if not one.structure]
        known = task_of(posixpath.dirname(whole[0])).value_names if whole else {}
        yield Survey(scan, known, task_of(posixpath.dirname(scan.file.path)).channel_names)
    yield from (Outcome(file.path).stopped(error) for file, error in others)


def survey_scan(run: Run[NiftiSettings], survey: Survey | Outcome) -> Iterator[Survey | Outcome]:
    if isinstance(survey, Survey) and not survey.scan.error:
        try:
            with working_on(survey.scan.file.path):
                survey = _surveyed(survey, run.settings)
        except SourceError as error:
            survey = survey._replace(scan=survey.scan._replace(error=error))
    yield survey


def scan_of_slices(slices: Slices, settings: NiftiSettings) -> Scan:
    """The values are scaled as they are read, so nothing is left to calibrate."""
    return Scan(
        [Calibration(settings.modality == "ct")] * slices.shape[0], slices.spacing, slices.geometry, slices.shape
    )


def digest_of(found: LabelMap) -> str:
    return digest(crc32c(found.values.data.cast("B")), found.header.shape, found.header.affine)


def _surveyed(survey: Survey, settings: NiftiSettings) -> Survey:
    file = survey.scan.file
    header = read_header(file.path, len(survey.channel_names))
    if settings.orientation == "standard" and not header.is_oriented:
        raise SourceError(*_NO_ORIENTATION.args)
    slices = Slices.standard(header) if settings.orientation == "standard" else Slices(header)
    shape = resized_shape(scan_of_slices(slices, settings), settings)
    planes, maps = planes_of(slices.affine, slices.shape[0]), []
    for map_file, structure in survey.scan.maps:
        found = read_label_map(map_file.path)
        found.check_fit(planes, (slices.shape[1], slices.shape[2]), header.is_oriented)
        span = spanned(slices.affine, len(planes), found.outline()) if found.labelled else range(0)
        maps.append(SurveyedMap(map_file, found.names(survey.known, structure), digest_of(found), span))
    starts = sorted({max(file.size - SHORT_BYTES, 0) * at // (_PROBES - 1) for at in range(_PROBES)})
    with blame_source("unreadable", "Check the file's permissions."):
        probes = map(Probe.of, starts, storage.read_ranges(file.path, [(start, SHORT_BYTES) for start in starts]))
    return survey._replace(content=Content.of(file, probes), slices=slices, shape=shape, maps=tuple(maps))
