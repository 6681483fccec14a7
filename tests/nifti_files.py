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


def phantom(seed=0):
    """A small CT and its classes 1 and 2, as nibabel has them. A voxel's value tells its class."""
    labels = np.zeros((20, 24, 12), np.uint8)
    labels[3:12, 4 + seed % 3 : 14, 2:7], labels[6:10, 8:12, 4:6] = 1, 2
    image = np.random.default_rng(seed).integers(-900, -800, labels.shape, np.int16)
    return image + 500 * labels.astype(np.int16), labels


def write_decathlon(folder, cases=4):
    """With a test scan, and the files that macOS left in the published archives."""
    for number in range(cases + 1):
        image, labels = phantom(number)
        affine = ras((0.8, 0.8, 2.5), (-20, -30, 100 + number))
        write_nifti(folder / ("imagesTr" if number < cases else "imagesTs") / f"liver_{number}.nii.gz", image, affine)
        if number < cases:
            write_nifti(folder / "labelsTr" / f"liver_{number}.nii.gz", labels, affine)
    (folder / "imagesTr" / "._liver_0.nii.gz").write_bytes(b"\0\5\26\7")
    (folder / "dataset.json").write_text('{"labels": {"0": "background", "1": "liver", "2": "cancer"}}')
    return folder
