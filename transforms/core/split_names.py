"""The names that say on which side of an evaluation a record lies."""

from collections.abc import Iterable

TRAIN = "train"
UNLABELLED = "unlabelled"
FOLD = "fold"


def in_order(splits: Iterable[str]) -> list[str]:
    """As dataset.json lists them: train first."""
    return sorted(splits, key=lambda name: (name != TRAIN, name))
