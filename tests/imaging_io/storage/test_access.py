"""Public and requester-pays buckets. No search for credentials leaves loopback: see `without_cloud`."""

import time

import pytest

from imaging_io import storage
from imaging_io.errors import StorageError, UsageError
from imaging_io.storage import sending
from tests.object_stores import object_store, without_cloud
from transforms.core.bucket_options import BucketOptions
from transforms.core.step import storage_options


@pytest.fixture(scope="module", params=["s3", "gs"])
def running(request):
    with object_store(request.param) as server:
        storage.write_bytes(f"{server.root}/in/a.svs", b"pixels")
        yield server


@pytest.fixture
def server(running):
    yield running
    running.proxy.access = "open"
    storage.configure({})
    storage.configure(running.options)


def without_keys(server):
    storage.configure({name: value for name, value in server.options.items() if "key" not in name})


def check_reading(root):
    assert list(storage.walk(f"{root}/in")) == [storage.stat(f"{root}/in/a.svs")]
    for _ in range(2):  # the second by S3's short cut
        assert storage.read_ranges(f"{root}/in/a.svs", [(1, 3)]) == [b"ixe"]
    assert storage.stat(f"{root}/in/absent") is None


def test_a_public_bucket_needs_no_credentials(server):
    server.proxy.access = "public"
    without_keys(server)
    check_reading(server.root)
    with pytest.raises(StorageError, match=r"Cannot write .* No credentials were found"):
        storage.write_bytes(f"{server.root}/out", b"a")


def test_a_public_bucket_is_read_though_it_refuses_our_credentials(server):
    server.proxy.access = "public, keys refused"
    check_reading(server.root)
    server.proxy.log.clear()
    assert storage.read_bytes(f"{server.root}/in/a.svs") == b"pixels"
    assert server.proxy.traffic("a.svs")[0] == 1


@pytest.fixture
def signing(server):
    if server.root.startswith("gs"):
        pytest.skip("the emulator is never given credentials")
    return server


def test_refused_credentials_never_pass_for_a_missing_file(signing):
    signing.proxy.access = "hidden, keys refused"
    for read in (storage.stat, storage.read_if_present, lambda path: list(storage.walk(path))):
        with pytest.raises(StorageError, match="the credentials"):
            read(f"{signing.root}/in/a.svs")
    signing.proxy.access = "public, keys refused"
    assert storage.stat(f"{signing.root}/absent") is None


def test_an_expired_token_does_not_bar_a_public_bucket(signing):
    signing.proxy.faults.append(400)
    assert storage.stat(f"{signing.root}/in/a.svs").size == 6


def test_a_write_stays_signed_after_anonymous_reads(signing):
    signing.proxy.access = "public, keys refused"
    check_reading(signing.root)
    for change in (lambda path: storage.write_bytes(path, b"a"), lambda path: storage.delete([path])):
        signing.proxy.sent_headers.clear()
        with pytest.raises(StorageError, match="the credentials"):
            change(f"{signing.root}/in/a.svs")
        # A direct request that is refused is sent once more, by the client.
        assert ["Authorization" in headers for headers in signing.proxy.sent_headers] in ([True], [True, True])


def test_a_private_bucket_says_that_credentials_are_missing(server):
    server.proxy.access = "private"
    without_keys(server)
    with pytest.raises(StorageError, match=r"No credentials were found.*(aws configure|gcloud auth)"):
        storage.stat(f"{server.root}/in/a.svs")


@pytest.mark.usefixtures("signing")
def test_credentials_that_came_late_are_found(server, monkeypatch):
    without_keys(server)
    check_reading(server.root)
    server.proxy.access = "private"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    check_reading(server.root)


def test_nobody_pays_without_the_flag(server):
    server.proxy.access = "requester pays"
    with pytest.raises(StorageError, match="--requester_pays"):
        storage.stat(f"{server.root}/in/a.svs")
    storage.configure(storage_options(BucketOptions([*server.flags, "--requester_pays"])))
    check_reading(server.root)
    storage.write_bytes(f"{server.root}/out", b"a")
    assert storage.swap(f"{server.root}/out", b"a", b"b", "")
    storage.delete([f"{server.root}/out"])


def test_paying_google_needs_a_project():
    with without_cloud(), pytest.raises(UsageError, match="--project"):
        sending.connect("gs", {"requester_pays": "true"})


def test_google_is_asked_anonymously_without_a_wait(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with without_cloud():
        monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)  # which would spare the search
        assert sending.connect("gs", {}).is_anonymous  # connecting sends nothing
    assert not [seconds for seconds in waits if seconds > 0.5]
