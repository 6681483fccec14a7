"""Real S3 and GCS servers on loopback, each behind a proxy that counts the traffic and can spoil it."""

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
from urllib.parse import parse_qs, quote, urlparse

from imaging_io import storage

BUCKET = "scans"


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
    """Each request takes the next of `faults`: an HTTP status, "drop", "cut" (half the reply) or None."""

    request_queue_size = 64

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.faults = deque()
        self.log = []  # method, path, bytes sent back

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
        if self.fails_gcs_precondition(body):
            return (
                412,
                [("Content-Type", "application/json")],
                b'{"error": {"code": 412, "message": "conditionNotMet"}}',
            )
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        with upstream.getresponse() as response:
            return response.status, response.getheaders(), response.read()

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


@dataclass
class ObjectStore:
    root: str
    proxy: Proxy
    options: dict

    @property
    def flags(self):
        return [f"--{name}={value}" for name, value in self.options.items()]


@contextmanager
def object_store(scheme):
    """A running server with one bucket, which this process and its children are pointed at."""
    port = free_port()
    with ExitStack() as stack:
        proxy = stack.enter_context(serving(Proxy(port)))
        nowhere = f"127.0.0.1:{free_port()}"
        environment = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), nowhere)
        environment |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
        # S3 must be reached by the pipeline's options, so the environment's endpoint leads nowhere.
        environment |= {"AWS_ENDPOINT_URL": f"http://{nowhere}", "STORAGE_EMULATOR_HOST": proxy.url}
        stack.enter_context(mock.patch.dict(os.environ, environment))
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
