import numpy as np

from imaging_io.slides import open_slide
from tests.slide_files import picture, write_svs
from transforms import SlideSettings
from transforms.slides.plan import read_patches
from transforms.slides.scale import choose_scale


def test_a_stain_patch_is_its_sample_less_the_slivers_of_stored_tiles(tmp_path):
    pixels = picture(700, 300)
    with open_slide([write_svs(tmp_path / "a.svs", pixels, codec="deflate", tile=128)]) as slide:
        scale = choose_scale(slide, None, SlideSettings(input="in", output="out", sample_size=150))
        patches = read_patches(slide, scale, np.arange(4))
    # The samples start at 0, 150, 300 and 450, and a stored tile stays if they take at least 64 pixels of it.
    for patch, (left, right) in zip(patches, [(0, 128), (150, 256), (300, 450), (512, 600)], strict=True):
        np.testing.assert_array_equal(patch, pixels[:128, left:right])
