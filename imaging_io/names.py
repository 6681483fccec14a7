"""Matches the names of columns, classes and files, however they are spelled."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable

from imaging_io.errors import UsageError


def caseless(name: str) -> str:
    """The same in any letter case, and with an accent stored apart from its letter, as macOS stores it."""
    return unicodedata.normalize("NFC", name).casefold()


@functools.lru_cache(maxsize=1024)  # the same few names are compared for each source
def loose(name: str) -> str:
    """A column's name without the letter case, spaces and punctuation in which its spellings differ."""
    return re.sub(r"[\s_.\-]+", "", caseless(name))


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of this very name, else the only one that is spelled loosely alike."""
    wanted = loose(name)
    alike = [column for column in columns if loose(column) == wanted]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def require_column(name: str, columns: Collection[str], flag: str, path: str) -> str:
    if (found := find_column(name, columns)) is None:
        near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, columns, n=1))
        raise UsageError(f"{path} has no column {name}, which {flag} names.{near or ' Check the spelling.'}")
    return found
