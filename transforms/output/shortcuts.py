"""Finds labels that a site or scanner nearly predicts, so that a model could learn that in place of the disease.

It goes by the finished index, so it holds for the whole dataset after an append or a repack. It names stored labels
and columns, and never a site: the values of --group_by are private, and known here only as hashes.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from imaging_io.dataset.index import count_records, read_index_files, run_starts
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import Manifest
from imaging_io.names import loose
from transforms.core.split_names import FOLD
from transforms.output.sheets import Sheet

MIN_PATIENTS = 10  # in a class, and outside it
MIN_ACCURACY = 0.85

# The whole of a column's or DICOM keyword's name, since tumour_site and biopsy_site are places in the body.
_ORIGIN_COLUMN = re.compile(
    r"(tissuesource|source|study|trial|clinical|medical|imaging|scan(ning)?|slide|stain(ing)?|data|ct)?"
    r"(site|tss|cent(er|re)|hospital|institution|clinic|lab(oratory)?|provider|batch|scanner|vendor|manufacturer|station)"
    r"(id|code|number|no|type|model)?(name)?"
)
_TCGA_SITE = re.compile(r"TCGA[-_](\w\w)[-_][A-Z0-9]{4}", re.IGNORECASE)
_SCANNER_COLUMNS = ("slide_mpp", "reader", "scanner")
_ONE_SCAN = ("group", "slide_id", "study_uid", "series_uid", "stack")  # sources that agree in these share a scanner

_ByPatient = dict[str, set[Any]]


class Guess(NamedTuple):
    """How well the patients' origins tell one class from the rest."""

    accuracy: float  # the mean of the shares of right guesses in the class and outside it
    value: Hashable


def with_shortcuts(folder: str, manifest: Manifest, link: Link | None, sheets: Sequence[Sheet]) -> Manifest:
    """The manifest with a sentence for each such label under `shortcuts`, and among the notes."""
    facts = {name: fact for name, fact in manifest.facts.items() if name != "shortcuts"}
    if found := list(_shortcuts(folder, manifest, link or Link(), sheets)):
        facts |= {"shortcuts": found, "notes": [*facts["notes"], *found]}
    return replace(manifest, facts=facts)


def best_guess(classes: Mapping[str, set[Any]], origins: Mapping[str, set[Any]]) -> Guess | None:
    """The class that is best guessed from the other patients of one's origin. Both mappings are by patient.

    The guess is "in the class" where those others hold a larger part of the class than of the rest. Nobody
    counts towards their own guess, so small sites do not seem to predict, and a site's only patient is a coin toss.
    """
    origin_of = {patient: frozenset(origins[patient]) for patient in classes.keys() & origins.keys()}
    sizes = Counter(origin_of.values())
    inside: dict[Hashable, Counter[frozenset[Any]]] = defaultdict(Counter)
    for patient, origin in origin_of.items():
        for value in classes[patient]:
            inside[value][origin] += 1
    guesses = []
    for value in sorted(inside, key=lambda value: (inside[value].total(), str(value))):
        own, rest = inside[value].total(), sizes.total() - inside[value].total()
        if min(own, rest) >= MIN_PATIENTS:
            cells = [(inside[value][origin], size - inside[value][origin]) for origin, size in sizes.items()]
            accuracy = (_recall(cells, own, rest) + _recall([cell[::-1] for cell in cells], rest, own)) / 2
            guesses.append(Guess(round(accuracy, 9), value))
    return max(guesses, key=lambda guess: guess.accuracy, default=None)


def _recall(cells: list[tuple[int, int]], own: int, rest: int) -> float:
    """The share of a class that is guessed right. Each cell has an origin's patients in the class and outside it."""
    leads = ((inside, (inside - 1) * rest - outside * (own - 1)) for inside, outside in cells)
    return sum(inside * (0.5 if lead == 0 else lead > 0) for inside, lead in leads) / own


def _shortcuts(folder: str, manifest: Manifest, link: Link, sheets: Sequence[Sheet]) -> Iterator[str]:
    single = {name: feature for name, feature in manifest.features.items() if not (feature.shape or feature.role)}
    columns = [name for name in single if _ORIGIN_COLUMN.fullmatch(loose(name))]
    labels = [name for name, feature in single.items() if feature.label and feature.classes]
    labels = [name for name in labels if name not in columns and loose(name) != FOLD]
    if not labels or manifest.sources["ok"] < 2 * MIN_PATIENTS:
        return
    scanners = {name for sheet in sheets for name in set(sheet.column("scanner")) if name}
    if not (columns or link.ties or "slide_id" in single or len(scanners) > 1):
        return
    values: dict[str, _ByPatient] = {name: defaultdict(set) for name in ("slide_id", *columns, *labels)}
    for group, *found in count_records(folder, manifest, ["group", *values]):
        for by_patient, value in zip(values.values(), found, strict=True):
            if value is not None:
                by_patient[group].add(value)
    origins = {f"the column {name}": values[name] for name in columns}
    origins["the TCGA site"] = {
        group: sites
        for group, slides in values["slide_id"].items()
        if (sites := {found[1].upper() for found in map(_TCGA_SITE.search, slides) if found})
    }
    origins["the --group_by value"] = {
        link.groups[key]: set(own) for key, own in link.ties.items() if key in link.groups
    }
    known_by = "the slides' file type and resolution" if "slide_id" in single else "its maker and model"
    origins[f"the scanner ({known_by})"] = _scanners_of_patients(folder, manifest, sheets)
    origins = {name: one for name, one in origins.items() if len(set().union(*one.values())) > 1}
    for label in labels:
        guesses = {name: best_guess(values[label], by_patient) for name, by_patient in origins.items()}
        if strong := {name: guess for name, guess in guesses.items() if guess and guess.accuracy >= MIN_ACCURACY}:
            yield _sentence(label, strong)


def _scanners(sheets: Sequence[Sheet], sources: Collection[str]) -> Iterator[tuple[str, Hashable]]:
    """Slides do not name their scanner in one way, but each model has its file type and exact resolution."""
    for sheet in sheets:
        rows = zip(paths := sheet.column("source"), *map(sheet.column, _SCANNER_COLUMNS), strict=True)
        for source, mpp, reader, scanner in itertools.compress(rows, map(sources.__contains__, paths)):
            if mpp:
                yield source, (source.rpartition(".")[2].lower() * (reader != "dicom"), round(mpp, 4))
            elif scanner:
                yield source, scanner.casefold()


def _scanners_of_patients(folder: str, manifest: Manifest, sheets: Sequence[Sheet]) -> _ByPatient:
    groups_of, found = defaultdict[str, set[str]](set), defaultdict[str, set[Any]](set)
    for rows in read_index_files(folder, manifest, ["source", *_ONE_SCAN]):
        rows = rows.take(run_starts(rows.drop_columns("source")))
        for source, group in zip(rows["source"].to_pylist(), rows["group"].to_pylist(), strict=True):
            groups_of[source].add(group)
    for source, scanner in _scanners(sheets, groups_of):
        for group in groups_of[source]:
            found[group].add(scanner)
    return found


def _sentence(label: str, guesses: Mapping[str, Guess]) -> str:
    (name, best), *others = sorted(guesses.items(), key=lambda pair: -pair[1].accuracy)
    also = f" It also follows {' and '.join(other for other, _ in others)}." if others else ""
    return (
        f"Label {label} is nearly predicted by {name}, which alone tells {best.value} from the rest with "
        f"{best.accuracy:.0%} balanced accuracy.{also} A model may learn where a scan was made: compare the classes "
        "within one site or scanner, or test on others."
    )
