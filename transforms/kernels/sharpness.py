"""How well a sample is focused."""

import math

import cv2
import numpy as np

_REACH = 12  # pixels
_ROW_STEP = 8
_NOISE = 4.0  # the mean squared step between neighbouring pixels that a scanner's noise makes


def sharpness(sample: np.ndarray) -> float:
    """From 0 (blurred or blank) to 1, whatever the strength of the stain.

    The score is how much levels change over one pixel, as a share of how much they change over twelve.
    """
    if min(sample.shape[:2]) <= _REACH:
        return 0.0
    fine, coarse = _mean_squared_step(sample, 1), _mean_squared_step(sample, _REACH)
    return min(1.0, math.sqrt(max(fine - _NOISE, fine / 10) / (coarse + _NOISE)))


def _mean_squared_step(sample: np.ndarray, distance: int) -> float:
    height, width = sample.shape[0] - _REACH, sample.shape[1] - _REACH
    here = sample[:height:_ROW_STEP, :width]
    right = sample[:height:_ROW_STEP, distance : width + distance]
    below = sample[distance : height + distance : _ROW_STEP, :width]
    return (cv2.norm(here, right, cv2.NORM_L2SQR) + cv2.norm(here, below, cv2.NORM_L2SQR)) / (2 * here.size)
