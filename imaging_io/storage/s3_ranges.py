"""Ranged reads from S3 at 40% of boto3's cost. Two requests through boto3 take as long as decoding a CT slice.

boto3 works out a bucket's address and region anew for each request. Here they are copied from one that succeeded,
and botocore's own signer and connections do the rest. Whatever is out of the ordinary is left to boto3.
"""

import re
from typing import Any
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from botocore.response import StreamingBody

_PLAIN_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]+/\d+/([^/]+)/s3/aws4_request")
_PARTIAL_CONTENT = 206


class RangeReads:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._routes: dict[str, tuple[str, str | None]] = {}  # by bucket: its URL, and the region to sign for, if any
        client.meta.events.register("request-created.s3.GetObject", self._note_request)
        client.meta.events.register("after-call.s3.GetObject", self._learn_route)

    def read(self, bucket: str, key: str, headers: dict[str, str]) -> bytes | None:
        """The range that the headers name, or None where boto3 must be asked."""
        if not (route := self._routes.get(bucket)):
            return None
        url, region = route
        request = AWSRequest("GET", url + _quoted(key), headers, stream_output=True)
        if region:
            S3SigV4Auth(self._client._get_credentials().get_frozen_credentials(), "s3", region).add_auth(request)
        reply = self._client._endpoint.http_session.send(request.prepare())
        data = StreamingBody(reply.raw, reply.headers.get("Content-Length")).read()  # raises if it is cut short
        if (status := reply.status_code) == _PARTIAL_CONTENT:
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
        if http_response.status_code != _PARTIAL_CONTENT or not request or "Key" not in named:
            return
        signature = request.headers.get("Authorization", "")
        plain = _PLAIN_SIGNATURE.match(signature)
        if request.url.endswith(key := _quoted(named["Key"])) and (plain or not signature):
            self._routes[named["Bucket"]] = request.url.removesuffix(key), plain and plain[1]


def _quoted(key: str) -> str:
    return quote(key, safe="/~")
