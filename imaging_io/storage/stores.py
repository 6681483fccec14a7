"""One request at a time to an object store, with no retries: `sending` adds those.

Beam's own streams fetch 16 MiB for each small read and build a client for each file, so S3 and GCS are asked
directly, through clients set up from the same pipeline options. Every other scheme goes through Beam's FileSystem.
"""

import errno
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, Protocol

from imaging_io.storage.held import HeldBytes
from imaging_io.storage.local import FileInfo

CONNECT_SECONDS, READ_SECONDS = 10, 60
CONNECTIONS = 128  # that a client keeps open to one host
UNAUTHORIZED, FORBIDDEN, NOT_FOUND, PRECONDITION_FAILED, PAST_THE_END = 401, 403, 404, 412, 416
OK, PARTIAL_CONTENT, NOT_IMPLEMENTED, UNAVAILABLE = 200, 206, 501, 503
EXTRAS = {"s3": "aws", "gs": "gcp"}  # of the schemes that are asked directly

Page = tuple[Sequence[FileInfo], str | None]  # with the token of the next


@dataclass(frozen=True)
class Signer:
    """What it takes to sign a request to S3 as it is sent. Its URL must hold no /./ or /../."""

    region: str
    key_id: str
    secret: str = field(repr=False)


class Request(NamedTuple):
    """One that libcurl can send: a GET, or with a body a PUT."""

    url: str
    headers: Mapping[str, str]
    certificates: str  # the file of those to trust
    body: HeldBytes | None = None
    longest_reply: int = 0  # in bytes; 0 for any
    signer: Signer | None = None


class Store(Protocol):
    is_anonymous: bool

    def stat(self, path: str) -> FileInfo: ...

    def list_page(self, prefix: str, token: str | None, most: int | None = None, deep: bool = True) -> Page:
        """Objects whose paths start with `prefix`, which need not end at a folder.

        Unless `deep`, a store may give a whole folder as one empty object, whose path ends in a slash.
        """

    def read(self, path: str, start: int, stop: int | None) -> bytes: ...

    def direct_read(self, path: str, headers: Mapping[str, str]) -> Request | None:
        """What `read` would send, with these headers. None where only the store's client can send it."""

    def checksum_in(self, headers: bytes) -> str | None:
        """The whole object's, as `stat` gives it, if the headers of a direct read's reply name it."""

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        """Publishes the whole object or nothing."""

    def direct_write(self, path: str, data: HeldBytes) -> Request | None:
        """What `upload` would send, or None as for `direct_read`."""

    def revision(self, path: str) -> Any:
        """The object's present version, such as its ETag, to pass to `upload_if`."""

    def upload_if(self, path: str, data: bytes, revision: Any) -> None:
        """Fails with PRECONDITION_FAILED unless the object has this revision, or is absent for None."""

    def delete(self, path: str) -> None: ...

    def status(self, error: Exception) -> int | None:
        """The HTTP status that this error amounts to: UNAVAILABLE for a lost connection, None for other faults."""


def range_header(start: int, stop: int | None) -> dict[str, str]:
    """Empty for a whole object."""
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}


def missing(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object", path)


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key
