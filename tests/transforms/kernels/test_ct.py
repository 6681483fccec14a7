import numpy as np
import pytest
from pydicom import Dataset
from pydicom.pixels import apply_windowing
from scipy import interpolate, ndimage

from transforms.kernels.hounsfield import rescale, stays_whole
from transforms.kernels.resample import plan_grid, resample, resample_labels
from transforms.kernels.resize import plan_resizing, resize
from transforms.kernels.window import cast, header_window, window


@pytest.mark.parametrize("dtype", ["i2", "u2", "u1"])
@pytest.mark.parametrize(
    ("slope", "intercept"), [(1, -1024), (1, 0), (1, 1000), (1, -32768), (1, 0.5), (0.37, -1000.25)]
)
@pytest.mark.parametrize("top", [200, 32767, 65535])
def test_rescale_is_exact_in_either_type(dtype, slope, intercept, top):
    limits = np.iinfo(dtype)
    stored = np.linspace(limits.min, min(top, limits.max), 64).astype(dtype).reshape(8, 8)
    expected = np.maximum(stored.astype(float) * slope + intercept, -1024)
    assert np.array_equal(rescale(stored, slope, intercept), expected.astype(np.float32))
    if stays_whole(stored, slope, intercept, -1024):
        assert np.array_equal(rescale(stored, slope, intercept, out=np.empty((8, 8), np.int16)), expected)


def test_a_lut_holds_its_end_values_beyond_its_range():
    stored = np.array([[-9, -2, -1, 0, 9]], np.int16)
    assert rescale(stored, 1, 0, lut=(-2, np.array([10, 30, 20]))).tolist() == [[10, 10, 30, 20, 20]]


def test_bright_padding_becomes_air_wherever_it_lies():
    stored = np.array([[1000, 4001, 1000], [4095, 3999, 1000]], np.uint16)
    assert rescale(stored, 1, -1024, padding=(4000, 4095)).tolist() == [[-24, -1024, -24], [-1024, 2975, -24]]


def test_a_padding_value_that_is_also_water_erases_no_anatomy():
    stored = np.full((5, 5), 40, np.int16)
    stored[2, 2] = stored[0, 2] = 0
    assert np.array_equal(rescale(stored, 1, 0, padding=(0, 0)), stored)
    stored[0] = 0
    assert rescale(stored, 1, 0, padding=(0, 0))[:, 2].tolist() == [-1024, 40, 0, 40, 40]


@pytest.mark.parametrize(("center", "width"), [(40, 400), (0.5, 2), (10, 1)])
def test_the_header_window_is_the_standards_linear_function(center, width):
    values = np.arange(-300, 300, 0.25)
    header = Dataset()
    header.update({"WindowCenter": center, "WindowWidth": width, "PhotometricInterpretation": "MONOCHROME2"})
    header.update({"BitsStored": 8, "PixelRepresentation": 0})
    assert np.allclose(window(values, *header_window(center, width)), apply_windowing(values, header) / 255, atol=1e-6)


def test_inversion_comes_before_centring():
    assert window(np.array([-5, 0, 25, 100]), 0, 100, invert=True, center=0.25).tolist() == [0.75, 0.75, 0.5, -0.25]


def test_cast_rounds_and_never_wraps():
    assert cast(np.float32([[-0.6, 1.4]]), "int16").tolist() == [[-1, 1]]
    assert cast(np.float32([[[0], [0.499], [1]]]), "uint8").tolist() == [[[0], [127], [255]]]
    for dtype in ("int16", "float16"):
        with pytest.raises(OverflowError, match="70000"):
            cast(np.float32([0, 70000]), dtype)


def test_size_keeps_true_proportions_and_pads():
    layout = plan_resizing((20, 40), (2, 0.5), (16, 16), None)  # 40 mm by 20 mm
    assert resize(np.zeros((20, 40)), layout, "area", -1024).tolist() == [[-1024] * 4 + [0] * 8 + [-1024] * 4] * 16
    assert layout.spacing((2, 0.5)) == (2.5, 2.5)
    assert not resize(np.zeros((20, 40)), plan_resizing((20, 40), (2, 0.5), (16, 16), None, True), "area", -1024).any()


@pytest.mark.parametrize("interpolation", ["area", "linear", "cubic"])
@pytest.mark.parametrize("spacing", [(1.3, 1.3), (0.45, 0.6), (0.5, 2.1)])
@pytest.mark.parametrize("size", [None, (15, 200)])
def test_pixels_lie_where_the_layout_says(interpolation, spacing, size):
    layout = plan_resizing((50, 61), (0.8, 0.7), size, spacing)
    assert layout.spacing((0.8, 0.7)) == pytest.approx(spacing)
    for axis, ramp in enumerate(np.indices((50, 61))):
        out = resize(ramp, layout, interpolation, np.nan)
        centre = out.shape[0] // 2, out.shape[1] // 2
        assert out.shape == layout.size
        assert out[centre] == pytest.approx(layout.origin[axis] + centre[axis] / layout.scale[axis], abs=0.1)


def test_area_does_not_alias():
    stripes = np.tile([0, 100], (40, 30))
    assert np.abs(resize(stripes, plan_resizing((40, 60), (1, 1), None, (0.5, 5)), "area", 0) - 50).max() <= 10


def test_resampling_agrees_with_scipy_on_a_sheared_uneven_stack():
    heights = np.array([0, 1, 2, 5, 9.0])
    offsets = np.stack([heights, -0.4 * heights, 0 * heights], axis=1)
    slices = np.random.default_rng(0).normal(0, 100, (5, 12, 10))
    grid = plan_grid(offsets, (12, 10), (1, 1), is_even=False, spacing=(0.5, 1, 1))
    volume = resample(slices, grid, "linear", -1024)
    z, y, x = (
        index * step + start
        for index, step, start in zip(np.indices(volume.shape), grid.spacing, grid.origin, strict=True)
    )
    expected = sum(
        np.interp(z, heights, share)
        * ndimage.map_coordinates(plane, [y - shift, x], order=1, mode="grid-constant", cval=-1024)
        for plane, shift, share in zip(slices, offsets[:, 1], np.eye(5), strict=True)
    )
    assert volume.shape == (19, 16, 10)
    assert np.allclose(volume, expected, atol=0.01)


def test_a_thick_plane_passes_over_no_slice():
    offsets = np.arange(21.0)[:, None] * [1, 0, 0]
    grid = plan_grid(offsets, (1, 1), (1, 1), is_even=True, spacing=(5, 1, 1))
    volume = resample(np.eye(21)[12].reshape(21, 1, 1) * 100, grid, "area", 0)
    assert volume.ravel() == pytest.approx([0, 0, 20, 0, 0])


@pytest.mark.parametrize("interpolation", ["area", "linear", "cubic"])
@pytest.mark.parametrize("spacing", [(2.5, 1, 1), (0.4, 2, 2), (3, 0.7, 0.7), (1.3, 1, 1), (0.5, 1, 1)])
def test_a_volume_is_the_same_when_it_is_written_over_its_slices(interpolation, spacing):
    rng = np.random.default_rng(0)
    heights = np.cumsum([0, *[0.5] * 12, *rng.uniform(1, 3, 10)])
    grid = plan_grid(np.outer(heights, (1, 0, 0)), (6, 8), (1, 1), is_even=False, spacing=spacing)
    slices = rng.normal(0, 99, (23, 6, 8)).astype(np.float32)
    volume = resample(own := slices.copy(), grid, interpolation, 0, overwrite=True)
    assert np.shares_memory(volume, own) == (volume.size <= own.size)
    np.testing.assert_array_equal(volume, resample(slices, grid, interpolation, 0))
    labels = rng.integers(0, 3, slices.shape, np.uint8) * (np.arange(23) % 3 > 0)[:, None, None]
    np.testing.assert_array_equal(resample_labels(labels.copy(), grid, True), resample_labels(labels, grid))
    if spacing[1] == 1 and interpolation != "area":
        cubic = interpolate.CubicHermiteSpline(heights, slices, np.gradient(slices, heights, axis=0))
        curve = cubic if interpolation == "cubic" else interpolate.make_interp_spline(heights, slices, k=1)
        np.testing.assert_allclose(volume, curve(grid.planes.clip(max=heights[-1])), atol=0.05)
