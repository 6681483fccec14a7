import pickle

import numpy as np

from transforms.batch import Batch, Sample


def batch_of(*levels):
    return Batch((), samples=tuple(Sample(np.full((2, 2, 3), level, np.uint8), {}, "a.svs") for level in levels))


def levels(samples):
    return [sample.image.max() for sample in samples]


def test_changed_images_read_as_a_tuple_would_and_leave_the_originals_alone():
    batch = batch_of(1, 2, 3)
    samples = batch.map_images(lambda image: image * 2).map_images(lambda image: image + 1).samples
    assert levels(samples) == levels(samples) == levels(pickle.loads(pickle.dumps(samples))) == [3, 5, 7]
    assert (len(samples), levels([samples[-1]]), levels(samples[:2])) == (3, [7], [3, 5])
    assert levels(batch.samples) == [1, 2, 3]


def test_measuring_a_batch_changes_no_image():
    calls = []
    assert batch_of(1, 2).map_images(calls.append).pixel_bytes == 24
    assert not calls
