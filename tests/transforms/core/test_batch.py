import pickle
from dataclasses import replace

import numpy as np
import pytest

from imaging_io.errors import SourceError
from transforms.core.batch import Batch, Outcome
from transforms.core.sample import Sample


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


def test_measuring_a_batch_counts_the_samples_made_and_makes_none():
    calls = []
    changed = batch_of(1, 2).map_images(lambda image: calls.append(1) or image)
    assert (batch_of(1, 2).pixel_bytes, changed.pixel_bytes, calls) == (24, 0, [])
    assert (len(changed.samples), changed.pixel_bytes) == (2, 24)


def streamed(passes, fails_in_pass=None):
    """Three samples, of which the second is dropped and counted."""

    def make():
        passes.append(1)
        yield from batch_of(1).samples
        if len(passes) == fails_in_pass:
            raise SourceError("unreadable", "The file went away.")
        yield from batch_of(3).samples
        return [Outcome("a.svs", counts={"damaged": 1})]

    return Batch((Outcome("a.svs"),)).streamed(make)


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: (levels(batch.samples), batch.outcomes[0]),
        lambda batch: (batch.outcomes[0], levels(batch.samples))[::-1],
        lambda batch: (levels(list(batch.samples)), batch.outcomes[0]),
        lambda batch: (levels((copy := pickle.loads(pickle.dumps(batch))).samples), copy.outcomes[0]),
    ],
)
def test_a_streamed_batch_is_made_once_in_whatever_order_it_is_read(read):
    batch = streamed(passes := []).map_images(lambda image: image * 2)
    assert (batch.pixel_bytes, passes) == (0, [])
    assert read(batch) == ([2, 6], Outcome("a.svs", counts={"damaged": 1}))
    assert len(passes) == 1


def test_a_step_that_reads_only_some_samples_still_passes_on_all_the_counts():
    batch = streamed([])
    assert replace(batch, samples=[next(iter(batch.samples))]).outcomes[0].counts == {"damaged": 1}


@pytest.mark.parametrize("failing", [1, 2])
def test_a_source_fails_if_any_pass_over_its_samples_is_cut_short(failing):
    batch = streamed([], fails_in_pass=failing)
    assert sorted([levels(batch.samples), levels(batch.samples)]) == [[1], [1, 3]]
    assert (batch.outcomes[0].status, batch.outcomes[0].reason) == ("failed", "unreadable")
