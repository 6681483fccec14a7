"""The flips and quarter turns that bring an image to the standard orientation.

Patient coordinates are LPS: x grows to the patient's left, y to the back and z to the head (PS3.3 C.7.6.2.1.1).
"""

import itertools
from typing import NamedTuple

import numpy as np

_X, _Y, _Z = range(3)
# By the axis that a slice is normal to: the standard direction along a row, and that down a column.
_STANDARD = {_Z: ((1, 0, 0), (0, 1, 0)), _Y: ((1, 0, 0), (0, 0, -1)), _X: ((0, 1, 0), (0, 0, -1))}
# The patient's axes, turned by a fraction of a degree. Otherwise rounding would decide for each slice of a stack
# at exactly 45 degrees which way it goes.
_AXES = np.array([[1, 0.003, -0.005], [-0.003, 1, 0.007], [0.005, -0.007, 1]])


class Turn(NamedTuple):
    """What is done to a stored image, in this order."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    def as_stored(self, turned: np.ndarray) -> np.ndarray:
        """A view of a turned image in which its pixels lie as the file has them."""
        view = turned[:: -1 if self.upside_down else 1, :: -1 if self.mirrored else 1]
        return view.T if self.transposed else view


def nearest_axes(directions: np.ndarray) -> tuple[int, ...]:
    """For x, y and z, which of three perpendicular directions (the rows) runs most nearly along it."""
    cosines = np.abs(directions @ _AXES)
    return max(itertools.permutations(range(3)), key=lambda order: cosines[order, range(3)].sum())


def standard_turn(orientation: tuple[float, ...]) -> tuple[Turn, tuple[float, ...]]:
    """The turn for a slice with this ImageOrientationPatient, and its orientation afterwards.

    The normal of a turned axial slice points to the head, so its stack is ordered from foot to head.
    """
    across, down = np.reshape(orientation, (2, 3))
    order = nearest_axes(np.array([across, down, np.cross(across, down)]))
    wanted_across, wanted_down = _STANDARD[order.index(2)]
    if transposed := wanted_across[order.index(0)] == 0:
        across, down = down, across
    turn = Turn(transposed, bool(down @ wanted_down < 0), bool(across @ wanted_across < 0))
    turned = np.concatenate([-across if turn.mirrored else across, -down if turn.upside_down else down])
    return turn, tuple((turned + 0.0).tolist())  # adding 0 turns -0.0 into 0.0
