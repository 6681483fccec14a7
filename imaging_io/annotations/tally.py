"""Sentences that account for what was drawn: the names that were found, and what a job left out or refused."""

from collections.abc import Iterable, Mapping

from imaging_io.annotations.classes import RegionClasses
from imaging_io.errors import SourceError

LEFT_OUT = "left_out_"  # starts a count in sources.csv. The rest of its name says what it counts, in the plural
NAMES_NOTED = 20  # in a message; a plan lists more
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


def quoted_names(names: Iterable[str]) -> str:
    """The first few. They come from files, so they may hold commas, line breaks or a terminal's control codes."""
    return ", ".join(map(repr, sorted(names)[:NAMES_NOTED]))


def two_annotations(one: str, other: str, name: str) -> SourceError:
    return SourceError(
        "two_annotations",
        f"Both {one} and {other} draw {name!r} on this scan. Choose one: leave the other out with --exclude.",
    )


def unannotated_error(choice: str, cause: str, remedy: str = "Add one", sources: str = "scans") -> SourceError | None:
    """For a source with no annotation, by --unannotated. `cause` is a sentence that says what was looked for."""
    if choice == "keep":
        return None
    return SourceError(
        "no_annotations",
        f"{cause} {remedy}, or pass --unannotated=skip to leave such {sources} out, or --unannotated=keep if nothing "
        "was drawn on them.",
        "skipped" if choice == "skip" else "failed",
    )
