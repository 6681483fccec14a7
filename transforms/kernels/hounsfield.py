"""Stored values to Hounsfield units (PS3.3 C.11.1)."""

import cv2
import numpy as np

AIR = -1024.0
_INT16 = np.iinfo(np.int16)
# A padding value in this range could be anatomy too.
_ANATOMY = (-1000, 2000)


def stays_whole(stored: np.ndarray, slope: float, intercept: float, floor: float | None) -> bool:
    """Whether int16 holds the result exactly, which halves the memory and the work."""
    if not _only_shifts(stored, slope, intercept) or floor is None or floor % 1:
        return False
    fits = all(_INT16.min <= value <= _INT16.max for value in (intercept, floor, floor - intercept))
    cannot_overflow = stored.dtype == np.int16 and intercept <= 0  # known without a pass over the pixels
    return fits and (cannot_overflow or int(stored.max()) + max(intercept, 0) <= _INT16.max)


def rescale(
    stored: np.ndarray,
    slope: float,
    intercept: float,
    *,
    floor: float | None = AIR,
    padding: tuple[int, int] | None = None,
    lut: tuple[int, np.ndarray] | None = None,
    whole: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """One frame in HU, with padding and whatever lies below the floor set to the floor. None means no floor.

    `lut` is a Modality LUT, as its first stored value and its entries. `whole` rounds the exact values. The result
    is float32; `out` may be int16 where `stays_whole` says so.
    """
    out = np.empty(stored.shape, np.float32) if out is None else out
    if floor is not None and out.dtype == np.int16:
        stored.view(np.int16).clip(np.int16(floor - intercept), np.int16(_INT16.max), out=out)  # faster than maximum
        out += np.int16(intercept)
    else:
        if not lut and _only_shifts(stored, slope, intercept):
            np.add(stored, np.float32(intercept), out=out)
        else:
            values = _mapped(stored, slope, intercept, lut)
            out[...] = np.rint(values) if whole else values
        if floor is not None:
            np.maximum(out, np.float32(floor), out=out)
    if padding and floor is not None:
        low, high = sorted(_mapped(np.array(padding), slope, intercept, lut).tolist())
        if high > floor:
            could_be_anatomy = high > _ANATOMY[0] and low < _ANATOMY[1]
            padded = (stored >= padding[0]) & (stored <= padding[1])
            out[_outside(padded) if could_be_anatomy else padded] = floor
    return out


def _only_shifts(stored: np.ndarray, slope: float, intercept: float) -> bool:
    """Whether 16-bit values just gain a whole number, as in nearly all CT. float32 holds the sum exactly."""
    return stored.dtype in (np.int16, np.uint16) and slope == 1 and intercept % 1 == 0 and abs(intercept) < 2**23


def _mapped(stored: np.ndarray, slope: float, intercept: float, lut: tuple[int, np.ndarray] | None) -> np.ndarray:
    if lut:
        return np.take(lut[1], stored.astype(np.int64) - lut[0], mode="clip")
    values = np.multiply(stored, slope, dtype=np.float64)  # so that the result is rounded only once
    values += intercept
    return values


def _outside(matches: np.ndarray) -> np.ndarray:
    """The matches that can be padding, which surrounds the scan. A header that names 0 HU must not erase water."""
    if not matches[[0, 0, -1, -1], [0, -1, 0, -1]].any():
        return np.zeros_like(matches)
    framed = np.pad(matches.view(np.uint8), 1, constant_values=1)
    cv2.floodFill(framed, None, (0, 0), 2)
    return framed[1:-1, 1:-1] == 2
