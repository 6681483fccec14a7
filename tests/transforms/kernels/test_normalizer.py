import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from imaging_io.errors import SourceError
from tests import classic
from tests.stained import (
    DAB,
    EOSIN,
    GLASS,
    HAEMATOXYLIN,
    PENS,
    counterstained,
    difference,
    dyed,
    eosin_only,
    noisy,
    nuclear_hue,
    pixel_noise,
    section,
    texture,
    two_stains,
)
from transforms.kernels.normalizer import Normalizer, Recipe, fit_normalizer
from transforms.kernels.stain_vectors import percentile

METHODS = ["macenko", "reinhard", "vahadane"]
RECIPES = [Recipe(stain=stain, stain_fit=fit) for stain in METHODS for fit in ("slide", "sample")]
every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.stain}-{recipe.stain_fit}")
CLASSIC = Recipe(stain_fit="sample", macenko_beta=0.15, light_intensity=255)
OTHER_LAB = {"first": (0.68, 0.68, 0.26), "second": (0.32, 0.86, 0.39), "strength": 0.7, "glass": (230, 222, 232)}
PLAIN = {
    "white": np.full((64, 64, 3), 255, np.uint8),
    "grey": np.full((64, 64, 3), 128, np.uint8),
    "black": np.zeros((64, 64, 3), np.uint8),
    "purple": np.full((64, 64, 3), (120, 60, 150), np.uint8),
    "one pixel": np.full((1, 1, 3), (120, 60, 150), np.uint8),
}


def normalized(image, recipe=None, glass=GLASS, **more):
    return fit_normalizer([image], glass, recipe, **more).apply(image)


@pytest.mark.parametrize("stain", ["macenko", "vahadane"])
def test_recovers_known_stains(stain):
    fit = fit_normalizer([two_stains()], GLASS, Recipe(stain=stain)).source.stains
    np.testing.assert_allclose(fit.vectors.T, [HAEMATOXYLIN, EOSIN], atol=0.05)
    assert fit.strengths == pytest.approx([1.4 * 1.3, 0.7 * 1.37], rel=0.1)


@every_recipe
def test_two_labs_come_out_alike(recipe):
    one, other = two_stains(), two_stains(**OTHER_LAB)
    assert difference(one, other).mean() > 12
    assert difference(normalized(one, recipe), normalized(other, recipe, OTHER_LAB["glass"])).mean() < 4


@every_recipe
def test_a_target_image_lends_its_colours(recipe):
    target = two_stains(**OTHER_LAB | {"glass": (245, 245, 245)})
    assert difference(normalized(two_stains(), recipe, target=target), target).mean() < 4


@every_recipe
@pytest.mark.parametrize("strength", [0.2, 1, 1.6])
def test_glass_comes_out_neutral(recipe, strength):
    glass = OTHER_LAB["glass"]
    normalizer = fit_normalizer([two_stains(**OTHER_LAB | {"strength": strength})], glass, recipe)
    result = normalizer.apply(noisy(np.full((64, 64, 3), glass))).mean(axis=(0, 1))
    assert result == pytest.approx([244.5] * 3, abs=2.5)


@every_recipe
@pytest.mark.parametrize("amount", [0.2, 0.6, 1.3])
def test_eosin_alone_stays_pink_and_smooth(recipe, amount):
    image = eosin_only(amount)
    result = normalized(image, recipe)
    red, green, blue = result.mean(axis=(0, 1))
    assert red > blue > green and red > 180
    assert (pixel_noise(result) < 2 * pixel_noise(image)).all()


@pytest.mark.parametrize("strength", [0.2, 0.5, 1.8])
@pytest.mark.parametrize("first", [HAEMATOXYLIN, (0.45, 0.8, 0.42), (0.2, 0.84, 0.5)])
def test_smooth_eosin_stays_smooth_whatever_the_rest_of_the_slide(first, strength):
    image = eosin_only(0.6 * strength)
    result = fit_normalizer([two_stains(first, strength=strength)], GLASS).apply(image)
    assert (pixel_noise(result) < 2 * pixel_noise(image)).all()


@pytest.mark.parametrize("pen", ["green", "blue", "black"])
def test_a_little_ink_stays_out_of_the_fit(pen):
    inked = two_stains()
    inked[-20:] = PENS[pen]
    assert difference(fit_normalizer([inked], GLASS).apply(two_stains()), normalized(two_stains())).mean() < 1


@pytest.mark.parametrize("recipe", [*RECIPES, CLASSIC])
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.filterwarnings("error")
def test_plain_samples_survive(recipe, name):
    result = fit_normalizer([two_stains()], GLASS, recipe, "tupac").apply(PLAIN[name])
    assert (result.shape, result.dtype) == (PLAIN[name].shape, np.uint8)
    assert (result.min() > 240) == (name == "white")


def dirty_glass():
    glass = np.full((256, 256, 3), 245, np.uint8)
    glass[:, 99:103] = 70
    return glass


@pytest.mark.parametrize("stain", METHODS)
@pytest.mark.parametrize("samples", [[], [PLAIN["white"]], [dirty_glass()]])
def test_with_no_tissue_to_fit_colours_stay(stain, samples):
    normalizer = fit_normalizer(samples, (245, 245, 245), Recipe(stain=stain))
    assert difference(normalizer.apply(two_stains()[32:]), two_stains()[32:]).max() <= 1


@pytest.mark.parametrize(
    ("image", "glass"),
    [
        (two_stains((0.72, 0.64, 0.27), DAB), GLASS),
        (two_stains((0.72, 0.64, 0.27), (0.72, 0.64, 0.27)), GLASS),
        (two_stains((0.2, 0.8, 0.55), (0.8, 0.5, 0.3)), GLASS),
        (dyed((texture((256, 256), 4), (1, 1, 1))), GLASS),
        (noisy(np.multiply.outer(texture((256, 256), 4), (200, 0, 90))), (2, 2, 2)),
    ],
    ids=["dab", "counterstain", "trichrome", "grey", "fluorescence"],
)
def test_other_stains_are_refused(image, glass):
    with pytest.raises(SourceError, match="--stain=none"):
        fit_normalizer([image], glass)
    assert fit_normalizer([image], glass, Recipe(stain="none")).apply(image) is image


@pytest.mark.parametrize("haematoxylin", [HAEMATOXYLIN, (0.65, 0.7, 0.29), (0.56, 0.72, 0.41)])
@pytest.mark.parametrize("dab", [0, 1.2])
@pytest.mark.parametrize("sigma", [0, 3])
def test_haematoxylin_with_no_eosin_is_refused(haematoxylin, dab, sigma):
    with pytest.raises(SourceError, match="no eosin"):
        fit_normalizer([counterstained(haematoxylin, dab, sigma)], GLASS)


def test_brown_pigment_beside_eosin_is_h_and_e():
    image = two_stains()
    image[-12:] = dyed((np.full((12, 256), 1.2), DAB))
    red, green, blue = normalized(image)[-12:].mean(axis=(0, 1))
    assert red > green > blue


@every_recipe
@pytest.mark.parametrize("haematoxylin", [HAEMATOXYLIN, (0.65, 0.7, 0.29), (0.66, 0.68, 0.3)])
@pytest.mark.parametrize("sigma", [0, 3])
def test_a_sample_of_haematoxylin_alone_is_not_bleached(recipe, haematoxylin, sigma):
    result = fit_normalizer([two_stains()], GLASS, recipe).apply(counterstained(haematoxylin, sigma=sigma))
    assert result[..., 1].mean() < 200


def blue_toned(boost):
    """A scanner that adds contrast in blue takes blue density from pale tissue, which then seems bluer than nuclei."""
    nuclei, stroma = texture((256, 256), 8) > 0.68, texture((256, 256), 40, seed=2) > 0.7
    amount = 0.5 + texture((256, 256), 5, seed=1)
    image = dyed((amount * (0.4 + nuclei) * ~stroma, HAEMATOXYLIN), (amount * (0.1 + 0.6 * stroma), EOSIN))
    return noisy(np.minimum(image * np.array([1, 1, boost]) - (0, 0, 200 * (boost - 1)), GLASS), 0)


@pytest.mark.parametrize("stain", ["macenko", "vahadane"])
def test_nuclei_have_one_hue_whatever_the_scanner(stain):
    scans = [blue_toned(boost) for boost in (1, 1.3, 1.6)]
    assert np.ptp([nuclear_hue(normalized(scan, Recipe(stain=stain))) for scan in scans]) < 2.5


@pytest.mark.parametrize("stain", ["macenko", "vahadane"])
def test_real_nuclei_have_one_hue(sample_data, stain):
    images = [np.asarray(Image.open(path)) for path in (sample_data / "he_images/brca_m2c").glob("*.png")]
    assert len(images) == 7
    results = [normalized(image, Recipe(stain=stain), glass=None) for image in images]
    assert np.std([nuclear_hue(result) for result in results]) < 1


@pytest.mark.parametrize("stain", ["macenko", "vahadane"])
def test_near_black_nuclei_do_not_change_the_colour_of_stroma(stain):
    clean = two_stains(strength=1.5)
    clipped = clean.copy()
    clipped[..., 1][clean[..., 1] < 45] = 0  # as JPEG and a scanner's black point do
    stroma = eosin_only(1.0)
    results = [fit_normalizer([scan], GLASS, Recipe(stain=stain)).source.stains.vectors for scan in (clean, clipped)]
    np.testing.assert_allclose(*results, atol=0.03)
    red, green, blue = fit_normalizer([clipped], GLASS, Recipe(stain=stain)).apply(stroma).mean(axis=(0, 1))
    assert red > blue > green + 15


@pytest.mark.parametrize("stain", ["macenko", "vahadane"])
def test_a_slide_that_is_all_near_black_is_still_fitted(stain):
    image = two_stains()[32:] // np.array([3, 12, 4], np.uint8)
    assert normalized(image, Recipe(stain=stain)).mean() > 1.5 * image.mean()


STORED = """
{"recipe":{"stain":"macenko", "stain_fit":"slide", "macenko_alpha":1.0, "macenko_beta":0.05, "light_intensity":null,
"grayscale":false}, "fits":[[[245, 245, 245], [[[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]], [1.9705,
1.0308], [0.3941, 0.41232], [1.0, 1.0]], [[0.8366, 0.0787, -0.217], [0.4703, 0.0837, 0.1055]]], [[244, 243, 245],
[[[0.6958, 0.2948], [0.6716, 0.8689], [0.2546, 0.3976]], [1.7828, 0.9225], [0.0534, 0.6832], [1.0, 1.0]], [[0.765,
0.1863, -0.2119], [0.3168, 0.1544, 0.1158]]]]}
"""


def test_a_fit_that_was_stored_without_nuclei_gives_the_pixels_that_it_gave():
    colours = np.array([[(60, 40, 140), (170, 140, 220), (220, 130, 200)]], np.uint8)
    assert Normalizer.from_json(STORED).apply(colours).tolist() == [[[74, 32, 86], [181, 132, 190], [230, 131, 171]]]


def test_such_a_fit_refits_each_sample_as_it_did():
    stored = Normalizer.from_json(STORED.replace('"slide"', '"sample"'))
    result = stored.apply(two_stains(strength=2))
    released = [185.94, 122.05, 153.51]  # what the release that stored it gives
    assert result[32:].mean(axis=(0, 1)) == pytest.approx(released, abs=0.05)


def test_real_pale_tissue_with_colour_fringes_is_h_and_e(sample_data):
    image = np.asarray(Image.open(sample_data / "he_images/histolab_tiles/almost-white-2.png").convert("RGB"))
    assert fit_normalizer([image[:128, 384:]], (244, 244, 245)).source.stains.seen[1] == 1


@pytest.mark.parametrize("corner", [(400, 400), (100, 300), (600, 250)])
@pytest.mark.parametrize("lab", ["north", "south"])
def test_the_classic_recipe_is_within_one_level_of_the_reference(corner, lab):
    sample = section(lab)[corner[0] :, corner[1] :][:256, :256].copy()
    sample[0, :3] = [(0, 0, 0), (0, 200, 200), (255, 0, 255)]
    result = fit_normalizer([two_stains()], GLASS, CLASSIC, "tupac").apply(sample)
    assert difference(result, classic.macenko(sample)).max() <= 1


def test_grayscale_is_taken_after_normalising():
    grey = normalized(two_stains(), Recipe(grayscale=True))
    assert grey.shape == (256, 256, 1)
    assert difference(grey, classic.grayscale(normalized(two_stains()))).max() <= 1


@pytest.mark.parametrize("stain", METHODS)
def test_a_slide_fit_leaves_no_seams(stain):
    normalizer = fit_normalizer([section()], GLASS, Recipe(stain=stain))
    pieces = [normalizer.apply(piece) for piece in np.hsplit(section(), 4)]
    assert np.array_equal(np.hstack(pieces), normalizer.apply(section()))


@pytest.mark.parametrize("recipe", [*RECIPES, CLASSIC])
def test_a_stored_fit_gives_the_same_pixels_for_views_and_copies(recipe):
    view = section()[401:657, 403:659]
    normalizer = fit_normalizer([view], GLASS, recipe, "tupac")
    for restored in (Normalizer.from_json(normalizer.facts["normalizer"]), pickle.loads(pickle.dumps(normalizer))):
        assert np.array_equal(restored.apply(view.copy()), normalizer.apply(view))


@pytest.mark.parametrize("image", [np.zeros((8, 8), np.uint8), np.zeros((8, 8, 4), np.uint8), np.zeros((8, 8, 3))])
def test_only_uint8_rgb_is_taken(image):
    with pytest.raises(ValueError, match="uint8 RGB"):
        fit_normalizer([image])


@pytest.mark.parametrize("percent", [0, 1, 50, 99, 100])
def test_percentile_is_numpys(percent):
    values = np.random.default_rng(0).random(1234)
    assert percentile(values.copy(), percent) == pytest.approx(np.percentile(values, percent))


def test_imports_without_beam():
    check = "import sys, transforms.kernels.normalizer; assert 'apache_beam' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
