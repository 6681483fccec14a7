"""Intensity windows, and the types in which their results are stored."""

import cv2
import numpy as np


def header_window(center: float, width: float, function: str = "LINEAR") -> tuple[float, float]:
    """The ends of the ramp of the standard's LINEAR or LINEAR_EXACT function (PS3.3 C.11.2.1.2.1, C.11.2.1.3.2)."""
    if function == "LINEAR_EXACT":
        return center - width / 2, center + width / 2
    return center - 0.5 - (width - 1) / 2, center - 0.5 + (width - 1) / 2


def sigmoid(values: np.ndarray, center: float, width: float) -> np.ndarray:
    """The standard's SIGMOID function (PS3.3 C.11.2.1.3.1), from 0 to 1. Written with tanh, which cannot overflow."""
    return 0.5 + 0.5 * np.tanh(2 * (values.astype(np.float64) - center) / width)


def look_up(values: np.ndarray, first: int, entries: np.ndarray) -> np.ndarray:
    """Through a table that starts at the value `first`. Resized values fall between its entries."""
    return np.interp(values, np.arange(first, first + len(entries)), entries)


def window(values: np.ndarray, low: float, high: float, *, invert: bool = False, center: float = 0.0) -> np.ndarray:
    """`low` to 0 and `high` to 1 (the reverse, if inverted), clipped, less `center`; as float32."""
    if high == low:
        scaled = (values > low).astype(np.float32)
    else:
        scaled = np.subtract(values, np.float32(low), dtype=np.float32)
        scaled /= np.float32(high - low)
        np.clip(scaled, 0, 1, out=scaled)
    if invert:
        np.subtract(1, scaled, out=scaled)
    if center:
        scaled -= np.float32(center)
    return scaled


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """uint8 spans [0, 1], and int16 is rounded. Raises OverflowError for values that the type cannot hold."""
    if values.dtype == dtype:
        return values
    if dtype == "uint8":
        return cv2.convertScaleAbs(values, alpha=255).reshape(values.shape)
    if dtype != "float32":
        limit = np.iinfo(np.int16) if dtype == "int16" else np.finfo(np.float16)
        if (high := values.max()) > limit.max or values.min() < limit.min:
            raise OverflowError(f"Its values span {values.min():g} to {high:g}, which {dtype} cannot hold")
    return (np.rint(values) if dtype == "int16" else values).astype(dtype)
