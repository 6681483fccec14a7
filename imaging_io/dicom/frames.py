"""What planning keeps of a header: enough to order, label and decode its frames without parsing it again."""

from typing import NamedTuple

import numpy as np

from imaging_io.storage import FileInfo
from imaging_io.storage.probes import Probe
from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.orientation import Turn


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


class SliceGrid(NamedTuple):
    """How a frame's pixel grid lies in the patient once it is turned, wherever its corner is."""

    orientation: tuple[float, ...] | None  # the direction along a row, then the direction down a column
    spacing: tuple[float, float] | None  # mm between rows, mm between columns


class Traits(NamedTuple):
    """What people tell series apart by."""

    description: str = ""
    number: float | None = None
    thickness: float | None = None  # mm
    kernel: str = ""
    scanner: str = ""  # its maker and model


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
    plane: SliceGrid
    position: tuple[float, ...] | None  # the centre of its first stored pixel, in patient coordinates (LPS, mm)
    phase: tuple[float, ...]  # temporal position, stack, echo and acquisition numbers; 0 where there is none
    instance_number: float
    values: tuple[str, ...]  # of the keywords that were asked for, as DICOM spells them
    turn: Turn = Turn()  # from the stored image to the one that `plane` describes
    time: float = 0  # AcquisitionTime as the number HHMMSS.F; 0 where there is none
    traits: Traits = Traits()

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, once it is turned."""
        format = self.instance.format
        return (format.columns, format.rows) if self.turn.transposed else (format.rows, format.columns)

    @property
    def corner(self) -> tuple[float, ...] | None:
        """The centre of its first pixel, once it is turned."""
        (orientation, spacing), turn = self.plane, self.turn
        if not (turn.upside_down or turn.mirrored) or not (self.position and orientation and spacing):
            return self.position
        height = (self.shape[0] - 1) * spacing[0] if turn.upside_down else 0
        width = (self.shape[1] - 1) * spacing[1] if turn.mirrored else 0
        return tuple(at - width * orientation[n] - height * orientation[3 + n] for n, at in enumerate(self.position))

    @property
    def path(self) -> str:
        return self.instance.file.path
