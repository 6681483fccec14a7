"""What the report says of the splits and folds, counted from the index: patients and class shares."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from imaging_io.dataset.index import count_records
from imaging_io.dataset.manifest import Manifest
from transforms.core.split_names import FOLD

_MAX_LABELS = 8
_MAX_CLASSES = 8  # rarer ones are shown together
_MAX_FOLDS = 60

_Fold = tuple[str, int]  # a split, and a fold within it


class ClassShares(NamedTuple):
    """One label's counts, in the order of `classes`."""

    classes: list[str]
    records: dict[str, list[int]]  # by split
    patients: dict[_Fold, list[int]]


@dataclass(frozen=True)
class SplitReview:
    groups: Counter[str | _Fold]  # by split, and by fold
    straddling: int  # groups with records in more than one split
    shares: dict[str, ClassShares]  # by label
    folds: dict[_Fold, int]  # the records of each that is shown
    more_folds: int


def review_splits(folder: str, manifest: Manifest) -> SplitReview:
    features = manifest.features
    labels = [name for name, one in features.items() if one.classes and not (one.shape or one.role or name == FOLD)]
    labels = labels[:_MAX_LABELS]
    splits_of, groups_in, fold_records = defaultdict(set), defaultdict(set), Counter[_Fold]()
    records: dict[str, dict[Any, Counter[str]]] = {label: defaultdict(Counter) for label in labels}
    patients: dict[str, dict[Any, set[tuple[_Fold, str]]]] = {label: defaultdict(set) for label in labels}
    # A table's own column named fold counts too, if it has classes.
    has_folds = FOLD in features and features[FOLD].classes and not features[FOLD].shape
    columns = ["split", "group", *labels, *([FOLD] if has_folds else [])]
    for (split, group, *values), count in count_records(folder, manifest, columns).items():
        fold = values.pop() if has_folds else None
        splits_of[group].add(split)
        if fold is not None:
            groups_in[split, fold].add(group)
            fold_records[split, fold] += count
        for label, value in zip(labels, values, strict=True):
            records[label][value][split] += count
            if fold is not None:
                patients[label][value].add(((split, fold), group))
    splits = list(manifest.splits)
    folds = sorted(fold_records, key=lambda fold: (splits.index(fold[0]), fold[1]))[:_MAX_FOLDS]
    groups = Counter[str | _Fold](split for own in splits_of.values() for split in own)
    groups.update({fold: len(groups_in[fold]) for fold in folds})
    return SplitReview(
        groups=groups,
        straddling=sum(len(own) > 1 for own in splits_of.values()),
        shares={label: _shares(records[label], patients[label], splits, folds) for label in labels},
        folds={fold: fold_records[fold] for fold in folds},
        more_folds=len(fold_records) - len(folds),
    )


def _shares(
    records: Mapping[Any, Counter[str]],
    patients: Mapping[Any, set[tuple[_Fold, str]]],
    splits: Sequence[str],
    folds: Sequence[_Fold],
) -> ClassShares:
    commonest = sorted(records, key=lambda value: (-records[value].total(), str(value)))
    shown = sorted(commonest[:_MAX_CLASSES], key=lambda value: (value is None, value))
    columns = [("(missing)" if value is None else str(value), [value]) for value in shown]
    if rest := commonest[_MAX_CLASSES:]:
        columns.append((f"({len(rest)} others)", rest))
    by_fold = [Counter(fold for fold, _ in set().union(*(patients[one] for one in values))) for _, values in columns]
    return ClassShares(
        [name for name, _ in columns],
        {split: [sum(records[one][split] for one in values) for _, values in columns] for split in splits},
        {fold: [column[fold] for column in by_fold] for fold in folds},
    )
