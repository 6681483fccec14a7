"""An image's values as its header says that they are shown."""

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.volumes.calibration import Calibration
from transforms.kernels.hounsfield import rescale
from transforms.kernels.window import header_window, look_up, sigmoid, window


def windowed(
    values: np.ndarray, calibration: Calibration, ends: tuple[float, float] | None, center: float
) -> np.ndarray:
    """From 0 for black to 1 for white, less `center`. Without `ends`, by the header's own curve or window."""
    if ends is None:
        if curve := calibration.curve:
            values, ends = look_up(values, curve.first, np.frombuffer(curve.entries, np.uint16)), (0, curve.white)
        elif calibration.window is None:
            raise SourceError("no_window", "The header has no valid window. Pass --window=LOW:HIGH instead of header.")
        elif calibration.window_function == "SIGMOID":
            values, ends = sigmoid(values, *calibration.window), (0, 1)
        else:
            ends = header_window(*calibration.window, calibration.window_function)
    return window(values, *ends, invert=calibration.inverted, center=center)


def is_negative(calibration: Calibration) -> bool:
    """Whether higher values are darker. Hounsfield units mean the same however they are shown."""
    return calibration.inverted and not calibration.is_ct


def as_positive(values: np.ndarray, calibration: Calibration) -> np.ndarray:
    """A negative's rescaled values, mirrored within the range that its bits allow."""
    if not is_negative(calibration):
        return values
    _, slope, intercept, lut, *_ = calibration
    stored_ends = np.array(calibration.stored_range)
    ends = np.frombuffer(lut[1], np.uint16) if lut else rescale(stored_ends, slope, intercept, floor=None)
    return np.subtract(float(ends.min()) + float(ends.max()), values, dtype=np.float32)
