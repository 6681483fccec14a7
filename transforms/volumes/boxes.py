"""A slice's boxes: what is stored and shown of them."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from imaging_io.annotations.tally import LEFT_OUT
from imaging_io.dataset.manifest import BOX_CLASSES, BOXES, NO_REGION, REGION, REGION_OVERLAP
from transforms.cohort.boxes import corners_of
from transforms.core.batch import Batch
from transforms.core.sample import BoxList
from transforms.kernels.boxes import cut_boxes, resize_boxes
from transforms.kernels.resize import Resizing


def box_features(corners: np.ndarray, classes: Sequence[str], shape: Sequence[int]) -> dict[str, Any]:
    """Of the boxes that reach into an image of this shape, cut to it."""
    cut, is_kept = cut_boxes(corners, shape)
    return {BOXES: BoxList.of(cut[is_kept], shape), BOX_CLASSES: list(itertools.compress(classes, is_kept))}


def resized_boxes(features: Mapping[str, Any], resizing: Resizing) -> dict[str, Any]:
    return box_features(resize_boxes(corners_of(features), resizing), features[BOX_CLASSES], resizing.size)


def region_of_boxes(names: Sequence[str], classes: Sequence[str]) -> dict[str, Any]:
    """The class with most boxes, and its share of them. The later class wins a tie."""
    if not (counts := Counter(names)):
        return {REGION: NO_REGION, REGION_OVERLAP: 0.0}
    best = max(counts, key=lambda name: (counts[name], classes.index(name)))
    return {REGION: best, REGION_OVERLAP: counts[best] / len(names)}


def noting_lost_boxes(batch: Batch, before: Sequence[Mapping[str, Any]], kind: str) -> Batch:
    """Each source counts the boxes that its samples have lost. `before` has the features that they had."""
    lost = Counter[str]()
    for sample, old in zip(batch.samples, before, strict=True):
        lost[sample.source] += len(old.get(BOX_CLASSES, ())) - len(sample.features.get(BOX_CLASSES, ()))
    outcomes = (
        replace(one, counts={**one.counts, LEFT_OUT + kind: lost[one.source]}) if lost[one.source] else one
        for one in batch.outcomes
    )
    return replace(batch, outcomes=tuple(outcomes))
