"""One request at a time to an object store, with no retries: `remote` adds those.

Beam's own streams fetch 16 MiB for each small read and build a client for each file, so S3 and GCS are asked
directly, through clients set up from the same pipeline options. Every other scheme goes through Beam's FileSystem.
"""

import glob
import io
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Protocol

from imaging_io.errors import UsageError
from imaging_io.storage.local import TEMPORARY_SUFFIX, FileInfo

CONNECT_SECONDS, READ_SECONDS = 10, 60
NOT_FOUND, PRECONDITION_FAILED, PAST_THE_END, NOT_IMPLEMENTED, UNAVAILABLE = 404, 412, 416, 501, 503
# S3 reports a stalled or garbled upload, and two conditional ones at once, as the client's fault.
_S3_TRY_AGAIN = ("RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict")


class Store(Protocol):
    def stat(self, path: str) -> FileInfo: ...

    def list_page(self, prefix: str, token: str | None) -> tuple[Sequence[FileInfo], str | None]: ...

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


def connect(scheme: str, options: Mapping[str, Any]) -> Store:
    from apache_beam.options.pipeline_options import PipelineOptions

    pipeline_options = PipelineOptions(flags=[], **options)
    if scheme not in _DIRECT:
        return _BeamStore(scheme, pipeline_options)
    store, extra = _DIRECT[scheme]
    try:
        return store(pipeline_options)
    except ImportError as error:
        raise UsageError(
            f"{scheme}:// paths need Microtome's {extra} extra, on every worker too ({error}). "
            f"Install it: pip install 'apache-beam[{extra}]'"
        ) from None


def _bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key


class _S3Store:
    def __init__(self, options: Any) -> None:
        import boto3
        from apache_beam.io.aws.clients.client_options import get_client_kwargs
        from apache_beam.options.pipeline_options import S3Options
        from botocore.config import Config

        self._client = boto3.session.Session().client(
            "s3",
            api_version=options.view_as(S3Options).s3_api_version,
            config=Config(
                retries={"total_max_attempts": 1}, connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS
            ),
            **get_client_kwargs(options, S3Options),
        )

    @staticmethod
    def _object(path: str) -> dict[str, str]:
        return dict(zip(("Bucket", "Key"), _bucket_and_key(path), strict=True))

    @staticmethod
    def _info(path: str, size: int, modified: Any, etag: str) -> FileInfo:
        # A listing may give milliseconds, but a header never does, and the two must agree.
        return FileInfo(path, size, modified.replace(microsecond=0).timestamp(), f"etag:{etag}")

    def stat(self, path: str) -> FileInfo:
        found = self._client.head_object(**self._object(path))
        return self._info(path, found["ContentLength"], found["LastModified"], found["ETag"])

    def list_page(self, prefix: str, token: str | None) -> tuple[Sequence[FileInfo], str | None]:
        bucket, key = _bucket_and_key(prefix)
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, **{"ContinuationToken": token} if token else {})
        files = [
            self._info(f"s3://{bucket}/{o['Key']}", o["Size"], o["LastModified"], o["ETag"])
            for o in page.get("Contents", ())
        ]
        return files, page.get("NextContinuationToken")

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        span = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        return self._client.get_object(**self._object(path), **span)["Body"].read()

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        from boto3.s3.transfer import TransferConfig

        # A shard goes in one request, so that a killed worker leaves no billed, invisible parts behind.
        config = TransferConfig(multipart_threshold=1 << 30, multipart_chunksize=64 << 20, use_threads=False)
        self._client.upload_fileobj(stream, *_bucket_and_key(path), Config=config)

    def revision(self, path: str) -> str:
        return self._client.head_object(**self._object(path))["ETag"]

    def upload_if(self, path: str, data: bytes, revision: str | None) -> None:
        condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
        try:
            self._client.put_object(**self._object(path), Body=data, **condition)
        except Exception as error:
            if self.status(error) != NOT_IMPLEMENTED:  # some S3-compatible stores lack the condition
                raise
            self._client.put_object(**self._object(path), Body=data)

    def delete(self, path: str) -> None:
        self._client.delete_object(**self._object(path))

    def status(self, error: Exception) -> int | None:
        import urllib3
        from botocore import exceptions as boto

        if isinstance(error, boto.ClientError):
            if error.response.get("Error", {}).get("Code") in _S3_TRY_AGAIN:
                return UNAVAILABLE
            return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        lost = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError)
        return UNAVAILABLE if isinstance(error, (*lost, urllib3.exceptions.HTTPError)) else None


class _GcsStore:
    def __init__(self, options: Any) -> None:
        import google.cloud.storage  # noqa: F401 (Beam hides its absence until much later)
        from apache_beam.io.gcp.gcsio import create_storage_client
        from apache_beam.options.pipeline_options import GoogleCloudOptions

        anonymous = options.view_as(GoogleCloudOptions).no_auth or "STORAGE_EMULATOR_HOST" in os.environ
        self._client = create_storage_client(options, use_credentials=not anonymous)
        self._once = {"retry": None, "timeout": (CONNECT_SECONDS, READ_SECONDS)}

    def _blob(self, path: str) -> Any:
        bucket, key = _bucket_and_key(path)
        return self._client.bucket(bucket).blob(key)

    def _loaded(self, path: str) -> Any:
        blob = self._blob(path)
        blob.reload(**self._once)
        return blob

    @staticmethod
    def _info(path: str, blob: Any) -> FileInfo:
        # Not `updated`, which a lifecycle rule or a change of metadata moves too.
        return FileInfo(path, blob.size, blob.time_created.timestamp(), f"crc32c:{blob.crc32c}" if blob.crc32c else "")

    def stat(self, path: str) -> FileInfo:
        return self._info(path, self._loaded(path))

    def list_page(self, prefix: str, token: str | None) -> tuple[Sequence[FileInfo], str | None]:
        bucket, key = _bucket_and_key(prefix)
        fields = "items(name,size,timeCreated,crc32c),nextPageToken"
        listing = self._client.list_blobs(bucket, prefix=key, page_token=token, fields=fields, **self._once)
        files = [self._info(f"gs://{bucket}/{blob.name}", blob) for blob in next(listing.pages)]
        return files, listing.next_page_token

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        span = {"start": start, "end": None if stop is None else stop - 1, "checksum": None} if start or stop else {}
        # Raw, since GCS ignores the range of an object that it decompresses on the way.
        return self._blob(path).download_as_bytes(raw_download=True, **span, **self._once)

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        self._blob(path).upload_from_file(stream, size=size, **self._once)

    def revision(self, path: str) -> int:
        return self._loaded(path).generation

    def upload_if(self, path: str, data: bytes, revision: int | None) -> None:
        self._blob(path).upload_from_string(data, "application/json", if_generation_match=revision or 0, **self._once)

    def delete(self, path: str) -> None:
        self._blob(path).delete(**self._once)

    def status(self, error: Exception) -> int | None:
        import requests
        import urllib3
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import TransportError
        from google.cloud.storage.exceptions import DataCorruption

        if isinstance(error, GoogleAPICallError):
            return error.code
        lost = (requests.RequestException, urllib3.exceptions.HTTPError, TransportError, ConnectionError)
        return UNAVAILABLE if isinstance(error, (*lost, DataCorruption)) else None


class _BeamStore:
    def __init__(self, scheme: str, options: Any) -> None:
        from apache_beam.io.filesystem import CompressionTypes, FileSystem
        from apache_beam.io.filesystems import FileSystems  # noqa: F401 (registers Beam's filesystems)

        known = {system.scheme(): system for system in FileSystem.get_all_subclasses() if system.scheme()}
        if scheme not in known:
            schemes = ", ".join(f"{name}://" for name in sorted({*known, *_DIRECT}))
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

    def list_page(self, prefix: str, token: str | None) -> tuple[Sequence[FileInfo], str | None]:
        absent = self._system.has_dirs() and not self._system.exists(prefix)
        return [] if absent else self._match(f"{glob.escape(prefix)}**"), None

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        self._require(path)
        size = self._system.size(path)
        if start >= size:
            return b""
        with self._system.open(path, **self._as_stored) as stream:
            stream.seek(start)
            return stream.read(min(stop or size, size) - start)

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        # Beam's streams publish what they have when an error closes them, hence the temporary name.
        temporary = f"{path}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}"
        with self._system.create(temporary, **self._as_stored) as target:
            shutil.copyfileobj(stream, target)
        if self._system.scheme() == "hdfs" and self._system.exists(path):  # its rename does not replace
            self._system.delete([path])
        self._system.rename([temporary], [path])

    def revision(self, path: str) -> None:
        """Beam's filesystems have no conditional write."""

    def upload_if(self, path: str, data: bytes, revision: None) -> None:
        self.upload(path, io.BytesIO(data), len(data))

    def delete(self, path: str) -> None:
        self._require(path)
        self._system.delete([path])

    def status(self, error: Exception) -> int | None:
        return NOT_FOUND if isinstance(error, FileNotFoundError) else UNAVAILABLE  # Beam's errors carry no status


_DIRECT: dict[str, tuple[type[_S3Store | _GcsStore], str]] = {"s3": (_S3Store, "aws"), "gs": (_GcsStore, "gcp")}
