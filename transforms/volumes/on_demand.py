"""Volumes are made only when the writer, or a step of the user's own, asks for them.

Beam keeps each step's input until that step's next element comes. Batches that held their volumes would so keep a
copy for every step, and all of the last scan's beside the next one's.
"""

import weakref
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from imaging_io.guard import within_memory
from transforms.core.batch import Batch, Outcome
from transforms.core.chain import PixelStep
from transforms.core.deferred import Deferred, streaming
from transforms.core.sample import Sample
from transforms.volumes.settings import VolumeSettings

_made_from = weakref.WeakKeyDictionary[Sequence[Sample], Sequence[Sample]]()  # the input of each step, by its output


def on_demand(change: Callable[..., Batch], batch: Batch, *arguments: Any) -> Batch:
    """The batch with the samples and outcomes that `change(batch, *arguments)` will give."""

    def make() -> Generator[Sample, None, Sequence[Outcome]]:
        with within_memory():
            changed = change(batch, *arguments)
        yield from changed.samples
        return changed.outcomes

    later = batch.deferred(make)
    _made_from[later.samples] = batch.samples
    return later


class VolumeStep(PixelStep[VolumeSettings]):
    """A step that changes volumes on demand."""

    @staticmethod
    def apply(batch: Batch, settings: VolumeSettings, is_own: bool) -> Batch:
        """`is_own` says that the reader and all later steps ran for this call alone: the pixels may be overwritten."""
        raise NotImplementedError

    @classmethod
    def change(cls, batch: Batch, settings: VolumeSettings) -> Batch:
        if settings.unit == "volume" and _is_unmade(batch):
            return on_demand(cls._make_and_apply, batch, settings)
        return cls.apply(batch, settings, False)

    @classmethod
    def _make_and_apply(cls, batch: Batch, settings: VolumeSettings) -> Batch:
        is_own = _are_unshared(batch.samples)
        made = replace(batch, samples=tuple(streaming(batch.samples)), outcomes=tuple(batch.outcomes))
        return cls.apply(made, settings, is_own) if made.samples else made


def _is_unmade(batch: Batch) -> bool:
    return isinstance(batch.samples, Deferred) and batch.samples.kept is None


def _are_unshared(samples: Sequence[Sample]) -> bool:
    """Another branch of the pipeline may have made and kept them, or earlier ones that a step passes on as they are."""
    if not isinstance(samples, Deferred):
        return not samples  # a reader starts from none
    return samples.kept is None and samples in _made_from and _are_unshared(_made_from[samples])
