import runpy

import nibabel
import numpy as np
import pytest

from pipelines import dicom
from tests.commands import ROOT
from tests.dicom_files import write_dicom
from tests.jobs import run_job
from tests.nifti_files import write_nifti
from tests.small_datasets import slide_records, write_dataset

pytestmark = pytest.mark.frameworks

SHAPE = (8, 30, 44)
PRONE = {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0], "PixelSpacing": [1, 0.75]}
TO_RAS = np.diag([0.75, 1, 3, 1])  # of such a scan, from (column, row, plane)


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(ROOT / "examples/train_unet.py"))["main"]


def write_scan(folder, number, top, left):
    """With a bright block off the centre, which is returned."""
    block = np.zeros(SHAPE, bool)
    block[1:5, top : top + 9, left : left + 16] = True
    ids = {"SeriesInstanceUID": f"1.2.{number}.1", "PatientID": str(number)}
    for plane, pixels in enumerate(np.where(block, 1600, 1000).astype(np.int16)):
        write_dicom(folder / f"{number}/{plane}.dcm", pixels, z=3 * plane, **ids, **PRONE)
    return block


def test_a_prediction_goes_back_through_a_turn_a_resampling_and_a_crop(tmp_path, main):
    for number, corner in enumerate([(4, 6), (16, 20)]):
        block = write_scan(tmp_path / "ct", number, *corner)
        write_nifti(tmp_path / f"drawn/1.2.{number}.1.nii.gz", np.uint8(block.T), TO_RAS)
    flags = {"annotations": tmp_path / "drawn", "unit": "volume", "spacing": "1.5,0.9,0.9", "size": "36x30"}
    dataset = run_job(dicom, tmp_path / "volumes", input=tmp_path / "ct", **flags).folder
    block = write_scan(tmp_path / "new", 9, 3, 21)
    dice = main([str(dataset), "--epochs=20", f"--predict={tmp_path / 'new'}", f"--output={tmp_path / 'out'}"])
    assert dice["train"] > 0.9
    file = nibabel.load(tmp_path / "out/mask-0.nii.gz")
    np.testing.assert_allclose(file.affine, TO_RAS, atol=1e-6)
    found = np.asanyarray(file.dataobj).T > 0
    assert found.shape == SHAPE and 2 * (found & block).sum() / (found.sum() + block.sum()) > 0.9
    np.testing.assert_allclose(np.argwhere(found).mean(0), np.argwhere(block).mean(0), atol=0.3)
    assert (tmp_path / "out/mask-0.png").exists()


def test_a_dataset_without_masks_is_refused(tmp_path, main, capsys):
    with pytest.raises(SystemExit):
        main([str(write_dataset(tmp_path, slide_records()))])
    assert "--annotations" in capsys.readouterr().err
