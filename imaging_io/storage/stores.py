"""One request at a time to an object store, with no retries: `remote` adds those.

Beam's own streams fetch 16 MiB for each small read and build a client for each file, so S3 and GCS are asked
directly, through clients set up from the same pipeline options. Every other scheme goes through Beam's FileSystem.
"""

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Protocol

from imaging_io.errors import UsageError
from imaging_io.storage.local import FileInfo

CONNECT_SECONDS, READ_SECONDS = 10, 60
CONNECTIONS = 64  # that a process keeps open to one host
UNAUTHORIZED, FORBIDDEN, NOT_FOUND, PRECONDITION_FAILED, PAST_THE_END = 401, 403, 404, 412, 416
NOT_IMPLEMENTED, UNAVAILABLE = 501, 503
EXTRAS = {"s3": "aws", "gs": "gcp"}  # of the schemes that are asked directly

Page = tuple[Sequence[FileInfo], str | None]  # with the token of the next


class Store(Protocol):
    is_anonymous: bool

    def stat(self, path: str) -> FileInfo: ...

    def list_page(self, prefix: str, token: str | None, most: int | None = None) -> Page:
        """Objects whose paths start with `prefix`, which need not end at a folder."""

    def read(self, path: str, start: int, stop: int | None) -> bytes: ...

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        """Publishes the whole object or nothing."""

    def revision(self, path: str) -> Any:
        """The object's present version, such as its ETag, to pass to `upload_if`."""

    def upload_if(self, path: str, data: bytes, revision: Any) -> None:
        """Fails with PRECONDITION_FAILED unless the object has this revision, or is absent for None."""

    def delete(self, path: str) -> None: ...

    def status(self, error: Exception) -> int | None:
        """The HTTP status that this error amounts to: UNAVAILABLE for a lost connection, None for other faults."""


def connect(scheme: str, options: Mapping[str, Any], anonymous: bool = False) -> Store:
    """A store with the credentials that the options or the machine hold, or an anonymous one where there are none."""
    from apache_beam.options.pipeline_options import PipelineOptions

    pipeline_options = PipelineOptions(flags=[], **options)
    pays = str(options.get("requester_pays")).lower() == "true" and not anonymous
    if scheme not in EXTRAS:
        from imaging_io.storage.beam_store import BeamStore

        return BeamStore(scheme, pipeline_options)
    try:
        if scheme == "s3":
            from imaging_io.storage.s3 import S3Store

            return S3Store(pipeline_options, anonymous, pays)
        from imaging_io.storage.gcs import GcsStore

        return GcsStore(pipeline_options, anonymous, pays)
    except ImportError as error:
        raise UsageError(
            f"{scheme}:// paths need Microtome's {EXTRAS[scheme]} extra, on every worker too ({error}). "
            f"Install it: pip install 'apache-beam[{EXTRAS[scheme]}]'"
        ) from None


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key
