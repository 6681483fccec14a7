import numpy as np
import pytest
import shapely

from imaging_io.errors import SourceError
from transforms.kernels import raster
from transforms.kernels.box_search import boxes_on
from transforms.kernels.raster import Rings


def test_a_pixel_is_inside_when_shapely_says_that_its_centre_is():
    rng = np.random.default_rng(0)
    for _ in range(60):
        scribbles = (shapely.Polygon(rng.uniform(0, 100, (12, 2))) for _ in range(3))
        one, two, hole = (shapely.make_valid(each, method="structure", keep_collapsed=False) for each in scribbles)
        areas, window = {1: one - hole, 7: two}, np.append(rng.uniform(-20, 70, 2), rng.uniform(5, 120, 2))
        x, y = np.meshgrid(*(window[:2, None] + window[2:, None] * (np.arange(40) + 0.5) / 40))
        expected = np.max([value * shapely.contains_xy(area, x, y) for value, area in areas.items()], axis=0)
        assert np.array_equal(Rings.of(areas).paint(window, 40), expected)
        assert np.array_equal(Rings.of(areas).near(window[:2], window[:2] + window[2:]).paint(window, 40), expected)


def test_a_window_needs_few_points_of_a_long_outline():
    rings = Rings.of({1: shapely.Point(0, 0).buffer(1000, quad_segs=1000)}).near(np.zeros(2), np.full(2, 8))
    assert len(rings.points) < 20
    assert rings.paint(np.array([0, 0, 8, 8]), 8).all()


def test_a_centre_on_the_edge_between_two_areas_is_in_just_one():
    halves = shapely.Polygon([(1, 1), (13, 1), (1, 5)]), shapely.Polygon([(13, 1), (13, 5), (1, 5)])
    painted = sum(Rings.of({1: half}).paint(np.array([0, 0, 16, 16]), 8) for half in halves)
    assert np.array_equal(painted, np.pad(np.ones((2, 6)), ((0, 6), (0, 2))))


def test_too_many_crossings_are_refused(monkeypatch):
    monkeypatch.setattr(raster, "MAX_CROSSINGS", 15)
    with pytest.raises(SourceError, match="limit"):
        Rings.of({1: shapely.box(0, 0, 8, 8)}).paint(np.array([0, 0, 8, 8]), 8)


def test_a_point_on_an_edge_lies_on_one_sample_and_a_box_on_all_that_it_reaches():
    boxes = np.array([[10, 5, 10, 5], [0, 0, 10, 10], [8, 2, 12, 4], [20, 5, 20, 5]], float)
    samples = np.array([[0, 0, 10, 10], [10, 0, 10, 10], [0, 10, 10, 10]], float)
    assert [found.tolist() for found in boxes_on(boxes, samples)] == [[1, 2], [0, 2], []]
