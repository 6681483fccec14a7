"""Which objects there are, seen as the files and folders of a disk."""

import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from imaging_io.errors import UsageError
from imaging_io.storage.local import FileInfo
from imaging_io.storage.parallel import PARALLEL_REQUESTS, in_parallel, is_one_of_many
from imaging_io.storage.sending import RefusedError, request
from imaging_io.storage.stores import Page

# Consoles store a folder as an empty object `x/`, and Hadoop and EMR as `x_$folder$`.
_FOLDER_MARKS = ("/", "_$folder$")
_FEWEST_TO_LIST = 8  # files wanted of one folder, from which one listing beats a request for each
_WANTED_PER_PAGE = 100  # a page of 1,000 names takes about as long to parse as this many requests to make
_FEW_FOLDERS = 10  # in a full page: each then holds enough to be worth a request of its own


@contextmanager
def needing_bucket(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"The bucket of {path} does not exist. Check its name, or create it.") from None


def existing(path: str) -> FileInfo:
    return request("read", path, lambda store: store.stat(path))


def stat(path: str) -> FileInfo | None:
    if path.endswith("/") or "/" not in path.partition("://")[2]:  # a folder or a bucket
        return None
    try:
        file = existing(path)
    except FileNotFoundError:
        return None
    with suppress(RefusedError):  # reading may be allowed where listing is not
        if not file.size and _has_objects(f"{path}/"):  # some tools store a folder as an empty object of its name
            return None
    return file


def walk(folder: str, name_start: str = "") -> Iterator[FileInfo]:
    folders, empty = set[str](), []
    for start in _spellings(folder.rstrip("/") + "/", name_start):
        for file in _objects(start, 1 if is_one_of_many() else PARALLEL_REQUESTS):
            _add_folders(file.path, folders)
            if file.size and not file.path.endswith("/"):
                yield file
            elif not file.path.endswith(_FOLDER_MARKS):
                empty.append(file)
    yield from (file for file in empty if file.path not in folders)


def listed_files(paths: Collection[str]) -> dict[str, FileInfo]:
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[posixpath.dirname(path)].append(path)
    groups = (group for folder, group in by_folder.items() if len(group) >= _FEWEST_TO_LIST and "://" in folder)
    return {file.path: file for files in in_parallel(_listed_among, groups) for file in files}


def _listed_among(paths: Sequence[str]) -> list[FileInfo]:
    """Gives up where the folder holds far more than is wanted of it, or may not be listed."""
    wanted, last, found = set(paths), max(paths), list[FileInfo]()
    with suppress(RefusedError):
        for number, files in enumerate(_pages(os.path.commonprefix(paths))):  # noqa: RUF071 (not a folder)
            found += (file for file in files if file.path in wanted and file.size)
            if number >= len(paths) // _WANTED_PER_PAGE or (files and files[-1].path >= last):
                break
    return found


def _add_folders(path: str, folders: set[str]) -> None:
    while (path := path.rpartition("/")[0]) and path not in folders:
        folders.add(path)


def _spellings(fixed: str, rest: str) -> Iterator[str]:
    """`fixed + rest`, and each other letter case of `rest` that objects start with. A store's prefixes match case."""
    yield fixed + rest
    others = [
        (fixed + rest[:at] + letter.swapcase(), rest[at + 1 :])
        for at, letter in enumerate(rest)
        if letter.swapcase() != letter
    ]
    for other, is_used in zip(others, list(in_parallel(_has_objects, [start for start, _ in others])), strict=True):
        if is_used:
            yield from _spellings(*other)


def _has_objects(prefix: str) -> bool:
    return any(_pages(prefix, most=1))


def _objects(prefix: str, at_once: int) -> Iterator[FileInfo]:
    """Each page must wait for the one before it. So where there are more, large folders are listed side by side."""
    first, token = _page(prefix, None)
    yield from first
    if not token:
        return
    tops = {file.path.removeprefix(prefix).partition("/")[:2] for file in first}  # each a name, and a folder's slash
    if at_once < 2 or len(tops) > _FEW_FOLDERS or not any(slash for _, slash in tops):
        yield from itertools.chain.from_iterable(_pages(prefix, token))
        return
    entries = list(itertools.chain.from_iterable(_pages(prefix, deep=False)))
    folders = [entry.path for entry in entries if entry.path.endswith("/") and entry.path != prefix]
    within = in_parallel(lambda folder: list(_objects(folder, at_once // len(folders))), folders, at_once)
    given = {file.path for file in first}
    yield from (file for files in itertools.chain([entries], within) for file in files if file.path not in given)


def _pages(
    prefix: str, token: str | None = None, most: int | None = None, deep: bool = True
) -> Iterator[Sequence[FileInfo]]:
    while True:
        files, token = _page(prefix, token, most, deep)
        yield files
        if not token:
            return


def _page(prefix: str, token: str | None, most: int | None = None, deep: bool = True) -> Page:
    with needing_bucket(prefix):
        return request("list", prefix, lambda store: store.list_page(prefix, token, most, deep))
