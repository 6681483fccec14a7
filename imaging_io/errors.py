"""The kinds of failure, which differ in who is at fault and in what stops."""

import errno
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Errors that concern one file. Any other errno means that the disk or the network is at fault.
_FILE_ERRNOS = {None, errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.EINVAL, errno.EOVERFLOW, errno.ELOOP}
# How OpenCV, the codecs, C++, PyTorch, threads and the loader of libraries say so, without a MemoryError.
_NO_MEMORY = re.compile(
    r"(out of|insufficient|not enough) memory|(failed to|unable to|cannot|can't|could not) allocate|bad[_ ]alloc"
    r"|memory allocation (failed|error)|MemoryError|_OUT_OF_MEMORY|_MEM(ORY)?_ERROR|failed to map segment"
    r"|can't start new thread",
    re.IGNORECASE,
)
# Every build of imagecodecs has these codecs. It does not say why one would not load, as under a memory cap.
_NO_CODEC = re.compile(r"could not import name '(jpeg(2k|8|ls)|packbits)_\w+' from 'imagecodecs'")


class UsageError(ValueError):
    """Bad options or input. Stops the job; the message names the file, the cause and the remedy."""


class JobError(Exception):
    """The machine or the cluster failed, not the input. Stops the job, which can then be resumed."""


class StorageError(JobError):
    """The disk or the network failed. Stops the job, and is never recorded as a bad file."""


class SourceError(Exception):
    """One source cannot be used. It gets a row in sources.csv, and the others go on.

    `reason` is a short stable code, `detail` a sentence with the remedy, `status` failed, skipped or empty.
    """

    def __init__(self, reason: str, detail: str, status: str = "failed") -> None:
        super().__init__(reason, detail, status)
        self.reason, self.detail, self.status = reason, detail, status

    def __str__(self) -> str:
        return self.detail


def is_environment_fault(error: BaseException | None) -> bool:
    """Whether the machine, and not the file being read, caused this error or one that it wraps."""
    if error is None:
        return False
    if isinstance(error, OSError) and error.errno not in _FILE_ERRNOS:
        return True
    if isinstance(error, JobError) or is_out_of_memory(error) or _NO_CODEC.match(str(error)):
        return True
    return is_environment_fault(error.__cause__ or error.__context__)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that it wraps, is a failed allocation that has not been given a meaning yet."""
    if error is None or isinstance(error, SourceError | UsageError | JobError):
        return False
    if isinstance(error, OSError) and error.errno:  # its text holds a path, which may say anything
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(error.__cause__ or error.__context__)


def refused_bytes(error: Any) -> int:
    """The size of a failed allocation, where NumPy, OpenCV or Arrow give it; else 0."""
    if hasattr(error, "shape") and hasattr(error, "dtype"):
        return math.prod(error.shape) * error.dtype.itemsize
    return (
        int(found[1]) if (found := re.search(r"(?:allocate|alloc of size) (\d+) (?:bytes|failed)", str(error))) else 0
    )


@contextmanager
def blame_source(reason: str, remedy: str) -> Iterator[None]:
    """Turns whatever a parser or codec raises into a SourceError, and lets the machine's own faults through."""
    try:
        yield
    except (SourceError, UsageError):
        raise
    except Exception as error:
        if is_environment_fault(error):
            raise
        raise SourceError(reason, f"{str(error).rstrip('.') or type(error).__name__}. {remedy}") from error
