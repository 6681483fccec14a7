"""What a NIfTI or NRRD file says of its voxels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.errors import SourceError

EXTENSIONS = (".nii.gz", ".nii", ".nrrd")
MAX_VOXELS = 1 << 31
MAX_SIDE = 1 << 14
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])


class VolumeHeader(NamedTuple):
    shape: tuple[int, int, int]  # in the file's order, slowest axis first: the reverse of nibabel's
    affine: tuple[float, ...]  # 4 x 4, from an index in that order to LPS millimetres, as a record's is
    is_oriented: bool  # if not, the file gives only the voxels' size, and the affine takes its axes for L, P and S
    dtype: str  # with its byte order
    compression: str = ""  # gzip or bzip2
    stream_start: int = 0  # where in the file the stream begins that may be compressed
    voxels_start: int = 0  # where in that stream the voxels begin
    slope: float = 1.0
    intercept: float = 0.0
    names: tuple[tuple[int, str], ...] = ()  # of a label map's values, as 3D Slicer stores them
    channels: int = 1  # volumes of this shape, one after another

    @property
    def matrix(self) -> np.ndarray:
        return np.reshape(self.affine, (4, 4))

    def channel(self, number: int) -> "VolumeHeader":
        """As if the file held that one alone."""
        volume_bytes = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return self._replace(voxels_start=self.voxels_start + number * volume_bytes, channels=1)


def stem_of(path: str) -> str | None:
    """The file's name without its extension, or None where it is no volume's. macOS leaves a ._ file beside each."""
    name = path.rpartition("/")[2]
    extension = next((one for one in EXTENSIONS if name.lower().endswith(one)), None)
    return None if extension is None or name.startswith("._") else name[: -len(extension)]


def checked_shape(sizes: Sequence[int], channels: int = 1) -> tuple[int, int, int]:
    """From the file's sizes, fastest axis first. A further axis must be as long as `channels`."""
    told = " x ".join(map(str, sizes))
    if len(sizes) < 2 or min(sizes) < 1:
        raise SourceError("unreadable", f"Its header gives the size {told or 'of nothing'}. Export it again.")
    if [size for size in sizes[3:] if size > 1] not in ([], [channels]):
        raise SourceError(
            "not_3d",
            f"It has {len(sizes)} dimensions ({told}), as several sequences, times or layers in one file have. "
            'Save each as a 3-D file. A NIfTI scan may keep its channels if "modality" in dataset.json names them all.',
        )
    if math.prod(sizes) > MAX_VOXELS or max(sizes) > MAX_SIDE:
        raise SourceError(
            "too_large", f"It claims {told} voxels. The limits are {MAX_VOXELS:,} in all and {MAX_SIDE:,} a side."
        )
    across, down, deep = (*sizes, 1)[:3]
    return deep, down, across


def checked_affine(to_lps: np.ndarray) -> tuple[float, ...]:
    """From the matrix of the file's own index order, fastest axis first."""
    steps = to_lps[:3, :3]
    if not np.isfinite(to_lps).all() or abs(np.linalg.det(steps)) <= 1e-3 * np.linalg.norm(steps, axis=0).prod():
        raise SourceError("no_geometry", "Its header gives the voxels no size or no direction. Export it again.")
    return tuple((to_lps[:, [2, 1, 0, 3]] + 0.0).ravel().tolist())


def checked_dtype(dtype: np.dtype) -> str:
    if dtype.kind not in "iuf":
        raise SourceError("not_grey", "Its voxels are colours or complex numbers. Save one real number for each.")
    return dtype.str
