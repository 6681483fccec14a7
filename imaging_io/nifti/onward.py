"""Reads a compressed scan in several calls, each of which goes on where the last one stopped."""

import itertools
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from imaging_io.nifti.header import VolumeHeader
from imaging_io.nifti.reading import read_blocks

_thread = threading.local()  # holds the one file that it has left open


class Onward(NamedTuple):
    version: Hashable  # tells the file from another that has had its path
    overlap: int  # the most planes that a call shares with the last one

    def read_blocks(self, path: str, header: VolumeHeader, span: range) -> Iterator[tuple[slice, np.ndarray]]:
        """As `reading.read_blocks`, but the blocks may have planes before and after the span too."""
        key = path, header, self.version
        paused_key, blocks, recent = vars(_thread).pop("paused", (None, None, None))
        if paused_key != key or recent[0][0].start > span.start:
            blocks, recent = read_blocks(path, header, range(span.start, header.shape[0])), ()
        latest = deque[tuple[slice, np.ndarray]](maxlen=self.overlap + 1)
        for planes, block in itertools.chain(held := iter(recent), blocks):
            latest.append((planes, block))
            yield planes, block
            if span.stop <= planes.stop and span.stop < header.shape[0]:
                _thread.paused = key, blocks, [*latest, *held]
                return
