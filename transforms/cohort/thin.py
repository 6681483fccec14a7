"""Thins the train split while it is still a plan, so that what is dropped is never decoded."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

import apache_beam as beam
import numpy as np

from imaging_io.errors import UsageError
from imaging_io.names import find_column
from transforms.cohort.settings import CohortSettings, KeepRule, is_class
from transforms.cohort.splits import draw
from transforms.core.run import Run
from transforms.core.split_names import TRAIN
from transforms.output.append.earlier import Earlier


class Thinnable(Protocol):
    """The plan of one slide or series: the records that it will give, before it is cut into units."""

    @property
    def key(self) -> str:
        """Unique among plans, and the same in every run."""

    @property
    def split(self) -> str: ...

    def record_ids(self) -> Sequence[str]:
        """The ids of the records to be; none, for a source that has failed."""

    def record_labels(self) -> Sequence[Mapping[str, Any]]:
        """Each of those records' labels. Records may share one mapping."""

    def keep(self, mask: np.ndarray) -> Self:
        """The plan of just these records, with the others counted as thinned. Called only where some are dropped."""


_T = TypeVar("_T", bound=Thinnable)


class Thin(beam.PTransform):
    """Applies --keep_fraction and then --balance to the plans of the train split."""

    def __init__(self, settings: CohortSettings) -> None:
        super().__init__()
        self._settings = settings
        self._rules, self._balance, self._seed = settings.keep_rules(), settings.balance, settings.seed

    def expand(self, plans: beam.PCollection) -> beam.PCollection:
        if self._rules:
            plans |= "KeepFraction" >> beam.Map(keep_fraction, self._rules, self._seed).with_output_types(Any)
        if self._balance:
            quotas = (
                plans
                | beam.FlatMap(count_classes, self._balance)
                | "Quotas" >> Run.of(plans.pipeline, self._settings).gather(_quotas, self._balance)
            )
            balance = beam.Map(keep_quota, self._balance, self._seed, beam.pvalue.AsSingleton(quotas))
            plans |= "Balance" >> balance.with_output_types(Any)
        return plans


def keep_fraction(plan: Any, rules: Sequence[KeepRule], seed: int) -> Any:
    """Keeps each record of a named class by a draw of its own, so a larger share keeps all that a smaller one did."""
    if plan.split != TRAIN:
        return plan
    ids = plan.record_ids()
    chance = np.ones(len(ids))
    for rule in rules:
        classes = record_classes(plan, rule.column)
        named = {value for value in set(classes) if is_class(value, rule.value)}
        chance[np.array([value in named for value in classes], bool)] *= rule.fraction
    kept = [share == 1 or draw(seed, "keep", one) < share * 2**64 for one, share in zip(ids, chance, strict=True)]
    return _keep(plan, np.array(kept, bool))


def count_classes(plan: Any, column: str) -> Iterator[tuple[str, dict[Any, int]]]:
    if plan.split == TRAIN and (
        counts := Counter(value for value in record_classes(plan, column) if value is not None)
    ):
        yield plan.key, dict(counts)


def _quotas(run: Run, counts: Iterable[tuple[str, Mapping[Any, int]]], column: str) -> Iterator[Any]:
    held = {_class_of(value) for value in Earlier(run).values_in(TRAIN, column)} - {None}
    yield share_quotas(counts, column, run.settings.seed, held)


def share_quotas(
    counts: Iterable[tuple[str, Mapping[Any, int]]], column: str, seed: int, held: Iterable[Any] = ()
) -> Any:
    """How many records of each class each plan keeps: in proportion, and adding up to exactly the rarest class.

    `held` are the classes of the dataset that is appended to. It stays balanced only if each of them gains as many.
    """
    ordered = sorted(counts, key=lambda item: (draw(seed, "quota", item[0]), item[0]))
    totals = Counter(dict.fromkeys(held, 0))
    for _, classes in ordered:
        totals.update(classes)
    if len(totals) == 1:
        raise UsageError(
            f"--balance needs two classes or more, but all that is to go in train has one {column}. "
            f"Add sources of another class, pass --stratify={column}, or leave out --balance."
        )
    target = min(totals.values(), default=0)
    passed: Counter[Any] = Counter()
    quotas: dict[str, dict[Any, int]] = defaultdict(dict)
    for key, classes in ordered:
        for value, count in classes.items():
            before, passed[value] = passed[value], passed[value] + count
            quotas[key][value] = passed[value] * target // totals[value] - before * target // totals[value]
    return dict(quotas)


def keep_quota(plan: Any, column: str, seed: int, quotas: Any) -> Any:
    if plan.split != TRAIN or plan.key not in quotas:
        return plan
    ids, classes, left = plan.record_ids(), record_classes(plan, column), Counter(quotas[plan.key])
    kept = np.ones(len(ids), bool)
    for record in sorted(range(len(ids)), key=lambda record: draw(seed, "balance", ids[record])):
        if (value := classes[record]) is not None:
            kept[record] = left[value] > 0
            left[value] -= 1
    return _keep(plan, kept)


def record_classes(plan: Thinnable, column: str) -> list[Any]:
    """Each record's class. A volume with a label for each slice counts as the highest of them."""
    labels = plan.record_labels()
    name = find_column(column, labels[0]) if labels else None
    return [_class_of(record.get(name or column)) for record in labels]


def _class_of(value: Any) -> Any:
    return max((item for item in value if item is not None), default=None) if isinstance(value, list | tuple) else value


def _keep(plan: _T, mask: np.ndarray) -> _T:
    return plan if mask.all() else plan.keep(mask)
