"""How well a sample is focused."""

import math

import cv2
import numpy as np

_REACH = 4  # pixels
_ROW_STEP = 8
_NOISE = 8.0  # the mean squared step between neighbouring pixels that a scanner's noise makes


def sharpness(sample: np.ndarray) -> float:
    """From 0 (blurred or blank) to 1, whatever the strength of the stain.

    In a blurred image, levels change by a quarter as much over one pixel as over four. In a sharp one they
    change nearly as much. The score is that ratio, in every eighth row, stretched to start at 0.
    """
    if min(sample.shape[:2]) <= _REACH:
        return 0.0
    fine, coarse = _mean_squared_step(sample, 1), _mean_squared_step(sample, _REACH)
    ratio = math.sqrt(max(fine - _NOISE, 0) / (coarse + _NOISE))
    return min(max((_REACH * ratio - 1) / (_REACH - 1), 0.0), 1.0)


def _mean_squared_step(sample: np.ndarray, distance: int) -> float:
    height, width = sample.shape[0] - _REACH, sample.shape[1] - _REACH
    here = sample[:height:_ROW_STEP, :width]
    right = sample[:height:_ROW_STEP, distance : width + distance]
    below = sample[distance : height + distance : _ROW_STEP, :width]
    return (cv2.norm(here, right, cv2.NORM_L2SQR) + cv2.norm(here, below, cv2.NORM_L2SQR)) / (2 * here.size)
