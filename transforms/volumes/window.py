"""Window: from Hounsfield units to what a model takes."""

from collections.abc import Sequence
from dataclasses import replace

import apache_beam as beam
import cv2
import numpy as np

from imaging_io.volumes.calibration import Calibration
from transforms.core.batch import Batch
from transforms.core.chain import Chain
from transforms.core.sample import Sample
from transforms.kernels.window import cast
from transforms.volumes.display import as_positive, is_negative, windowed
from transforms.volumes.mean import with_mean
from transforms.volumes.on_demand import VolumeStep
from transforms.volumes.planes import map_samples, scan_of
from transforms.volumes.settings import VolumeSettings


class Window(VolumeStep):
    """Applies --window, --center, --channels and --dtype, in that order."""

    needs = ("Hounsfield units",)
    gives = "windowed values"
    applies = ("window", "center", "channels", "dtype")

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        if chain := Chain.before(batches):
            self.check(chain)
            if self.settings.fixed_center() is None:
                uncentred = replace(self.settings, center="0", dtype="float32", channels=1)
                batches = with_mean(chain, batches, lambda trial: self.changed(trial, uncentred, "Uncentred"))
        return self.changed(batches, self.settings)

    def check(self, chain: Chain) -> None:
        super().check(chain)
        if None in (self.settings.fixed_center(), chain.run.settings.fixed_center()):  # the reader plans for a mean
            chain.check_same("center", ("Window", self.settings), (chain.reading.name, chain.run.settings))

    @staticmethod
    def apply(batch: Batch, settings: VolumeSettings, is_own: bool) -> Batch:
        windows, center = settings.windows(), settings.fixed_center()
        center = batch.mean if center is None else center

        def change_plane(image: np.ndarray, calibrations: Sequence[Calibration]) -> np.ndarray:
            planes = list(zip(image.transpose(2, 0, 1), calibrations, strict=True))
            if windows:
                channels = [windowed(*plane, ends, center) for plane in planes for ends in windows]
                image = _merge(channels * settings.channels)
            else:
                if any(map(is_negative, calibrations)):
                    image = np.dstack([as_positive(*plane) for plane in planes])
                image = np.subtract(image, center, dtype=np.float32) if center else image
                image = np.repeat(image, settings.channels, axis=-1) if settings.channels > 1 else image
            return cast(image, settings.dtype)

        def change(sample: Sample) -> Sample:
            image, scan = sample.image, scan_of(sample)
            is_final = not windows and not center and settings.channels == 1 and image.dtype == settings.dtype
            if is_final and not any(map(is_negative, scan.calibrations)):
                return sample
            if image.ndim == 3:
                result = change_plane(image, scan.calibrations_of(image.shape[-1]))
            else:  # one window for the whole volume, and one plane of floats at a time
                planes = (change_plane(plane, [scan.calibration] * image.shape[-1]) for plane in image)
                channels = image.shape[-1] * max(len(windows), 1) * settings.channels
                result = np.fromiter(planes, (settings.dtype, (*image.shape[1:3], channels)), len(image))
            shown = scan.with_values(air=None, shown=bool(windows) or is_negative(scan.calibration))
            return Sample(result, sample.features, sample.source, shown, sample.arrays)

        return map_samples(batch, change)


def _merge(channels: list[np.ndarray]) -> np.ndarray:
    if len(channels) == 3 and channels[0] is channels[1] is channels[2]:
        return cv2.cvtColor(channels[0], cv2.COLOR_GRAY2RGB)  # in a third of the time
    return cv2.merge(channels) if len(channels) > 1 else channels[0][..., None]
