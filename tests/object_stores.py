"""Real S3 and GCS servers on loopback, each behind a proxy that counts the traffic and can spoil it."""

import gzip
import http.client
import json
import logging
import os
import re
import socket
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlparse

from imaging_io import storage

BUCKET = "scans"
_ANY_SIGNATURE = "AWS4-HMAC-SHA256 Credential=test/20240101/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=0"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class Proxy(ThreadingHTTPServer):
    """Each request takes the next of `faults`: an HTTP status, "drop", "cut" (half the reply), "no range" or None.

    It also does what the real services document and the servers behind it leave out: `access` and `gzipped`.
    """

    request_queue_size = 256

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.faults = deque()
        self.log = []  # method, path, bytes sent back
        self.sent_headers = deque(maxlen=8)  # of the last requests, each with its ":path"
        # "open" to all; "public" to read; "public, keys refused", as for keys that a policy confines to other buckets;
        # "private"; "hidden, keys refused", which tells strangers of no such bucket; "requester pays"; or "no listing".
        self.access = "open"
        self.gzipped = set()  # names of the objects on GCS that have Content-Encoding: gzip

    def next_fault(self, method, path):
        return self.faults.popleft() if self.faults else None

    def traffic(self, name=""):
        """Requests and bytes, for the paths that hold `name`."""
        sizes = [size for _, path, size in self.log if name in path]
        return len(sizes), sum(sizes)


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.next_fault(self.command, self.path)
        self.close_connection = fault in ("drop", "cut")
        if fault == "drop":
            return
        if fault == "no range":
            del self.headers["Range"]
        self.server.sent_headers.append(dict(self.headers) | {":path": self.path})
        status, headers, reply = (fault, [], b"") if isinstance(fault, int) else self.ask_upstream(body)
        self.server.log.append((self.command, self.path, len(reply)))
        self.send_response(status)
        for name, value in ({"content-length": len(reply)} | {name.lower(): value for name, value in headers}).items():
            if name not in ("connection", "transfer-encoding", "date", "server"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply[: len(reply) // 2] if fault == "cut" else reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def ask_upstream(self, body):
        if refusal := self.refusal():
            return refusal
        if self.fails_gcs_precondition(body):
            return _gcs_error(412, "conditionNotMet")
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        headers.setdefault("Authorization", _ANY_SIGNATURE)  # moto takes no bucket for public
        upstream.request(self.command, self.path, body, headers)
        with upstream.getresponse() as response:
            return self.with_encoding(response.status, response.getheaders(), response.read())

    def refusal(self):
        url, access, is_gcs = urlparse(self.path), self.server.access, "/storage/v1/" in self.path
        is_signed, query = "Authorization" in self.headers, parse_qs(url.query)
        if access == "requester pays" and is_gcs:
            message = "Bucket is a requester pays bucket but no user project provided."
            return None if "userProject" in query else _gcs_error(400, message)
        if access == "hidden, keys refused":
            code = "ExpiredToken" if is_signed else "NoSuchBucket"
            reply = b"" if self.command == "HEAD" else f"<Error><Code>{code}</Code></Error>".encode()
            return 403 if is_signed else 404, [], reply
        is_read = self.command in ("GET", "HEAD")
        allowed = {
            "open": True,
            "public": is_read or is_signed,
            "public, keys refused": is_read and not is_signed,
            "private": is_signed,
            "requester pays": is_signed and self.headers.get("x-amz-request-payer") == "requester",
            "no listing": "prefix" not in query,
        }
        if allowed[access]:
            return None
        if is_gcs:
            return _gcs_error(401, "Anonymous caller does not have storage.objects.get access.")
        return 403, [], b"" if self.command == "HEAD" else b"<Error><Code>AccessDenied</Code></Error>"

    def with_encoding(self, status, headers, reply):
        """GCS names the encoding in metadata. It serves the stored bytes only to a client that accepts gzip."""
        if not self.server.gzipped or self.command != "GET" or status >= 300:
            return status, headers, reply
        unsized = [(name, value) for name, value in headers if name.lower() != "content-length"]
        if "alt=media" not in self.path:
            found = json.loads(reply)
            for item in found.get("items", [found]):
                item |= {"contentEncoding": "gzip"} if item.get("name") in self.server.gzipped else {}
            return status, unsized, json.dumps(found).encode()
        if unquote(urlparse(self.path).path.partition("/o/")[2]) not in self.server.gzipped:
            return status, headers, reply
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            return status, [*headers, ("Content-Encoding", "gzip")], reply
        return 200, [], gzip.decompress(reply)

    def fails_gcs_precondition(self, body):
        """The emulator ignores ifGenerationMatch. GCS compares it with the live generation, or 0 for no object."""
        if not (wanted := parse_qs(urlparse(self.path).query).get("ifGenerationMatch")):
            return False
        name = quote(re.search(rb'"name": "([^"]+)"', body)[1], safe="")
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request("GET", f"/storage/v1/b/{BUCKET}/o/{name}")
        with upstream.getresponse() as response:
            return wanted != [json.load(response)["generation"] if response.status == 200 else "0"]

    def log_message(self, *_):
        pass


def _gcs_error(status, message):
    error = {"error": {"code": status, "message": message}}
    return status, [("Content-Type", "application/json")], json.dumps(error).encode()


@dataclass
class ObjectStore:
    root: str
    proxy: Proxy
    options: dict

    @property
    def flags(self):
        return [f"--{name}={value}" for name, value in self.options.items()]


@contextmanager
def without_cloud():
    """An environment with no credentials, in which every search for some is turned off or stays on loopback."""
    nowhere = f"127.0.0.1:{free_port()}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GOOGLE_"))}
    environment |= dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), nowhere)
    environment |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG")
    environment |= dict.fromkeys(files, os.devnull)
    # S3 must be reached by the pipeline's options, so the environment's endpoint leads nowhere.
    with mock.patch.dict(os.environ, environment | {"AWS_ENDPOINT_URL": f"http://{nowhere}"}, clear=True):
        yield


@contextmanager
def object_store(scheme):
    """A running server with one bucket, which this process and its children are pointed at."""
    port = free_port()
    with ExitStack() as stack:
        proxy = stack.enter_context(serving(Proxy(port)))
        stack.enter_context(without_cloud())
        os.environ["STORAGE_EMULATOR_HOST"] = proxy.url
        options = (_start_s3 if scheme == "s3" else _start_gcs)(port, proxy, stack)
        storage.configure(options)
        stack.callback(storage.configure, {})
        yield ObjectStore(f"{scheme}://{BUCKET}", proxy, options)


def _start_s3(port, proxy, stack):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    stack.callback(server.stop)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for method, path in (("POST", "/moto-api/reset"), ("PUT", f"/{BUCKET}")):  # its objects outlive a server
        connection.request(method, path)
        assert connection.getresponse().status == 200
        connection.close()
    return {"s3_endpoint_url": proxy.url, "s3_access_key_id": "test", "s3_secret_access_key": "a-test-secret"}


def _start_gcs(port, proxy, stack):
    from gcp_storage_emulator.server import create_server

    stack.enter_context(create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET))
    return {"project": f"test-{port}"}  # new options, so that no client of an earlier server is kept


def upload(folder, url):
    for file in storage.walk(str(folder)):
        storage.write_bytes(file.path.replace(str(folder), url, 1), storage.read_bytes(file.path))
