"""The features of records with boxes, and the boxes that --box_columns takes from the label table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from imaging_io.dataset.manifest import BOX_CLASSES, BOXES, NO_REGION, REGION, REGION_OVERLAP, Feature
from imaging_io.errors import UsageError
from imaging_io.names import caseless, loose
from imaging_io.tables.columns import MAX_CLASSES
from imaging_io.tables.join import Join
from transforms.cohort.settings import KeepRule, SplitSettings

_UNNAMED = "object"  # the class of every box of a table with no class column


def declare_marks(
    regions: Sequence[str], box_classes: Sequence[str] | None, rules: Sequence[KeepRule] = ()
) -> dict[str, Feature]:
    """The features of records that have one of these regions, and perhaps boxes. Refuses a misspelt region."""
    for rule in rules:
        if loose(rule.column) == REGION and caseless(rule.value) not in map(caseless, regions):
            known = ", ".join(regions[:20])
            raise UsageError(f"--keep_fraction names the class {rule.value}, but those of {REGION} are {known}.")
    region = Feature("bytes", classes=tuple(regions) if len(regions) <= MAX_CLASSES else None, label=True)
    features = {REGION: region, REGION_OVERLAP: Feature("float")}
    if box_classes is not None:
        features |= {
            BOXES: Feature("float", (None,)),
            BOX_CLASSES: Feature("bytes", (None,), classes=tuple(box_classes)),
        }
    return features


def declare_table_boxes(join: Join, rows: np.ndarray, settings: SplitSettings) -> dict[str, Feature]:
    """`rows` has the row of every file. Refuses boxes that could be those of either of two files."""
    found, counts = np.unique(rows, return_counts=True)
    shared = found[counts > 1]
    for row, count, boxes in zip(shared, counts[counts > 1], join.boxes(shared), strict=True):
        if boxes.classes:
            raise UsageError(
                f"{join.table.where(join.key.column, row)}: its {join.key.column} matches {count:,} images, but a box "
                "belongs to one. Give --label_key a slide's name, SOPInstanceUID or SeriesInstanceUID,InstanceNumber, "
                "or leave the others out with --exclude."
            )
    classes = list(map(str, join.box_classes())) if join.table.spec.box_columns[4:] else [_UNNAMED]
    rules = [] if getattr(settings, "annotations", None) else settings.keep_rules()  # a mask has regions of its own
    return declare_marks(list(dict.fromkeys([NO_REGION, *classes])), classes, rules)


def with_table_boxes(labels: list[dict[str, Any]], join: Join, rows: np.ndarray) -> list[dict[str, Any]]:
    """Each source's labels with its boxes, in its own pixels. So whatever notices other labels notices other boxes."""
    if not join.table.spec.box_columns:
        return labels
    return [
        {
            **own,
            BOXES: tuple(corners.ravel().tolist()),
            BOX_CLASSES: tuple(_UNNAMED if name is None else str(name) for name in classes),
        }
        for own, (corners, classes) in zip(labels, join.boxes(rows), strict=True)
    ]


def declared_box_classes(features: Mapping[str, Feature]) -> list[str]:
    return list(map(str, features[BOX_CLASSES].classes or ()))


def corners_of(features: Mapping[str, Any]) -> np.ndarray:
    """A record's boxes as (n, 4)."""
    return np.asarray(features[BOXES], np.float64).reshape(-1, 4)
