import weakref

import numpy as np

from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.scan import Scan
from transforms import Batch, HounsfieldRescale, NiftiSettings, Sample, Window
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
