"""Expands --input (files, folders, globs and .txt lists) into files."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.storage import FileInfo

_WILDCARD = re.compile(r"[*?\[]")


def list_files(inputs: Sequence[str], exclude: Sequence[str] = (), output: str | None = None) -> list[FileInfo]:
    """Every file named, once, sorted by path. What lies in the job's own `output` folder is not input."""
    found = {file.path: file for entry in _entries(inputs) for file in _expand(entry)}
    inside_output = f"{storage.absolute(output)}/" if output else ()
    files = [
        found[path] for path in sorted(found) if not (path.startswith(inside_output) or is_excluded(path, exclude))
    ]
    if not files:
        raise UsageError(f"All {len(found)} files of --input are left out by --exclude or lie inside --output.")
    return files


def check_inputs(inputs: Sequence[str]) -> list[str]:
    """The launcher's cheap check that each entry names a file. Returns the entries as any worker can read them."""
    entries = [storage.absolute(entry.strip()) for entry in _entries(inputs)]
    for entry in entries:
        next(_expand(entry))
    return entries


def as_file(file: FileInfo | str) -> FileInfo:
    """Lets a pipeline of a user's own start from plain paths."""
    if isinstance(file, FileInfo):
        return file
    if found := storage.stat(storage.absolute(os.fspath(file))):
        return found
    raise UsageError(f"{file} is not a file. To expand folders and globs, use ListInputs.")


def is_excluded(path: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the whole path, its end, or a folder on the way."""
    return any(
        fnmatch.fnmatchcase(f"/{path}/", f"*/{spelling.strip('/')}/*")
        for pattern in patterns
        for spelling in (pattern.strip(), storage.absolute(pattern), pattern.replace("[", "[[]"))
    )


def _entries(inputs: Sequence[str]) -> Sequence[str]:
    """The flag is cut at commas, but a comma may be part of one name."""
    whole = ",".join(inputs)
    return [whole] if len(inputs) > 1 and os.path.exists(storage.absolute(whole)) else inputs


def _expand(entry: str) -> Iterator[FileInfo]:
    path = storage.absolute(entry.strip())
    is_list = path.lower().endswith(".txt") and storage.stat(path)
    files = _listed(path) if is_list else _matches(path)
    if (first := next(files, None)) is None:
        cause = "lists no file" if is_list else "matches no file"
        raise UsageError(f"--input: {path} {cause}. Give files, folders, globs or a .txt list of them.")
    yield first
    yield from files


def _listed(list_path: str) -> Iterator[FileInfo]:
    """One entry a line. A relative one is looked for beside the list, then in the working folder."""
    try:
        lines = storage.read_bytes(list_path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"{list_path} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        entry = line.strip().strip('"')
        if not entry or entry.startswith("#"):
            continue
        is_whole = storage.is_remote(entry) or entry.startswith(("/", "~"))
        beside = entry if is_whole else storage.join(posixpath.dirname(list_path), entry)
        found = (
            [] if "\0" in entry else list(_matches(storage.absolute(beside))) or list(_matches(storage.absolute(entry)))
        )
        if not found:
            raise UsageError(
                f"{list_path}, line {number}: {entry!r} matches no file. "
                "The list must be UTF-8 with one path a line; mend the line, or start it with #."
            )
        yield from found


def _matches(path: str) -> Iterator[FileInfo]:
    """The file or folder of that very name; failing that, what it matches as a glob."""
    files = storage.files_at(path)
    if first := next(files, None):
        yield first
        yield from files
    elif _WILDCARD.search(path):
        yield from _glob(path)


def _glob(pattern: str) -> Iterator[FileInfo]:
    parts = pattern.split("/")
    fixed = 0
    while fixed < len(parts) - 1 and (
        not _WILDCARD.search(parts[fixed]) or os.path.isdir("/".join(parts[: fixed + 1]))
    ):
        fixed += 1
    for file in storage.walk("/".join(parts[:fixed]) or "/"):
        if _parts_match(file.path.split("/")[fixed:], parts[fixed:]):
            yield file


def _parts_match(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """`**` stands for any number of folders, and a matched folder brings all that it holds. Case is ignored."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _parts_match(names, patterns[1:]) or _parts_match(names[1:], patterns)
    return fnmatch.fnmatchcase(names[0].lower(), patterns[0].lower()) and _parts_match(names[1:], patterns[1:])
