"""Amazon S3, and the stores that speak its protocol."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, BinaryIO
from xml.etree import ElementTree

import boto3
import botocore.session
import urllib3
from apache_beam.io.aws.clients.client_options import get_client_kwargs
from apache_beam.options.pipeline_options import S3Options
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore import exceptions as boto
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.utils import determine_content_length

from imaging_io.storage.held import HeldBytes
from imaging_io.storage.local import FileInfo
from imaging_io.storage.s3_routes import Routes
from imaging_io.storage.stores import (
    CONNECT_SECONDS,
    CONNECTIONS,
    NOT_IMPLEMENTED,
    PARTIAL_CONTENT,
    READ_SECONDS,
    UNAUTHORIZED,
    UNAVAILABLE,
    Page,
    Request,
    bucket_and_key,
    range_header,
)

# S3 reports a stalled or garbled upload, and two conditional ones at once, as the client's fault.
_TRY_AGAIN = ("RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict")
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_LONGEST_UPLOAD = 1 << 30  # in one request, so that a killed worker leaves no billed, invisible parts behind
_SMALL_UPLOAD = 1 << 20
_LISTED: dict[str, Any] = {"Key": str, "ETag": str, "Size": int, "LastModified": datetime.fromisoformat}
_ETAG = re.compile(r"\netag: (\S+)", re.IGNORECASE)
_loader = create_loader()  # holds S3's description, so that a forked worker need not parse it again


class S3Store:
    def __init__(self, options: Any, anonymous: bool, pays: bool) -> None:
        core, given = botocore.session.get_session(), get_client_kwargs(options, S3Options)
        core.register_component("data_loader", _loader)
        session = boto3.session.Session(botocore_session=core, **{name: given.pop(name) for name in _KEYS})
        credentials = None if anonymous else session.get_credentials()
        self.is_anonymous = credentials is None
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
        self._paying = {"x-amz-request-payer": "requester"} if pays else {}  # the same, as a header
        self._client.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
        self._client.meta.events.register_first("before-parse.s3.ListObjectsV2", _take_out_objects)
        certificates = core.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        verify = certificates if given["verify"] is None else given["verify"]
        self._routes = Routes(self._client, credentials, verify)

    def _object(self, path: str) -> dict[str, str]:
        return dict(zip(("Bucket", "Key"), bucket_and_key(path), strict=True)) | self._payer

    @staticmethod
    def _info(path: str, size: int, modified: Any, etag: str) -> FileInfo:
        # A listing may give milliseconds, but a header never does, and the two must agree.
        return FileInfo(path, size, modified.replace(microsecond=0).timestamp(), f"etag:{etag}")

    def stat(self, path: str) -> FileInfo:
        found = self._client.head_object(**self._object(path))
        return self._info(path, found["ContentLength"], found["LastModified"], found["ETag"])

    def list_page(self, prefix: str, token: str | None, most: int | None = None, deep: bool = True) -> Page:
        bucket, key = bucket_and_key(prefix)
        asked = {"ContinuationToken": token, "MaxKeys": most, "Delimiter": "" if deep else "/"}
        paging = {name: value for name, value in asked.items() if value}
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, **paging, **self._payer)
        files = [
            self._info(f"s3://{bucket}/{o['Key']}", o["Size"], o["LastModified"], o["ETag"])
            for o in page.get("Contents", ())
        ]
        files += (FileInfo(f"s3://{bucket}/{folder['Prefix']}", 0, 0) for folder in page.get("CommonPrefixes", ()))
        return files, page.get("NextContinuationToken")

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        reply = self._client.get_object(**self._object(path), **range_header(start, stop))
        data = reply["Body"].read()
        # HTTP lets a server, or a proxy before it, ignore the range and send the whole object.
        return data if reply["ResponseMetadata"]["HTTPStatusCode"] == PARTIAL_CONTENT else data[start:stop]

    def direct_read(self, path: str, headers: Mapping[str, str]) -> Request | None:
        return self._routes.request(*bucket_and_key(path), {**headers, **self._paying})

    def checksum_in(self, headers: bytes) -> str | None:
        return f"etag:{found[1]}" if (found := _ETAG.search(headers.decode("latin-1"))) else None

    def upload(self, path: str, stream: BinaryIO, size: int) -> None:
        if size < _LONGEST_UPLOAD:
            self._client.put_object(**self._object(path), Body=stream)
            return
        config = TransferConfig(multipart_chunksize=64 << 20, use_threads=False)
        self._client.upload_fileobj(stream, *bucket_and_key(path), ExtraArgs=self._payer, Config=config)

    def direct_write(self, path: str, data: HeldBytes) -> Request | None:
        return self._routes.request(*bucket_and_key(path), self._paying, data)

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
            # S3 reports these as 400, and names no cause in its reply to a HEAD.
            if code in ("ExpiredToken", "InvalidToken") or (code, error.operation_name) == ("400", "HeadObject"):
                return UNAUTHORIZED
            return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(error, boto.SSOError | boto.TokenRetrievalError):  # a login that has expired
            return UNAUTHORIZED
        lost = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError)
        return UNAVAILABLE if isinstance(error, (*lost, urllib3.exceptions.HTTPError, ConnectionError)) else None


def _take_out_objects(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Parses a page's objects in a fifth of botocore's time. It still gets the rest, and all of a page that is odd."""
    with suppress(ElementTree.ParseError, KeyError, ValueError):
        page = ElementTree.fromstring(response_dict["body"])
        space = page.tag.removesuffix("ListBucketResult")
        objects = ({field.tag: field.text or "" for field in one} for one in page.findall(f"{space}Contents"))
        customized_response_dict["Contents"] = [
            {name: parse(one[space + name]) for name, parse in _LISTED.items()} for one in objects
        ]
        page[:] = [other for other in page if other.tag != f"{space}Contents"]
        response_dict["body"] = ElementTree.tostring(page).replace(b"\r", b"&#13;")  # which XML would read as \n


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    """botocore first asks whether the server will take the body, which costs a round trip."""
    length = request.headers.get("X-Amz-Decoded-Content-Length") or determine_content_length(request.data)
    if length is not None and int(length) <= _SMALL_UPLOAD:
        del request.headers["Expect"]
