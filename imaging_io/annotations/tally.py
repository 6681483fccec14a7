"""Sentences that account for what was drawn: the names that were found, and what a job left out."""

from collections.abc import Mapping

from imaging_io.annotations.classes import RegionClasses

LEFT_OUT = "left_out_"  # starts a count in sources.csv. The rest of its name says what it counts, in the plural
_NAMES_SHOWN = 100


def found_note(counts: Mapping[str, int], classes: RegionClasses, counted: str) -> str:
    """For --plan_only. `counted` says what the numbers count, such as files."""
    names = sorted(counts, key=lambda name: (-counts[name], name))

    def described(name: str) -> str:
        fate = f" -> {classes.class_of(name) or 'left out'}" if classes.rules else ""
        return f"{name!r} {counts[name]:,}{fate}"

    more = f", and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"Region names, with their {counted}: {', '.join(map(described, names[:_NAMES_SHOWN])) or 'none'}{more}."


def left_out_notes(counts: Mapping[str, int]) -> list[str]:
    """From the totals of the LEFT_OUT columns."""
    parts = [f"{name.removeprefix(LEFT_OUT).replace('_', ' ')} {n:,}" for name, n in sorted(counts.items()) if n]
    return [f"Left out of the annotations: {', '.join(parts)}. sources.csv counts them by source."] if parts else []
