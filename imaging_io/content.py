"""What a file held when a job read it. Scans get moved and copied, so a path and a time cannot say."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import SHORT_BYTES, Probe, crc32c

_SHORT_PROBE_BYTES = 16 * SHORT_BYTES
_WHOLE_FILE_CHECKSUM = "crc32c:"  # an ETag is no such thing: it also depends on how the object was uploaded


class Content(NamedTuple):
    size: int
    modified: float
    checksum: str  # the store's own, if it has one
    probes: tuple[Probe, ...] = ()

    @classmethod
    def of(cls, file: FileInfo, probes: Iterable[Probe] = ()) -> "Content":
        return cls(file.size, file.modified, file.checksum, tuple(probes))

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Content":
        size, modified, checksum, probes = stored
        return cls(size, modified, checksum, tuple(Probe(*probe) for probe in probes))

    def is_untouched(self, file: FileInfo) -> bool:
        """Whether the listing alone shows the file to be the same."""
        is_same = self.checksum == file.checksum if self.checksum else self.modified == file.modified
        return is_same and self.size == file.size

    def difference(self, file: FileInfo, *, moved: bool = False) -> str | None:
        """How the file differs now, if it does. Of one that has `moved`, only the short probes are read again."""
        if self.size != file.size:
            return f"it had {self.size:,} bytes and now has {file.size:,}"
        if self.checksum and self.checksum == file.checksum:
            return None
        if self.checksum.startswith(_WHOLE_FILE_CHECKSUM) and file.checksum.startswith(_WHOLE_FILE_CHECKSUM):
            return "its checksum differs"
        probes = [probe for probe in self.probes if not moved or probe.length <= _SHORT_PROBE_BYTES]
        for probe, data in zip(probes, storage.read_ranges(file.path, [probe[:2] for probe in probes]), strict=True):
            if crc32c(data) != probe.crc:
                return f"its content differs within bytes {probe.offset:,} to {probe.offset + probe.length:,}"
        return None


def changed(difference: str) -> SourceError:
    return SourceError(
        "changed",
        f"The file changed while the job ran: {difference}. Once nothing writes to it, run again with --mode=append.",
    )


def check_unchanged(path: str, content: Content) -> None:
    """Raises SourceError where the file no longer holds what planning read."""
    if (file := storage.stat(path)) is None:
        raise SourceError("missing", "The file is no longer there. Restore it, or run again without it.")
    if difference := content.difference(file, moved=True):
        raise changed(difference)
