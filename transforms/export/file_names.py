"""Checks that slide ids can name files, since the tools find a slide's file by the id in their tables."""

import re
from collections.abc import Iterable

from imaging_io.errors import UsageError
from imaging_io.names import caseless

_MAX_BYTES = 230  # of 255, leaving room for the extension and a temporary file's suffix
# A table cannot guard a leading =, +, - or @ against spreadsheets without changing the id.
_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f]|^\s*[=+\-@]|^\.|^\s*$")
_REMEDY = "Rename the slide's file and make the dataset again, or leave the slide out with pipelines.repack."


def check_slide_ids(ids: Iterable[str], folder: str) -> None:
    seen: dict[str, str] = {}
    for name in ids:
        if _UNSAFE.search(name) or len(name.encode()) > _MAX_BYTES:
            raise UsageError(
                f"The slide id {name!r} of {folder} cannot name both a file and a table's row. It must have no slash "
                f"or control character, not start with one of . = + - @, and fit in {_MAX_BYTES} bytes. {_REMEDY}"
            )
        if (other := seen.setdefault(caseless(name), name)) != name:
            raise UsageError(
                f"The slides {other!r} and {name!r} of {folder} would share one file on a disk that ignores letter "
                f"case. {_REMEDY}"
            )
