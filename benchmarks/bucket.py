"""A folder served as an S3 bucket, with a delay before each reply.

The tests' server checks the protocol, but spends more time on a request than a job does, so it cannot be timed.
This one shares the job's cores, so it does as little as it can: of a shard, it keeps only the size.
"""

import os
import re
import socket
import sys
import time
from datetime import UTC, datetime
from email.utils import formatdate
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

_PAGE = 1000
_SHARD = re.compile(r"-\d+\.(tfrecord|parquet|tar)$")
_LENGTH = re.compile(rb"\ncontent-length: (\d+)", re.IGNORECASE)
_RANGE = re.compile(rb"\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)
_DISCARD = socket.MSG_TRUNC if sys.platform == "linux" else 0  # there, the bytes are then not even copied
_discarded = bytearray(4 << 20)


class Request(NamedTuple):
    method: str
    key: str
    sent: int  # bytes
    started: float


class Bucket(ThreadingTCPServer):
    """Has any name, and asks for no credentials."""

    request_queue_size, daemon_threads = 1024, True

    def __init__(self, folder: Path, address: str, delay: float) -> None:
        super().__init__((address, 0), _Handler)
        self.folder, self.delay, self.url = folder, delay, f"http://{address}:{self.server_address[1]}"
        self.log: list[Request] = []


class _Handler(StreamRequestHandler):
    server: Bucket
    disable_nagle_algorithm = True

    def handle(self) -> None:
        while head := self.connection.recv(8192):
            while b"\r\n\r\n" not in head and (more := self.connection.recv(8192)):
                head += more
            self.answer(*head.split(b"\r\n\r\n", 1))

    def answer(self, head: bytes, body_start: bytes) -> None:
        started, sent = time.monotonic(), 0
        method, target, _ = head.decode().split(" ", 2)
        name, _, query = target.partition("?")
        key, asked = unquote(name[1:].partition("/")[2]), dict(parse_qsl(query))
        path = f"{self.server.folder}/{key}"
        if ".." in key.split("/") or ".." in asked.get("prefix", "") or asked.get("prefix", "").startswith("/"):
            raise ValueError(f"{target} leads out of the bucket.")
        if method == "PUT":
            if b"100-continue" in head:
                time.sleep(self.server.delay)
                self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.receive(path, body_start, int(found[1]) if (found := _LENGTH.search(head)) else 0)
        time.sleep(self.server.delay)
        if not key:
            sent = self.list(asked)
        elif method == "PUT":
            self.reply(200)
        elif method == "DELETE":
            Path(path).unlink(missing_ok=True)
            self.reply(204)
        elif os.path.isfile(path):
            sent = self.send_file(path, _RANGE.search(head), has_body=method == "GET")
        else:
            self.reply(404)
        self.server.log.append(Request(method, key or asked.get("prefix", ""), sent, started))

    def reply(self, status: int, length: int = 0, headers: str = "", flags: int = 0) -> None:
        self.connection.sendall(f"HTTP/1.1 {status} -\r\nContent-Length: {length}\r\n{headers}\r\n".encode(), flags)

    def receive(self, path: str, start: bytes, size: int) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(held := f"{self.server.folder}/.{id(self)}", "wb") as stream:
            left = size - len(start)
            if _SHARD.search(path):
                stream.truncate(size)
                flags = _DISCARD | socket.MSG_WAITALL
                while left and (count := self.connection.recv_into(_discarded, min(left, len(_discarded)), flags)):
                    left -= count
            else:
                stream.write(start + self.rfile.read(left))
        os.replace(held, path)

    def send_file(self, path: str, span: re.Match[bytes] | None, has_body: bool) -> int:
        with open(path, "rb", buffering=0) as stream:
            found = os.fstat(stream.fileno())
            start, stop = (int(span[1]), min(int(span[2] or 2**63) + 1, found.st_size)) if span else (0, found.st_size)
            if span and start >= stop:
                self.reply(416)
                return 0
            headers = f"ETag: {_etag(found)}\r\nLast-Modified: {formatdate(found.st_mtime, usegmt=True)}\r\n"
            at = start if has_body else stop
            self.reply(206 if span else 200, stop - start, headers, getattr(socket, "MSG_MORE", 0) * (at < stop))
            while at < stop:
                at += os.sendfile(self.connection.fileno(), stream.fileno(), at, stop - at)
        return (stop - start) * has_body

    def list(self, query: dict[str, str]) -> int:
        root, prefix, after = self.server.folder, query.get("prefix", ""), query.get("continuation-token", "")
        walked = os.walk(root / prefix.rpartition("/")[0])
        keys = (f"{folder}/{name}".removeprefix(f"{root}/") for folder, _, names in walked for name in names)
        left = sorted(key for key in keys if key.startswith(prefix) and key > after)
        page = left[: int(query.get("max-keys", _PAGE))]
        items = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{found.st_size}</Size><ETag>{_etag(found)}</ETag>"
            f"<LastModified>{datetime.fromtimestamp(found.st_mtime, UTC).isoformat()}</LastModified></Contents>"
            for key in page
            for found in [os.stat(f"{root}/{key}")]
        )
        more = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if len(left) > len(page) else ""
        self.reply(200, len(data := f"<ListBucketResult>{items}{more}</ListBucketResult>".encode()))
        return self.wfile.write(data)


def _etag(found: os.stat_result) -> str:
    return f'"{found.st_ino:016x}{found.st_mtime_ns:016x}"'
