"""A folder served as an S3 bucket, with a delay before each reply.

The tests' server checks the protocol, but spends more time on a request than a job does, so it cannot be timed.
"""

import hashlib
import os
import re
import time
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlparse
from xml.sax.saxutils import escape

_PAGE = 1000


class Request(NamedTuple):
    method: str
    key: str
    sent: int  # bytes
    started: float


class Bucket(ThreadingHTTPServer):
    """Has any name, and asks for no credentials."""

    request_queue_size = 1024

    def __init__(self, folder: Path, address: str, delay: float) -> None:
        super().__init__((address, 0), _Handler)
        self.folder, self.delay, self.url = folder, delay, f"http://{address}:{self.server_port}"
        self.log: list[Request] = []


class _Handler(BaseHTTPRequestHandler):
    server: Bucket
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self) -> None:
        started, url = time.monotonic(), urlparse(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay)
        key, query, sent = unquote(url.path[1:].partition("/")[2]), dict(parse_qsl(url.query)), 0
        path = self.server.folder / key
        if ".." in key.split("/") or key.startswith("/") or ".." in query.get("prefix", ""):
            self.reply(400)
        elif not key:
            sent = self.list(query)
        elif self.command == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            (held := self.server.folder / f".{id(self)}").write_bytes(body)
            held.replace(path)
            self.reply(200, ETag=_etag(path.stat()))
        elif self.command == "DELETE":
            path.unlink(missing_ok=True)
            self.reply(204)
        elif path.is_file():
            sent = self.send_file(path)
        else:
            self.reply(404)
        self.server.log.append(Request(self.command, key or query.get("prefix", ""), sent, started))

    do_GET = do_HEAD = do_PUT = do_DELETE = answer

    def reply(self, status: int, length: int = 0, **headers: str) -> None:
        self.send_response_only(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_file(self, path: Path) -> int:
        found, span = path.stat(), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(int(span[2] or 2**63) + 1, found.st_size)) if span else (0, found.st_size)
        if span and start >= stop:
            self.reply(416)
            return 0
        modified = {"Last-Modified": formatdate(found.st_mtime, usegmt=True)}
        self.reply(206 if span else 200, stop - start, ETag=_etag(found), **modified)
        if self.command == "HEAD" or start == stop:
            return 0
        with path.open("rb") as stream:
            return self.connection.sendfile(stream, start, stop - start)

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
            for found in [(root / key).stat()]
        )
        more = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if len(left) > len(page) else ""
        self.reply(200, len(data := f"<ListBucketResult>{items}{more}</ListBucketResult>".encode()))
        return self.wfile.write(data)


def _etag(found: os.stat_result) -> str:
    return f'"{hashlib.md5(repr((found.st_ino, found.st_mtime_ns)).encode()).hexdigest()}"'
