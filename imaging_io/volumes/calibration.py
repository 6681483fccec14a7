"""What an image's stored values mean, and how they are shown."""

from typing import NamedTuple


class Curve(NamedTuple):
    """A VOI LUT (PS3.3 C.11.2.1.1)."""

    first: int  # the first value that it maps
    entries: bytes  # uint16
    white: int  # the highest value that an entry could have


class Calibration(NamedTuple):
    """What a slice's stored values mean."""

    is_ct: bool
    slope: float = 1.0
    intercept: float = 0.0
    lut: tuple[int, bytes] | None = None  # a Modality LUT: the first stored value mapped, and uint16 entries
    padding: tuple[int, int] | None = None  # the stored values that lie outside the scan, both ends included
    window: tuple[float, float] | None = None  # centre and width
    inverted: bool = False  # MONOCHROME1: higher values are shown darker
    window_function: str = ""  # VOILUTFunction; LINEAR where it is empty
    curve: Curve | None = None  # is shown in place of the window
    stored_range: tuple[int, int] = (0, 0)  # of an inverted image: the lowest and highest value that its bits allow
