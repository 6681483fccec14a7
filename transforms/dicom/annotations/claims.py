"""Each stack claims the annotations that name it or may be of it, and tries how they fit."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from imaging_io.annotations.drawing import Fit
from imaging_io.annotations.scan_files import blaming
from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from transforms.core.packed import Packed
from transforms.core.run import Run
from transforms.dicom.annotations.painting import Layer, opened, planes_of_stack
from transforms.dicom.annotations.survey import Annotation, AnnotationIndex
from transforms.dicom.series import PLACE, Series, id_of
from transforms.dicom.settings import DicomSettings

# From the strongest to the weakest. The words are those of `matched_by` in sources.csv.
IMAGES, SERIES, NAME, GEOMETRY, STUDY = EVIDENCE = ("image UIDs", "series UID", "name", "frame of reference", "study")
_MOSTLY = 0.9


class Claim(NamedTuple):
    annotation: str  # its path
    stack: tuple[str, int]  # the series' key, and the stack's number
    series_uid: str
    folder: str
    evidence: str
    doubts: tuple[int, ...]  # among claims with the same evidence, the least wins
    structure: str = ""
    names: dict[int, str] = {}  # noqa: RUF012
    fit: Fit = Fit(0, False)
    error: SourceError | None = None


class _Lead(NamedTuple):
    annotation: Annotation
    evidence: str
    doubt: int = 0
    structure: str = ""
    error: SourceError | None = None


def claim_annotations(run: Run[DicomSettings], packed: Packed[Series], index: AnnotationIndex) -> Iterator[Claim]:
    series = packed.unpack()
    for number, stack in enumerate(series.stacks):
        strongest = {lead.annotation.file.path: lead for lead in reversed([*_leads(stack, index)])}
        for lead in strongest.values():
            claim = _tried(lead, stack, (series.key, number), run.settings)
            # With no reference, only the very slices that it was drawn on will do.
            if lead.evidence != GEOMETRY or (claim.fit.inside >= _MOSTLY and not claim.fit.needs_reference):
                yield claim


def _leads(stack: Sequence[Frame], index: AnnotationIndex) -> Iterator[_Lead]:
    """The strongest first."""
    first = stack[0]
    patient, study, place = (id_of(first, name) for name in ("PatientID", "StudyInstanceUID", PLACE))
    for evidence, found in (
        (IMAGES, index.naming("images", (frame.instance.sop_uid for frame in stack))),
        (SERIES, index.naming("series", [first.instance.series_uid])),
        (GEOMETRY, index.naming("place", [f"{place}/{patient}", f"{place}/"])),
        (STUDY, index.naming("broken", [study])),
    ):
        # Careless anonymisers give many patients' series one UID.
        for one in [one for one in found if one.references.patient == patient] or found:
            doubt = 2 * (one.references.patient != patient) + (one.references.study != study)
            yield _Lead(one, evidence, doubt, error=one.error)
    yield from _label_maps(stack, index)


def _label_maps(stack: Sequence[Frame], index: AnnotationIndex) -> Iterator[_Lead]:
    first = stack[0]
    *_, outer, folder, name = ("", "", *first.path.split("/"))
    own_name = posixpath.splitext(name)[0] if first.instance.frames > 1 else ""
    ids = (id_of(first, keyword) for keyword in ("AccessionNumber", "StudyInstanceUID", "PatientID"))
    names = [first.instance.series_uid, own_name, folder, *ids, outer]
    for doubt, name in enumerate(names):
        try:
            found = index.label_files.find([name]) if name else ()
        except SourceError as error:
            rivals = [one for path, one in index.by_path.items() if f"{path} " in error.detail]
            yield from (_Lead(one, NAME, doubt, error=error) for one in rivals)
            return
        # The outer folder may be the whole cohort's, whose maps are named for other scans and not for structures.
        if found := tuple(one for one in found if not (one.structure and doubt == len(names) - 1)):
            yield from (_Lead(index.by_path[one.file.path], NAME, doubt, one.structure) for one in found)
            return


def _tried(lead: _Lead, stack: Sequence[Frame], key: tuple[str, int], settings: DicomSettings) -> Claim:
    file, first = lead.annotation.file, stack[0]
    claim = Claim(
        file.path, key, first.instance.series_uid, posixpath.dirname(first.path), lead.evidence, (lead.doubt,)
    )
    try:
        if error := lead.error or lead.annotation.error:
            return claim._replace(error=error)
        with blaming(file):
            drawing = opened(Layer(file, lead.annotation.kind, lead.annotation.crc, lead.structure, {}))
            claim = claim._replace(structure=lead.structure, names=drawing.names)
            if (planes := planes_of_stack(stack)) is None:
                raise _misfit("Its series has no position, orientation or pixel spacing to place it by")
            class_of = settings.region_classes().class_of
            fit = drawing.fit(planes, {number for number, name in drawing.names.items() if class_of(name)})
            if not fit.inside:
                raise _misfit(f"None of it lies on the slices of its series, in {claim.folder}")
    except SourceError as error:
        return claim._replace(error=error)
    return claim._replace(fit=fit, doubts=(lead.doubt, fit.inside < _MOSTLY, not fit.is_exact))


def _misfit(cause: str) -> SourceError:
    return SourceError(
        "annotation_misfit", f"{cause}. Check that the series is whole, and that it was drawn on this one."
    )
