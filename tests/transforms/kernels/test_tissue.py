import cv2
import numpy as np
import pytest
from PIL import Image

from tests.stained import DAB, EOSIN, GLASS, HAEMATOXYLIN, PENS, disc, dyed, fat, line, marked, noisy, texture
from transforms.kernels.masks import grow, shrink
from transforms.kernels.tissue import MAX_OVERVIEW_PIXELS, find_tissue, overview_downsample

MPP, SHAPE = 8.0, (480, 640)
SECTION = disc(SHAPE, (240, 240), 190)


def overview(where=SECTION, strength=1.0, glass=GLASS, stains=(HAEMATOXYLIN, EOSIN)):
    amounts = where * strength * (0.1 + 0.6 * texture(SHAPE, 1)), where * strength * (0.4 + 0.5 * texture(SHAPE, 2, 1))
    return dyed(*zip(amounts, stains, strict=True), glass=glass, sigma=0.7)


def overlap(found, truth):
    return (found & truth).sum() / (found | truth).sum()


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (226, 220, 228), (232, 222, 198), (200, 204, 202)])
@pytest.mark.parametrize("strength", [0.12, 1, 1.8])
def test_finds_faded_and_dark_tissue_against_its_own_glass(glass, strength):
    found = find_tissue(overview(strength=strength, glass=glass), MPP)
    assert np.abs(np.subtract(found.glass, glass)).max() <= 1
    assert overlap(found.mask, SECTION) > 0.99
    assert not found.artefacts["ink"].any()


def test_white_filler_is_not_the_glass():
    image = overview(disc(SHAPE, (150, 240), 90), glass=(232, 225, 234))
    image[:, 300:] = 255
    found = find_tissue(image, MPP)
    assert found.glass == (232, 225, 234)
    assert overlap(found.mask, disc(SHAPE, (150, 240), 90)) > 0.99


@pytest.mark.parametrize("colour", [None, (225, 140, 175), (238, 215, 230)])
def test_a_frame_with_no_glass_is_all_tissue(colour):
    image = overview(np.ones(SHAPE)) if colour is None else noisy(np.full((*SHAPE, 3), colour))
    assert find_tissue(image, MPP).mask.all()


@pytest.mark.parametrize("shape", [SHAPE, (1, 1), (2, 700), (5, 3)])
@pytest.mark.parametrize("level", [0, 128, 200, 243, 255])
def test_a_plain_frame_has_no_tissue(shape, level):
    assert not find_tissue(noisy(np.full((*shape, 3), level), 0.7), MPP).mask.any()


def test_noisy_glass_is_not_faded_tissue():
    assert overlap(find_tissue(noisy(overview(), 3), MPP).mask, SECTION) > 0.97


def test_finds_many_small_cores():
    cores = np.any([disc(SHAPE, (x, y), 14) for x in range(30, 620, 50) for y in range(30, 460, 50)], axis=0)
    assert overlap(find_tissue(overview(cores), MPP).mask, cores) > 0.93


@pytest.mark.parametrize("mpp", [0.25, 2, 32])
def test_close_cores_stay_apart_at_any_stated_resolution(mpp):
    cores = np.any([disc(SHAPE, (x, y), 7) for x in range(100, 400, 22) for y in range(100, 300, 22)], axis=0)
    mask = find_tissue(overview(cores), mpp).mask
    assert mask[cores].mean() > 0.9
    assert not mask[~grow(cores, 2)].any()


def test_a_narrow_margin_of_glass_beside_white_filler_is_the_glass():
    image = overview(glass=(241, 235, 239))
    image[~disc(SHAPE, (240, 240), 202)] = 255
    assert overlap(find_tissue(image, MPP).mask, SECTION) > 0.99


def test_dim_glass_under_a_coverslip_is_not_faded_tissue():
    image = overview(strength=0)
    image[:, :300] = noisy(np.full((480, 300, 3), (228, 223, 229)), 0.7)
    assert not find_tissue(image, MPP).mask.any()


def test_fat_is_tissue_but_a_lumen_is_not():
    walls = np.zeros(SHAPE, bool)
    walls[::11] = walls[:, ::11] = True
    fat, lumen = disc(SHAPE, (500, 240), 120) & ~SECTION, disc(SHAPE, (200, 240), 9)
    mask = find_tissue(overview(SECTION * ~lumen + 0.15 * (walls & fat)), MPP).mask
    assert mask[shrink(fat, 12)].all()
    assert mask[lumen].mean() < 0.2


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (232, 225, 234)])
@pytest.mark.parametrize("sigma", [0, 1])
def test_fat_with_faint_walls_is_tissue_but_not_the_glass_and_dust_about_it(glass, sigma):
    dust = disc(SHAPE, (240, 240), 12) | disc(SHAPE, (445, 240), 6)
    mask = find_tissue(marked(noisy(glass - fat(SHAPE, SECTION), sigma), dust, (190, 188, 185)), MPP).mask
    assert mask[SECTION].mean() > 0.95
    assert not mask[~grow(SECTION, 12)].any()
    assert not mask[shrink(dust, 2)].any()


def test_grey_scratches_and_noisy_pink_glass_are_not_fat():
    scratched = noisy(GLASS - fat(SHAPE, SECTION, (4, 4, 4)), 0.5)
    cast = noisy(GLASS - np.multiply.outer(SECTION, (0, 2, 0)), 1)
    assert not find_tissue(scratched, MPP).mask.any()
    assert not find_tissue(cast, MPP).mask.any()


@pytest.mark.parametrize("colour", [(120, 50, 170), (160, 110, 200)])
def test_violet_pen_on_glass_is_ink(colour):
    found = find_tissue(marked(overview(), line(SHAPE, (520, 60), (560, 400), 45), colour), MPP)
    assert overlap(found.mask, SECTION) > 0.99


def test_a_needle_biopsy_of_crowded_violet_nuclei_is_not_ink():
    core = line(SHAPE, (100, 100), (500, 400), 45)
    assert find_tissue(overview(core, stains=((0.6, 0.79, 0.14),) * 2, strength=1.5), MPP).mask[core].mean() > 0.98


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize("ends", [((120, 150), (600, 330)), ((150, 200), (330, 300)), ((520, 60), (560, 400))])
def test_pen_is_ink_on_tissue_and_on_glass(pen, opaque, ends):
    stroke = line(SHAPE, *ends, 45)
    found = find_tissue(marked(overview(), stroke, PENS[pen], opaque), MPP)
    assert not found.mask[stroke].any()
    assert found.artefacts["ink"][stroke].mean() > 0.99
    assert found.mask[SECTION & ~grow(stroke, 12)].mean() > 0.99


@pytest.mark.parametrize("mpp", [0.25, 32])
@pytest.mark.parametrize("colour", [*PENS.values(), (110, 190, 150), (90, 140, 215), (235, 90, 100), (115, 112, 115)])
def test_fine_lines_and_rings_on_tissue_are_ink_at_any_stated_resolution(colour, mpp):
    ring = disc(SHAPE, (170, 200), 40) & ~disc(SHAPE, (170, 200), 28)
    marks = line(SHAPE, (130, 330), (350, 310), 7) | ring
    found = find_tissue(marked(overview(), marks, colour), mpp)
    assert not found.mask[marks].any()
    assert found.mask[SECTION & ~grow(marks, 12)].mean() > 0.99


@pytest.mark.parametrize("colour", [*PENS.values(), (235, 90, 100)])
def test_a_dot_wholly_on_tissue_is_ink(colour):
    dot = disc(SHAPE, (240, 240), 20)
    assert find_tissue(marked(overview(), dot, colour), 0.5).artefacts["ink"][dot].all()


def test_a_half_covering_blue_dot_is_ink():
    dot, image = disc(SHAPE, (240, 240), 20), overview()
    image[dot] = 0.3 * image[dot] + 0.7 * np.array([40, 70, 170])
    assert find_tissue(image, MPP).artefacts["ink"][dot].all()


def test_a_real_vessel_full_of_blood_is_not_ink(sample_data):
    image = np.asarray(Image.open(sample_data / "he_images/histolab_tiles/high-nuclei-score-level0.png").convert("RGB"))
    assert not find_tissue(image, 0.5).artefacts["ink"].any()


@pytest.mark.parametrize("pen", PENS)
def test_a_slide_with_only_pen_has_no_tissue(pen):
    image = marked(overview(strength=0), line(SHAPE, (100, 100), (500, 400), 60), PENS[pen])
    assert not find_tissue(image, MPP).mask.any()


def test_coverslip_edges_and_dust_are_not_tissue():
    edge, dust = line(SHAPE, (600, 0), (590, 479), 9), disc(SHAPE, (500, 100), 12) | disc(SHAPE, (520, 300), 3)
    found = find_tissue(marked(marked(overview(), edge, (90, 90, 85)), dust, (190, 188, 185)), MPP)
    assert overlap(found.mask, SECTION) > 0.99
    assert found.artefacts["edge"][edge].mean() > 0.95
    assert found.artefacts["dust"][dust].mean() > 0.95


@pytest.mark.parametrize("colour", [(205, 45, 65), (190, 30, 40), (70, 40, 120), (45, 25, 85), (60, 58, 135)])
@pytest.mark.parametrize("centre", [(240, 240), (400, 240)])
def test_blood_and_dense_nuclei_stay(colour, centre):
    image, patch = overview(), disc(SHAPE, centre, 50)
    image[patch] = noisy(np.multiply.outer(0.8 + 0.4 * texture(SHAPE, 1, 2), colour))[patch]
    assert find_tissue(image, MPP).mask[shrink(patch, 1)].all()


@pytest.mark.parametrize("stains", [((0.72, 0.64, 0.27), DAB), ((0.8, 0.5, 0.3),) * 2, ((0.58, 0.58, 0.58),) * 2])
def test_finds_other_stains_and_still_drops_pen(stains):
    stroke = line(SHAPE, (520, 60), (560, 400), 45)
    found = find_tissue(marked(overview(stains=stains), stroke, PENS["blue"]), MPP)
    assert overlap(found.mask, SECTION) > 0.98
    assert found.artefacts["ink"][stroke].mean() > 0.9


def test_finds_fluorescence():
    found = find_tissue(noisy(np.multiply.outer(SECTION * (15 + 60 * texture(SHAPE, 2)), (0, 1, 0.2)) + 4, 0.5), MPP)
    assert max(found.glass) <= 4
    assert overlap(found.mask, SECTION) > 0.99


def test_what_was_not_scanned_is_neither_tissue_nor_ink():
    image, absent = overview(), np.zeros(SHAPE, bool)
    absent[:, 240:] = True
    image[absent] = 0
    found = find_tissue(image, MPP, absent)
    assert overlap(found.mask, SECTION & ~absent) > 0.99
    assert not found.artefacts["ink"].any()
    assert not image[absent].any()


@pytest.mark.parametrize("level", [0, 12])
@pytest.mark.parametrize("shape", ["steps", "round", "hole", "no glass"])
def test_black_fill_is_background(shape, level):
    y, x = np.indices(SHAPE)
    fill = {
        "steps": x // 32 + y // 32 > 14,
        "round": ~disc(SHAPE, (300, 240), 200),
        "hole": (abs(x - 240) < 40) & (abs(y - 240) < 30),
        "no glass": (abs(x - 240) > 110) | (abs(y - 240) > 110),
    }[shape]
    found = find_tissue(np.where(fill[..., None], np.uint8(level), overview()), MPP)
    assert overlap(found.mask, SECTION & ~fill) > 0.97
    assert not found.artefacts["ink"].any()


@pytest.mark.parametrize("end", [(600, 330), (600, 150)])
def test_the_blackest_pen_is_not_fill(end):
    stroke = line(SHAPE, (120, 150), end, 45)
    found = find_tissue(marked(overview(), stroke, (0, 0, 0)), MPP)
    assert found.black_fill is None
    assert found.artefacts["ink"][stroke].all()


@pytest.mark.parametrize("colour", [(0, 1, 0.2), (1, 0, 1), (1, 1, 1)])
def test_the_black_around_fluorescence_is_not_fill(colour):
    signal = np.pad(40 + 150 * texture((280, 440), 2), 100)
    assert find_tissue(noisy(np.multiply.outer(signal, colour), 0), MPP).black_fill is None


def test_overview_is_coarse_for_slides_fine_for_pictures_and_bounded():
    assert overview_downsample((60_000, 45_000), 0.25, 512) == 32
    assert overview_downsample((300, 300), 0.5, 256) == 1
    assert 150_000 * 100_000 / overview_downsample((150_000, 100_000), 0.5, 32) ** 2 <= MAX_OVERVIEW_PIXELS + 1


@pytest.mark.parametrize(
    ("name", "mpp", "tissue", "not_tissue"),
    [
        ("thumbnails/diagnostic-slide-thumb-rgb.png", 40, [(150, 200)], [(108, 335), (455, 310), (200, 495)]),
        ("thumbnails/tcga-green-pen.png", 4, [(600, 400), (100, 100)], [(400, 100), (250, 550)]),
        ("thumbnails/wsi-blue-pen.png", 64, [(70, 80)], [(165, 62), (155, 105)]),
        ("thumbnails_tupac/21-rgb.png", 40, [(200, 280), (330, 350)], [(50, 500)]),
        ("thumbnails_tupac/slide-scan.png", 16, [(420, 130), (250, 220)], [(60, 180), (450, 4)]),
        ("histoprep/slide_with_ink.jpeg", 2, [(1500, 500)], [(3850, 800), (3850, 900)]),
        ("histolab_tiles/high-nuclei-score-red-pen-level1.png", 2, [(100, 400)], [(260, 80)]),
    ],
)
@pytest.mark.parametrize("assumed", [None, 0.5])
def test_real_slides_at_model_labelled_points(sample_data, name, mpp, assumed, tissue, not_tissue):
    mpp = assumed or mpp
    image = np.asarray(Image.open(sample_data / "he_images" / name).convert("RGB"))
    shrunk = 1 / overview_downsample(image.shape[1::-1], mpp, 256)
    mask = find_tissue(cv2.resize(image, None, fx=shrunk, fy=shrunk, interpolation=cv2.INTER_AREA), mpp / shrunk).mask
    found = [mask[int(y * shrunk), int(x * shrunk)] for x, y in tissue + not_tissue]
    assert found == [True] * len(tissue) + [False] * len(not_tissue)
