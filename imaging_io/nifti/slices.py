"""A file's voxels as a stack of slices, turned so that they are axial and in the standard orientation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.nifti.header import VolumeHeader
from imaging_io.nifti.onward import Onward
from imaging_io.nifti.reading import read_blocks, scaled
from imaging_io.volumes.geometry import Geometry
from imaging_io.volumes.orientation import nearest_axes

_PLANES_TO_TURN = 32  # at once, so that a whole line of the processor's cache is written


class Slices(NamedTuple):
    header: VolumeHeader
    order: tuple[int, ...] = (0, 1, 2)  # which of the file's axes each of ours is
    flips: tuple[int, ...] = ()  # those of ours that run against the file's

    @classmethod
    def standard(cls, header: VolumeHeader) -> "Slices":
        """From foot to head, front to back and right to left. A file of one plane stays as it is."""
        if header.shape[0] == 1:
            return cls(header)
        steps = header.matrix[:3, :3]
        order = nearest_axes((steps / np.linalg.norm(steps, axis=0)).T)[::-1]
        return cls(header, order, tuple(axis for axis in range(3) if steps[2 - axis, order[axis]] < 0))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.header.shape[axis] for axis in self.order)

    @property
    def affine(self) -> np.ndarray:
        affine = self.header.matrix[:, [*self.order, 3]]
        for axis in self.flips:
            affine[:, 3] += (self.shape[axis] - 1) * affine[:, axis]
            affine[:, axis] *= -1
        return affine + 0.0  # turns -0.0 into 0.0

    @property
    def is_streamed(self) -> bool:
        """Whether the slices follow one another in a stream that can only be read from its start."""
        return bool(self.header.compression) and self.order[0] == 0

    @property
    def spacing(self) -> tuple[float, float]:
        down, across = np.linalg.norm(self.affine[:3, 1:3], axis=0).tolist()
        return down, across

    @property
    def geometry(self) -> Geometry:
        """A sheared affine, which is how converters keep a gantry's tilt, shifts each slice within its plane."""
        step, down, across, origin = self.affine[:3].T
        normal = np.cross(across, down)
        axes = np.column_stack([normal * np.sign(normal @ step), down, across])
        axes /= np.linalg.norm(axes, axis=0)
        return Geometry(axes, origin, np.outer(np.arange(self.shape[0]), np.linalg.solve(axes, step)))

    def read(
        self, path: str, levels: Sequence[int], to_end: bool, fill: float, onward: Onward | None = None
    ) -> tuple[np.ndarray, int]:
        """Those slices, scaled, and the number of voxels that were no number and became `fill`.

        They are int16 where that holds them exactly, else float32. `to_end` reads a compressed file up to its checksum.
        """
        depth, is_stacked = self.header.shape[0], self.order[0] == 0
        stored = np.sort(self.shape[0] - 1 - np.array(levels) if 0 in self.flips else levels)
        is_whole = not is_stacked or (to_end and self.header.compression)
        span = range(stored[0] if is_stacked else 0, depth if is_whole else stored[-1] + 1)
        out, filled = np.zeros((len(stored), *self.shape[1:]), np.int16), 0
        if onward and self.is_streamed:
            blocks = onward.read_blocks(path, self.header, span)
        else:
            blocks = read_blocks(path, self.header, span, 1 if is_stacked else _PLANES_TO_TURN)
        for planes, block in blocks:
            wanted = stored
            if is_stacked:
                start, planes = planes.start, slice(*np.searchsorted(stored, (planes.start, planes.stop)))
                wanted = stored[planes] - start
            if not len(wanted):
                continue
            if len(wanted) < block.shape[self.order[0]]:
                block = block.take(wanted, self.order[0])
            values, count = _narrowed(scaled(block, self.header), fill)
            out, filled = out.astype(np.promote_types(out.dtype, values.dtype), copy=False), filled + count
            np.flip(out, self.flips).transpose(np.argsort(self.order))[planes] = values
        return out, filled


def _narrowed(values: np.ndarray, fill: float) -> tuple[np.ndarray, int]:
    if np.can_cast(values.dtype, np.int16):
        return values, 0
    with np.errstate(invalid="ignore", over="ignore"):
        whole = values.astype(np.int16)
        if np.array_equal(whole, values):
            return whole, 0
        values = values.astype(np.float32)
    unknown = ~np.isfinite(values)
    values[unknown] = fill
    return values, int(np.count_nonzero(unknown))
