"""The classes that --stratify keeps in proportion: the values of its columns, with measurements cut at quantiles."""

import bisect
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from imaging_io.names import find_column
from imaging_io.tables.columns import MAX_CLASSES
from imaging_io.tables.words import Heading
from transforms.cohort.members import Subject
from transforms.cohort.settings import StratifyColumn, stratify_columns

_QUARTILES = 4
_FEW_NUMBERS = 10  # grades and scores, which are classes as they stand


class Strata:
    def __init__(self, flag: str | None, rows: Iterable[tuple], ids: Collection[str] = ()) -> None:
        """Each of `rows` has a value for each of the flag's columns. The quantiles are theirs, whatever their order.

        The columns in `ids`, such as a record's `slide_id`, are classes however many values they have.
        """
        self.columns = stratify_columns(flag)
        values = [Counter[Any]() for _ in self.columns]
        for row, count in Counter(rows).items():
            for own, value in zip(values, row, strict=True):
                own[value] += count
        self._cuts = [
            None if find_column(column.name, ids) and not column.quantiles else _cuts(column, own)
            for column, own in zip(self.columns, values, strict=True)
        ]

    def of(self, row: Sequence[Any]) -> Hashable:
        """The class of one value for each column. With one column it is no tuple, and None for a missing value."""
        classes = tuple(
            value if cuts is None or value is None else f"Q{bisect.bisect_left(cuts, np.float32(value)) + 1}"
            for value, cuts in zip(row, self._cuts, strict=True)
        )
        return classes if len(classes) > 1 else classes[0]

    def notes(self) -> list[str]:
        return [
            f"--stratify cut {column.name} into quantiles at {', '.join(f'{cut:g}' for cut in cuts)}."
            for column, cuts in zip(self.columns, self._cuts, strict=True)
            if cuts
        ]


def stratified(
    subjects: Sequence[Subject], values: Sequence[Collection[tuple]], flag: str, ids: Collection[str] = ()
) -> tuple[list[Subject], list[str]]:
    """The subjects with their classes, and notes for the summary. `values` has each subject's distinct rows."""
    strata = Strata(flag, (row for rows in values for row in rows), ids)
    pairs = zip(subjects, values, strict=True)
    return [replace(subject, classes={*map(strata.of, rows)}) for subject, rows in pairs], strata.notes()


def id_features(features: Mapping[str, Feature]) -> list[str]:
    """Those of a dataset's features that are neither labels nor measurements."""
    return [name for name, feature in features.items() if not feature.label and feature.type != "float"]


def _cuts(column: StratifyColumn, counts: Mapping[Any, int]) -> list[float] | None:
    """The highest value of each quantile but the last; None for a column of classes."""
    name, distinct = column.name, [value for value in counts if value is not None]
    if any(isinstance(value, str) for value in distinct):
        if column.quantiles:
            raise UsageError(f"--stratify={name}:{column.quantiles} needs numbers, but {name} holds text.")
        if len(distinct) > MAX_CLASSES:
            raise UsageError(f"--stratify needs classes, but {name} has over {MAX_CLASSES} values. Group them.")
        return None
    is_measure = len(distinct) > MAX_CLASSES or any(value % 1 for value in distinct) or Heading.of(name).names_measure
    if not distinct or not (column.quantiles or (is_measure and len(distinct) > _FEW_NUMBERS)):
        return None
    count = column.quantiles or _QUARTILES
    # Records store float32, so in that precision a repack cuts where the job that made them did.
    numbers, weights = np.array(distinct, np.float32), [counts[value] for value in distinct]
    cuts = np.quantile(numbers, np.arange(1, count) / count, method="inverted_cdf", weights=weights)
    # Where most values are the highest, as with follow-up that ends on one day, the rest are still a class apart.
    return np.unique(np.minimum(cuts, np.unique(numbers)[-2:][0])).tolist()
