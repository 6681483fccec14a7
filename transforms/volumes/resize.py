"""Resize: one grid moves a sample's image, its other arrays, its boxes and its affine."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from imaging_io.dataset.manifest import NO_REGION, REGION, has_boxes
from imaging_io.errors import UsageError
from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.scan import Scan
from transforms.core.batch import Batch, Outcome
from transforms.core.deferred import streaming
from transforms.core.sample import Array, Sample
from transforms.kernels.resize import Resizing, resize, resize_labels
from transforms.volumes.boxes import noting_lost_boxes, resized_boxes
from transforms.volumes.masks import count_voxels
from transforms.volumes.on_demand import VolumeStep
from transforms.volumes.patches import cut_patches
from transforms.volumes.plan import VolumePlan, plan_volume, slice_resizing
from transforms.volumes.planes import map_planes, scan_of
from transforms.volumes.settings import VolumeSettings


class Resize(VolumeStep):
    """Applies --size and --spacing, puts a volume on a regular grid, turns one that is not axial, and cuts patches."""

    needs = ("Hounsfield units", "windowed values")
    applies = ("size", "aspect", "spacing", "interpolation", "patch_size")

    @classmethod
    def asked_for(cls, settings: VolumeSettings) -> list[str]:
        return super().asked_for(settings) + ["unit"] * (settings.unit == "volume")

    @staticmethod
    def apply(batch: Batch, settings: VolumeSettings, is_own: bool) -> Batch:
        if settings.unit == "slice":
            return _resize_slices(batch, settings) if settings.spacing or settings.shape() else batch
        lists = [name for name, feature in batch.features.items() if feature.label and feature.shape]
        plans = [plan_volume(_scan_of_volume(sample), settings) for sample in batch.samples]
        pairs = list(zip(batch.samples, plans, strict=True))
        drawn = [set() if plan.keeps_voxels else _classes_in(one) for one, plan in pairs]  # before it is overwritten
        batch = _noting_erased(batch, tuple(_resample_volume(*pair, lists, settings, is_own) for pair in pairs), drawn)
        if not (size := settings.patch_shape()):
            return batch
        patches = [p for one in batch.samples for p in cut_patches(one, size, _fill(one.image, scan_of(one)), lists)]
        is_inside = getattr(settings, "roi", "") == "inside"
        return replace(batch, samples=tuple(p for p in patches if not is_inside or p.features.get(REGION) != NO_REGION))


def _classes_in(sample: Sample) -> set[str]:
    if not ((mask := sample.arrays.get("mask")) and mask.classes):
        return set()
    return {mask.classes[value] for value in np.flatnonzero(count_voxels(mask.values[..., 0])) if value}


def _noting_erased(batch: Batch, resized: Sequence[Sample], drawn: Iterable[set[str]]) -> Batch:
    """The batch with these samples. Each source counts its records whose masks have lost a class that was `drawn`."""
    erased = defaultdict[str, Counter[str]](Counter)
    for names, sample in zip(drawn, resized, strict=True):
        if names:
            erased[sample.source].update(sorted(names - _classes_in(sample)))

    def noted(outcome: Outcome) -> Outcome:
        if not (names := erased.get(outcome.source)):
            return outcome
        outcome = replace(outcome, counts={**outcome.counts, **{f"erased_{name}": n for name, n in names.items()}})
        # A slice at a structure's tip loses it as a matter of course, and its neighbours keep it.
        return outcome.warned(f"Resizing erased {', '.join(names)}") if resized[0].image.ndim == 4 else outcome

    return replace(batch, samples=resized, outcomes=tuple(map(noted, batch.outcomes)) if erased else batch.outcomes)


def _resize_slices(batch: Batch, settings: VolumeSettings) -> Batch:
    def change(plane: np.ndarray, _: Calibration, scan: Scan) -> np.ndarray:
        resizing = slice_resizing(plane.shape, scan.spacing, settings)
        resized = resize(plane, resizing, settings.interpolation, _fill(plane, scan))
        return np.maximum(resized, scan.air) if settings.interpolation == "cubic" and scan.air is not None else resized

    samples, before, drawn, is_boxed = [], [], [], has_boxes(batch.features)
    for sample, image in map_planes(streaming(batch.samples), change):
        before.append(sample.features)
        drawn.append(_classes_in(sample))
        scan, affine = scan_of(sample), sample.without_stale_affine().features.get("affine")
        resizing = slice_resizing(sample.image.shape[:2], scan.spacing, settings)
        spacing, affine = (
            scan.spacing and resizing.spacing(scan.spacing),
            None if affine is None else resizing.move(affine),
        )
        features = {**sample.features, "spacing": spacing and list(spacing), "affine": affine}
        if is_boxed:
            features |= resized_boxes(sample.with_checked_boxes().features, resizing)
        arrays = sample.arrays and _moved(sample, functools.partial(_resize_plane, resizing, settings))
        samples.append(Sample(image, features, sample.source, scan.on_grid(resizing.size, affine), arrays))
    batch = _noting_erased(batch, tuple(samples), drawn)
    return noting_lost_boxes(batch, before, "boxes_cropped_away") if is_boxed else batch


def _resize_plane(resizing: Resizing, settings: VolumeSettings, plane: np.ndarray, is_labels: bool) -> np.ndarray:
    if is_labels:
        return resize_labels(plane, resizing)
    return resize(plane, resizing, settings.interpolation, float(plane.min()))


def _scan_of_volume(sample: Sample) -> Scan:
    scan, image = scan_of(sample), sample.image
    if image.shape[::3] != (len(scan.calibrations), 1):
        raise UsageError(
            "Resize needs a volume with all its slices and one channel. Put it before steps that change those."
        )
    return scan._replace(grid=image.shape[:3])


def _resample_volume(
    sample: Sample, plan: VolumePlan, lists: Sequence[str], settings: VolumeSettings, is_own: bool
) -> Sample:
    scan, image = scan_of(sample), sample.image
    placement = plan.features() | ({} if image.shape[:3] == scan.grid else {"affine": None})
    sample = sample.with_features(**placement)._replace(scan=scan.on_grid(plan.shape, placement["affine"]))
    if plan.keeps_voxels:
        return sample
    # Rounding now what would be rounded later anyway halves the memory.
    dtype = "int16" if image.dtype == settings.dtype == "int16" and settings.fixed_center() == 0 else "float32"
    volume = plan.apply(image[..., 0], settings.interpolation, _fill(image, scan), dtype, is_own)
    if settings.interpolation == "cubic" and scan.air is not None:
        np.maximum(volume, volume.dtype.type(scan.air), out=volume)

    def move(values: np.ndarray, is_labels: bool) -> np.ndarray:
        if is_labels:
            # Only beside its image, or it would split the memory that the image frees for the next step.
            return plan.apply_to_labels(values, is_own and np.may_share_memory(volume, image))
        return plan.apply(values, settings.interpolation, float(values.min()), "float32").astype(np.float32, copy=False)

    labels = {name: plan.plane_labels(values) for name in lists if (values := sample.features.get(name))}
    return sample._replace(image=volume[..., None], arrays=_moved(sample, move)).with_features(**labels)


def _moved(sample: Sample, move: Callable[[np.ndarray, bool], np.ndarray]) -> Mapping[str, Array]:
    """The sample's other arrays, with `move(channel, is_labels)` applied to those that lie on its grid."""
    arrays = dict(sample.arrays)
    for name, array in sample.arrays.items():
        if array.role != "vector":
            if array.values.shape[:-1] != sample.image.shape[:-1]:
                raise UsageError(f"A step changed the image's size, but not that of {name!r}. Change both alike.")
            channels = [move(channel, array.role == "labels") for channel in np.moveaxis(array.values, -1, 0)]
            arrays[name] = array._replace(values=np.stack(channels, -1) if channels[1:] else channels[0][..., None])
    return arrays


def _fill(values: np.ndarray, scan: Scan) -> float:
    """What lies outside the image: air, or else whatever is shown darkest."""
    if scan.air is not None:
        return scan.air
    return float(values.max() if scan.calibration.inverted and not scan.shown else values.min())
