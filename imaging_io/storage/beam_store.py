"""Any other scheme, through Beam's FileSystem."""

import glob
import io
import shutil
import uuid
from collections.abc import Mapping
from typing import Any, BinaryIO

from apache_beam.io.filesystem import CompressionTypes, FileSystem
from apache_beam.io.filesystems import FileSystems  # noqa: F401 (registers Beam's filesystems)

from imaging_io.errors import UsageError
from imaging_io.storage.held import HeldBytes
from imaging_io.storage.local import TEMPORARY_SUFFIX, FileInfo
from imaging_io.storage.stores import EXTRAS, NOT_FOUND, UNAVAILABLE, Page


class BeamStore:
    is_anonymous = False

    def __init__(self, scheme: str, options: Any) -> None:
        known = {system.scheme(): system for system in FileSystem.get_all_subclasses() if system.scheme()}
        if scheme not in known:
            schemes = ", ".join(f"{name}://" for name in sorted({*known, *EXTRAS}))
            raise UsageError(f"No installed Beam filesystem reads {scheme}:// paths. Use a plain path, or {schemes}.")
        self._system = known[scheme](pipeline_options=options)
        self._as_stored = {"compression_type": CompressionTypes.UNCOMPRESSED}

    def _require(self, path: str) -> None:
        if not self._system.exists(path):
            raise FileNotFoundError(path)

    def _match(self, pattern: str) -> list[FileInfo]:
        found = self._system.match([pattern])[0].metadata_list
        return [FileInfo(file.path, file.size_in_bytes, file.last_updated_in_seconds) for file in found]

    def stat(self, path: str) -> FileInfo:
        self._require(path)
        if self._system.has_dirs() and self._match(f"{glob.escape(path)}/**"):
            raise FileNotFoundError(path)
        found = self._system.metadata(path)
        return FileInfo(path, found.size_in_bytes, found.last_updated_in_seconds)

    def list_page(self, prefix: str, token: str | None, most: int | None = None, deep: bool = True) -> Page:
        absent = self._system.has_dirs() and not self._system.exists(prefix[: prefix.rindex("/") + 1])
        return [] if absent else self._match(f"{glob.escape(prefix)}**"), None

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        self._require(path)
        size = self._system.size(path)
        if start >= size:
            return b""
        with self._system.open(path, **self._as_stored) as stream:
            stream.seek(start)
            return stream.read(min(stop or size, size) - start)

    def direct_read(self, path: str, headers: Mapping[str, str]) -> None:
        return None

    def checksum_in(self, headers: bytes) -> None:
        return None

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        # Beam's streams publish what they have when an error closes them, hence the temporary name.
        temporary = f"{path}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}"
        with self._system.create(temporary, **self._as_stored) as target:
            shutil.copyfileobj(stream, target)
        if self._system.scheme() == "hdfs" and self._system.exists(path):  # its rename does not replace
            self._system.delete([path])
        self._system.rename([temporary], [path])

    def direct_write(self, path: str, data: HeldBytes) -> None:
        return None

    def revision(self, path: str) -> None:
        """Beam's filesystems have no conditional write."""

    def upload_if(self, path: str, data: bytes, revision: None) -> None:
        self.upload(path, io.BytesIO(data), len(data))

    def delete(self, path: str) -> None:
        self._require(path)
        self._system.delete([path])

    def status(self, error: Exception) -> int | None:
        # Beam's errors carry no status.
        return NOT_FOUND if isinstance(error, FileNotFoundError | IsADirectoryError) else UNAVAILABLE
