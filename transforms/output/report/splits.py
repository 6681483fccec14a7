"""What the report says of the splits, counted from the index: groups and class shares."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from imaging_io.dataset.index import count_records
from imaging_io.dataset.manifest import Manifest

_MAX_LABELS = 8
_MAX_CLASSES = 8  # rarer ones are shown together


@dataclass(frozen=True)
class SplitReview:
    groups: Counter[str]  # by split
    straddling: int  # groups with records in more than one split
    # For each label: the classes shown, and each split's records in each of them.
    shares: dict[str, tuple[list[str], dict[str, list[int]]]]


def review_splits(folder: str, manifest: Manifest) -> SplitReview:
    features = manifest.features.items()
    labels = [name for name, feature in features if feature.classes and not feature.shape][:_MAX_LABELS]
    splits_of = defaultdict(set)
    counts: dict[str, dict[Any, Counter[str]]] = {label: defaultdict(Counter) for label in labels}
    for (split, group, *values), records in count_records(folder, manifest, ["split", "group", *labels]).items():
        splits_of[group].add(split)
        for label, value in zip(labels, values, strict=True):
            counts[label][value][split] += records
    return SplitReview(
        groups=Counter(split for splits in splits_of.values() for split in splits),
        straddling=sum(len(splits) > 1 for splits in splits_of.values()),
        shares={label: _shares(counts[label], list(manifest.splits)) for label in labels},
    )


def _shares(counts: dict[Any, Counter[str]], splits: list[str]) -> tuple[list[str], dict[str, list[int]]]:
    commonest = sorted(counts, key=lambda value: (-counts[value].total(), str(value)))
    shown = sorted(commonest[:_MAX_CLASSES], key=lambda value: (value is None, value))
    columns = [("(missing)" if value is None else str(value), counts[value]) for value in shown]
    if rest := commonest[_MAX_CLASSES:]:
        columns.append((f"({len(rest)} others)", sum((counts[value] for value in rest), Counter())))
    return [name for name, _ in columns], {split: [column[split] for _, column in columns] for split in splits}
