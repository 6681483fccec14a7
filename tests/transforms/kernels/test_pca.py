import functools

import numpy as np
import pytest

from tests.classic import standardized_pca
from transforms.kernels import descriptors
from transforms.kernels.pca import Moments, principal_axes, project, standardize


def correlated(rows, columns):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 3)) @ rng.standard_normal((3, columns)) + rng.standard_normal((rows, columns))


def fit(rows, pieces, count=2):
    moments = functools.reduce(Moments.merge, (Moments.of(piece.T) for piece in np.array_split(rows, pieces)))
    scaling = standardize(moments)
    return scaling, *principal_axes(scaling.covariance, count)


@pytest.mark.parametrize(("columns", "pieces"), [(6, 1), (6, 7), (6, 200), (520, 2)])
def test_scores_match_the_reference_however_the_rows_are_cut(columns, pieces):
    rows = correlated(200, columns) * np.geomspace(1e-3, 1e3, columns)
    rows[:, 2] = 4
    scaling, axes, shares = fit(rows, pieces)
    scores, (expected, ratios) = project(rows.T, scaling.mean, scaling.scale, axes).T, standardized_pca(rows, 2)
    np.testing.assert_allclose(scores * np.sign(scores[0] * expected[0]), expected, rtol=0, atol=1e-9)
    np.testing.assert_allclose(shares, ratios, rtol=1e-12)


def test_a_mean_of_1e9_costs_no_digits():
    far = correlated(5000, 4) + 1e9
    (scaling, axes, _), (near, near_axes, _) = fit(far, 50), fit(far - 1e9, 1)
    np.testing.assert_allclose(scaling.scale, near.scale, rtol=1e-13)
    np.testing.assert_allclose(axes, near_axes, atol=1e-12)


def test_a_constant_that_floats_cannot_hold_exactly_has_no_variance():
    assert fit(np.column_stack([correlated(99, 2), np.full(99, 0.1)]), 7)[0].scale[2] == 0


def test_signs_do_not_hang_on_rounding():
    rows = correlated(500, 2)  # two standardised columns always tie for the largest loading
    for pieces in range(1, 30):
        assert (fit(rows[::-1] if pieces % 2 else rows, pieces)[1][:, 0] > 0).all()


@pytest.mark.parametrize("shape", [(64, 48, 3), (1, 1, 1), (9, 9, 5), (20, 8, 8, 1)])
def test_every_kind_of_image_gives_one_number_for_each_name(shape):
    image = np.full(shape, 7, np.int16)
    described = dict(zip(descriptors.descriptor_names(shape[-1]), descriptors.describe(image), strict=True))
    assert (described["c0_mean"], described["c0_std"], described["texture_1"]) == (7, 0, 0)
    np.testing.assert_allclose(descriptors.reduce_pixels(image), [7] * len(descriptors.pixel_names(shape[-1])), 1e-6)


def test_glass_is_left_out_of_a_slide_s_colours():
    image = np.full((32, 32, 3), 243, np.uint8)
    image[:, :20] = (200, 90, 160)
    assert descriptors.describe(image, on_glass=True)[:3].tolist() == [200, 90, 160]
