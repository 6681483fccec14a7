"""Macenko as the TUPAC16 recipe has it: fitted on one sample, against plain white, with no safeguards."""

import functools

import cv2
import numpy as np

from transforms.kernels.exposure import affine, expose
from transforms.kernels.stain_fit import StainFit
from transforms.kernels.stain_vectors import macenko_vectors, percentile


@functools.lru_cache(maxsize=4)
def _density_table(light: float) -> np.ndarray:
    return -np.log(np.arange(256) / light + 1e-8).astype(np.float32)


def classic_macenko(image: np.ndarray, target: StainFit, alpha: float, floor: float, light: float) -> np.ndarray | None:
    """The normalised sample, or None where it does not show two stains. `floor` is a natural-log density."""
    table = _density_table(light)
    density = cv2.LUT(image, table)
    planes = np.empty((3, *image.shape[:2]), np.float32)
    cv2.split(density, list(planes))
    everything = planes.reshape(3, -1)
    lightest = int(np.count_nonzero(table >= floor)) - 1
    stained = np.flatnonzero(cv2.inRange(image, (0, 0, 0), (lightest,) * 3) > 0)
    if len(stained) < 2:
        return None
    vectors = macenko_vectors(everything.take(stained, axis=1), alpha)
    unmix = np.linalg.pinv(vectors)
    strengths = np.array([percentile(amounts, 99) for amounts in unmix.astype(np.float32) @ everything])
    if vectors[:, 0] @ vectors[:, 1] > 1 - 1e-8 or np.abs(strengths).min() < 1e-6:
        return None
    matrix = target.vectors * (target.strengths / strengths) @ unmix
    log_levels = cv2.transform(density, affine(-matrix, np.log(light)))
    cv2.threshold(log_levels, 6, 0, cv2.THRESH_TRUNC, log_levels)  # far past white, the conversion would wrap to 0
    return expose(log_levels)
