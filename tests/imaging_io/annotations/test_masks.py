import numpy as np
import pytest
import tifffile
from PIL import Image

from imaging_io import storage
from imaging_io.annotations import masks
from imaging_io.errors import SourceError

MASK = np.zeros((48, 64), bool)
MASK[8:30, 20:50] = True
ONES = MASK.astype(np.uint8)


def read(path):
    return masks.read_mask(storage.stat(str(path)))


def paletted(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


IMAGES = {
    "bits.png": Image.fromarray(MASK),
    "ones.png": Image.fromarray(ONES),
    "deep.png": Image.fromarray(MASK.astype(np.uint16) * 256),
    "red.png": Image.fromarray(np.dstack([ONES * 2, ONES * 0, ONES * 0])),
    "black on nothing.png": Image.fromarray(np.dstack([ONES * 0] * 3 + [ONES * 255])),
    "classes.png": paletted(ONES, [255, 255, 255, 200, 0, 0]),
    "greys.png": paletted(1 - ONES, [255, 255, 255, 0, 0, 0]),
    "lossy.jpg": Image.fromarray(ONES * 255),
    "bits.tif": Image.fromarray(MASK),
}


@pytest.mark.parametrize("name", IMAGES)
def test_a_mask_as_people_save_it(tmp_path, name):
    IMAGES[name].save(tmp_path / name)
    assert np.array_equal(read(tmp_path / name), MASK)


def test_an_array_of_probabilities(tmp_path):
    np.save(tmp_path / "a.npy", MASK * 0.8 + 0.1)
    assert np.array_equal(read(tmp_path / "a.npy"), MASK)


def test_a_pyramid_is_read_at_a_small_level(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_AMPLE_PIXELS", MASK.size)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for n in 4, 2, 1:
            tiff.write(ONES.repeat(n, 0).repeat(n, 1), tile=(32, 32), subfiletype=int(n < 4), metadata=None)
    assert np.array_equal(read(tmp_path / "a.tif"), MASK)


def test_a_plot_and_a_huge_mask_are_refused(tmp_path, monkeypatch):
    Image.fromarray(np.where(MASK[..., None], (253, 231, 36), (68, 1, 84)).astype(np.uint8)).save(tmp_path / "a.png")
    with pytest.raises(SourceError, match="no black"):
        read(tmp_path / "a.png")
    monkeypatch.setattr(masks, "MAX_MASK_PIXELS", 1000)
    with pytest.raises(SourceError, match="has 3,072 pixels"):
        read(tmp_path / "a.png")
