"""What planning keeps of a header: enough to order, label and decode its frames without parsing it again."""

from typing import NamedTuple

import numpy as np

from imaging_io.storage import FileInfo
from imaging_io.storage.probes import Probe


class PixelFormat(NamedTuple):
    syntax: str  # the transfer syntax UID
    rows: int
    columns: int
    bits_allocated: int
    bits_stored: int
    low_bit: int  # where the stored bits begin within the allocated ones
    signed: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'i' if self.signed else 'u'}{self.bits_allocated // 8}")

    @property
    def frame_bytes(self) -> int:
        return self.rows * self.columns * self.bits_allocated // 8


class Calibration(NamedTuple):
    """What a frame's stored values mean."""

    is_ct: bool
    slope: float = 1.0
    intercept: float = 0.0
    lut: tuple[int, bytes] | None = None  # a Modality LUT: the first stored value mapped, and uint16 entries
    padding: tuple[int, int] | None = None  # the stored values that lie outside the scan, both ends included
    window: tuple[float, float] | None = None  # centre and width
    inverted: bool = False  # MONOCHROME1


class Plane(NamedTuple):
    """How a frame's pixel grid lies in the patient, wherever its corner is."""

    orientation: tuple[float, ...] | None  # the direction along a row, then the direction down a column
    spacing: tuple[float, float] | None  # mm between rows, mm between columns


class Instance(NamedTuple):
    """One file."""

    file: FileInfo
    series_uid: str
    sop_uid: str
    frames: int
    format: PixelFormat
    header: Probe  # of all that precedes the pixels


class Frame(NamedTuple):
    """One image of a file."""

    instance: Instance
    number: int  # from 0
    offset: int  # of its pixel data; in a deflated file, within the inflated data set
    length: int
    calibration: Calibration
    plane: Plane
    position: tuple[float, ...] | None  # the centre of its first pixel, in patient coordinates (LPS, mm)
    phase: tuple[float, ...]  # temporal position, stack, echo and acquisition numbers; 0 where there is none
    instance_number: float
    values: tuple[str, ...]  # of the keywords that were asked for, as DICOM spells them

    @property
    def path(self) -> str:
        return self.instance.file.path
