import numpy as np

from transforms.kernels.overlay import class_colour, draw_boxes, draw_mask


def test_a_mask_of_another_scale_is_outlined_and_tinted_in_place():
    mask = np.zeros((10, 10), np.uint8)
    mask[2:6, 4:9] = 2
    drawn = draw_mask(np.zeros((20, 20), np.uint8), mask)
    assert np.array_equal(drawn.any(2), np.kron(mask, np.ones((2, 2))) > 0)
    assert tuple(drawn[4, 8]) == class_colour(2) != tuple(drawn[8, 12])


def test_a_box_is_drawn_on_its_own_pixels():
    picture = np.zeros((20, 20, 3), np.uint8)
    rows, columns = np.nonzero(draw_boxes(picture, np.array([3, 5, 9, 12]), [1]).any(2))
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (3, 5, 8, 11)
    assert not picture.any()
