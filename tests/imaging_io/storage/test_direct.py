"""Requests that go past the stores' own clients, and files that are fetched ahead of their reader."""

import base64
import functools
import multiprocessing
import os
import resource
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from google.oauth2.credentials import Credentials

from imaging_io import storage
from imaging_io.dataset import arrays
from imaging_io.errors import StorageError
from imaging_io.storage import direct, parallel, ranges, sending, transfers
from imaging_io.storage.probes import crc32c
from tests.object_stores import object_store

DATA = os.urandom(100_000)


@pytest.fixture(scope="module", params=["s3", "gs"])
def server(request):
    with object_store(request.param) as running:
        yield running


@pytest.fixture
def proxy(server, monkeypatch):
    """Google's client also asks about the bucket, in the background. Faults are kept for the objects."""
    faults = server.proxy.faults
    monkeypatch.setattr(server.proxy, "next_fault", lambda _, p: faults.popleft() if faults and ".dcm" in p else None)
    yield server.proxy
    faults.clear()


@pytest.fixture
def paths(server, proxy):
    paths = [f"{server.root}/{uuid.uuid4().hex}/[1] é+%20#?~{number}.dcm" for number in range(4)]
    for number, path in enumerate(paths):
        storage.write_bytes(path, DATA[number:])
    assert storage.stat(paths[0])  # which shows where the bucket is
    direct._paused_until.clear()
    proxy.log.clear()
    return paths


def last_sent(proxy):
    last = [headers for headers in list(proxy.sent_headers) if ".dcm" in headers[":path"]][-1]
    return {name.lower(): value for name, value in last.items()}


def went_directly(proxy):
    return last_sent(proxy)["user-agent"].startswith("PycURL")


def test_ranges_whole_objects_and_absence_take_one_direct_request_each(paths, proxy):
    assert storage.read_ranges(paths[0], [(5, 9)]) == [DATA[5:14]] and went_directly(proxy)
    assert storage.read_bytes(paths[1]) == DATA[1:] and went_directly(proxy)
    assert storage.read_if_present(f"{paths[0]}.absent") is None and went_directly(proxy)
    assert proxy.traffic(".dcm")[0] == 3


@pytest.mark.parametrize("fault", ["cut", 301, 403, 503, "no range"])
def test_anything_unusual_is_left_to_the_client_for_a_while(paths, proxy, fault, monkeypatch):
    monkeypatch.setattr(direct, "PAUSE_SECONDS", 1000)
    proxy.faults.append(fault)
    for _ in range(2):
        assert storage.read_ranges(paths[0], [(5, 9)]) == [DATA[5:14]] and not went_directly(proxy)


def test_a_connection_that_the_server_closed_costs_no_wait(paths, proxy, monkeypatch):
    monkeypatch.setattr(sending, "RETRY_SECONDS", ())
    for faults in ([], ["drop"]):
        proxy.faults.extend(faults)
        assert storage.read_ranges(paths[0], [(5, 9)]) == [DATA[5:14]] and went_directly(proxy)
    assert not proxy.faults


def test_a_failed_direct_write_is_repeated_by_the_client(paths, proxy):
    proxy.faults.append(503)
    storage.write_bytes(paths[0], b"new")
    assert storage.read_bytes(paths[0]) == b"new"


@pytest.mark.parametrize("server", ["gs"], indirect=True)
def test_google_gets_the_request_that_its_client_would_send(server, paths, proxy):
    store = sending.connect("gs", server.options | {"requester_pays": True})
    store._session.credentials = Credentials("a-token")
    store.read(paths[0], 5, 14)
    request = store.direct_read(paths[0], {"Range": "bytes=5-13"})
    theirs, ours = last_sent(proxy), {name.lower(): value for name, value in request.headers.items()}
    assert request.url == proxy.url + theirs[":path"] and "userProject" in request.url
    for name, value in {"authorization": "Bearer a-token", "range": "bytes=5-13", "accept-encoding": "gzip"}.items():
        assert ours[name] == theirs[name] == value


def test_many_small_files_come_in_order_and_a_missing_one_is_named(paths, proxy):
    assert list(storage.read_each(paths)) == [DATA[number:] for number in range(4)] and went_directly(proxy)
    with pytest.raises(FileNotFoundError, match="absent"):
        list(storage.read_each([paths[0], f"{paths[0]}.absent"]))


@pytest.mark.parametrize("server", ["gs"], indirect=True)
@pytest.mark.parametrize(
    "lines", ["x-goog-hash: crc32c={}\r\nx-goog-hash: md5=AA==", "X-Goog-Hash: md5=AA==,crc32c={}"]
)
def test_googles_reply_names_the_checksum_that_is_listed(paths, lines):
    listed, store = storage.stat(paths[0]).checksum, sending._store(paths[0])
    crc = base64.b64encode(crc32c(DATA).to_bytes(4)).decode()
    assert store.checksum_in(f"HTTP/1.1 206 -\r\n{lines.format(crc)}\r\n".encode()) == listed
    assert store.checksum_in(b"HTTP/1.1 206 -\r\nx-goog-hash: md5=AA==\r\n") is None


def read_with_thread(size):
    def read(path):
        try:
            return storage.read_ranges(path, [(0, 10), (20, size - 20)])[1], threading.current_thread()
        except FileNotFoundError:
            return None, None

    return read


@pytest.mark.parametrize(("ahead", "size"), [(50_000, 50_000), (len(DATA) + 1, 2 * len(DATA))])
def test_files_that_are_fetched_ahead_are_read_on_the_callers_thread(paths, proxy, ahead, size):
    found = list(storage.map_files(read_with_thread(size), dict.fromkeys(paths, ahead)))
    assert found == [(DATA[number:][20:size], threading.current_thread()) for number in range(4)]
    assert proxy.traffic(".dcm")[0] == 4


def test_once_a_reader_needs_more_the_other_files_get_threads(paths):
    data, threads = zip(*storage.map_files(read_with_thread(50_001), dict.fromkeys(paths, 50_000)), strict=True)
    assert list(data) == [DATA[number:][20:50_001] for number in range(4)]
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False, False]


def test_a_reply_that_was_asked_for_early_serves_one_read(paths, proxy):
    ahead = storage.ReadAhead(storage.pieces_for(paths[0], [(5, 9)]))
    while not proxy.traffic(".dcm")[0]:
        transfers._own_session().move_on()
    storage.write_bytes(paths[0], DATA[::-1])
    with ahead.in_use():
        assert [storage.read_ranges(paths[0], [(5, 9)]) for _ in range(2)] == [[DATA[5:14]], [DATA[::-1][5:14]]]


def test_reading_ahead_is_bounded_and_what_goes_unread_is_dropped(paths, monkeypatch):
    monkeypatch.setattr(direct, "_EARLY_BYTES", 25)
    awaited = transfers._own_session()._awaited
    with monkeypatch.context() as patch:
        patch.setattr(transfers._Session, "move_on", lambda _: None)
        ahead = storage.ReadAhead(storage.Piece(path, 0, 10) for path in paths)
    with ahead.in_use():
        assert len(awaited) == 2
    assert not awaited and not storage.ReadAhead([storage.Piece(paths[0], 0, None)])


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("fault", [None, "cut", 503])
def test_a_missing_file_or_a_fault_spoils_no_other_file(paths, proxy, fault, is_early):
    storage.delete([paths[1]])
    proxy.faults.extend([None, None, fault])
    with storage.ReadAhead(storage.Piece(path, 0, 50_000) for path in paths if is_early).in_use():
        found = [data for data, _ in storage.map_files(read_with_thread(50_000), dict.fromkeys(paths, 50_000))]
    assert found == [None if number == 1 else DATA[number:][20:50_000] for number in range(4)]


def test_a_loader_keeps_its_few_connections_from_one_fetch_to_the_next(paths, proxy, monkeypatch):
    accepted, accept = [], proxy.get_request
    monkeypatch.setattr(proxy, "get_request", lambda: accepted.append(1) or accept())
    monkeypatch.setattr(ranges, "FREE_GAP", 0)
    monkeypatch.setattr(transfers, "_MOST_FOR_ONE_OF_MANY", 2)
    monkeypatch.setattr(parallel, "_threads", functools.cache(lambda name: ThreadPoolExecutor(2, name)))
    wanted = {
        path: [(at, memoryview(bytearray(9)), crc32c(DATA[number:][at : at + 9])) for at in range(0, 4000, 1000)]
        for number, path in enumerate(paths[:2])
    }
    for _ in range(3):
        arrays._read(paths[0], wanted)
    assert proxy.traffic(".dcm")[0] == 24 and len(accepted) <= 2 * 2 + 1  # and Google's request about the bucket


def test_a_forked_child_leaves_the_parents_requests_alone(paths, proxy):
    found = direct.read_each([direct.Piece(path, 0, None) for path in paths], 4)
    first = next(found)
    if not (child := os.fork()):
        os._exit(int(any(storage.read_bytes(path) != DATA[number:] for number, path in enumerate(paths))))
    assert os.waitpid(child, 0)[1] == 0
    assert [first, *found] == [DATA[number:] for number in range(4)]


def test_a_process_that_can_open_no_more_files_is_told_what_to_do(paths):
    def read():
        storage.stat(paths[0])  # makes the client
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        with pytest.raises(StorageError, match=r"Too many files are open.*ulimit -n"):
            storage.read_bytes(paths[0])

    (child := multiprocessing.get_context("fork").Process(target=read)).start()  # the server needs its files
    child.join()
    assert child.exitcode == 0


def test_a_process_with_many_open_files_still_reads(paths, proxy):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048:
        pytest.skip("a socket cannot get a number past select()'s limit")
    with ExitStack() as stack:
        for _ in range(1024):
            stack.enter_context(open(os.devnull))
        thread = threading.Thread(target=lambda: found.append(storage.read_bytes(paths[0])))  # with new connections
        found = []
        thread.start()
        thread.join()
    assert found == [DATA] and went_directly(proxy)
