"""The records that a series' stacks give, and the frames that each one needs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from imaging_io.dicom.frames import Frame

Stacks = Sequence[Sequence[Frame]]


class Record(NamedTuple):
    id: str
    stack: int
    level: int | None  # its slice index; None for a volume
    labels: dict[str, Any]
    patch: tuple[int, ...] | None = None  # its corner, where planning chooses among a volume's patches

    def frames(self, stacks: Stacks, neighbors: int = 0) -> dict[int, Frame]:
        """By index within the stack."""
        stack = stacks[self.stack]
        if self.level is None:
            return dict(enumerate(stack))
        span = range(max(self.level - neighbors, 0), min(self.level + neighbors + 1, len(stack)))
        return {at: stack[at] for at in span}

    def paths(self, stacks: Stacks, neighbors: int = 0) -> dict[str, None]:
        """The files of those frames, in order."""
        return {frame.path: None for frame in self.frames(stacks, neighbors).values()}


def volume_id(series_name: str, stack: int) -> str:
    return f"{series_name}_{stack}"


def list_records(stacks: Stacks, unit: str, series_name: str) -> Iterator[Record]:
    """With ids that do not depend on where the files lie. Images that share a UID are numbered."""
    seen = Counter[str]()
    for number, stack in enumerate(stacks):
        if unit == "volume":
            yield Record(volume_id(series_name, number), number, None, {})
            continue
        for index, frame in enumerate(stack):
            name = f"{series_name}_{frame.instance.sop_uid}_{frame.number}"
            seen[name] += 1
            yield Record(name if seen[name] == 1 else f"{name}_{seen[name]}", number, index, {})
