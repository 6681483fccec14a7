"""CT whose negative values are read as large positive ones, because its header has the wrong sign or bit count."""

from typing import Literal

import cv2
import numpy as np

_AIR = (-1100, -900)  # HU
_LOWEST_VALUE = -1024  # of anything but padding
_NOISE = 32  # in stored values
_SMALL_STEP = 200  # between neighbouring pixels, in stored values


def as_signed(stored: np.ndarray, bits: int) -> np.ndarray:
    """Two's complement in that many bits, as int32."""
    return stored.astype(np.int32) << (32 - bits) >> (32 - bits)


def judge_sign(
    stored: np.ndarray, bits: int, slope: float, intercept: float
) -> Literal["signed", "unsigned", "unclear"]:
    """Whether the values with the top bit set are negative ones, or metal.

    Air surrounds a patient and metal does not. Where the field of view shows no air, fat and water still make the
    values pass smoothly through zero, which no edge of metal does.
    """
    signed = as_signed(stored, bits)
    hounsfield, is_high = signed * np.float32(slope) + np.float32(intercept), signed < 0
    is_air = (hounsfield >= _AIR[0]) & (hounsfield <= _AIR[1])
    is_padding = (stored == stored[0, 0]) & (hounsfield < _AIR[0])
    border = _border((is_air | is_padding) & is_high)
    air_share = (is_air & is_high).mean()
    if air_share > 0.25 or (border.mean() > 0.25 and is_air.any()):
        return "signed"
    # Where negative values were clipped, they are piled up at zero.
    if np.count_nonzero(stored == 0) > max(np.count_nonzero(is_high), np.count_nonzero((stored > 0) & (stored < 8))):
        return "unsigned"
    if _passes_through_zero(signed, bits):
        return "signed"
    return "unclear" if air_share > 0.1 else "unsigned"


def _passes_through_zero(signed: np.ndarray, bits: int) -> bool:
    low, high = np.minimum(signed[:, 1:], signed[:, :-1]), np.maximum(signed[:, 1:], signed[:, :-1])
    # 0 and -1 are left out, since sound values are clipped to those two ends.
    crossings = low[(low < -1) & (high > 0) & (high - low < _SMALL_STEP)]
    # Sound values on their way up to metal pass through the middle of the range instead.
    climbs = np.count_nonzero(high - low > 2**bits - _SMALL_STEP)
    # Within the brain, only specks of noise dip below zero.
    are_specks = signed.min() > -_NOISE and len(crossings) > np.count_nonzero(signed < 0) / 4
    return bool((are_specks or len(np.unique(crossings)) >= 8) and len(crossings) > 4 * climbs)


def unwrap(stored: np.ndarray, bits: int) -> np.ndarray:
    """The signed values, as int32.

    Dense bone and metal may have outgrown the signed range, and then seem to lie below air. Unlike padding and dark
    streaks, they are islands amid positive values, and they stay positive.
    """
    signed = as_signed(stored, bits)
    is_low = signed < _LOWEST_VALUE
    if is_low.any():
        count, islands = cv2.connectedComponents(is_low.view(np.uint8))
        grown = cv2.dilate(islands.astype(np.float32), np.ones((3, 3), np.uint8)).astype(np.intp)
        is_metal = np.bincount(grown[~is_low], weights=signed[~is_low], minlength=count) > 0
        is_metal[0] = is_metal[_border(islands)] = False
        np.copyto(signed, stored, where=is_metal[islands])
    return signed


def _border(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
