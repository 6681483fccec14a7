"""GET requests over connections that stay open, at half of urllib3's cost."""

import functools
import ssl
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from imaging_io.storage.stores import CONNECT_SECONDS, CONNECTIONS, READ_SECONDS


class Connections:
    """To the host of `url`, for any number of threads. `certificates` is the file of those to trust."""

    def __init__(self, url: str, certificates: str) -> None:
        self._url, self._certificates = urlsplit(url), certificates
        self._idle = deque[HTTPConnection]()

    def get(self, name: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
        """The status and body for `url + name`. Raises ConnectionError if they do not arrive whole."""
        try:
            with suppress(IndexError, ConnectionError, ssl.SSLError):  # none is idle, or the server has closed it since
                return self._get(self._idle.pop(), name, headers)
            return self._get(self._connect(), name, headers)
        except (OSError, HTTPException) as error:
            raise ConnectionError(str(error) or type(error).__name__) from error

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()

    def _connect(self) -> HTTPConnection:
        if self._url.scheme == "https":
            context = _context(self._certificates)
            return HTTPSConnection(self._url.netloc, timeout=CONNECT_SECONDS, context=context)
        return HTTPConnection(self._url.netloc, timeout=CONNECT_SECONDS)

    def _get(self, connection: HTTPConnection, name: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
        try:
            connection.request("GET", self._url.path + name, headers=headers)
            connection.sock.settimeout(READ_SECONDS)
            with connection.getresponse() as reply:
                body = reply.read()
        except BaseException:
            connection.close()
            raise
        if len(self._idle) < CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return reply.status, body


@functools.cache
def _context(certificates: str) -> ssl.SSLContext:
    """One for all connections, since loading the certificates is slow."""
    return ssl.create_default_context(cafile=certificates)
