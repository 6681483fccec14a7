"""Decodes a worker's units in turn. One in an object store waits for the next, while its bytes are on their way."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.storage import Piece, ReadAhead
from transforms.core.batch import Batch, Unit
from transforms.core.deferred import Deferred
from transforms.core.run import Run
from transforms.core.step import Holder


class Decoder(Holder):
    def __init__(
        self,
        run: Run,
        decode: Callable[[Batch, Any], Batch],
        is_done: Callable[[Run, str], bool],
        remote_reads: Callable[[Any], Iterable[Piece]] | None,
    ) -> None:
        self._run, self._decode, self._is_done, self._remote_reads = run, decode, is_done, remote_reads
        self._held = deque[tuple[Unit, ReadAhead]]()

    def __call__(self, first: Unit) -> Iterator[Batch]:
        for unit in (first, *first.followers):
            if unit.work is None:
                yield unit.batch
            elif self._is_done(self._run, unit.batch.unit):
                yield replace(unit.batch, replayed=True)
            else:
                ahead = ReadAhead(self._remote_reads(unit.work) if self._remote_reads else ())
                self._held.append((unit, ahead))
                yield from self._decode_all_but(1 if ahead else 0)

    def release(self) -> Iterator[Batch]:
        return self._decode_all_but(0)

    def _decode_all_but(self, left: int) -> Iterator[Batch]:
        while len(self._held) > left:
            yield from self._decoded(*self._held.popleft())

    def _decoded(self, unit: Unit, ahead: ReadAhead) -> Iterator[Batch]:
        try:
            # The fused steps run while this waits at `yield`, so a worker that dies in one has this unit in hand.
            with ahead.in_use(), _working_on_unit(unit.batch):
                batch = self._decode(unit.batch, unit.work)
                if isinstance(batch.samples, Deferred) and len(self._run.branches()) > 1:
                    batch.samples.keep()  # or each writer would have them decoded anew
                yield batch
            return
        except SourceError as error:
            stopped = unit.batch.stopped(error)
        yield stopped


def _working_on_unit(batch: Batch) -> AbstractContextManager[None]:
    """Guards a unit as a whole. One of repack's has no source to fail, and must stop the job or lose records."""
    return working_on(f"unit {batch.unit} of {batch.outcomes[0].source}") if batch.outcomes else nullcontext()
