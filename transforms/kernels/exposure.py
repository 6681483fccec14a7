"""Applies a linear map in optical density to an image, in a few of OpenCV's vectorised passes."""

import cv2
import numpy as np

from transforms.kernels.glass import Colour

_LOG_LEVELS = np.log1p(np.arange(256)).astype(np.float32)


class DensityMap:
    """Multiplies an image's `density` against `glass` by a 3 x 3 matrix, and shows the result against `white`."""

    def __init__(self, matrix: np.ndarray, glass: Colour, white: np.ndarray) -> None:
        self._glass = (*map(float, glass), 0.0)
        self._on_logs = affine(matrix, np.log(white) - matrix @ np.log1p(glass))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return expose(cv2.transform(_log1p(cv2.min(image, self._glass)), self._on_logs))


def _log1p(levels: np.ndarray) -> np.ndarray:
    if not cv2.ipp.useIPP():  # only Intel's logarithm, which x86 wheels have, is known to beat a table
        return cv2.LUT(levels, _LOG_LEVELS)
    raised = cv2.add(levels, (1.0, 1.0, 1.0, 0.0), dtype=cv2.CV_32F)
    return cv2.log(raised, raised)


def expose(log_levels: np.ndarray) -> np.ndarray:
    """Natural logarithms of grey levels to uint8. Overwrites its argument."""
    return cv2.convertScaleAbs(cv2.exp(log_levels, log_levels))


def affine(matrix: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
    """The 3 x 4 matrix that cv2.transform takes."""
    return np.column_stack([matrix, np.broadcast_to(offset, 3)]).astype(np.float32)
