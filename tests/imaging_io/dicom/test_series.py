import random

import pytest
from pydicom import uid

from imaging_io.dicom.copies import find_copies
from imaging_io.dicom.frames import SliceGrid
from imaging_io.dicom.series import geometry, geometry_warnings, stacks
from imaging_io.volumes.calibration import Calibration
from tests.dicom_files import frames_of, noise, write_dicom


@pytest.fixture
def frame(tmp_path):
    (base,) = frames_of(write_dicom(tmp_path / "a", noise()))

    def make(number, z, acquisition=0, time=0, **changes):
        changes = {"position": (0, 0, z), "phase": (time, 0, 0, acquisition), **changes}
        return base._replace(instance_number=number, **changes)

    return make


def numbers(frames):
    """The instance numbers in each stack, which must not depend on the order of the input."""
    orders = (random.Random(seed).sample(frames, len(frames)) for seed in range(5))
    first, *others = ([[frame.instance_number for frame in stack] for stack in stacks(order)] for order in orders)
    assert all(other == first for other in others)
    return first


def test_order_is_by_position_along_the_normal(frame):
    assert numbers([frame(1, 5), frame(2, -5), frame(3, 0)]) == [[2, 3, 1]]
    sagittal = SliceGrid((0, 1, 0, 0, 0, -1), (1, 1))  # its normal points to -x
    assert numbers([frame(n, 0, position=(n, 0, n), plane=sagittal) for n in range(3)]) == [[2, 1, 0]]


def test_an_acquisition_number_that_rises_with_each_slice_does_not_split(frame):
    assert numbers([frame(n, n, acquisition=n) for n in range(3)]) == [[0, 1, 2]]
    assert numbers([frame(n, n, acquisition=n % 7) for n in range(21)]) == [list(range(21))]
    assert numbers([frame(n, n % 3, acquisition=n) for n in range(6)]) == [[0, 1, 2], [3, 4, 5]]


def test_phases_at_the_same_positions_are_separate_stacks(frame):
    assert numbers([frame(n, n // 2, time=2 - n % 2) for n in range(4)]) == [[1, 3], [0, 2]]
    assert numbers([frame(n, n // 2) for n in range(6)]) == [[0, 2, 4], [1, 3, 5]]
    longer_second = [frame(1, 1, 1), frame(2, 2, 1), frame(3, 0, 2), frame(4, 1, 2), frame(5, 2, 2)]
    assert numbers(longer_second) == [[1, 2], [3, 4, 5]]
    assert numbers([frame(n, z) for n, z in enumerate([0, 1, 0.001, 1.001, 2])]) == [[0, 1], [2, 3, 4]]


def test_another_orientation_is_another_stack_but_rounding_is_not(frame):
    rounded, coronal = SliceGrid((1, 0, 0, 0, 0.99999, 0.00001), (1.00001, 1)), SliceGrid((1, 0, 0, 0, 0, -1), (1, 1))
    assert numbers([frame(0, 0), frame(1, 1, plane=rounded), frame(2, 2, plane=coronal)]) == [[0, 1], [2]]


def test_without_positions_instance_order_holds(frame):
    frames = [frame(n, 0, position=None) for n in (2, 10, 1)]
    assert numbers(frames) == [[1, 2, 10]]
    assert geometry_warnings(frames) == ["No positions, so slices are in instance order"]


def test_warnings(frame):
    assert geometry_warnings([frame(n, round(n * 0.625, 2)) for n in range(9)]) == []
    assert geometry_warnings([frame(z, z) for z in (0, 2, 4, 8, 10)]) == [
        "Uneven gaps of 2 to 4 mm: 1 slice(s) seem to be missing"
    ]
    assert geometry_warnings([frame(n, n + 0.02 * max(n - 50, 0)) for n in range(100)])  # the drift adds up
    tilted = SliceGrid((1, 0, 0, 0, 0.8660254, -0.5), (1, 2))
    assert geometry_warnings([frame(z, z, plane=tilted) for z in range(3)]) == [
        "Pixels are not square (1 x 2 mm)",
        "Gantry tilt of 30.0 degrees",
    ]


def test_a_copy_has_the_same_place_and_pixels(tmp_path):
    def file(name, pixels, *args, **elements):
        return write_dicom(tmp_path / name, pixels, *args, **{"SOPInstanceUID": "1.9", **elements})

    cut = file("cut", noise())
    cut.write_bytes(cut.read_bytes()[:-10])
    files = [cut, file("first", noise()), file("plain", noise()), file("recoded", noise(), uid.JPEGLSLossless)]
    files += [file("pixels", noise(1)), file("place", noise(), z=1), file("uid", noise(), SOPInstanceUID="1.8")]
    found = find_copies([frames_of(path) for path in files])
    assert {path.rpartition("/")[2]: error.reason for path, error in found.items()} == {
        "cut": "truncated",
        "plain": "duplicate",
        "recoded": "duplicate",
        "uid": "duplicate",
    }


def test_phases_are_not_copies_even_where_they_are_blank(tmp_path, monkeypatch):
    def file(name, pixels, z):
        return frames_of(write_dicom(tmp_path / name, pixels, z=z))

    air = noise(high=1)
    anatomy = [file(f"anatomy {phase}", noise(phase), 0) for phase in range(2)]
    found = find_copies([*anatomy, *(file(f"air {n}", air, 1) for n in range(3))])
    assert [path.rpartition("/")[2] for path in found] == ["air 2"]
    monkeypatch.delattr("imaging_io.dicom.copies.read_stored")  # telling phases apart takes no decoding
    assert find_copies(anatomy) == {}


@pytest.mark.parametrize(
    ("heights", "acquisitions", "expected"),
    [
        ([0, 2, 4, 1, 3, 5], [1, 1, 1, 2, 2, 2], [[0, 1, 2], [3, 4, 5]]),
        ([0, 2, 4, 6, 3, 5, 7, 9], [0] * 8, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ([0, 2, 4, 6, 8, 10, 1, 3, 5], [1, 1, 1, 2, 2, 2, 3, 3, 3], [[0, 1, 2, 3, 4, 5], [6, 7, 8]]),
        ([0, 2, 4, 5, 7, 9], [1, 1, 1, 2, 2, 2], [[0, 1, 2, 3, 4, 5]]),
        ([0, 2, 4, 3.5, 5.5, 7.5], [1, 1, 1, 2, 2, 2], [[0, 1, 3, 2, 4, 5]]),
        ([0, 2, 4, 4, 6, 8], [1, 1, 1, 2, 2, 2], [[0, 1, 2, 4, 5], [3]]),
        ([8, 6, 4, 4, 2, 0], [1] * 6, [[5, 4, 2, 1, 0], [3]]),
        ([0, 2, 6, 8, 4], [1, 1, 1, 1, 2], [[0, 1, 4, 2, 3]]),
        ([0, 2, 4, 1, 3, 5], [0] * 6, [[0, 3, 1, 4, 2, 5]]),
    ],
    ids=["woven", "unnumbered", "three", "following", "crossing", "touching", "retaken", "hole filled", "no evidence"],
)
def test_passes_are_apart_and_acquisitions_that_follow_are_one(frame, heights, acquisitions, expected):
    assert numbers([frame(n, z, acquisitions[n]) for n, z in enumerate(heights)]) == expected


def test_times_tell_passes_apart_but_interleaved_mr_is_one_volume(frame):
    heights = list(enumerate([0, 2, 4, 1, 3, 5]))
    assert numbers([frame(n, z)._replace(time=101500 + n) for n, z in heights]) == [[0, 1, 2], [3, 4, 5]]
    assert numbers([frame(n, z, n // 3, calibration=Calibration(False)) for n, z in heights]) == [[0, 3, 1, 4, 2, 5]]


@pytest.mark.parametrize(
    ("heights", "expected"),
    [
        ([0, 1, 2, 3, 8, 13, 18, 23], []),
        ([0, 1, 2, 3, 8, 13], []),
        ([0, 4, 8, 9, 16, 23], []),
        ([0, 1, 2, 5, 6, 10, 11], [4]),
        ([0, 1, 2, 50, 98, 99, 100], [2, 3]),
        ([0, 200, 201], [0]),
    ],
)
def test_a_change_of_step_is_no_long_gap(frame, heights, expected):
    assert geometry([frame(z, z) for z in heights]).long_gaps(2) == expected


def test_a_stack_at_45_degrees_is_turned_as_one(tmp_path):
    cosines = [(0.707106, 0.707108), (0.707108, 0.707106)]
    paths = (
        write_dicom(tmp_path / f"{z}", noise(z), z=z, ImageOrientationPatient=[a, b, 0, -b, a, 0])
        for z, (a, b) in enumerate(cosines)
    )
    assert len(stacks(frames_of(path)[0] for path in paths)) == 1
