"""Reads a header in one step where its elements lie just as in a recent one, as most of a series' do.

An element's head is its tag, VR and length. The heads alone decide how a header is walked, so a header that has all
of another's heads in the same places has its values in the same places too.
"""

import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence

from imaging_io.dicom.elements import Found

_KEPT = 32  # a series has several shapes, since its numbers and UIDs differ in length

Span = tuple[int, int]  # a start and an end


class HeaderShape:
    """What a walk of `data` met.

    `heads` ends with that of the element at which it stopped, whose tag and length are `stopped_by`. `starts` says
    where the value of each `found` element starts.
    """

    def __init__(
        self,
        data: bytes,
        heads: Sequence[Span],
        stopped_by: tuple[int, int],
        found: Mapping[int, Found],
        starts: Mapping[int, int],
    ) -> None:
        self.last_head, self.stopped_by = heads[-1], stopped_by
        self._pick_heads = _picker(heads).unpack_from
        self._heads = self._pick_heads(data)
        self._tags = sorted(found, key=starts.__getitem__)
        self._pick_values = _picker((starts[tag], starts[tag] + len(found[tag][0])) for tag in self._tags).unpack_from
        self._encodings = list(zip(*(found[tag][1:] for tag in self._tags), strict=True))

    def fits(self, data: bytes) -> bool:
        return data.startswith(self._heads[-1], self.last_head[0]) and self._pick_heads(data) == self._heads

    def found_in(self, data: bytes) -> dict[int, Found]:
        return dict(zip(self._tags, zip(self._pick_values(data), *self._encodings, strict=True), strict=True))


class RecentShapes:
    """Of the walks that want the same elements. Threads may share it."""

    def __init__(self) -> None:
        self._shapes: list[HeaderShape] = []

    def add(self, shape: HeaderShape) -> None:
        self._shapes = [shape, *self._shapes[: _KEPT - 1]]

    def fitting(self, data: bytes) -> HeaderShape | None:
        return next((shape for shape in self._shapes if shape.fits(data)), None)


def _picker(spans: Iterable[Span]) -> struct.Struct:
    pairs = itertools.pairwise([(0, 0), *spans])
    return struct.Struct("".join([f"{start - before}x{end - start}s" for (_, before), (start, end) in pairs]))
