"""Google Cloud Storage."""

import functools
import gzip
import os
import re
from collections.abc import Mapping
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode

import google.auth
import google.auth.transport.requests
import google.cloud.storage  # Beam hides its absence until much later
import requests
import urllib3
from apache_beam.io.gcp.gcsio import create_storage_client
from apache_beam.options.pipeline_options import GoogleCloudOptions
from google.api_core.exceptions import GoogleAPICallError, RequestRangeNotSatisfiable
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.cloud.storage.exceptions import DataCorruption

from imaging_io.errors import UsageError
from imaging_io.storage.held import HeldBytes
from imaging_io.storage.local import FileInfo
from imaging_io.storage.parallel import in_parallel
from imaging_io.storage.stores import (
    CONNECT_SECONDS,
    CONNECTIONS,
    READ_SECONDS,
    UNAUTHORIZED,
    UNAVAILABLE,
    Page,
    Request,
    bucket_and_key,
)

_ONCE = {"retry": None, "timeout": (CONNECT_SECONDS, READ_SECONDS)}
_LARGEST_GZIPPED = 256 * 2**20  # as stored
_CRC32C = re.compile(r"\nx-goog-hash:.*\bcrc32c=([^\s,]+)", re.IGNORECASE)


class GcsStore:
    """An object with `Content-Encoding: gzip`, as `gcloud storage cp -Z` makes, reads as the file that was uploaded."""

    def __init__(self, options: Any, anonymous: bool, pays: bool) -> None:
        cloud = options.view_as(GoogleCloudOptions)
        if pays and not cloud.project:
            raise UsageError("--requester_pays on gs:// needs a project to bill. Name it with --project.")
        self._payer = cloud.project if pays else None
        self.is_anonymous = anonymous or cloud.no_auth or not _has_credentials()
        self._client = create_storage_client(options, use_credentials=not self.is_anonymous)
        self._session, self._refreshing = self._client._http, google.auth.transport.requests.Request()
        if self.is_anonymous:  # or a refusal is reported as a failure to refresh the credentials
            self._session._refresh_status_codes = ()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS))
        found = self._session.merge_environment_settings(endpoint := self._client.api_endpoint, {}, None, None, None)
        self._certificates = requests.certs.where() if found["verify"] is True else found["verify"]
        self._is_direct = not (self._session.is_mtls or requests.utils.select_proxy(endpoint, found["proxies"]))
        self._unzipped = functools.lru_cache(maxsize=2)(self._unzip)

    def _blob(self, path: str) -> Any:
        bucket, key = bucket_and_key(path)
        return self._client.bucket(bucket, self._payer).blob(key)

    def _loaded(self, path: str) -> Any:
        blob = self._blob(path)
        blob.reload(**_ONCE)
        return blob

    def _info(self, path: str, blob: Any) -> FileInfo:
        size, checksum = blob.size, f"crc32c:{blob.crc32c}" if blob.crc32c else ""
        if blob.content_encoding == "gzip" and size:
            # The store's size and checksum are of the zipped bytes. Their last four hold the file's size (RFC 1952).
            size = int.from_bytes(_as_stored(self._blob(path), max(size - 4, 0), size), "little")
            checksum = checksum and f"gzip-{checksum}"
        # Not `updated`, which a lifecycle rule or a change of metadata moves too.
        return FileInfo(path, size, blob.time_created.timestamp(), checksum)

    def stat(self, path: str) -> FileInfo:
        return self._info(path, self._loaded(path))

    def list_page(self, prefix: str, token: str | None, most: int | None = None, deep: bool = True) -> Page:
        bucket, key = bucket_and_key(prefix)
        fields = "items(name,size,timeCreated,crc32c,contentEncoding),prefixes,nextPageToken"
        listing = self._client.list_blobs(
            self._client.bucket(bucket, self._payer), most, token, key, None if deep else "/", fields=fields, **_ONCE
        )
        blobs = list(page := next(listing.pages))
        each: Any = in_parallel if any(blob.content_encoding for blob in blobs) else map
        files = each(lambda blob: self._info(f"gs://{bucket}/{blob.name}", blob), blobs)
        folders = (FileInfo(f"gs://{bucket}/{folder}", 0, 0) for folder in page.prefixes)
        return [*files, *folders], listing.next_page_token

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        try:
            data = _as_stored(blob := self._blob(path), start, stop)
        except RequestRangeNotSatisfiable:  # past the zipped bytes need not be past the file
            data, blob = b"", self._loaded(path)
        if blob.content_encoding != "gzip":
            return data
        if not start and stop is None:
            return gzip.decompress(data)
        blob = self._loaded(path)
        return self._unzipped(path, blob.generation, blob.size)[start:stop]

    def direct_read(self, path: str, headers: Mapping[str, str]) -> Request | None:
        if not self._is_direct:
            return None
        bucket, key = bucket_and_key(path)
        query = urlencode({"alt": "media"} | ({"userProject": self._payer} if self._payer else {}))
        url = f"{self._client.api_endpoint}/download/storage/v1/b/{bucket}/o/{quote(key, safe='~')}?{query}"
        # As in `_as_stored`, an object must not be decompressed on the way.
        headers = {**headers, **self._client._extra_headers, "Accept-Encoding": "gzip"}
        self._session.credentials.before_request(self._refreshing, "GET", url, headers)
        return Request(url, headers, self._certificates)

    def checksum_in(self, headers: bytes) -> str | None:
        return f"crc32c:{found[1]}" if (found := _CRC32C.search(headers.decode("latin-1"))) else None

    def _unzip(self, path: str, _generation: int, size: int) -> bytes:
        if size > _LARGEST_GZIPPED:
            raise UsageError(
                f"{path} is stored with gzip encoding, so it can only be read whole, and the limit for that is "
                f"{_LARGEST_GZIPPED >> 20} MiB. Upload it again without compression."
            )
        return gzip.decompress(_as_stored(self._blob(path), 0, None))

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        self._blob(path).upload_from_file(stream, size=size, **_ONCE)

    def direct_write(self, path: str, data: HeldBytes) -> None:
        return None

    def revision(self, path: str) -> int:
        return self._loaded(path).generation

    def upload_if(self, path: str, data: bytes, revision: int | None) -> None:
        self._blob(path).upload_from_string(data, "application/json", if_generation_match=revision or 0, **_ONCE)

    def delete(self, path: str) -> None:
        self._blob(path).delete(**_ONCE)

    def status(self, error: Exception) -> int | None:
        if isinstance(error, GoogleAPICallError):
            return error.code
        if isinstance(error, RefreshError):  # such as a login that has expired
            return UNAVAILABLE if error.retryable else UNAUTHORIZED
        lost = (requests.RequestException, urllib3.exceptions.HTTPError, TransportError, ConnectionError)
        return UNAVAILABLE if isinstance(error, (*lost, DataCorruption)) else None


def _as_stored(blob: Any, start: int, stop: int | None) -> bytes:
    span = {"start": start, "end": None if stop is None else stop - 1, "checksum": None} if start or stop else {}
    # Raw, since GCS ignores the range of an object that it decompresses on the way.
    return blob.download_as_bytes(raw_download=True, **span, **_ONCE)


def _has_credentials() -> bool:
    """Looks once. Beam would look five times, and sleep for up to half a minute, before it did without."""
    if "STORAGE_EMULATOR_HOST" in os.environ:
        return False
    try:
        google.auth.default()
    except DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):  # named, but unreadable
            raise
        return False
    return True
