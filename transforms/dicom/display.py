"""A frame's values as its header says that they are shown."""

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from transforms.kernels.hounsfield import rescale
from transforms.kernels.window import header_window, look_up, sigmoid, window


def windowed(values: np.ndarray, frame: Frame, ends: tuple[float, float] | None, center: float) -> np.ndarray:
    """From 0 for black to 1 for white, less `center`. Without `ends`, by the header's own curve or window."""
    calibration = frame.calibration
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


def is_negative(frame: Frame) -> bool:
    """Whether higher values are darker. Hounsfield units mean the same however they are shown."""
    return frame.calibration.inverted and not frame.calibration.is_ct


def as_positive(values: np.ndarray, frame: Frame) -> np.ndarray:
    """A negative's rescaled values, mirrored within the range that its bits allow."""
    if not is_negative(frame):
        return values
    format, (_, slope, intercept, lut, *_) = frame.instance.format, frame.calibration
    lowest = -(2 ** (format.bits_stored - 1)) if format.signed else 0
    stored_ends = np.array([lowest, lowest + 2**format.bits_stored - 1])
    ends = np.frombuffer(lut[1], np.uint16) if lut else rescale(stored_ends, slope, intercept, floor=None)
    return np.subtract(float(ends.min()) + float(ends.max()), values, dtype=np.float32)
