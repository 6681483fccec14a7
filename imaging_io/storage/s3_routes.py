"""Where a bucket's requests go, and how they are signed.

boto3 works that out anew for each request. Here it is copied from one that the bucket answered.
A bucket behind a proxy, or with another kind of signature, gets no route.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from imaging_io.storage.held import HeldBytes
from imaging_io.storage.stores import NOT_FOUND, OK, PARTIAL_CONTENT, Request, Signer

_PLAIN_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]+/\d+/([^/]+)/s3/aws4_request")
_CHECKSUM = "x-amz-checksum-crc32c"
# By this the signer knows that a body with that header need not be hashed too, where TLS protects it.
_UPLOAD_CONTEXT = {"has_streaming_input": True, "checksum": {"request_algorithm": {"in": "header", "name": _CHECKSUM}}}


class _Route(NamedTuple):
    url: str  # of the bucket
    region: str | None  # to sign for; None for unsigned requests


# By bucket, for each kind of client. A forked worker makes its own client, but keeps what the launcher has learnt.
_learnt: dict[tuple[str, bool, bool], dict[str, _Route]] = {}


class Routes:
    """`verify` is as in boto3: True, False or a file of certificates."""

    def __init__(self, client: Any, credentials: Any, verify: bool | str) -> None:
        self._credentials, self._verify, self._certificates = credentials, verify, get_cert_path(verify or True)
        self._config = client.meta.config
        endpoint = client.meta.endpoint_url
        self._routes = _learnt.setdefault((endpoint, credentials is None, self._is_direct(endpoint)), {})
        for operation in ("GetObject", "HeadObject", "PutObject"):
            client.meta.events.register(f"request-created.s3.{operation}", self._note_request)
            client.meta.events.register(f"after-call.s3.{operation}", self._learn_route)

    def request(
        self, bucket: str, key: str, headers: Mapping[str, str], body: HeldBytes | None = None
    ) -> Request | None:
        if not (route := self._routes.get(bucket)):
            return None
        url = route.url + _quoted(key)
        # As in boto3, whose setting turns it off for the stores that lack it.
        if body is not None and self._config.request_checksum_calculation == "when_supported":
            headers = {**headers, _CHECKSUM: base64.b64encode(body.crc32c().to_bytes(4)).decode()}
        if not route.region:
            return Request(url, headers, self._certificates, body)
        keys = self._credentials.get_frozen_credentials()
        # libcurl signs much faster than botocore, but hashes no upload, and would take /./ and /../ out of a name.
        if body is None and "/." not in url:
            headers = {**headers, "X-Amz-Security-Token": keys.token} if keys.token else headers
            signer = Signer(route.region, keys.access_key, keys.secret_key)
            return Request(url, headers, self._certificates, signer=signer)
        request = AWSRequest("GET" if body is None else "PUT", url, headers, body)
        request.context.update(_UPLOAD_CONTEXT, client_config=self._config)
        S3SigV4Auth(keys, "s3", route.region).add_auth(request)
        return Request(url, dict(request.headers.items()), self._certificates, body)

    @staticmethod
    def _note_request(request: Any, **_: Any) -> None:
        request.context["last_request"] = request

    def _learn_route(self, http_response: Any, context: dict[str, Any], **_: Any) -> None:
        request, named = context.pop("last_request", None), context.get("input_params", {})
        if http_response.status_code not in (OK, PARTIAL_CONTENT, NOT_FOUND) or not request or "Key" not in named:
            return
        url, signature = request.url.removesuffix(_quoted(named["Key"])), request.headers.get("Authorization", "")
        plain = _PLAIN_SIGNATURE.match(signature)
        route = _Route(url, plain and plain[1])
        is_new = url != request.url and route != self._routes.get(named["Bucket"])
        if is_new and (plain or not signature) and self._is_direct(url):
            self._routes[named["Bucket"]] = route

    def _is_direct(self, url: str) -> bool:
        scheme = urlsplit(url).scheme
        return scheme not in get_environ_proxies(url) and (scheme == "http" or bool(self._verify))


def _quoted(key: str) -> str:
    return quote(key, safe="/~")
