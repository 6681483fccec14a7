"""What the tools' tables have in common: their CSV, and each slide's role in each round of an evaluation."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from imaging_io.dataset.ledger import as_cell
from transforms.core.split_names import TRAIN

VAL, TEST = "val", "test"
_ROLES = {TRAIN: TRAIN, TEST: TEST} | dict.fromkeys((VAL, "valid", "validation"), VAL)


class InSplit(Protocol):
    """A slide or a volume."""

    @property
    def split(self) -> str: ...

    @property
    def fold(self) -> int | None: ...


def csv_file(ours: Sequence[str], labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """The tool's columns, then the labels. A label whose name is taken gains the prefix input_."""
    header = list(ours)
    for label in labels:
        name = label
        while name in header or (name != label and name in labels):
            name = f"input_{name}"
        header.append(name)
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in (header, *rows))
    return text.getvalue().encode()


def training_folds(items: Iterable[InSplit]) -> list[int]:
    return sorted({item.fold for item in items if item.split == TRAIN and item.fold is not None})


def rounds(slides: Sequence[InSplit], needs_val: bool = False) -> list[list[str | None]]:
    """For each fold of the train split, or just once, each slide's role: train, val, test or None.

    The fold is held out as test, or as val where the dataset has a test split, which is never trained on.
    """
    roles, folds = [_ROLES.get(slide.split) for slide in slides], training_folds(slides)
    found = []
    for at, fold in enumerate(folds):
        held: dict[int | None, str] = {fold: VAL if TEST in roles else TEST}
        if needs_val and len(folds) > 2 and {VAL, TEST}.isdisjoint(roles):
            held[folds[(at + 1) % len(folds)]] = VAL
        pairs = zip(slides, roles, strict=True)
        found.append([held.get(slide.fold, role) if role == TRAIN else role for slide, role in pairs])
    return found or [roles]
