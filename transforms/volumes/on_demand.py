"""Volumes are made only when the writer, or a step of the user's own, asks for them.

Beam keeps each step's input until that step's next element comes. Batches that held their volumes would so keep a
copy for every step, and all of the last scan's beside the next one's.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from imaging_io.guard import within_memory
from transforms.core.batch import Batch, Outcome
from transforms.core.chain import PixelStep
from transforms.core.deferred import Deferred, streaming
from transforms.core.sample import Sample
from transforms.volumes.settings import VolumeSettings


def on_demand(change: Callable[..., Batch], batch: Batch, *arguments: Any) -> Batch:
    """The batch with the samples and outcomes that `change(batch, *arguments)` will give."""

    def make() -> Generator[Sample, None, Sequence[Outcome]]:
        with within_memory():
            changed = change(batch, *arguments)
        yield from changed.samples
        return changed.outcomes

    return batch.deferred(make)


class VolumeStep(PixelStep[VolumeSettings]):
    """A step that changes slices at once, and volumes on demand."""

    @staticmethod
    def apply(batch: Batch, settings: VolumeSettings, is_own: bool) -> Batch:
        """`is_own` says that the step before ran for this call alone.

        Only after a reader does that free the pixels to be overwritten: a later step may pass on another branch's.
        """
        raise NotImplementedError

    @classmethod
    def change(cls, batch: Batch, settings: VolumeSettings) -> Batch:
        return (
            on_demand(cls._make_and_apply, batch, settings) if _is_unmade(batch) else cls.apply(batch, settings, False)
        )

    @classmethod
    def _make_and_apply(cls, batch: Batch, settings: VolumeSettings) -> Batch:
        is_own = _is_unmade(batch)  # another branch of the pipeline may have made and kept them since
        made = replace(batch, samples=tuple(streaming(batch.samples)), outcomes=tuple(batch.outcomes))
        return cls.apply(made, settings, is_own) if made.samples else made


def _is_unmade(batch: Batch) -> bool:
    return isinstance(batch.samples, Deferred) and batch.samples.kept is None
