import weakref

import numpy as np
import pytest

from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.geometry import Geometry
from imaging_io.volumes.scan import Scan
from transforms import Batch, HounsfieldRescale, NiftiSettings, Resize, Sample, Window
from transforms.core.batch import Outcome
from transforms.core.deferred import streaming
from transforms.volumes.on_demand import on_demand

SETTINGS = NiftiSettings(input="in", output="out", unit="volume", window="-1000:0")


def decoded(made):
    def decode(batch):
        image = np.full((2, 3, 4, 1), 524, np.int16)
        made.append(weakref.ref(image))
        scan = Scan([Calibration(True, intercept=-1024)] * 2, None, None, (2, 3, 4))
        return Batch(batch.outcomes, samples=(Sample(image, {}, "a", scan),))

    return on_demand(decode, Batch((Outcome("a"),)))


def test_no_steps_batch_holds_a_volume():
    batches = [decoded(made := [])]
    for step in (HounsfieldRescale, Window):
        batches.append(step.change(batches[-1], SETTINGS))
    (sample,) = streaming(batches[-1].samples)
    assert (sample.image == 0.5).all() and batches[-1].outcomes[0].status == "ok"
    assert [image() for image in made] == [None]


def test_a_volume_that_another_branch_has_kept_is_not_overwritten():
    stored = decoded([])
    rescaled = HounsfieldRescale.change(stored, SETTINGS)
    kept = stored.samples[0]
    assert (rescaled.samples[0].image == -500).all() and (kept.image == 524).all()


@pytest.mark.parametrize("kept_after", [None, 0, 1, 2])
def test_resize_takes_the_scans_memory_unless_a_branch_has_kept_any_steps_volume(kept_after):
    settings = NiftiSettings(input="in", output="out", unit="volume", spacing="2")
    values = np.random.default_rng(0).integers(0, 99, (9, 4, 4, 1), np.int16)
    geometry = Geometry(np.eye(3)[::-1], np.zeros(3), np.outer(range(9), (1, 0, 0)))
    read = []

    def decode(batch):
        sample = Sample(values.copy(), {}, "a", Scan([Calibration(True)] * 9, (1, 1), geometry, (9, 4, 4)))
        read.append(sample.with_array("mask", values % 3))
        return Batch(batch.outcomes, samples=read[-1:])

    batches = [on_demand(decode, Batch((Outcome("a"),)))]
    for step in (HounsfieldRescale, Window, Resize):  # this Window passes its volume on as it is
        batches.append(step.change(batches[-1], settings))
    kept = None if kept_after is None else batches[kept_after].samples[0]
    (resized,), (source,) = batches[-1].samples, read
    assert np.shares_memory(resized.image, source.image) == (kept is None)
    assert np.shares_memory(resized.arrays["mask"].values, source.arrays["mask"].values) == (kept is None)
    assert kept is None or ((kept.image == values).all() and (kept.arrays["mask"].values == values % 3).all())


def test_rescaled_slices_pass_through_resize_unkept_and_another_branch_still_gets_them():
    settings = NiftiSettings(input="in", output="out", unit="slice", size="2")
    scan = Scan([Calibration(True, intercept=-1000)], (1, 1), None, (4, 4))
    samples = tuple(Sample(np.full((4, 4, 1), value, np.int16), {}, "a", scan) for value in (1, 2))
    rescaled = HounsfieldRescale.change(Batch((Outcome("a"),), samples=samples), settings)
    resized = Resize.change(rescaled, settings)
    assert rescaled.pixel_bytes == 0
    for batch, side in ((resized, 2), (rescaled, 4)):
        assert [one.image.ravel().tolist() for one in batch.samples] == [[-999] * side**2, [-998] * side**2]
