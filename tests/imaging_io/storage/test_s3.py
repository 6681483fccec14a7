"""What is sent to S3 past boto3, or in another way than boto3 would."""

import base64
import os
import re
import signal
import ssl
import threading
from datetime import datetime
from xml.etree import ElementTree

import google_crc32c
import pytest
from botocore import httpchecksum
from werkzeug.serving import make_ssl_devcert

from imaging_io import storage
from imaging_io.dataset.shards import SHARD_FORMATS
from imaging_io.errors import StorageError
from imaging_io.storage import s3, s3_routes, sending
from imaging_io.storage.stores import Signer
from imaging_io.storage.transfers import send_each
from pipelines import dicom
from tests.dicom_files import write_series
from tests.object_stores import BUCKET, Proxy, object_store, serving

DATA = os.urandom(1000)


@pytest.fixture(scope="module")
def server():
    with object_store("s3") as running:
        yield running


def forget_routes(server):
    s3_routes._learnt.clear()
    storage.configure({})
    storage.configure(server.options)


@pytest.fixture
def path(server):
    forget_routes(server)
    storage.write_bytes(path := f"{server.root}/a [1] é+%20#?~.dcm", DATA)
    forget_routes(server)
    return path


def went_by_boto3(proxy, path):
    assert storage.read_ranges(path, [(5, 9)]) == [DATA[5:14]]
    return "amz-sdk-request" in proxy.sent_headers[-1]


@pytest.fixture
def secure(server, path, tmp_path, monkeypatch):
    """The proxy behind TLS, with a certificate that the client trusts."""
    trusted, key = make_ssl_devcert(str(tmp_path / "trusted"), "localhost")
    context, proxy = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Proxy(server.proxy.upstream_port)
    context.load_cert_chain(trusted, key)
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    monkeypatch.setenv("AWS_CA_BUNDLE", trusted)
    storage.configure(server.options | {"s3_endpoint_url": f"https://localhost:{proxy.server_port}"})
    with serving(proxy):
        yield proxy


@pytest.fixture
def one_moment(monkeypatch):
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2030, 1, 1))


@pytest.mark.parametrize("more", [{}, {"s3_session_token": "a+token/="}, {"requester_pays": True}], ids=str)
@pytest.mark.parametrize("ending", ["", "//b=1:c", "/../b", "/./b", "/.."])
def test_a_direct_read_is_signed_as_by_boto3(server, path, more, ending, monkeypatch):
    path += ending
    storage.configure(server.options | more | {"s3_region_name": "eu-west-2"})
    storage.write_bytes(path, DATA)
    assert not went_by_boto3(server.proxy, path)
    ours = server.proxy.sent_headers[-1]
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime.fromisoformat(ours["X-Amz-Date"]))
    # boto3 would sign one more header, which has no effect on a range.
    sending._store(path)._client.meta.events.register(
        "before-sign.s3", lambda request, **_: request.headers.__delitem__("x-amz-checksum-mode")
    )
    sending._store(path).read(path, 5, 14)
    for name in (":path", "Host", "Authorization", "X-Amz-Security-Token"):
        assert ours.get(name) == server.proxy.sent_headers[-1].get(name)
    assert server.proxy.log[-1] == server.proxy.log[-2]


def test_keys_do_not_pass_from_one_request_to_the_next(server, path):
    assert [went_by_boto3(server.proxy, path) for _ in range(2)] == [True, False]
    signed = sending._store(path).direct_read(path, {})
    assert server.options["s3_secret_access_key"] not in repr(signed)
    for request in (signed, signed._replace(signer=None), signed._replace(signer=Signer("there", "other", "secret"))):
        assert [reply.status for reply in send_each([request], 1)] == [200]
    *_, first, second, third = (headers.get("Authorization") for headers in server.proxy.sent_headers)
    assert "Credential=test/" in first and second is None and re.search(r"Credential=other/\d+/there/", third)


class Crc32c(httpchecksum.BaseChecksum):
    """boto3 has one only with Amazon's runtime."""

    def __init__(self):
        self.sum = google_crc32c.Checksum()

    def update(self, data):
        self.sum.update(data)

    def digest(self):
        return self.sum.digest()


@pytest.mark.parametrize("has_tls", [False, True])
@pytest.mark.parametrize("checksums", ["when_supported", "when_required"])
def test_a_direct_write_is_signed_as_by_boto3(server, path, one_moment, request, has_tls, checksums, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", checksums)
    proxy = request.getfixturevalue("secure") if has_tls else server.proxy
    sending._stores.clear()
    client = sending._store(path)._client

    def with_checksum_first(sent):  # under TLS, boto3 would send it after the body
        checksum = sent["context"].get("checksum", {})
        checksum.get("request_algorithm", {})["in"] = "header"
        checksum.pop("request_algorithm_header", None)
        httpchecksum.apply_request_checksum(sent)

    monkeypatch.setattr("botocore.client.apply_request_checksum", with_checksum_first)
    monkeypatch.setitem(httpchecksum._CHECKSUM_CLS, "crc32c", Crc32c)
    monkeypatch.setattr(httpchecksum, "DEFAULT_CHECKSUM_ALGORITHM", "CRC32C")
    written = [DATA, DATA[::-1] * 100, DATA[5:]]
    client.put_object(Bucket=BUCKET, Key=path.split("/", 3)[3], Body=b"".join(written))
    boto = {name.lower(): value for name, value in proxy.sent_headers[-1].items()}
    assert storage.stat(path)
    with storage.create(path) as stream:
        stream.writelines(written)
    ours = {name.lower(): value for name, value in proxy.sent_headers[-1].items()}
    assert "amz-sdk-request" not in ours
    for name in ("authorization", "x-amz-content-sha256", "x-amz-checksum-crc32c", "content-type"):
        assert ours.get(name) == boto.get(name)
    assert ("x-amz-checksum-crc32c" in ours) == (checksums == "when_supported")
    assert storage.read_bytes(path) == b"".join(written)


@pytest.mark.parametrize("format_name", SHARD_FORMATS)
def test_a_shard_is_sent_with_the_checksum_of_its_bytes(server, tmp_path, format_name, monkeypatch):
    monkeypatch.setattr(server.proxy, "sent_headers", [])
    write_series(tmp_path, 1)
    url = f"{server.root}/{format_name}"
    assert dicom.main([f"--input={tmp_path}", f"--output={url}", f"--format={format_name}", *server.flags]) == 0
    [shard] = storage.walk(f"{url}/train")
    [sent] = (one for one in server.proxy.sent_headers if "/train/" in one[":path"] and "Content-Length" in one)
    assert (
        base64.b64decode(sent["x-amz-checksum-crc32c"])
        == google_crc32c.Checksum(storage.read_bytes(shard.path)).digest()
    )


def test_a_route_is_learnt_from_a_write_and_outlives_a_fork(server, path):
    storage.write_bytes(path, DATA)
    if not (child := os.fork()):
        os._exit(storage.read_bytes(path) != DATA)
    assert os.waitpid(child, 0)[1] == 0
    assert ["amz-sdk-request" in headers for headers in list(server.proxy.sent_headers)[-2:]] == [True, False]


def test_a_direct_request_never_goes_round_a_proxy(server, path, monkeypatch):
    monkeypatch.setattr(s3_routes, "get_environ_proxies", lambda _: {"http": server.proxy.url})
    assert [went_by_boto3(server.proxy, path) for _ in range(2)] == [True, True]


def test_a_direct_request_checks_the_certificate(secure, path, tmp_path):
    assert [went_by_boto3(secure, path) for _ in range(2)] == [True, False]
    request = sending._store(path).direct_read(path, {})
    stranger, _ = make_ssl_devcert(str(tmp_path / "stranger"), "localhost")
    secure.log.clear()
    assert [reply.status for reply in send_each([request._replace(certificates=stranger), request], 1)] == [0, 200]
    assert len(secure.log) == 1


def test_a_server_whose_certificate_has_changed_is_refused(secure, path, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "RETRY_SECONDS", (0,))
    assert [went_by_boto3(secure, path) for _ in range(2)] == [True, False]
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # a new one, which cannot resume the trusted server's sessions
    stranger.load_cert_chain(*make_ssl_devcert(str(tmp_path / "stranger"), "localhost"))
    monkeypatch.setattr(secure.socket, "_context", stranger)
    secure.faults.extend(["drop"] * 2)  # so that libcurl and boto3 each connect anew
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


def test_a_direct_write_starts_over_where_the_server_had_closed_the_connection(server, path):
    for faults in ([], [], ["drop"]):
        server.proxy.faults.extend(faults)
        storage.write_bytes(path, data := os.urandom(3 << 20))
    assert not server.proxy.faults and "amz-sdk-request" not in server.proxy.sent_headers[-1]
    assert storage.read_bytes(path) == data


def test_ctrl_c_ends_a_direct_write_that_gets_no_reply(server, path, monkeypatch):
    def interrupt_and_stall(*_):
        os.kill(os.getpid(), signal.SIGINT)
        stalled.append(has_ended.wait(20))
        return "drop"

    assert storage.stat(path)
    has_ended, stalled = threading.Event(), []
    monkeypatch.setattr(server.proxy, "next_fault", interrupt_and_stall)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    with pytest.raises(KeyboardInterrupt):
        storage.write_bytes(path, b"new")
    signal.signal(signal.SIGINT, handler)
    assert not stalled
    has_ended.set()


def test_a_listing_gives_what_boto3_would(server):
    folder = f"{server.root}/listed"
    for name in (" a ", "b+c%20d", "é&<>", "tab\t\x01", "deep/e"):
        storage.write_bytes(f"{folder}/{name}", name.encode())
    store = sending._store(folder)
    ours = store.list_page(f"{folder}/", None, 4, deep=False)
    store._client.meta.events.unregister("before-parse.s3.ListObjectsV2", s3._take_out_objects)
    assert ours == store.list_page(f"{folder}/", None, 4, deep=False)
    assert ours[0][0] == storage.stat(f"{folder}/ a ") and len(ours[0]) == 4 and ours[1]


@pytest.mark.parametrize(("time", "is_taken"), [("2030-01-01T00:00:00.000Z", True), ("1 Jan 2030 00:00 GMT", False)])
def test_botocore_gets_the_objects_of_an_odd_page_only(time, is_taken):
    fields = f"<Key>a</Key><ETag>b</ETag><Size>1</Size><LastModified>{time}</LastModified>"
    page = f'<ListBucketResult xmlns="urn:any"><Contents>{fields}</Contents><Prefix>&#13;</Prefix></ListBucketResult>'
    reply, parsed = {"body": page.encode()}, {}
    s3._take_out_objects(reply, parsed)
    assert ("Contents" in parsed, b"Contents" in reply["body"]) == (is_taken, not is_taken)
    assert ElementTree.fromstring(reply["body"]).findtext("{urn:any}Prefix") == "\r"
