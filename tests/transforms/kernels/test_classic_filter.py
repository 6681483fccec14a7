import cv2
import numpy as np
import pytest

from tests import classic
from tests.stained import eosin_only, section, two_stains
from transforms.kernels.classic_filter import classic_tissue


def half_smooth():
    tile = two_stains()[32:].copy()
    tile[:, 100:] = (150, 90, 150)
    return tile


def ring():
    return cv2.rectangle(np.full((256, 256, 3), 240, np.uint8), (3, 3), (252, 252), (90, 50, 120), 2)


TILES = {
    "tissue": lambda: section(tumour=0.9)[350:700, 350:700],
    "border": lambda: section()[50:400, 300:650],
    "blurred": lambda: cv2.GaussianBlur(section(tumour=0.9)[350:700, 350:700], (0, 0), 9),
    "glass": lambda: section()[:64, :64],
    "eosin": eosin_only,
    "half smooth": half_smooth,
    "ring": ring,
    "black": lambda: np.zeros((64, 64, 3), np.uint8),
}


@pytest.mark.parametrize("name", TILES)
def test_agrees_with_the_reference(name):
    tile = TILES[name]()
    expected = min(classic.tissue_coverage(tile))
    assert classic_tissue(tile, 0) == pytest.approx(expected, abs=0.0021)
    assert classic_tissue(tile, expected - 1e-4) is not None
    assert classic_tissue(tile, expected + 1e-4) is None
