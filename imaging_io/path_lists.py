"""Reads a list of inputs: one path a line, or a manifest of the Imaging Data Commons, which is a script for s5cmd."""

import re
from typing import NamedTuple

from imaging_io import storage
from imaging_io.errors import UsageError

LIST_SUFFIXES = (".txt", ".s5cmd")
# `cp s3://bucket/series/* .`, with any flags, quotes and destination.
_COPY = re.compile(r"""(?:cp|sync)\s+(?:--?\S+\s+)*(?:"(\w+://.+?)"|'(\w+://.+?)'|(\w+://\S+))(?:\s.*)?""", re.I)
# s5cmd spells every bucket s3://. That it lies on Google is said by the command in the header, or by the file's name.
_GOOGLE_HEADER = re.compile(r"#.*--endpoint-url[\s=]+https://storage\.googleapis\.com", re.I)
_GOOGLE_NAME = re.compile(r"[-_]gcs( ?\(\d+\))?\.s5cmd$", re.I)


class Line(NamedTuple):
    number: int
    entry: str  # a file, a folder or a glob


def read_path_list(path: str) -> list[Line]:
    """The entries, without blank lines and comments."""
    try:
        texts = [text.strip() for text in storage.read_bytes(path).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    is_on_google = bool(_GOOGLE_NAME.search(path)) or any(map(_GOOGLE_HEADER.match, texts))
    lines = (Line(number, _entry(text, is_on_google)) for number, text in enumerate(texts, 1))
    return [line for line in lines if line.entry and not line.entry.startswith("#")]


def names_remote_files(entry: str) -> bool:
    """Whether an entry of --input lies in an object store, or is a list that starts with one that does."""
    if storage.is_remote(path := storage.absolute(entry.strip())):
        return True
    if not (path.lower().endswith(LIST_SUFFIXES) and storage.stat(path)):
        return False
    return any(storage.is_remote(line.entry) for line in read_path_list(path)[:1])


def _entry(text: str, is_on_google: bool) -> str:
    if not (copy := _COPY.fullmatch(text) or _COPY.fullmatch(text.strip('"'))):
        return text.strip('"')
    source = next(filter(None, copy.groups()))
    return re.sub("^s3://", "gs://", source) if is_on_google else source
