"""Gives each annotation to the one stack with the best claim, and a row of sources.csv whatever becomes of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from imaging_io.annotations.scan_files import LABEL_MAP
from imaging_io.annotations.tally import quoted_names, two_annotations, unannotated_error
from imaging_io.errors import SourceError
from imaging_io.names import caseless
from transforms.core.batch import Outcome
from transforms.core.like import model_manifest
from transforms.core.run import Run
from transforms.dicom.annotations.claims import EVIDENCE, IMAGES, STUDY, Claim
from transforms.dicom.annotations.painting import Layer
from transforms.dicom.annotations.survey import Annotation, AnnotationIndex
from transforms.dicom.content import is_annotation
from transforms.dicom.settings import DicomSettings
from transforms.output.append.earlier import Earlier
from transforms.volumes.masks import choose_classes, class_values, describe_regions

_NO_SERIES = {
    False: "No series that was taken has the UIDs that it names, or its frame of reference and slices. Add its series.",
    True: "No series that was taken is called so. Name it after its series' folder, SeriesInstanceUID or PatientID.",
}


class StackMarks(NamedTuple):
    """What is drawn on one stack."""

    layers: tuple[Layer, ...] = ()
    error: SourceError | None = None  # why the stack gives no records
    outcomes: tuple[Outcome, ...] = ()  # of the layers' files
    warnings: tuple[str, ...] = ()
    middle: int | None = None  # a slice amid what is drawn


@dataclass(frozen=True)
class CohortMarks:
    classes: tuple[str, ...] = ()  # none, without --annotations
    by_stack: Mapping[tuple[str, int], StackMarks] = field(default_factory=dict)
    unmarked: StackMarks = field(default_factory=StackMarks)  # for any other stack
    paths: frozenset[str] = frozenset()  # of all annotations, which --input may list too
    unused: Sequence[Outcome] = ()

    def of(self, series: str, stack: int) -> StackMarks:
        return self.by_stack.get((series, stack), self.unmarked)


NO_MARKS = CohortMarks()


def match_annotations(
    run: Run[DicomSettings], claims: Sequence[Claim], index: AnnotationIndex
) -> Iterator[CohortMarks]:
    settings, earlier, annotations = run.settings, Earlier(run), index.by_path
    claims_of, of_stack = defaultdict[str, list[Claim]](list), defaultdict[tuple[str, int], list[Claim]](list)
    for _, claim in sorted({(one.annotation, one.stack): one for one in claims}.items()):  # a bundle may run twice
        claims_of[claim.annotation].append(claim)
    names, errors = {path: one.names for path, one in annotations.items()}, dict[str, SourceError]()
    for path, own in claims_of.items():
        for claim in best_claims(own):
            of_stack[claim.stack].append(claim)
            names[path] |= set(claim.names.values())
    found = Counter(name for own_names in names.values() for name in own_names)
    classes = choose_classes(
        settings, found, earlier.manifest or (settings.like and model_manifest(settings.like)) or None
    )
    run.note("regions", {"notes": describe_regions(settings, found, classes)})
    copies = run.launch_path("planes") if settings.unit == "slice" and not settings.plan_only else ""
    by_stack = {
        stack: _marks(own, annotations, classes, settings, copies, errors) for stack, own in sorted(of_stack.items())
    }

    used = {outcome.source for marks in by_stack.values() for outcome in marks.outcomes}
    stored, moves = _stored(earlier, annotations)
    unused = [
        Outcome(path).stopped(
            errors.get(path) or one.error or SourceError("no_series", _NO_SERIES[one.kind == LABEL_MAP], "skipped")
        )
        for path, one in annotations.items()
        if path not in used and path not in stored
    ]
    unmarked = StackMarks(
        error=unannotated_error(settings.unannotated, f"No annotation in {settings.annotations} is this series'.")
    )
    yield CohortMarks(classes, by_stack, unmarked, frozenset(annotations), unused + moves)


def best_claims(claims: Sequence[Claim]) -> list[Claim]:
    """One annotation's best claims. Several are an error, unless it names the images of each."""
    evidence = min((one.evidence for one in claims), key=EVIDENCE.index)
    best = [one for one in claims if one.evidence == evidence]
    best = [one for one in best if one.doubts[0] == min(other.doubts[0] for other in best)]
    if not (fitting := [one for one in best if not one.error]):
        return best
    if evidence == IMAGES and len({one.stack[0] for one in fitting}) == 1:
        return fitting
    first, *rivals = best = [one for one in fitting if one.doubts == min(other.doubts for other in fitting)]
    if not rivals:
        return best
    places = " and ".join(f"{one.series_uid} (stack {one.stack[1]}, in {one.folder})" for one in best[:2])
    error = SourceError(
        "ambiguous_annotation",
        f"By its {evidence}, {first.annotation} fits {len(best)} series alike: {places}. Leave the others out with "
        "--exclude or --series_filter, or name a label map after its SeriesInstanceUID.",
    )
    return [one._replace(error=error) for one in best]


def _marks(
    claims: Sequence[Claim],
    annotations: Mapping[str, Annotation],
    classes: Sequence[str],
    settings: DicomSettings,
    copies: str,
    errors: dict[str, SourceError],
) -> StackMarks:
    """From the claims that one stack has won. Adds to `errors` why a file is not used."""
    # A file that is too broken to say more than its study is taken for that of the study's series which have no other.
    claims = [one for one in claims if one.evidence != STUDY] or claims
    failure = next((one.error for one in claims if one.error), None)
    layers, used, first_copy = list[Layer](), list[Claim](), dict[tuple[str, str], str]()
    for claim in claims:
        path, one = claim.annotation, annotations[claim.annotation]
        values = class_values(claim.names, settings, classes)
        if claim.error:
            errors[path] = claim.error
        elif (original := first_copy.setdefault((one.stamp.id, claim.structure), path)) != path:
            errors[path] = SourceError("duplicate", f"It is a copy of {original}.", "skipped")
        elif claim.names and not values and (one.kind != LABEL_MAP or claim.structure):
            errors[path] = SourceError(
                "no_class", f"--roi_classes takes none of its regions: {quoted_names(claim.names.values())}.", "skipped"
            )
        else:
            for other in layers:
                if (shared := {*values.values()} & {*other.values.values()}) and not _are_parts(claim, other):
                    failure = failure or two_annotations(other.file.path, path, classes[min(shared)])
            layers.append(Layer(one.file, one.kind, one.crc, claim.structure, values, claim.fit.span, copies))
            used.append(claim)
    if failure:
        errors |= dict.fromkeys((one.annotation for one in used), failure)
        return StackMarks(error=failure)
    if not layers:  # far more often another spelling than a scan that has none of the classes
        names = quoted_names(claims[0].names.values())
        cause = f"--roi_classes takes none of the regions in {claims[0].annotation}: {names}."
        return StackMarks(error=unannotated_error(settings.unannotated, cause, "Add their spelling"))
    outcomes = (_used(claim, annotations[claim.annotation]) for claim in used)
    return StackMarks(
        tuple(layers),
        None,
        tuple(outcomes),
        tuple(dict.fromkeys(text for one in used for text in one.fit.warnings)),
        used[-1].fit.middle,
    )


def _are_parts(claim: Claim, other: Layer) -> bool:
    """Whether they are the files of two structures, which a class may join as it may two regions of one file."""
    return bool(claim.structure and other.structure) and caseless(claim.structure) != caseless(other.structure)


def _used(claim: Claim, annotation: Annotation) -> Outcome:
    facts = {"annotates": claim.folder, "matched_by": claim.evidence}
    counts = {name: count for name, count in claim.fit.counts.items() if count}
    outcome = Outcome(claim.annotation, stamp=annotation.stamp, merged=True, facts=facts, counts=counts)
    return outcome.warned("; ".join(claim.fit.warnings)) if claim.fit.warnings else outcome


def _stored(earlier: Earlier, annotations: Mapping[str, Annotation]) -> tuple[set[str], list[Outcome]]:
    """The annotations that the dataset's masks come from, and the moves of those. Refuses a changed one."""
    settled = {path: old for path, old in earlier.settled.items() if is_annotation(old.stamp)}
    gone = {old.stamp.id: old for path, old in settled.items() if path not in annotations}
    stored, moves = set[str](), list[Outcome]()
    for path, one in annotations.items():
        if old := settled.get(path) or gone.pop(one.stamp.id, None):
            old.allows(path, None if old.stamp.id == one.stamp.id else "its content differs")
            stored.add(path)
            moves += [Outcome(path, stamp=one.stamp, was=old.source)] * (old.source != path)
    return stored, moves
