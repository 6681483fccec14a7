import numpy as np
import shapely

from transforms.kernels.overlap import covered_shares


def test_shares_equal_plain_intersections():
    rng = np.random.default_rng(0)
    ring = shapely.Point(500, 500).buffer(400) - shapely.Point(450, 500).buffer(150)
    areas = [ring, shapely.box(0, 0, 400, 400), shapely.Polygon([(900, 0), (1000, 1000), (950, 10)])]
    grid = [(x, y, 40, 40) for y in range(-80, 1080, 40) for x in range(-80, 1080, 40)]
    boxes = np.vstack([grid, np.hstack([rng.uniform(0, 1000, (200, 2)), rng.uniform(1, 200, (200, 2))])])
    squares = shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T)
    expected = shapely.area(shapely.intersection(shapely.union_all(areas), squares)) / shapely.area(squares)
    np.testing.assert_allclose(covered_shares(areas, boxes), expected, atol=1e-9)


def test_no_areas_or_no_boxes():
    assert covered_shares([], np.array([[0, 0, 1, 1]])).tolist() == [0]
    assert covered_shares([shapely.box(0, 0, 1, 1)], np.empty((0, 4))).tolist() == []
