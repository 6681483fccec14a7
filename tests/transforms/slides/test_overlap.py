import threading

import pytest

from imaging_io import guard
from imaging_io.storage import FileInfo
from transforms.core.batch import Batch
from transforms.slides.overlap import Planners
from transforms.slides.read import SlideSource


def given_after_each(megabytes, folder="s3://scans", may_overlap=True):
    """After each source and at the end, which came out: by size, and negative if planned on the caller's thread."""
    caller = threading.current_thread()
    planners = Planners(lambda s: (s.files[0].size >> 20) * (-1) ** (threading.current_thread() is caller), may_overlap)
    sources = [SlideSource(Batch(()), (FileInfo(f"{folder}/a.svs", size << 20, 0),)) for size in megabytes]
    return [*(list(planners(source)) for source in sources), list(planners.release())]


def test_slides_overlap_up_to_a_number_and_a_size():
    assert given_after_each(range(1, 14)) == [*[[]] * 12, [1], list(range(2, 14))]
    assert given_after_each([100, 101, 102, 300, 1]) == [[], [], [100], [101, 102, -300], [], [1]]


@pytest.mark.parametrize("cause", ["a disk", "annotations", "a dead worker"])
def test_otherwise_they_are_planned_one_at_a_time(cause, monkeypatch):
    monkeypatch.setattr(guard, "_watch", None)  # restored afterwards
    guard.watch({}, print if cause == "a dead worker" else None)
    folder = "/scans" if cause == "a disk" else "s3://scans"
    assert given_after_each([1, 2], folder, may_overlap=cause != "annotations") == [[-1], [-2], []]
