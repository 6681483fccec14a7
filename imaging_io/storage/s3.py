"""Amazon S3, and the stores that speak its protocol."""

from typing import Any, BinaryIO

import boto3
import urllib3
from apache_beam.io.aws.clients.client_options import get_client_kwargs
from apache_beam.options.pipeline_options import S3Options
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore import exceptions as boto
from botocore.config import Config

from imaging_io.storage.local import FileInfo
from imaging_io.storage.s3_ranges import RangeReads
from imaging_io.storage.stores import (
    CONNECT_SECONDS,
    CONNECTIONS,
    NOT_IMPLEMENTED,
    READ_SECONDS,
    UNAUTHORIZED,
    UNAVAILABLE,
    Page,
    bucket_and_key,
)

# S3 reports a stalled or garbled upload, and two conditional ones at once, as the client's fault.
_TRY_AGAIN = ("RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict")


class S3Store:
    def __init__(self, options: Any, anonymous: bool, pays: bool) -> None:
        session, given = boto3.session.Session(), get_client_kwargs(options, S3Options)
        self.is_anonymous = anonymous or not (given["aws_access_key_id"] or session.get_credentials())
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=CONNECT_SECONDS,
            read_timeout=READ_SECONDS,
            max_pool_connections=CONNECTIONS,
            **{"signature_version": UNSIGNED} if self.is_anonymous else {},
        )
        version = options.view_as(S3Options).s3_api_version
        self._client = session.client("s3", api_version=version, config=config, **given)
        self._payer = {"RequestPayer": "requester"} if pays else {}
        self._ranges = RangeReads(self._client)

    def _object(self, path: str) -> dict[str, str]:
        return dict(zip(("Bucket", "Key"), bucket_and_key(path), strict=True)) | self._payer

    @staticmethod
    def _info(path: str, size: int, modified: Any, etag: str) -> FileInfo:
        # A listing may give milliseconds, but a header never does, and the two must agree.
        return FileInfo(path, size, modified.replace(microsecond=0).timestamp(), f"etag:{etag}")

    def stat(self, path: str) -> FileInfo:
        found = self._client.head_object(**self._object(path))
        return self._info(path, found["ContentLength"], found["LastModified"], found["ETag"])

    def list_page(self, prefix: str, token: str | None, most: int | None = None) -> Page:
        bucket, key = bucket_and_key(prefix)
        paging = {name: value for name, value in (("ContinuationToken", token), ("MaxKeys", most)) if value}
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, **paging, **self._payer)
        files = [
            self._info(f"s3://{bucket}/{o['Key']}", o["Size"], o["LastModified"], o["ETag"])
            for o in page.get("Contents", ())
        ]
        return files, page.get("NextContinuationToken")

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        span = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        paying = {"x-amz-request-payer": "requester"} if self._payer else {}
        if span and (data := self._ranges.read(*bucket_and_key(path), span | paying)) is not None:
            return data
        return self._client.get_object(**self._object(path), **span)["Body"].read()

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        # A shard goes in one request, so that a killed worker leaves no billed, invisible parts behind.
        config = TransferConfig(multipart_threshold=1 << 30, multipart_chunksize=64 << 20, use_threads=False)
        self._client.upload_fileobj(stream, *bucket_and_key(path), ExtraArgs=self._payer, Config=config)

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
        if isinstance(error, boto.ClientError):
            if (code := error.response.get("Error", {}).get("Code")) in _TRY_AGAIN:
                return UNAVAILABLE
            if code in ("ExpiredToken", "InvalidToken"):  # which S3 reports as 400
                return UNAUTHORIZED
            return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        lost = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError)
        return UNAVAILABLE if isinstance(error, (*lost, urllib3.exceptions.HTTPError)) else None
