"""The table of --plan_only: which kinds of series a job would take."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import plane_name

_KINDS_SHOWN, _TEXT_SHOWN = 30, 40
_HEADINGS = ("count", "slices", "plane", "SliceThickness", "ConvolutionKernel", "SeriesDescription")


class StackKind(NamedTuple):
    plane: str
    thickness: str
    kernel: str
    description: str

    @classmethod
    def of(cls, stack: Sequence[Frame]) -> "StackKind":
        first = stack[0]
        thickness = _span([frame.traits.thickness for frame in stack if frame.traits.thickness])
        return cls(plane_name(first), thickness, first.traits.kernel, first.traits.description)


def kinds_note(stacks: Iterable[tuple[StackKind, int]]) -> str:
    """From each stack's kind and its number of slices. The commonest kinds come first."""
    slices_of = defaultdict(list)
    for kind, slices in stacks:
        slices_of[kind].append(slices)
    kinds = sorted(slices_of, key=lambda kind: (-len(slices_of[kind]), kind))
    shown, rest = kinds[:_KINDS_SHOWN], kinds[_KINDS_SHOWN:]
    rows = [_HEADINGS, *((f"{len(slices_of[k]):,}", _span(slices_of[k]), *map(_cell, k)) for k in shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if rest:
        lines.append(f"and {sum(len(slices_of[kind]) for kind in rest):,} more, of {len(rest):,} other kinds")
    return "\n".join(["Kinds of series. Choose with --plane, --min_slices, --series_filter or --best_series.", *lines])


def _span(numbers: Sequence[float]) -> str:
    ends = dict.fromkeys(f"{end(numbers):g}" for end in (min, max) if numbers)
    return "-".join(ends)


def _cell(text: str) -> str:
    """A header may hold control characters, which a terminal would obey."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[: _TEXT_SHOWN + 1])
    return f"{shown[: _TEXT_SHOWN - 3]}..." if len(shown) > _TEXT_SHOWN else shown or "-"
