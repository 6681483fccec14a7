"""Mends the stored values of CT frames that are signed, though their headers do not say so."""

import numpy as np

from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from transforms.kernels.wrapped import judge_sign, unwrap

_CT_BITS = 12  # the fewest that hold the Hounsfield scale
_LUNG = -500  # HU; a scale that starts above this cannot show air


def with_true_sign(stored: np.ndarray, frame: Frame, assumed: str | None) -> np.ndarray | None:
    """The mended values, or None for a sound frame. `assumed` is --assume_sign."""
    is_ct, slope, intercept, lut, padding, *_ = frame.calibration
    # Nearly every frame is cleared by one pixel: its corner is air or padding, and is not above the scale's top.
    corner = stored.item(0)
    if corner < (2**_CT_BITS if intercept < _LUNG else 0) or not is_ct or lut or slope < 0 or assumed == "unsigned":
        return None
    low, high = int(stored.min()), int(stored.max())
    bits, format = high.bit_length(), frame.instance.format
    if low < 0 or not _CT_BITS <= bits <= 16 or (intercept < _LUNG and padding and padding[0] <= corner <= padding[1]):
        return None
    # Where the header gives another bit count or a sign, it takes more than a blank or doubtful image to overrule it.
    fills_unsigned_range = bits == format.bits_stored and not format.signed
    verdict = judge_sign(stored, bits, slope, intercept) if fills_unsigned_range or low < high else "unsigned"
    if fills_unsigned_range and assumed:
        verdict = "signed"
    if verdict == "unclear" and fills_unsigned_range:
        raise SourceError(
            "unclear_sign",
            f"Its header says unsigned, but much of it is near {2**bits - 1000}: either metal, or air that lost its "
            "sign. Look at it, and pass --assume_sign=unsigned or --assume_sign=signed.",
        )
    if verdict != "signed":
        return None
    values = unwrap(stored, bits)
    if padding:  # it is found later by its stored value
        np.copyto(values, stored, where=(stored >= padding[0]) & (stored <= padding[1]))
    return values
