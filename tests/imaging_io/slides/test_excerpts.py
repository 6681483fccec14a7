import pickle
import zlib

import numpy as np
import pytest

from imaging_io.slides import open_slide, opening
from tests.slide_files import picture, swapped_profile, write_dicom_slide, write_ome, write_svs

WRITERS = {
    "svs": lambda folder: [write_svs(folder / "a.svs")],
    "jpeg2000": lambda folder: [write_svs(folder / "a.svs", codec="jpeg2000")],
    "absent tiles": lambda folder: [write_svs(folder / "a.svs", tile=48, levels=(1, 2, 4), absent={2: [1], 1: [2]})],
    "no offset table": lambda folder: write_dicom_slide(folder, table="none", fragments=2),
    "odd frames": lambda folder: write_dicom_slide(folder, codec="jpegls", tile=51),
    "profile": lambda folder: write_dicom_slide(folder, codec="raw", ICCProfile=swapped_profile()),
}


def sent(excerpt):
    return pickle.loads(pickle.dumps(excerpt))


@pytest.mark.parametrize("kind", WRITERS)
def test_an_excerpt_gives_the_same_pixels_without_the_header(tmp_path, monkeypatch, kind):
    paths = WRITERS[kind](tmp_path)
    with open_slide(paths, icc=True) as slide:
        monkeypatch.setattr(opening, "_read_header", None)
        for plane in slide.planes:
            width, height = plane.size
            boxes = np.array([[width // 3, 2, width // 5 + 1, height // 4], [width - 5, height - 5, 20, 20]])
            with open_slide(paths, True, sent(slide.excerpt(plane, boxes))) as carried:
                np.testing.assert_equal(carried.read(plane, boxes), slide.read(plane, boxes))
                narrower = sent(carried.excerpt(plane, boxes[:1]))
            with open_slide(paths, True, narrower) as carried:
                np.testing.assert_equal(carried.read(plane, boxes[:1]), slide.read(plane, boxes[:1]))


def test_a_box_outside_the_excerpt_is_still_read_right(tmp_path):
    with open_slide(path := write_svs(tmp_path / "a.svs")) as slide:
        plane, elsewhere = slide.planes[0], np.array([[400, 300, 90, 90]])
        with open_slide(path, excerpt=slide.excerpt(plane, np.array([[0, 0, 9, 9]]))) as carried:
            np.testing.assert_equal(carried.read(plane, elsewhere), slide.read(plane, elsewhere))


def test_an_excerpt_takes_a_few_bytes_for_each_tile(tmp_path):
    with open_slide(write_svs(tmp_path / "a.svs", picture(640, 640), tile=16)) as slide:
        excerpt = slide.excerpt(slide.planes[0], np.array([[0, 0, 640, 640]]))
    assert len(zlib.compress(pickle.dumps(excerpt), 1)) < 1500 + 3 * 40**2


def test_no_excerpt_is_made_that_could_not_travel(tmp_path):
    for path in write_ome(tmp_path / "a.ome.tif"), write_svs(tmp_path / "a.svs", icc=swapped_profile()):
        with open_slide(path, icc=True) as slide:
            assert slide.excerpt(slide.planes[0], np.array([[0, 0, 9, 9]])) is None
