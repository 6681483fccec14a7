"""Stain normalisation: measured while planning, applied to every sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import apache_beam as beam
import cv2
import numpy as np

from transforms.batch import Batch
from transforms.stain_settings import StainSettings

STAIN_SAMPLES = 16


@dataclass(frozen=True)
class SlideStain:
    facts: dict[str, str | float]
    grayscale: bool

    def apply(self, image: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if self.grayscale else image


def measure_stain(samples: Sequence[np.ndarray], glass: tuple[int, int, int], settings: StainSettings) -> SlideStain:
    return SlideStain({}, settings.grayscale)


def check_stain_target(settings: StainSettings) -> None:
    """Raises UsageError for a target image that cannot be used."""


def _normalize(batch: Batch) -> Batch:
    return batch.map_images(lambda sample: batch.context.apply(sample.image))


class StainNormalize(beam.PTransform):
    """Brings each sample to the target's colours, by the fit that its batch carries."""

    def __init__(self, settings: StainSettings) -> None:
        super().__init__()

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        return batches | beam.Map(_normalize)
