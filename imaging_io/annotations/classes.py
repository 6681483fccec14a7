"""Which class a drawn region belongs to, however its name is spelled."""

import fnmatch
import glob
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from imaging_io.errors import UsageError
from imaging_io.names import caseless

if TYPE_CHECKING:
    import numpy as np

BACKGROUND = "background"  # the class of a mask's 0
MAX_MASK_CLASSES = 255


class Painted(NamedTuple):
    """The pixels of a plane that a region covers, within a box."""

    top: int
    left: int
    inside: "np.ndarray"  # of bool


@dataclass(frozen=True)
class RegionClasses:
    """--roi_classes. With no rules, each name that is found is a class."""

    rules: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a class, and globs for its regions' names

    @classmethod
    def parse(cls, items: Sequence[str]) -> Self:
        """From NAME, which is no glob, or NAME=PATTERN|PATTERN."""
        rules: dict[str, tuple[str, tuple[str, ...]]] = {}
        for item in items:
            name, has_patterns, text = (part.strip() for part in item.partition("="))
            patterns = tuple(part.strip() for part in text.split("|")) if has_patterns else (glob.escape(name),)
            if not name or not all(patterns):
                raise UsageError(f"--roi_classes takes NAME or NAME=PATTERN|PATTERN, as in tumour=GTV*, not {item!r}.")
            name, earlier = rules.get(caseless(name), (name, ()))
            rules[caseless(name)] = name, (*earlier, *map(caseless, patterns))
        return cls(tuple(rules.values()))

    def class_of(self, region: str) -> str | None:
        """The last class that matches, or None for a region that is left out."""
        if not self.rules:
            return region
        name = caseless(region.strip())
        matching = (one for one, patterns in self.rules[::-1] if any(fnmatch.fnmatchcase(name, p) for p in patterns))
        return next(matching, None)

    def of_mask(self, found: Iterable[str], known: Sequence[str] = ()) -> tuple[str, ...]:
        """The class of each value of a mask, from 0. Where classes overlap, the later one wins.

        Without rules, the `known` classes of an earlier dataset keep their values.
        """
        names = [name for name, _ in self.rules] or [*known, *sorted(set(found).difference(known), key=_in_order)]
        if len(names) > MAX_MASK_CLASSES:
            raise UsageError(
                f"A mask holds up to {MAX_MASK_CLASSES} classes, not {len(names):,}. Choose or merge them with "
                "--roi_classes."
            )
        return BACKGROUND, *names


def _in_order(name: str) -> tuple[float, str]:
    """A label map's values come first and by number, so that one which counts from 1 keeps them past 9."""
    return float(name) if name.isdecimal() else math.inf, name
