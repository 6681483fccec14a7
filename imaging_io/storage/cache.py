"""Downloads that the workers of one machine share, for formats that only open from a local path.

An entry is a folder named for its files' paths, sizes and times. Locks are flocks, so a killed worker holds none.
"""

import fcntl
import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from imaging_io.errors import StorageError, UsageError
from imaging_io.storage.local import FileInfo

DEFAULT_GB = 20

Download = Callable[[Mapping[Path, FileInfo]], None]  # fills empty files


@contextmanager
def downloaded(files: Mapping[str, FileInfo], download: Download) -> Iterator[Path]:
    """A folder that holds each file under its relative name, and is not evicted within the block."""
    size = sum(file.size for file in files.values())
    name = f"{hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:32]}-{size}"
    with ExitStack() as in_use:
        try:
            entry = _reserve(name, size, in_use)
            with locked(entry / "downloading", fcntl.LOCK_EX):
                if not _is_whole(entry, files):
                    _fill(entry, files, download)
        except FileNotFoundError:
            raise  # the remote file is gone, which is no fault of the cache
        except OSError as error:
            raise StorageError(
                f"Cannot download into the cache: {error}. Free some space, or set MICROTOME_CACHE to another folder."
            ) from error
        yield entry / "files"


def _is_whole(entry: Path, files: Mapping[str, FileInfo]) -> bool:
    """Compares sizes, to catch a download that was killed, or a file that a cleaner of /tmp removed."""
    copies = {entry / "files" / name: file.size for name, file in files.items()}
    return all(copy.is_file() and copy.stat().st_size == size for copy, size in copies.items())


def _fill(entry: Path, files: Mapping[str, FileInfo], download: Download) -> None:
    targets = {entry / "files" / name: file for name, file in files.items()}
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(b"")
    download(targets)


def can_hold(size: int) -> bool:
    """Whether this many bytes fit within the bound, and with room to spare on the disk."""
    return size <= min(_bound(), shutil.disk_usage(root()).free / 2)


def _reserve(name: str, size: int, in_use: ExitStack) -> Path:
    folder = root()
    entry = folder / name
    with locked(folder / "lock", fcntl.LOCK_EX):
        if not entry.exists():
            _make_room(folder, size)
            entry.mkdir()
        in_use.enter_context(locked(entry / "in-use", fcntl.LOCK_SH))
        os.utime(entry)
    return entry


def _make_room(folder: Path, needed: int) -> None:
    """Evicts the entries that have lain unused for longest. Those in use stay, even past the bound."""
    entries = {entry: int(entry.name.rpartition("-")[2]) for entry in folder.glob("*-*")}
    excess = max(sum(entries.values()) + needed - _bound(), needed - shutil.disk_usage(folder).free)
    for entry in sorted(entries, key=os.path.getmtime):
        if excess <= 0:
            return
        try:
            with locked(entry / "in-use", fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(entry)
        except BlockingIOError:
            continue
        excess -= entries[entry]


def root() -> Path:
    """This user's folder. Compiled decoders lie there too, in a folder that is no entry."""
    folder = Path(os.environ.get("MICROTOME_CACHE") or tempfile.gettempdir(), f"microtome-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # scans are not for a shared machine's other users
    if folder.lstat().st_uid != os.getuid():
        raise StorageError(f"The cache {folder} belongs to another user. Set MICROTOME_CACHE to another folder.")
    return folder


def _bound() -> float:
    text = os.environ.get("MICROTOME_CACHE_GB") or DEFAULT_GB
    try:
        return math.floor(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise UsageError(f"MICROTOME_CACHE_GB must be a number of gigabytes, not {text!r}.") from None


@contextmanager
def locked(path: Path, kind: int) -> Iterator[None]:
    with open(path, "a+") as lock:
        fcntl.flock(lock, kind)
        yield
