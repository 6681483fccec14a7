import contextlib
import io
import json

import nibabel
import numpy as np
import pytest

from imaging_io import open_dataset
from pipelines import demo


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert demo.main([f"--output={folder}"]) == 0
    return folder, printed.getvalue()


def test_it_writes_tiles_and_slices_and_its_advice_runs(ran):
    folder, printed = ran
    names = {}
    exec("\n".join(line.strip() for line in printed.partition("load the records:")[2].splitlines()), names)
    assert names["record"]["image"].shape == (256, 256, 3) and names["record"]["diagnosis"] in ("benign", "tumour")
    assert open_dataset(folder / "ct")[0]["image"].shape == (224, 224, 3)


def test_the_masks_that_nnunet_gets_lie_on_the_lungs_and_the_tumour(ran):
    exported = ran[0] / "nnUNet_raw/Dataset001_Demo"
    assert json.loads((exported / "dataset.json").read_text())["labels"] == {"background": 0, "lung": 1, "tumour": 2}
    masks = sorted(exported.glob("labels*/*.nii.gz"))
    assert len(masks) == 6
    for path in masks:
        scan = next(exported.glob(f"images*/{path.name.removesuffix('.nii.gz')}_0000.nii.gz"))
        image, mask = (np.asanyarray(nibabel.load(file).dataobj) for file in (scan, path))
        assert np.median(image[mask == 1]) < -800
        assert (image[mask == 2] > -400).mean() > 0.99  # a shift of one pixel would take in some lung
