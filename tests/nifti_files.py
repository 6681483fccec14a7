"""NIfTI files, written by nibabel."""

import nibabel
import numpy as np

LPS = np.diag([-1.0, -1, 1, 1])  # to or from NIfTI's RAS


def ras(spacing=(1, 1, 1), origin=(0, 0, 0)):
    return nibabel.affines.from_matvec(np.diag(spacing).astype(float), origin)


def write_nifti(path, values, affine=None, kind=nibabel.Nifti1Image, **fields):
    """`values` and `affine` are as nibabel has them. `fields` are then written over those of the header."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = kind(values, ras() if affine is None else affine, dtype=values.dtype)
    data = bytearray(image.to_bytes())
    header = kind.header_class(bytes(data[: kind.header_class.sizeof_hdr]), check=False)
    for name, value in fields.items():
        header[name] = value
    data[: len(header.binaryblock)] = header.binaryblock
    with nibabel.openers.Opener(str(path), "wb") as file:
        file.write(data)
    return str(path)
