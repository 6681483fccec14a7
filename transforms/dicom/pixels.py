"""The transforms between ReadDicom and a writer: HounsfieldRescale, Resize and Window."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import apache_beam as beam
import cv2
import numpy as np

import transforms.core.step  # noqa: F401  (registers the coder of Batch)
from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError, UsageError
from transforms.core.batch import Batch
from transforms.core.sample import Sample
from transforms.dicom.display import as_positive, is_negative, windowed
from transforms.dicom.geometry import slice_affine, slice_layout
from transforms.dicom.planes import Scan, map_planes
from transforms.dicom.settings import DicomSettings
from transforms.dicom.volume import plan_volume
from transforms.kernels.hounsfield import rescale, stays_whole
from transforms.kernels.resize import Layout, resize
from transforms.kernels.window import cast


def rescale_batch(batch: Batch, settings: DicomSettings) -> Batch:
    if settings.unit == "volume":
        images = [_rescale_volume(sample, settings) for sample in batch.samples]
    else:
        images = map_planes(batch.samples, lambda plane, frame, _: rescale_plane(plane, frame, settings))
    samples = (
        Sample(image, s.features, s.source, Scan(s.context.frames, _floor(s.context.middle, settings)))
        for s, image in zip(batch.samples, images, strict=True)
    )
    return replace(batch, samples=tuple(samples))


def rescale_plane(
    stored: np.ndarray, frame: Frame, settings: DicomSettings, out: np.ndarray | None = None
) -> np.ndarray:
    if out is None:
        out = np.empty(stored.shape, np.int16 if _stays_whole(stored, frame, settings) else np.float32)
    _, slope, intercept, lut, padding, *_ = frame.calibration
    entries = (lut[0], np.frombuffer(lut[1], np.uint16)) if lut else None
    # Where the values will only be rounded, float32 must not come first: it can tip one that is close to a half.
    whole = settings.dtype == "int16" and not settings.spacing and not settings.shape()
    floor = _floor(frame, settings)
    return rescale(stored, slope, intercept, floor=floor, padding=padding, lut=entries, whole=whole, out=out)


def _floor(frame: Frame, settings: DicomSettings) -> float | None:
    return settings.floor if frame.calibration.is_ct else None


def _stays_whole(stored: np.ndarray, frame: Frame, settings: DicomSettings) -> bool:
    _, slope, intercept, lut, *_ = frame.calibration
    return not lut and stays_whole(stored, slope, intercept, _floor(frame, settings))


def _rescale_volume(sample: Sample, settings: DicomSettings) -> np.ndarray:
    planes = list(zip(sample.image[..., 0], sample.context.frames_of(len(sample.image)), strict=True))
    is_whole = all(_stays_whole(stored, frame, settings) for stored, frame in planes)
    volume = np.empty(sample.image.shape[:-1], np.int16 if is_whole else np.float32)
    for (stored, frame), out in zip(planes, volume, strict=True):
        rescale_plane(stored, frame, settings, out)
    return volume[..., None]


def resize_batch(batch: Batch, settings: DicomSettings) -> Batch:
    if settings.unit == "volume":
        lists = [name for name, feature in batch.features.items() if feature.label and feature.shape]
        return _map_samples(batch, lambda sample: _resample_volume(sample, lists, settings))
    if not settings.spacing and not settings.shape():
        return batch

    def layout(image: np.ndarray, frame: Frame) -> Layout:
        return slice_layout(image.shape[:2], frame.plane.spacing, settings)

    def change(plane: np.ndarray, frame: Frame, scan: Scan) -> np.ndarray:
        resized = resize(plane, layout(plane, frame), settings.interpolation, _fill(plane, scan))
        return np.maximum(resized, scan.air) if settings.interpolation == "cubic" and scan.air is not None else resized

    samples = []
    for sample, image in zip(batch.samples, map_planes(batch.samples, change), strict=True):
        frame = sample.context.middle
        moved, affine = layout(sample.image, frame), sample.features.get("affine")
        # An earlier step that cropped the image and left the affine as it was has made it untrue.
        if affine is not None and sample.image.shape[:2] != frame.shape and list(affine) == slice_affine(frame):
            affine = None
        placement = {
            "spacing": frame.plane.spacing and list(moved.spacing(frame.plane.spacing)),
            "affine": None if affine is None else moved.move(affine),
        }
        samples.append(Sample(image, {**sample.features, **placement}, sample.source, sample.context))
    return replace(batch, samples=tuple(samples))


def _fill(values: np.ndarray, scan: Scan) -> float:
    """What lies outside the image: air, or else whatever is shown darkest."""
    if scan.air is not None:
        return scan.air
    return float(values.max() if scan.middle.calibration.inverted and not scan.shown else values.min())


def _resample_volume(sample: Sample, lists: Sequence[str], settings: DicomSettings) -> Sample:
    scan, image = sample.context, sample.image
    if image.shape[::3] != (len(scan.frames), 1):
        raise UsageError(
            "Resize needs a volume with all its slices and one channel. Put it before steps that change those."
        )
    plan = plan_volume(scan.frames, image.shape[1:3], settings)
    if plan.keeps_voxels:
        return sample.with_features(**plan.features())
    # Rounding now what would be rounded later anyway halves the memory.
    dtype = "int16" if image.dtype == settings.dtype == "int16" and settings.fixed_center() == 0 else "float32"
    volume = plan.apply(image[..., 0], settings.interpolation, _fill(image, scan), dtype)
    if settings.interpolation == "cubic" and scan.air is not None:
        np.maximum(volume, volume.dtype.type(scan.air), out=volume)
    labels = {name: plan.plane_labels(values) for name in lists if (values := sample.features.get(name))}
    return sample.with_image(volume[..., None]).with_features(**plan.features(), **labels)


def window_batch(batch: Batch, settings: DicomSettings) -> Batch:
    windows, center = settings.windows(), settings.fixed_center()
    center = batch.context if center is None else center

    def change_plane(image: np.ndarray, frames: Sequence[Frame]) -> np.ndarray:
        if windows:
            channels = [
                windowed(image[..., at], frame, ends, center) for at, frame in enumerate(frames) for ends in windows
            ]
            image = _merge(channels * settings.channels)
        else:
            if any(map(is_negative, frames)):
                image = np.dstack([as_positive(image[..., at], frame) for at, frame in enumerate(frames)])
            image = np.subtract(image, center, dtype=np.float32) if center else image
            image = np.repeat(image, settings.channels, axis=-1) if settings.channels > 1 else image
        return cast(image, settings.dtype)

    def change(sample: Sample) -> Sample:
        image, scan = sample.image, sample.context
        is_final = not windows and not center and settings.channels == 1 and image.dtype == settings.dtype
        if is_final and not any(map(is_negative, scan.frames)):
            return sample
        if image.ndim == 3:
            result = change_plane(image, scan.frames_of(image.shape[-1]))
        else:  # one window for the whole volume, and one plane of floats at a time
            planes = (change_plane(plane, [scan.middle] * image.shape[-1]) for plane in image)
            channels = image.shape[-1] * max(len(windows), 1) * settings.channels
            result = np.fromiter(planes, (settings.dtype, (*image.shape[1:3], channels)), len(image))
        return Sample(
            result, sample.features, sample.source, Scan(scan.frames, shown=bool(windows) or is_negative(scan.middle))
        )

    return _map_samples(batch, change)


def _merge(channels: list[np.ndarray]) -> np.ndarray:
    return cv2.merge(channels) if len(channels) > 1 else channels[0][..., None]


def _map_samples(batch: Batch, change: Callable[[Sample], Sample]) -> Batch:
    """A sample that cannot be changed fails its own files, and no others."""
    samples, errors = [], {}
    for sample in batch.samples:
        try:
            try:
                samples.append(change(sample))
            except OverflowError as error:
                raise SourceError("out_of_range", f"{error}. Use --dtype=float32.") from None
        except SourceError as error:
            if sample.image.ndim == 4:
                return batch.stopped(error)
            errors[sample.source] = error
    outcomes = tuple(o.stopped(errors[o.source]) if o.source in errors else o for o in batch.outcomes)
    return replace(batch, samples=tuple(samples), outcomes=outcomes)


class _MapBatches(beam.PTransform):
    _change: ClassVar[Callable[[Batch, DicomSettings], Batch]]

    def __init__(self, settings: DicomSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        return batches | beam.Map(type(self)._change, self._settings)


class HounsfieldRescale(_MapBatches):
    """Converts stored values by each frame's own rescale. On CT, padding and all below --floor become the floor."""

    _change = rescale_batch


class Resize(_MapBatches):
    """Applies --size and --spacing, puts a volume on a regular grid, and turns one that is not axial."""

    _change = resize_batch


class Window(_MapBatches):
    """Applies --window, --center, --channels and --dtype, in that order."""

    _change = window_batch
