"""Reinhard et al. (2001): match the mean and spread of tissue along three decorrelated colour axes.

The axes are Ruderman's brightness, yellow-blue and red-green, taken on optical density against the glass.
"""

from typing import NamedTuple

import cv2
import numpy as np

from transforms.kernels.exposure import affine, expose
from transforms.kernels.glass import Colour, density
from transforms.kernels.stain_fit import MAX_GAIN, StainFit

_AXES = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])


class ColourStatistics(NamedTuple):
    mean: np.ndarray
    spread: np.ndarray


def colour_statistics(tissue: np.ndarray) -> ColourStatistics:
    """Of optical densities of shape (3, pixels)."""
    mean, spread = np.array([cv2.meanStdDev(along) for along in _AXES.astype(np.float32) @ tissue]).reshape(3, 2).T
    return ColourStatistics(mean, spread.clip(1e-3))


def typical_statistics(target: StainFit) -> ColourStatistics:
    """What real tissue measures once it has these stains. The shares are means over public H&E images."""
    along = _AXES @ target.vectors * target.strengths
    return ColourStatistics(along @ [0.25, 0.38], np.linalg.norm(along * [0.22, 0.22], axis=1))


class ReinhardMap:
    """The plain shift would paint glass, so it fades in from nothing at glass to all of it in pale tissue."""

    def __init__(self, source: ColourStatistics, target: ColourStatistics, glass: Colour, white: np.ndarray) -> None:
        self._glass = glass
        matrix = _AXES.T * np.minimum(target.spread / source.spread, MAX_GAIN) @ _AXES
        wanted = target.mean * min(1, MAX_GAIN * source.mean[0] / target.mean[0])
        shift = _AXES.T @ wanted - matrix @ _AXES.T @ source.mean
        # Fading in no faster than this keeps darker tissue darker.
        self._knee = max(source.mean[0] / np.sqrt(3) / 2, 2 * abs(shift.mean()) / matrix.sum(axis=1).mean())
        self._linear = affine(-matrix, np.log(white))
        self._shift = affine(-np.outer(shift, np.ones(3)) / (3 * self._knee), 0)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        found = density(image, self._glass)
        log_levels = cv2.transform(found, self._linear)
        cv2.threshold(found, self._knee, 0, cv2.THRESH_TRUNC, found)
        cv2.add(log_levels, cv2.transform(found, self._shift), log_levels)
        return expose(log_levels)
