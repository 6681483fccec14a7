"""HounsfieldRescale: from stored values to what they stand for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from imaging_io.volumes.calibration import Calibration
from transforms.core.batch import Batch
from transforms.core.deferred import Deferred
from transforms.core.sample import Sample
from transforms.kernels.hounsfield import rescale, stays_whole
from transforms.kernels.window import cast
from transforms.volumes.on_demand import VolumeStep
from transforms.volumes.planes import map_planes, map_samples, scan_of
from transforms.volumes.settings import VolumeSettings


class HounsfieldRescale(VolumeStep):
    """Converts stored values by each frame's own rescale. On CT, padding and all below --floor become the floor."""

    needs = ("stored values",)
    gives = "Hounsfield units"
    applies = ("floor",)

    @staticmethod
    def apply(batch: Batch, settings: VolumeSettings, is_own: bool) -> Batch:
        def rescaled() -> Iterator[Sample]:
            pairs: Iterable[tuple[Sample, np.ndarray]]
            if settings.unit == "volume":
                pairs = ((sample, _rescale_volume(sample, settings, is_own)) for sample in batch.samples)
            else:
                pairs = map_planes(batch.samples, lambda plane, found, _: rescale_plane(plane, found, settings))
            for sample, image in pairs:
                scan = scan_of(sample)
                scan = scan.with_values(air=_floor(scan.calibration, settings), shown=False)
                yield Sample(image, sample.features, sample.source, scan, sample.arrays)

        if settings.unit == "slice" and (settings.spacing or settings.shape()):
            # Resize then takes each slice while it is still in the processor's cache.
            return replace(batch, samples=Deferred(rescaled))
        result = replace(batch, samples=tuple(rescaled()))
        # One type for all files, whether or not their own slopes are whole numbers.
        return map_samples(result, _as_int16) if _is_rounded(settings) and settings.fixed_center() == 0 else result


def rescale_plane(
    stored: np.ndarray, calibration: Calibration, settings: VolumeSettings, out: np.ndarray | None = None
) -> np.ndarray:
    if out is None:
        out = np.empty(stored.shape, np.int16 if _stays_whole(stored, calibration, settings) else np.float32)
    _, slope, intercept, lut, padding, *_ = calibration
    entries = (lut[0], np.frombuffer(lut[1], np.uint16)) if lut else None
    floor, whole = _floor(calibration, settings), _is_rounded(settings)
    return rescale(stored, slope, intercept, floor=floor, padding=padding, lut=entries, whole=whole, out=out)


def _is_rounded(settings: VolumeSettings) -> bool:
    """Whether the values will only be rounded. Then float32 must not come first: it can tip one close to a half."""
    return settings.dtype == "int16" and not settings.spacing and not settings.shape()


def _as_int16(sample: Sample) -> Sample:
    return sample if sample.image.dtype == np.int16 else sample.with_image(cast(sample.image, "int16"))


def _floor(calibration: Calibration, settings: VolumeSettings) -> float | None:
    return settings.floor if calibration.is_ct else None


def _stays_whole(stored: np.ndarray, calibration: Calibration, settings: VolumeSettings) -> bool:
    _, slope, intercept, lut, *_ = calibration
    return not lut and stays_whole(stored, slope, intercept, _floor(calibration, settings))


def _rescale_volume(sample: Sample, settings: VolumeSettings, in_place: bool) -> np.ndarray:
    planes = list(zip(sample.image[..., 0], scan_of(sample).calibrations_of(len(sample.image)), strict=True))
    is_whole = all(_stays_whole(*plane, settings) for plane in planes)
    dtype = np.dtype(np.int16 if is_whole else np.float32)
    in_place = in_place and sample.image.itemsize == dtype.itemsize and sample.image.flags.carray
    volume = sample.image.view(dtype) if in_place else np.empty(sample.image.shape, dtype)
    for (stored, calibration), out in zip(planes, volume[..., 0], strict=True):
        rescale_plane(stored.copy() if in_place else stored, calibration, settings, out)
    return volume
