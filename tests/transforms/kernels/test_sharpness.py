import cv2
import numpy as np
import pytest

from tests.stained import noisy, section
from transforms.kernels.sharpness import sharpness


def sample():
    return section(tumour=0.9)[400:656, 400:656]


def test_falls_with_blur_and_crosses_the_documented_threshold():
    scores = [sharpness(sample())] + [sharpness(noisy(cv2.GaussianBlur(sample(), (0, 0), s))) for s in (1, 3, 6)]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] > 0.15 > scores[2]


def test_does_not_mistake_faded_for_blurred():
    faded = (245 - (245 - sample().astype(float)) / 2).astype(np.uint8)
    assert sharpness(faded) == pytest.approx(sharpness(sample()), rel=0.1)


@pytest.mark.parametrize("shape", [(256, 256, 3), (16, 16, 1), (4, 4, 3)])
def test_is_zero_for_a_blank(shape):
    assert sharpness(np.full(shape, 240, np.uint8)) == 0
