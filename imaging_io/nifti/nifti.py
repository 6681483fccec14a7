"""The header of a NIfTI-1 or NIfTI-2 file, parsed by nibabel."""

import math

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.nifti.header import RAS_TO_LPS, VolumeHeader, checked_affine, checked_dtype, checked_shape

LONGEST_HEADER = 540
_LATEST_START = 1 << 28  # extensions lie between the header and the voxels
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by xyzt_units: metres and microns. Every tool takes "unknown" for millimetres.


def parse_nifti(start: bytes, compression: str, channels: int) -> VolumeHeader:
    """The sform places the voxels where it is set, else the qform, as in nibabel."""
    import nibabel

    if start[344:348] == b"n+1\0":
        header = nibabel.Nifti1Header(start[:348], check=False)
    elif start[4:8] == b"n+2\0":
        header = nibabel.Nifti2Header(start[:LONGEST_HEADER], check=False)
    else:
        raise SourceError("unreadable", "It does not begin as a NIfTI or NRRD file does. Copy or export it again.")
    sides = [int(side) for side in header["dim"][1 : max(header["dim"][0], 0) + 1]]
    shape = checked_shape(sides, channels)
    sizes = header["pixdim"]
    sizes[0], sizes[1:] = -1 if sizes[0] < 0 else 1, np.abs(sizes[1:])  # the first only flips the third axis
    if header["dim"][0] == 2:
        sizes[3] = sizes[3] or 1
    is_oriented = bool(header["sform_code"] > 0 or header["qform_code"] > 0)
    if is_oriented:
        to_lps = RAS_TO_LPS @ (header.get_sform() if header["sform_code"] > 0 else header.get_qform())
    else:
        to_lps = np.diag([*sizes[1:4].tolist(), 1])
    to_lps[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1)
    if (voxels_start := int(header["vox_offset"])) > _LATEST_START:
        raise SourceError("too_large", f"Its header claims {voxels_start:,} bytes. The limit is {_LATEST_START:,}.")
    slope, intercept = header.get_slope_inter()  # None where the slope is 0 or NaN, which means no scaling
    return VolumeHeader(
        shape,
        checked_affine(to_lps),
        is_oriented,
        checked_dtype(header.get_data_dtype()),
        compression,
        voxels_start=max(voxels_start, header.single_vox_offset),
        slope=slope or 1.0,
        intercept=intercept or 0.0,
        channels=math.prod(sides[3:]),
    )
