"""Ranged reads from S3 at a fraction of boto3's cost. Two requests through boto3 take as long as decoding a CT slice.

boto3 works out a bucket's address and region anew for each request. Here they are copied from one that succeeded,
and botocore's signer and plain HTTP do the rest. Whatever is out of the ordinary, such as a proxy, is left to boto3.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from imaging_io.storage.connections import Connections
from imaging_io.storage.stores import PARTIAL_CONTENT

_PLAIN_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]+/\d+/([^/]+)/s3/aws4_request")


class _Route(NamedTuple):
    url: str  # of the bucket
    region: str | None  # to sign for; None for unsigned requests
    connections: Connections


class RangeReads:
    """`verify` is as in boto3: True, False or a file of certificates."""

    def __init__(self, client: Any, credentials: Any, verify: bool | str) -> None:
        self._credentials, self._verify = credentials, verify
        self._routes: dict[str, _Route] = {}  # by bucket
        client.meta.events.register("request-created.s3.GetObject", self._note_request)
        client.meta.events.register("after-call.s3.GetObject", self._learn_route)

    def read(self, bucket: str, key: str, headers: dict[str, str]) -> bytes | None:
        """The range that the headers name, or None where boto3 must be asked."""
        if not (route := self._routes.get(bucket)):
            return None
        name = _quoted(key)
        if route.region:
            request = AWSRequest("GET", route.url + name, headers)
            S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", route.region).add_auth(request)
            headers = dict(request.headers.items())
        status, data = route.connections.get(name, headers)
        if status == PARTIAL_CONTENT:
            return data
        if status in (404, 416, 429) or status >= 500:
            error = {"Error": {"Code": str(status)}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise ClientError(error, "GetObject")
        self._routes.pop(bucket, None)  # such as a redirect, or a refusal, which boto3 explains
        return None

    @staticmethod
    def _note_request(request: Any, **_: Any) -> None:
        request.context["last_request"] = request

    def _learn_route(self, http_response: Any, context: dict[str, Any], **_: Any) -> None:
        request, named = context.pop("last_request", None), context.get("input_params", {})
        if http_response.status_code != PARTIAL_CONTENT or not request or "Key" not in named:
            return
        if named["Bucket"] in self._routes or not request.url.endswith(key := _quoted(named["Key"])):
            return
        url, signature = request.url.removesuffix(key), request.headers.get("Authorization", "")
        plain = _PLAIN_SIGNATURE.match(signature)
        if (plain or not signature) and self._is_direct(url):
            connections = Connections(url, get_cert_path(self._verify))
            self._routes[named["Bucket"]] = _Route(url, plain and plain[1], connections)

    def _is_direct(self, url: str) -> bool:
        scheme = urlsplit(url).scheme
        return scheme not in get_environ_proxies(url) and (scheme == "http" or bool(self._verify))


def _quoted(key: str) -> str:
    return quote(key, safe="/~")
