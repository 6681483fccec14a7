"""A job's --output folder, in which it must never overwrite or delete a file that it did not write."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.storage.local import TEMPORARY_SUFFIX

_TEMPORARY = re.compile(rf"\.\w+{re.escape(TEMPORARY_SUFFIX)}$")


def final_name(name: str) -> str:
    """The name that a half-written file was to get. Any other name stays as it is."""
    return _TEMPORARY.sub("", name)


def lies_within(path: str, folder: str) -> bool:
    """Whether a path is the folder or lies below it, once links are followed."""
    inner, outer = (one if storage.is_remote(one) else os.path.realpath(one) for one in (path, folder))
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def refuse_foreign_files(folder: str, is_ours: Callable[[str], bool]) -> None:
    """Raises UsageError unless `is_ours` accepts each file's path within the folder. The folder need not exist."""
    if storage.stat(folder):
        raise UsageError(f"--output: {folder} is a file. Name a new or empty folder.")
    for path in map(storage.path_of, storage.walk_within(folder)):
        name = path.removeprefix(f"{folder}/")
        if name != "lost+found" and not is_ours(name):  # an empty disk has a lost+found
            raise UsageError(
                f"--output: {folder} holds files that this job did not write, such as {path}. "
                "Name a new or empty folder."
            )


def list_files(folder: str) -> set[str]:
    """Paths within the folder. Links to other folders are not followed, so these are safe to delete."""
    files = (file for file in storage.walk_within(folder) if isinstance(file, str) or not file.obstacle)
    return {storage.path_of(file).removeprefix(f"{folder}/") for file in files}


def delete_files(paths: Sequence[str]) -> None:
    """Deletes the files, and on a disk the folders that this leaves empty."""
    storage.delete(paths)
    for folder in {os.path.dirname(path) for path in paths if not storage.is_remote(path)}:
        with suppress(OSError):
            os.removedirs(folder)
