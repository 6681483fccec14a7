import gzip

import nibabel
import nrrd
import numpy as np
import pytest

from imaging_io.errors import SourceError
from imaging_io.nifti.reading import read_blocks, read_header, scaled
from tests.nifti_files import LPS, ras, write_nifti

VALUES = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2, 1) * (0.5, 0.7, -2), (10, -20, 30))


def read(path):
    """As nibabel would give them."""
    header = read_header(str(path))
    values = np.concatenate([scaled(block, header) for _, block in read_blocks(str(path), header)])
    return values.T, LPS @ header.matrix[:, [2, 1, 0, 3]]


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"scl_slope": 0.5, "scl_inter": -1024},
        {"scl_slope": 0, "scl_inter": 7},
        {"sform_code": 0, "qform_code": 1, "srow_x": 9},
        {"qform_code": 1, "qoffset_x": 99},
    ],
)
def test_values_and_affine_are_nibabels(tmp_path, name, kind, fields):
    path = write_nifti(tmp_path / name, VALUES, OBLIQUE, kind, **fields)
    values, affine = read(path)
    np.testing.assert_array_equal(values, nibabel.load(path).get_fdata())
    np.testing.assert_allclose(affine, OBLIQUE, atol=1e-5)


def test_big_endian_metres_and_a_fourth_axis_of_one(tmp_path):
    header = nibabel.Nifti1Header(endianness=">")
    header.set_xyzt_units("meter", "sec")
    nibabel.Nifti1Image(VALUES[..., None], ras((0.001, 0.002, 0.003)), header).to_filename(tmp_path / "a.nii")
    values, affine = read(tmp_path / "a.nii")
    np.testing.assert_array_equal(values, VALUES)
    np.testing.assert_allclose(affine, ras((1, 2, 3)), atol=1e-5)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2"])
@pytest.mark.parametrize(("space", "signs"), [("left-posterior-superior", LPS), ("RAS", np.eye(4))])
def test_nrrd(tmp_path, encoding, space, signs):
    own = signs @ OBLIQUE
    fields = {"space": space, "space directions": own[:3, :3].T, "space origin": own[:3, 3], "encoding": encoding}
    nrrd.write(str(tmp_path / "a.nrrd"), VALUES, fields)
    values, affine = read(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(values, VALUES)
    np.testing.assert_allclose(affine, OBLIQUE)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"dim": [4, 4, 5, 3, 2, 1, 1, 1]}, "not_3d"),
        ({"dim": [3, 16000, 16000, 16000, 1, 1, 1, 1]}, "too_large"),
        ({"dim": [3, 4, -5, 6, 1, 1, 1, 1]}, "unreadable"),
        ({"dim": [3, 4, 5, 7, 1, 1, 1, 1]}, "unreadable"),
        ({"vox_offset": 1e12}, "too_large"),
        ({"srow_x": 0}, "no_geometry"),
        ({"srow_x": np.nan}, "no_geometry"),
        ({"datatype": 128}, "not_grey"),
        ({"datatype": 77}, "unreadable"),
        ({"magic": b"ni1"}, "unreadable"),
    ],
)
def test_refusals(tmp_path, fields, reason):
    with pytest.raises(SourceError) as caught:
        read(write_nifti(tmp_path / "a.nii.gz", VALUES, **fields))
    assert caught.value.reason == reason


def test_a_changed_voxel_fails_gzips_checksum(tmp_path):
    write_nifti(tmp_path / "a.nii", VALUES)
    data = bytearray(gzip.compress((tmp_path / "a.nii").read_bytes(), 0))
    data[-12] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    with pytest.raises(SourceError, match="CRC"):
        read(tmp_path / "a.nii.gz")


def test_a_nrrd_header_cannot_name_another_file(tmp_path):
    (tmp_path / "other").write_bytes(b"1")
    text = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1 1 1\nencoding: raw\ndata file: {tmp_path}/other\n\n"
    (tmp_path / "a.nrrd").write_text(text)
    with pytest.raises(SourceError, match="do not follow its header"):
        read(tmp_path / "a.nrrd")
