"""What is sent to S3 past boto3, or in another way than boto3 would."""

import os
import ssl
from datetime import datetime

import pytest
from werkzeug.serving import make_ssl_devcert

from imaging_io import storage
from imaging_io.errors import StorageError
from imaging_io.storage import s3, s3_ranges, sending
from tests.object_stores import Proxy, object_store, serving

DATA = os.urandom(1000)


@pytest.fixture(scope="module")
def server():
    with object_store("s3") as running:
        yield running


@pytest.fixture
def path(server):
    storage.configure({})  # a new client, which knows no route
    storage.configure(server.options)
    storage.write_bytes(path := f"{server.root}/a [1] é+%20#?~.dcm", DATA)
    return path


def went_by_boto3(proxy, path):
    assert storage.read_ranges(path, [(5, 9)]) == [DATA[5:14]]
    return "amz-sdk-request" in proxy.sent_headers[-1]


def test_the_short_cut_sends_what_boto3_does(server, path, monkeypatch):
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2030, 1, 1))
    # boto3 would sign one more header, which has no effect on a range.
    sending._store(path)._client.meta.events.register(
        "before-sign.s3", lambda request, **_: request.headers.__delitem__("x-amz-checksum-mode")
    )
    assert [went_by_boto3(server.proxy, path) for _ in range(2)] == [True, False]
    *_, boto, ours = server.proxy.sent_headers
    assert (ours["Host"], ours["Authorization"]) == (boto["Host"], boto["Authorization"])
    assert server.proxy.log[-1] == server.proxy.log[-2]
    server.proxy.faults.append(301)
    assert went_by_boto3(server.proxy, path)


@pytest.mark.parametrize("fault", ["cut", "drop", 503])
def test_the_short_cut_is_retried(server, path, fault, monkeypatch):
    monkeypatch.setattr(sending, "RETRY_SECONDS", (0,))
    assert went_by_boto3(server.proxy, path)
    server.proxy.faults.append(fault)
    assert not went_by_boto3(server.proxy, path)


def test_a_connection_that_the_server_closed_costs_no_wait(server, path, monkeypatch):
    monkeypatch.setattr(sending, "RETRY_SECONDS", ())
    assert [went_by_boto3(server.proxy, path) for _ in range(2)] == [True, False]
    server.proxy.faults.append("drop")
    assert not went_by_boto3(server.proxy, path)


def test_the_short_cut_never_goes_round_a_proxy(server, path, monkeypatch):
    monkeypatch.setattr(s3_ranges, "get_environ_proxies", lambda _: {"http": server.proxy.url})
    assert [went_by_boto3(server.proxy, path) for _ in range(2)] == [True, True]


def test_the_short_cut_checks_the_certificate(server, path, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "RETRY_SECONDS", ())
    (trusted, key), stranger = (make_ssl_devcert(str(tmp_path / name), "localhost") for name in "ab")
    context, secure = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Proxy(server.proxy.upstream_port)
    context.load_cert_chain(trusted, key)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    monkeypatch.setenv("AWS_CA_BUNDLE", trusted)
    storage.configure(server.options | {"s3_endpoint_url": f"https://localhost:{secure.server_port}"})
    with serving(secure):
        assert [went_by_boto3(secure, path) for _ in range(2)] == [True, False]
        context.load_cert_chain(*stranger)
        secure.faults.append("drop")  # so that the next request connects anew
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            storage.read_ranges(path, [(5, 9)])


def test_a_server_that_ignores_the_range_gives_the_same_bytes(server, path):
    server.proxy.faults.append("no range")
    assert storage.read_ranges(path, [(5, 9)]) == [DATA[5:14]]


def test_only_a_large_upload_waits_for_leave_to_send(server, path):
    storage.write_bytes(path, bytes(2 << 20))
    *_, small, large = server.proxy.sent_headers
    assert ("Expect" in small, "Expect" in large) == (False, True)


def test_a_huge_upload_goes_in_parts(server, path, monkeypatch):
    monkeypatch.setattr(s3, "_LONGEST_UPLOAD", 0)
    storage.write_bytes(path, DATA * 9000)
    assert "uploadId" in server.proxy.log[-1][1]
    assert storage.read_bytes(path) == DATA * 9000
