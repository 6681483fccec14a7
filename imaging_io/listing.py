"""Expands --input (files, folders, globs, .txt lists and manifests) into files."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from imaging_io import storage
from imaging_io.errors import SourceError, UsageError
from imaging_io.path_lists import LIST_SUFFIXES, Line, read_path_list
from imaging_io.storage import FileInfo, Listed, path_of
from imaging_io.storage.local import CIRCLE, FORBIDDEN, PASSED_OVER

_WILDCARD = re.compile(r"[*?\[]")
_Wanted = Callable[[str], bool]  # of a path; a folder that is not wanted is not entered


def list_files(inputs: Sequence[str], exclude: Sequence[str] = (), output: str | None = None) -> list[FileInfo]:
    """Every file named, once, sorted by path. What lies in the job's own `output` folder is not input.

    What could not be listed as a file is among them, and `obstacle_error` says why.
    """
    return list(map(storage.measured, find_files(inputs, exclude, output)))


def find_files(inputs: Sequence[str], exclude: Sequence[str], output: str | None) -> list[Listed]:
    """As `list_files`, for a caller that has them `measured` later."""
    is_wanted = _wanted(exclude, output)
    entries = _entries(inputs)
    expanded = storage.map_requests(lambda entry: list(_expand(entry, is_wanted)), entries, entries[0])
    found = {path_of(file): file for files in expanded for file in files}
    if not (files := [found[path] for path in sorted(found) if is_wanted(path)]):
        raise UsageError("All files of --input are left out by --exclude or lie inside --output.")
    return files


def check_inputs(inputs: Sequence[str], exclude: Sequence[str] = ()) -> list[str]:
    """The launcher's cheap check that each entry names a file. Returns the entries as any worker can read them."""
    entries = [storage.absolute(entry.strip()) for entry in _entries(inputs)]
    list(storage.map_requests(lambda entry: next(_expand(entry, _wanted(exclude, None))), entries, entries[0]))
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
    return lambda path: not (f"{path}/".startswith(inside_output) or (exclude and is_excluded(path, exclude)))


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


def _expand(entry: str, is_wanted: _Wanted) -> Iterator[Listed]:
    path = storage.absolute(entry.strip())
    is_list = path.lower().endswith(LIST_SUFFIXES) and storage.stat(path)
    files = _listed(path, is_wanted) if is_list else _matches(path, is_wanted)
    if (first := next(files, None)) is None:
        cause = "lists no file" if is_list else "matches no file"
        raise UsageError(f"--input: {path} {cause}. Give files, folders, globs or a .txt list of them.")
    yield first
    yield from files


def _listed(list_path: str, is_wanted: _Wanted) -> Iterator[Listed]:
    """A relative entry is looked for beside the list, then in the working folder."""
    lines = read_path_list(list_path)

    def beside(line: Line) -> str:
        is_whole = storage.is_remote(line.entry) or line.entry.startswith(("/", "~"))
        return line.entry if is_whole else storage.join(posixpath.dirname(list_path), line.entry)

    def files_of(line: Line) -> list[Listed]:
        paths = (storage.absolute(path) for path in dict.fromkeys((beside(line), line.entry)) if "\0" not in path)
        if found := next(filter(None, (list(_matches(path, is_wanted)) for path in paths)), None):
            return found
        raise UsageError(
            f"{list_path}, line {line.number}: {line.entry!r} matches no file. "
            "The list must be UTF-8 with one path a line; mend the line, or start it with #."
        )

    if lines:
        yield from files_of(lines[0])  # all that the launcher's check waits for
        paths = {beside(line): line for line in lines[1:]}
        known = storage.listed_files(paths)
        yield from known.values()
        others = (line for path, line in paths.items() if path not in known)
        for files in storage.map_requests(files_of, others, next(filter(storage.is_remote, paths), "")):
            yield from files


def _matches(path: str, is_wanted: _Wanted) -> Iterator[Listed]:
    """The file or folder of that very name; failing that, what it matches as a glob."""
    if storage.is_remote(path) and path.endswith("/*") and not _WILDCARD.search(path[:-1]):
        yield from storage.walk(path[:-2])  # one request for a line of a manifest
        return
    files = iter([file]) if (file := storage.stat(path)) else storage.find(path, is_wanted)
    if first := next(files, None):
        yield first
        yield from files
    elif _WILDCARD.search(path):
        yield from _glob(path, is_wanted)


def _glob(pattern: str, is_wanted: _Wanted) -> Iterator[Listed]:
    parts = pattern.split("/")
    fixed = 0
    while fixed < len(parts) - 1 and (
        not _WILDCARD.search(parts[fixed]) or os.path.isdir("/".join(parts[: fixed + 1]))
    ):
        fixed += 1

    def matches(path: str, is_folder: bool) -> bool:
        return _parts_match(path.split("/")[fixed:], parts[fixed:], is_folder)

    folder, name_start = "/".join(parts[:fixed]) or "/", _WILDCARD.split(parts[fixed])[0]
    for file in storage.find(folder, lambda path: is_wanted(path) and matches(path, True), name_start):
        if matches(path_of(file), is_folder=isinstance(file, FileInfo) and file.obstacle in (FORBIDDEN, PASSED_OVER)):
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
