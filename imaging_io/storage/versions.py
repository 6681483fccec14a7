"""Tells from a store's replies which version of an object was read, which spares asking the store afterwards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from imaging_io.storage import sending
from imaging_io.storage.local import FileInfo


class Versions:
    def __init__(self) -> None:
        self._seen = set[tuple[str, str | None]]()  # each a path, and a checksum as in FileInfo

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Notes each remote read within the block."""
        token = _noting.set(self)
        try:
            yield
        finally:
            _noting.reset(token)

    def are_of(self, files: Iterable[FileInfo]) -> bool:
        """Whether something was read, and all of it is known to be from these files as they were listed."""
        return bool(self._seen) and self._seen <= {(file.path, file.checksum) for file in files}


_noting: ContextVar[Versions | None] = ContextVar("versions", default=None)


def note_version(path: str, headers: bytes = b"") -> None:
    """For each reply. Without its headers, the version counts as unknown."""
    if versions := _noting.get():
        versions._seen.add((path, sending.first_store("read", path).checksum_in(headers)))
