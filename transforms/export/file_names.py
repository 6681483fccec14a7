"""The names of slides' and volumes' files. Tools find a file by the name in their tables."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from imaging_io.errors import UsageError
from imaging_io.names import caseless

_MAX_BYTES = 230  # of 255, leaving room for the extension and a temporary file's suffix
# A table cannot guard a leading =, +, - or @ against spreadsheets without changing the id.
_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f]|^\s*[=+\-@]|^\.|^\s*$")
_CASE_LENGTH = 160  # of a longer id, a case keeps this much
# nnU-Net would take a case that ends in _seg for another's mask.
_NOT_IN_CASE = re.compile(r"[^A-Za-z0-9_.-]|^[.-]|(?<=_se)g\Z")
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


def case_names(ids: Sequence[str], folder: str) -> list[str]:
    """Each volume's id where that can name a file on any disk, and else a plain form of it with a hash."""
    if repeated := [one for one, count in Counter(ids).items() if count > 1]:
        raise UsageError(f"Several volumes of {folder} have the id {repeated[0]!r}. Have your step give each its own.")
    spellings = Counter(map(caseless, ids))

    def case_name(record_id: str) -> str:
        plain = _NOT_IN_CASE.sub("_", record_id)[:_CASE_LENGTH]
        if plain and plain == record_id and spellings[caseless(record_id)] == 1:
            return plain
        return f"{plain}_{hashlib.sha256(record_id.encode()).hexdigest()[:12]}"

    return list(map(case_name, ids))
