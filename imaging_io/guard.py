"""Keeps a file that exhausts the memory from stopping the job."""

from collections.abc import Iterator
from contextlib import contextmanager

from imaging_io.errors import SourceError


@contextmanager
def working_on(path: str) -> Iterator[None]:
    """Wraps all parsing and decoding of one source."""
    try:
        yield
    except MemoryError:
        raise SourceError("out_of_memory", "Reading it takes more memory than there is. Check its header.") from None
