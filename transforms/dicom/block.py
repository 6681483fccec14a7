"""Reads the stored values of a unit's frames, and notes what each file held."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from imaging_io.content import Content, check_unchanged
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.pixels import read_stored
from imaging_io.errors import SourceError
from imaging_io.storage.probes import Probe, taking_probes
from transforms.core.batch import Batch, Outcome
from transforms.dicom.series import try_each
from transforms.dicom.sign import with_true_sign

_PIXEL_PROBES = 2  # of each file: its first frame, and the middle of that
_SIGN_MENDED = "Its values were read as signed, against its header, by which air would be denser than bone"


def read_block(
    batch: Batch, frames: Sequence[Frame], assumed_sign: str | None = None
) -> tuple[Batch, np.ndarray, set[str]]:
    """The batch with its outcomes brought up to date, a turned plane for each frame, and the unreadable files."""
    dtype = np.result_type(*{frame.instance.format.dtype for frame in frames})
    block, rows_of = np.empty((len(frames), *frames[0].shape), dtype), defaultdict(list)
    mended: dict[int, np.ndarray] = {}
    for row, frame in enumerate(frames):
        rows_of[frame.path].append(row)

    def read(path: str) -> list[Probe]:
        own = [frames[row] for row in rows_of[path]]
        try:
            with taking_probes() as probes:
                read_stored(own, [frames[row].turn.as_stored(block[row]) for row in rows_of[path]])
        except SourceError:  # a changed file must not pass for a broken one
            check_unchanged(path, Content.of(own[0].instance.file, [own[0].instance.header]))
            raise
        for row in rows_of[path]:
            if (values := with_true_sign(block[row], frames[row], assumed_sign)) is not None:
                mended[row] = values
        return [probe for probe in probes[path] if probe.offset >= own[0].offset][:_PIXEL_PROBES]

    found = try_each(read, {frame.path: bytes_read(frame) for frame in frames})
    if mended:
        block = block.astype(np.promote_types(dtype, np.int32))
        block[list(mended)] = list(mended.values())
    mended_files = {frames[row].path for row in mended}

    def updated(outcome: Outcome) -> Outcome:
        result = found[outcome.source]
        if isinstance(result, SourceError):
            return outcome.stopped(result)
        if outcome.source in mended_files:
            outcome = outcome.warned(_SIGN_MENDED)
        return replace(outcome, stamp=outcome.stamp.with_probes(result))

    failed = {path for path, result in found.items() if isinstance(result, SourceError)}
    return replace(batch, outcomes=tuple(map(updated, batch.outcomes))), block, failed


def bytes_read(frame: Frame) -> int:
    """From the start of a file with one frame. One more is asked for, to show where a deflated file ends."""
    return frame.offset + frame.length + 1 if frame.instance.frames == 1 else 0
