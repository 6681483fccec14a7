"""Who may ask a pool for a worker. A worker runs whatever code its caller sends, as the pool's user."""

import hmac
import ipaddress
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
KEY = "key"
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))  # Java reaches IPv4 through IPv6 sockets
_ESTABLISHED = "01"  # a socket that is closing may be listed as root's


class Caller(NamedTuple):
    peer: str  # as gRPC gives it, such as ipv4:127.0.0.1:40000
    pool_port: int
    params: Mapping[str, str]  # from the job's --environment_config


Doorkeeper = Callable[[Caller], str | None]  # returns its reason for a refusal


def holding_key(key: str) -> Doorkeeper:
    """For a launcher's own pool, on a system other than Linux."""

    def refusal(caller: Caller) -> str | None:
        is_right = hmac.compare_digest(caller.params.get(KEY, "").encode(), key.encode())
        return None if is_right else "These workers belong to another command."

    return refusal


def kernel_names_users() -> bool:
    return _SOCKET_TABLES[0].exists()


def run_by(user: int) -> Doorkeeper:
    """Asks the kernel whose socket is calling, so hosts need share no secret."""

    def refusal(caller: Caller) -> str | None:
        if (found := _user_of(caller)) == user:
            return None
        return (
            f"pipelines.spark_workers serves only user {user}, but was called by user {found}. "
            "Start it with the account of Spark's executors as --spark_user."
        )

    return refusal


def _user_of(caller: Caller) -> int | None:
    host, _, port = caller.peer.removeprefix("ipv4:").rpartition(":")
    ends = [(host, int(port)), (LOOPBACK, caller.pool_port)]
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, near, far, state, _, _, _, user, *_ = line.split()
            if state == _ESTABLISHED and [_endpoint(near), _endpoint(far)] == ends:
                return int(user)
    return None


def _endpoint(text: str) -> tuple[str, int]:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words, _, port = text.partition(":")
    address = ipaddress.ip_address(
        b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
    )
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)
