"""Writes an array on a record's grid as a .nii.gz file."""

import numpy as np
from isal import isal_zlib
from numpy.typing import ArrayLike

from imaging_io import storage

_LPS_TO_RAS = np.diag([-1, -1, 1, 1])
_GZIP_WINDOW_BITS = 31
_PLANE_BYTES = 2**19  # compressed at a time, so that no copy of a whole volume is made
_SCANNER_COORDINATES = 1  # NIFTI_XFORM_SCANNER_ANAT
MAX_SIDE = 32_767  # a NIfTI-1 header holds sides as int16


def is_right_angled(affine: ArrayLike) -> bool:
    """Whether a 4 x 4 matrix only turns, flips, scales and shifts. ITK reads no other."""
    steps = np.reshape(affine, (4, 4))[:3, :3]
    axes = steps / np.linalg.norm(steps, axis=0)
    return np.allclose(axes.T @ axes, np.eye(3), rtol=0, atol=1e-4)


def write_nifti(path: str, volume: np.ndarray, affine: ArrayLike) -> None:
    """`volume` is (depth, height, width[, channels]), and `affine` a record's: from (plane, row, column, 1) to LPS mm.

    The file's axes are (column, row, plane[, channel]), so its voxels lie in the order that the record has them.
    """
    channels = volume[None] if volume.ndim == 3 else np.moveaxis(volume, -1, 0)
    dtype = np.dtype({"bool": "u1", "float16": "f4"}.get(volume.dtype.name, volume.dtype.name))  # NIfTI lacks these
    shape = channels.shape[:0:-1] if len(channels) == 1 else channels.shape[::-1]
    planes = max(_PLANE_BYTES // channels[0, 0].nbytes, 1)
    gzip = isal_zlib.compressobj(1, wbits=_GZIP_WINDOW_BITS)
    with storage.create(path) as stream:
        stream.write(gzip.compress(_header(shape, dtype, affine)))
        for channel in channels:
            for start in range(0, len(channel), planes):
                stream.write(gzip.compress(np.ascontiguousarray(channel[start : start + planes], dtype).data))
        stream.write(gzip.flush())


def _header(shape: tuple[int, ...], dtype: np.dtype, affine: ArrayLike) -> bytes:
    import nibabel

    to_ras = _LPS_TO_RAS @ np.reshape(affine, (4, 4))[:, [2, 1, 0, 3]]
    header = nibabel.Nifti1Header()
    header.set_data_dtype(dtype)
    header.set_data_shape(shape)
    header.set_xyzt_units("mm")
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)
    header.set_sform(to_ras, _SCANNER_COORDINATES)
    # A qform cannot hold a shear, so it is then marked as unknown. It still sets the voxels' size.
    header.set_qform(to_ras, _SCANNER_COORDINATES if is_right_angled(affine) else 0)
    return header.binaryblock.ljust(header.single_vox_offset, b"\0")
