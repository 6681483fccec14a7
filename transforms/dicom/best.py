"""--best_series: one stack of each study, chosen once the label table and the annotations are matched."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from imaging_io.dicom.series import plane_name
from imaging_io.errors import SourceError
from imaging_io.tables.keys import Key
from transforms.cohort.labels import Labels
from transforms.core.packed import Packed
from transforms.core.run import Run, digest
from transforms.dicom.annotations.claims import STUDY, Claim
from transforms.dicom.annotations.matching import best_claims
from transforms.dicom.geometry import check_stack
from transforms.dicom.series import Series, id_of, study_key
from transforms.dicom.settings import DicomSettings
from transforms.dicom.settle import SeriesLabels
from transforms.output.append.earlier import Earlier

StackKey = tuple[str, int]  # the series' key, and the stack's number
_NUMBERLESS = float("inf")


class Candidate(NamedTuple):
    stack: StackKey
    study: str  # a hash that includes the patient's id
    uids: tuple[str, str]  # of the study and the series
    is_settled: bool  # an earlier run took it
    has_row: bool
    obstacle: str  # why it could give no record
    is_axial: bool
    slices: int
    series_number: float


class Choice(NamedTuple):
    losers: Mapping[str, Mapping[int, SourceError]]  # by the series' key and the stack's number
    claims: Sequence[Claim]  # of the chosen stacks, numbered as they are once the losers are gone


def list_candidates(
    run: Run[DicomSettings], packed: Packed[Series], labels: Labels, key: Key | None
) -> Iterator[Candidate]:
    series, table = packed.unpack(), labels.table()
    for number, stack in enumerate(series.stacks):
        first, refusal = stack[0], check_stack(stack, run.settings)
        yield Candidate(
            (series.key, number),
            digest(study_key(first), id_of(first, "PatientID")),
            (id_of(first, "StudyInstanceUID"), first.instance.series_uid),
            series.has_settled(stack),
            bool(table and key and (SeriesLabels(run.settings, table, key).rows(stack) >= 0).any()),
            refusal.reason if refusal else "",
            plane_name(first) == "axial",
            len(stack),
            _NUMBERLESS if first.traits.number is None else first.traits.number,
        )


def choose_best(
    run: Run[DicomSettings], candidates: Sequence[Candidate], claims: Sequence[Claim] = ()
) -> Iterator[Choice]:
    claims = _strongest(claims)
    drawn = Counter(claim.stack for claim in claims if _draws_a_class(claim, run.settings))
    # A broken annotation still shows which series was meant, and its failure must be seen.
    named = {claim.stack for claim in claims if claim.evidence != STUDY}
    stored = set(Earlier(run).count_records("study_uid", "series_uid"))
    stored_series_of = dict(sorted(uids for uids in stored if uids[0]))
    studies = defaultdict(list)
    for one in set(candidates):  # a bundle may have run twice
        studies[one.study].append(one)
    # Careless anonymisers give many patients one study UID, which then says nothing of whose series is stored.
    patients = Counter(rivals[0].uids[0] for rivals in studies.values())

    def merits(one: Candidate) -> list[tuple[Any, str]]:
        """The rule, from the top: what counts, and what to say where this candidate has less of it."""
        return [
            ((one.is_settled, one.uids in stored), "an earlier run took that one"),
            (one.has_row, "that one has a row in the label table"),
            ((drawn[one.stack], one.stack in named), "that one has more annotations"),
            (not one.obstacle, f"this one would give no record ({one.obstacle})"),
            (one.is_axial, "that one is axial"),
            (one.slices, f"that one has more slices than these {one.slices:,}"),
            (-one.series_number, "that one has the lower SeriesNumber"),
        ]

    losers = defaultdict[str, dict[int, SourceError]](dict)
    for rivals in studies.values():
        rivals.sort(key=lambda one: (one.uids, one.stack))
        best = max(rivals, key=lambda one: [value for value, _ in merits(one)])
        study = best.uids[0]
        is_unlisted = patients[study] == 1 and not (best.is_settled or best.uids in stored)
        for one in rivals:
            if is_unlisted and study in stored_series_of:
                error = _lost(f"series {stored_series_of[study]}", "an earlier run took that one")
            elif one is best or one.is_settled:  # an append only adds
                continue
            else:
                lacks = (why for (own, why), (won, _) in zip(merits(one), merits(best), strict=True) if own != won)
                rival = "another stack of this series" if one.uids == best.uids else f"series {best.uids[1]}"
                error = _lost(rival, next(lacks, "the two are alike, and that one comes first"))
            losers[one.stack[0]][one.stack[1]] = error
    yield Choice(dict(losers), [*_of_chosen(claims, losers)])


def keep_best(_: Run[DicomSettings], packed: Packed[Series], choice: Choice) -> Iterator[Packed[Series]]:
    series = packed.unpack()
    yield Packed(series.without(choice.losers[series.key])) if series.key in choice.losers else packed


def _lost(rival: str, why: str) -> SourceError:
    return SourceError("not_best_series", f"Of its study, --best_series takes {rival}: {why}.", "skipped")


def _strongest(claims: Sequence[Claim]) -> list[Claim]:
    """Each annotation's best claims among all stacks, so that none passes from a stack that loses to another.

    Several that are equally good are no error yet, since the choice may leave only one.
    """
    claims_of = defaultdict[str, dict[StackKey, Claim]](dict)
    for claim in claims:
        claims_of[claim.annotation][claim.stack] = claim
    return [own[won.stack] for own in claims_of.values() for won in best_claims([*own.values()])]


def _draws_a_class(claim: Claim, settings: DicomSettings) -> bool:
    return not claim.error and any(map(settings.region_classes().class_of, claim.names.values()))


def _of_chosen(claims: Sequence[Claim], losers: Mapping[str, Mapping[int, SourceError]]) -> Iterator[Claim]:
    for claim in claims:
        series, number = claim.stack
        if number not in (lost := losers.get(series, {})):
            yield claim._replace(stack=(series, number - sum(other < number for other in lost)))
