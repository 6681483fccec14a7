"""A scan's mask, whatever it was drawn in: its classes, its painting, and what is stored and shown of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from imaging_io.annotations.classes import MAX_MASK_CLASSES, Painted
from imaging_io.annotations.tally import NAMES_NOTED, found_note, quoted_names
from imaging_io.dataset.manifest import NO_REGION, REGION, REGION_OVERLAP, Feature, Manifest
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import loose
from transforms.cohort.settings import is_class
from transforms.core.previews import shrink
from transforms.core.sample import Array, Sample
from transforms.core.settings import suggestion
from transforms.kernels.overlay import draw_mask, legend
from transforms.volumes.region_settings import ScanRegionSettings

Classes = Sequence[str]  # of a mask's values, from 0


def choose_classes(settings: ScanRegionSettings, found: Collection[str], model: Manifest | None) -> tuple[str, ...]:
    """For regions of the names `found`. `model` is the dataset that is appended to or that --like names.

    Its classes keep their values. Raises UsageError for a misspelt class.
    """
    rules = settings.region_classes()
    known = [] if rules.rules or not model else _stored_classes(model)
    is_plan = getattr(settings, "plan_only", False)  # which is how one learns the names
    classes = rules.of_mask(sorted(found)[: MAX_MASK_CLASSES - len(known)] if is_plan else found, known)
    drawn = {rules.class_of(name) for name in found}
    if not model and not is_plan and (absent := set(classes[1:]) - drawn):  # a few more scans may well lack a class
        name = min(absent)
        raise UsageError(
            f"--roi_classes names {name}, but no region is that class's. The regions are: "
            f"{quoted_names(found) or 'none'}.{suggestion(name, found)} --plan_only lists them all."
        )
    if NO_REGION in classes and not is_plan:
        raise UsageError(
            f"A class cannot be called {NO_REGION}, which is the {REGION} of a record that holds none. Rename it, as "
            f"in --roi_classes=other={NO_REGION}, or leave it out."
        )
    regions = (NO_REGION, *classes[1:])
    for rule in settings.keep_rules():
        if loose(rule.column) == REGION and not any(is_class(region, rule.value) for region in regions):
            listed = quoted_names(regions)
            raise UsageError(f"--keep_fraction names the class {rule.value}, but those of {REGION} are {listed}.")
    return classes


def _stored_classes(model: Manifest) -> list[str]:
    feature = model.features.get("mask") or model.features.get(REGION)
    return [str(name) for name in feature.classes[1:]] if feature and feature.classes else []


def describe_regions(settings: ScanRegionSettings, found: Mapping[str, int], classes: Classes) -> list[str]:
    """Notes for the summary, from the number of files that have each name. A plan lists them all."""
    return [_values_note(classes)] * settings.has_masks() + _names_notes(settings, found)


def _values_note(classes: Classes) -> str:
    if classes[1:] and all(name == str(value) for value, name in enumerate(classes) if value):
        return f"Masks keep their label maps' values, up to {classes[-1]}. To name them: --roi_classes=NAME=1,NAME=2."
    listed = ", ".join(f"{value} for {name!r}" for value, name in enumerate(classes[1 : NAMES_NOTED + 1], 1))
    return f"The values of masks are: {listed or 'none'}{', and more' * (len(classes) > NAMES_NOTED + 1)}."


def _names_notes(settings: ScanRegionSettings, found: Mapping[str, int]) -> list[str]:
    rules, names = settings.region_classes(), sorted(found, key=lambda name: (-found[name], name))
    if getattr(settings, "plan_only", False):
        return [found_note(found, rules, "files")]
    if left_out := [f"{name!r} ({found[name]:,})" for name in names if rules.class_of(name) is None]:
        more = [f"{len(left_out) - NAMES_NOTED:,} more"] * (len(left_out) > NAMES_NOTED)
        return [f"--roi_classes left out these regions: {', '.join(left_out[:NAMES_NOTED] + more)}."]
    return []


def class_values(names: Mapping[int, str], settings: ScanRegionSettings, classes: Classes) -> dict[int, int]:
    """From a file's own numbers for its regions to the mask's values. Regions that are left out have none."""
    class_of, value_of = settings.region_classes().class_of, {name: at for at, name in enumerate(classes) if at}
    return {number: value_of[one] for number, name in names.items() if (one := class_of(name)) in value_of}


def paint(plane: np.ndarray, regions: Iterable[tuple[int, Painted]]) -> int:
    """Gives each region its value in a plane of zeros, the highest winning. Returns how many voxels classes share."""
    shared = None
    for value, (top, left, inside) in sorted(regions, key=lambda region: region[0]):
        window = np.s_[top : top + inside.shape[0], left : left + inside.shape[1]]
        part = plane[window]
        if part.any():
            shared = np.zeros(plane.shape, bool) if shared is None else shared
            shared[window] |= inside & (part > 0) & (part < value)
        np.maximum(part, inside.view(np.uint8) * np.uint8(value), out=part)
    return 0 if shared is None else int(np.count_nonzero(shared))


def count_voxels(mask: np.ndarray) -> np.ndarray:
    """Of each value from 0 to 255, in a mask of ([depth,] height, width)."""
    counts = np.zeros(256, np.int64)
    for plane in mask.reshape(-1, *mask.shape[-2:]):
        left, top, width, height = cv2.boundingRect(plane)
        if width:
            drawn = plane[top : top + height, left : left + width]
            counts += cv2.calcHist([drawn], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    counts[0] = mask.size - counts[1:].sum()
    return counts


def voxel_columns(counts: np.ndarray, classes: Classes) -> Counter[str]:
    """For sources.csv."""
    return Counter({f"voxels_{name}": int(counts[value]) for value, name in enumerate(classes) if value})


def region_of(counts: np.ndarray, classes: Classes) -> dict[str, Any]:
    """A record's features: the class that covers most of it, and that class's share."""
    value = 1 + int(counts[1:].argmax())
    share = float(counts[value] / counts.sum())
    return {REGION: classes[value] if share else NO_REGION, REGION_OVERLAP: share}


def declare_regions(classes: Classes) -> dict[str, Feature]:
    """A region's position among its classes is its value in the mask."""
    regions = tuple(dict.fromkeys((NO_REGION, *classes[1:])))  # only a plan may have a class of that name
    return {REGION: Feature("bytes", classes=regions, label=True), REGION_OVERLAP: Feature("float")}


def left_out_by_roi(region: str, settings: ScanRegionSettings) -> SourceError | None:
    if settings.roi != ("inside" if region == NO_REGION else "outside"):
        return None
    holds = "no region" if region == NO_REGION else "a region"
    return SourceError("roi", f"It holds {holds}, so --roi={settings.roi} leaves it out.", "skipped")


def with_mask(
    sample: Sample, mask: np.ndarray, classes: Classes, settings: ScanRegionSettings
) -> tuple[Sample, Counter[str]]:
    """The sample with its region, and its mask where --roi stores one; and its counts for sources.csv."""
    counts = count_voxels(mask)
    if settings.has_masks():
        sample = sample._replace(arrays={**sample.arrays, "mask": Array(mask[..., None], "labels", tuple(classes))})
    return sample.with_features(**region_of(counts, classes)), voxel_columns(counts, classes)


def planes_to_show(masks: Mapping[int, np.ndarray], count: int) -> list[int]:
    """Some planes, spread over those on which something is drawn; with none, over all."""
    indexes = [at for at, mask in masks.items() if mask.any()] or list(masks)
    return sorted({indexes[(2 * at + 1) * len(indexes) // (2 * count)] for at in range(count)})


def shown_with_mask(grey: np.ndarray, mask: np.ndarray, side: int) -> np.ndarray:
    """For `picture`. It is drawn on at its final size, so that outlines stay sharp."""
    return draw_mask(shrink(grey, side), np.ascontiguousarray(mask))


def legend_of(masks: Iterable[np.ndarray], classes: Classes) -> dict[str, str]:
    """The colour of each class in these planes, as CSS spells it."""
    values = np.flatnonzero(sum(map(count_voxels, masks), np.zeros(256))).tolist()
    return legend({value: classes[value] for value in values if value})
