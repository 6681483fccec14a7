"""Expands --input (files, folders, globs and .txt lists) into files."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from imaging_io import storage
from imaging_io.errors import SourceError, UsageError
from imaging_io.storage import FileInfo
from imaging_io.storage.local import CIRCLE, FORBIDDEN, PASSED_OVER

_WILDCARD = re.compile(r"[*?\[]")
_Wanted = Callable[[str], bool]  # of a path; a folder that is not wanted is not entered


def list_files(inputs: Sequence[str], exclude: Sequence[str] = (), output: str | None = None) -> list[FileInfo]:
    """Every file named, once, sorted by path. What lies in the job's own `output` folder is not input.

    What could not be listed as a file is among them, and `obstacle_error` says why.
    """
    is_wanted = _wanted(exclude, output)
    found = {file.path: file for entry in _entries(inputs) for file in _expand(entry, is_wanted)}
    if not (files := [found[path] for path in sorted(found) if is_wanted(path)]):
        raise UsageError("All files of --input are left out by --exclude or lie inside --output.")
    return files


def check_inputs(inputs: Sequence[str], exclude: Sequence[str] = ()) -> list[str]:
    """The launcher's cheap check that each entry names a file. Returns the entries as any worker can read them."""
    entries = [storage.absolute(entry.strip()) for entry in _entries(inputs)]
    for entry in entries:
        next(_expand(entry, _wanted(exclude, None)))
    return entries


def obstacle_error(file: FileInfo) -> SourceError:
    """For the row of an entry that has an `obstacle`, and so must not be opened."""
    if file.obstacle == CIRCLE:
        return SourceError("not_a_file", "A link to a folder that it lies in, whose files are listed once.", "skipped")
    if file.obstacle != FORBIDDEN:
        return SourceError("not_a_file", "A pipe, a socket or a device.", "skipped")
    if posixpath.basename(file.path) == "lost+found":
        return SourceError("no_permission", "The filesystem's own folder, which may not be read.", "skipped")
    return SourceError(
        "no_permission", "It may not be read, and may hold scans. Mend its permissions, or leave it out with --exclude."
    )


def _wanted(exclude: Sequence[str], output: str | None) -> _Wanted:
    inside_output = f"{storage.absolute(output)}/" if output else ()
    return lambda path: not (f"{path}/".startswith(inside_output) or is_excluded(path, exclude))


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


def _expand(entry: str, is_wanted: _Wanted) -> Iterator[FileInfo]:
    path = storage.absolute(entry.strip())
    is_list = path.lower().endswith(".txt") and storage.stat(path)
    files = _listed(path, is_wanted) if is_list else _matches(path, is_wanted)
    if (first := next(files, None)) is None:
        cause = "lists no file" if is_list else "matches no file"
        raise UsageError(f"--input: {path} {cause}. Give files, folders, globs or a .txt list of them.")
    yield first
    yield from files


def _listed(list_path: str, is_wanted: _Wanted) -> Iterator[FileInfo]:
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
        tries = (list(_matches(storage.absolute(path), is_wanted)) for path in (beside, entry) if "\0" not in path)
        if not (found := next(filter(None, tries), None)):
            raise UsageError(
                f"{list_path}, line {number}: {entry!r} matches no file. "
                "The list must be UTF-8 with one path a line; mend the line, or start it with #."
            )
        yield from found


def _matches(path: str, is_wanted: _Wanted) -> Iterator[FileInfo]:
    """The file or folder of that very name; failing that, what it matches as a glob."""
    files = iter([file]) if (file := storage.stat(path)) else storage.walk(path, is_wanted)
    if first := next(files, None):
        yield first
        yield from files
    elif _WILDCARD.search(path):
        yield from _glob(path, is_wanted)


def _glob(pattern: str, is_wanted: _Wanted) -> Iterator[FileInfo]:
    parts = pattern.split("/")
    fixed = 0
    while fixed < len(parts) - 1 and (
        not _WILDCARD.search(parts[fixed]) or os.path.isdir("/".join(parts[: fixed + 1]))
    ):
        fixed += 1

    def matches(path: str, is_folder: bool) -> bool:
        return _parts_match(path.split("/")[fixed:], parts[fixed:], is_folder)

    for file in storage.walk("/".join(parts[:fixed]) or "/", lambda path: is_wanted(path) and matches(path, True)):
        if matches(file.path, is_folder=file.obstacle in (FORBIDDEN, PASSED_OVER)):
            yield file


def _parts_match(names: Sequence[str], patterns: Sequence[str], is_folder: bool) -> bool:
    """Whether a file matches, or a folder may hold one that does. Case is ignored.

    `**` stands for any number of folders, and a matched folder brings all that it holds.
    """
    if not patterns or not names:
        return is_folder or not patterns
    if patterns[0] == "**":
        return _parts_match(names, patterns[1:], is_folder) or _parts_match(names[1:], patterns, is_folder)
    is_alike = fnmatch.fnmatchcase(names[0].lower(), patterns[0].lower())
    return is_alike and _parts_match(names[1:], patterns[1:], is_folder)
