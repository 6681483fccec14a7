import os
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
from apache_beam.io.filesystem import FileMetadata
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.localfilesystem import LocalFileSystem
from apache_beam.options.pipeline_options import PipelineOptions

from imaging_io import storage
from imaging_io.errors import SourceError, StorageError, UsageError, blame_source
from imaging_io.storage import direct, held, remote, sending
from tests.object_stores import object_store

DATA = os.urandom(1 << 20)


@pytest.fixture(scope="module", params=["s3", "gs"])
def server(request):
    with object_store(request.param) as running:
        yield running


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    monkeypatch.setattr(sending, "RETRY_SECONDS", (0,) * 4)
    monkeypatch.setenv("MICROTOME_CACHE", str(tmp_path))
    yield server.proxy
    server.proxy.faults.clear()


@pytest.fixture
def folder(server, proxy):
    return f"{server.root}/{uuid.uuid4().hex}"


@pytest.fixture
def path(folder, proxy):
    storage.write_bytes(f"{folder}/a.svs", DATA)
    proxy.log.clear()
    return f"{folder}/a.svs"


def check_file_functions(folder):
    files = {f"{folder}/{name}": name.encode() * 3 for name in ("a [1] é+%20#?.gz", "deep/er/b")}
    files[f"{folder}/empty"] = b""
    storage.write_bytes(f"{folder}-sibling/c", b"not below the folder")
    for path, data in files.items():
        storage.write_bytes(path, b"replaced")
        storage.write_bytes(path, data)
        assert storage.read_bytes(path) == storage.read_if_present(path) == data
        assert storage.read_ranges(path, [(2, 3), (0, 10**6), (10**7, 4)]) == [data[2:5], data, b""]
        with storage.open_read(path) as stream:
            assert stream.read(4) == data[:4]
            assert stream.seek(0, os.SEEK_END) == len(data)
    assert sorted(storage.walk(folder)) == sorted(map(storage.stat, files))
    assert {file.path: file.size for file in storage.walk(folder)} == {p: len(data) for p, data in files.items()}
    assert storage.stat(f"{folder}/deep") is storage.stat(f"{folder}/absent") is None
    assert list(storage.walk(f"{folder}/absent")) == []
    assert storage.read_if_present(f"{folder}/deep") is storage.read_if_present(f"{folder}/absent") is None
    for read in (storage.read_bytes, storage.open_read):
        with pytest.raises(FileNotFoundError):
            read(f"{folder}/absent")
    storage.delete([*files, f"{folder}/absent"])
    assert list(storage.walk(folder)) == []


def test_files_behave_as_on_a_disk(folder):
    check_file_functions(folder)


def test_beam_reads_what_we_write(server, path):
    system = type(FileSystems.get_filesystem(path))(PipelineOptions([], **server.options))
    if path.startswith("gs"):  # spares Beam its search for credentials
        from apache_beam.io.gcp.gcsio import GcsIO, create_storage_client

        system = GcsIO(create_storage_client(None, use_credentials=False), {})
    with system.open(path) as stream:
        assert stream.read() == DATA


@pytest.mark.parametrize("borrows", [False, True])
@pytest.mark.parametrize("in_memory", [len(DATA) // 2, 9 * len(DATA)])
@pytest.mark.parametrize("faults", [[], ["drop"], [503, 503]])
def test_a_file_of_many_writes_arrives_whole(path, proxy, monkeypatch, borrows, in_memory, faults):
    monkeypatch.setattr(held, "_IN_MEMORY_BYTES", in_memory)
    written = [b"a", b"", memoryview(DATA)[3:], b"bc", bytearray(b"d"), DATA * 3, DATA[:70_000], b"e"]
    with storage.create(path, borrows=borrows) as stream:
        stream.writelines(written)
        assert stream.tell() == sum(map(len, written))
        proxy.faults.extend(faults)
    assert storage.read_bytes(path) == b"".join(written)


def test_a_file_that_is_read_through_takes_one_request(path, proxy):
    with storage.open_through(path) as stream:
        assert b"".join(stream) == DATA
    assert proxy.traffic() == (1, len(DATA))


def test_a_listing_is_followed_over_its_pages(folder, proxy, monkeypatch):
    if folder.startswith("gs"):
        pytest.skip("the emulator lists everything on one page")
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    for name in ("a", "b", "c", "console-folder/", "d"):
        storage.write_bytes(f"{folder}/{name}", b"")
    assert [file.path[-1] for file in storage.walk(folder)] == list("abcd")
    assert proxy.traffic(f"prefix={folder[-32:]}")[0] == 3


def test_near_ranges_share_a_request(path, proxy):
    ranges = [(900_000, 50), *((at, 9_000) for at in range(200_000, 0, -10_000)), (5, 0), (20_100, 10)]
    assert storage.read_ranges(path, ranges) == [DATA[at : at + length] for at, length in ranges]
    assert proxy.traffic() == (2, 199_050)


def test_a_header_costs_one_small_request(path, proxy):
    with storage.open_read(path) as stream:
        for offset in (128, 20_000, 4):
            stream.seek(offset)
            assert stream.read(100) == DATA[offset : offset + 100]
    assert proxy.traffic() == (1, 32768)


@pytest.mark.parametrize("fault", [503, 500, 429, "drop", "cut"])
def test_a_passing_fault_is_retried(path, folder, proxy, fault):
    def after_faults(function, *arguments):
        proxy.faults.clear()  # a reply with no body cannot be cut, so some may be left
        proxy.faults.extend([fault] * 3)
        return function(*arguments)

    assert after_faults(storage.read_bytes, path) == DATA
    assert not proxy.faults
    assert after_faults(storage.read_ranges, path, [(10, 1000)]) == [DATA[10:1010]]
    assert [file.path for file in after_faults(list, storage.walk(folder))] == [path]
    assert after_faults(storage.stat, path).size == len(DATA)
    after_faults(storage.write_bytes, path, DATA[::-1])
    assert storage.read_bytes(path) == DATA[::-1]


@pytest.mark.parametrize("fault", [503, 403, "drop", "cut"])
def test_a_lasting_fault_is_never_blamed_on_the_file(path, proxy, fault, monkeypatch):
    monkeypatch.setattr(direct, "_request", lambda *_: None)  # so that only the client's tries are counted
    proxy.faults.extend([fault] * 100)
    # Google's client also asks about the bucket, in the background.
    monkeypatch.setattr(proxy, "next_fault", lambda _, asked: proxy.faults.popleft() if "a.svs" in asked else None)
    for read in (storage.read_bytes, storage.open_read, lambda path: storage.read_ranges(path, [(0, 99)])):
        with pytest.raises(StorageError, match=f"Cannot read {path}"), blame_source("unreadable", ""):
            read(path)
    assert len(proxy.faults) == 100 - 3 * ((1 + path.startswith("s3")) if fault == 403 else 5)  # S3: once unsigned


def test_a_missing_object_is_blamed_on_the_file(folder):
    with pytest.raises(SourceError), blame_source("unreadable", ""):
        storage.read_bytes(f"{folder}/absent")


def test_a_missing_bucket_is_the_users_mistake(folder):
    elsewhere = folder.replace("scans", "misspelt")
    with pytest.raises(UsageError, match=r"bucket of .*misspelt"):
        list(storage.walk(elsewhere))
    with pytest.raises(UsageError, match=r"bucket of .*misspelt"):
        storage.write_bytes(f"{elsewhere}/a", b"a")


def test_a_writer_may_reuse_its_buffer(path):
    buffer = bytearray(DATA)
    with storage.create(path) as stream:
        stream.write(memoryview(buffer))
        buffer[:] = DATA[::-1]
        stream.write(buffer)
    assert storage.read_bytes(path) == DATA + DATA[::-1]


def test_writes_together_are_all_under_way_at_once_and_done_after_the_block(folder, proxy, monkeypatch):
    together = threading.Barrier(3, timeout=30)

    def wait_for_the_others(method, _):
        if method != "GET":
            together.wait()

    monkeypatch.setattr(proxy, "next_fault", wait_for_the_others)
    with storage.writing_together():
        for name in "abc":
            with storage.writing_behind():  # which an outer block overrules
                storage.write_bytes(f"{folder}/{name}", b"x")
    assert len(list(storage.walk(folder))) == 3 and not together.broken


def test_an_interrupted_write_publishes_nothing(path, folder):
    for target in (path, f"{folder}/new"):
        with pytest.raises(KeyboardInterrupt), storage.create(target) as stream:
            stream.write(DATA * 20)
            raise KeyboardInterrupt
    assert [(file.path, file.size) for file in storage.walk(folder)] == [(path, len(DATA))]


def test_writes_behind_keep_their_order_and_stop_at_a_failure(folder, proxy, monkeypatch):
    with storage.writing_behind():
        for number in range(20):
            storage.write_bytes(f"{folder}/{number}", b"a")
        assert storage.stat(f"{folder}/19") is None
    storage.finish_writes()
    assert len(list(storage.walk(folder))) == 20

    def refuse_the_shard(method, path):  # S3's may be tried twice, and the path of GCS's does not name it
        return 400 if method != "GET" and ("shard" in path or not proxy.log) else None

    monkeypatch.setattr(proxy, "next_fault", refuse_the_shard)
    with storage.writing_behind():
        proxy.log.clear()
        storage.write_bytes(f"{folder}/shard", b"a")
        storage.write_bytes(f"{folder}/receipt", b"a")
    with pytest.raises(StorageError, match=r"Cannot write .*shard"):
        storage.finish_writes()
    assert storage.stat(f"{folder}/receipt") is None


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_receipt_waits_for_a_block_that_leads_and_its_shard_does_not(folder, monkeypatch, is_refused):
    def send_card_late(path, data):
        if path.endswith("card"):
            assert has_shard.wait(30)
            time.sleep(0.2)  # for a receipt that does not wait
            if is_refused:
                raise StorageError("refused")
        sent.append(path.rpartition("/")[2])
        has_shard.set()
        return True

    sent, has_shard = [], threading.Event()
    monkeypatch.setattr(direct, "write", send_card_late)
    for names, leads in ((["card"], True), (["shard", "receipt"], False)):
        with storage.writing_behind(leads):
            for name in names:
                storage.write_bytes(f"{folder}/{name}", b"a")
    with pytest.raises(StorageError) if is_refused else nullcontext():
        storage.finish_writes()
    with storage.writing_behind():  # which an error that has been raised does not hold up
        storage.write_bytes(f"{folder}/next", b"a")
    storage.finish_writes()
    assert sent == (["shard", "next"] if is_refused else ["shard", "card", "receipt", "next"])


def test_a_process_keeps_one_client_and_a_fork_makes_its_own(server, path):
    store = sending._store(path)
    storage.configure(dict(server.options))
    assert sending._store(path) is store
    if (child := os.fork()) == 0:
        os._exit(1 if sending._stores else 0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_download_brings_its_companions_and_happens_once(path, folder, proxy):
    for name in ("a/Data0.dat", "a/deep/Index.dat", "a.ini", "another.svs"):
        storage.write_bytes(f"{folder}/{name}", name.encode())

    def copied(_):
        with storage.local_copy(path, [f"{folder}/{name}" for name in ("a", "a.ini", "absent")]) as copy:
            beside = Path(copy).parent
            return {str(file.relative_to(beside)): file.read_bytes() for file in beside.rglob("*") if file.is_file()}

    expected = {"a.svs": DATA} | {name: name.encode() for name in ("a/Data0.dat", "a/deep/Index.dat", "a.ini")}
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(copied, range(3))) == [expected] * 3
    assert len(DATA) <= proxy.traffic("a.svs")[1] < 1.1 * len(DATA)
    storage.write_bytes(f"{folder}/a.ini", b"changed")
    assert copied(0)["a.ini"] == b"changed"


def test_a_cut_download_is_never_served(path, proxy):
    proxy.faults.extend([None, *["cut"] * 20])
    with pytest.raises(StorageError), storage.local_copy(path):
        pass
    proxy.faults.clear()
    with storage.local_copy(path) as copy:
        assert Path(copy).read_bytes() == DATA


def test_a_download_never_mixes_two_versions(path, monkeypatch):
    def replaced_meanwhile(pieces, _):
        yield remote.fetch(*pieces[0])
        storage.write_bytes(path, DATA[::-1])
        yield remote.fetch(*pieces[1])

    monkeypatch.setattr(remote, "_PIECE_BYTES", len(DATA) // 2)
    monkeypatch.setattr(remote, "fetch_each", replaced_meanwhile)
    with pytest.raises(StorageError, match="changed while"), storage.local_copy(path):
        pass


def test_the_cache_evicts_the_longest_unused_but_none_in_use(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("MICROTOME_CACHE_GB", str(3500 / 1e9))
    for name in "abcde":
        storage.write_bytes(f"{folder}/{name}.ndpi", bytes(1000))
    with storage.local_copy(f"{folder}/a.ndpi"):
        for name in "bcdce":
            with storage.local_copy(f"{folder}/{name}.ndpi"):
                pass
    assert sorted(file.stem for file in tmp_path.rglob("*.ndpi")) == ["a", "c", "e"]


class ShelfFileSystem(LocalFileSystem):
    """The local disk under a scheme of its own, as a plug-in of Beam's would be."""

    @classmethod
    def scheme(cls):
        return "shelf"

    def _list(self, folder):
        for file in super()._list(_on_disk(folder)):
            yield FileMetadata(f"shelf://{file.path}", file.size_in_bytes, file.last_updated_in_seconds)

    def delete(self, paths):
        for path in _on_disk(paths):
            os.remove(path)

    def _url_dirname(self, path):
        return os.path.dirname(path)

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("create", "open", "rename", "exists", "size", "metadata"):
            return method
        return lambda *paths, **named: method(*map(_on_disk, paths), **named)


def _on_disk(path):
    return [_on_disk(one) for one in path] if isinstance(path, list) else path.removeprefix("shelf://")


def test_any_beam_filesystem_serves(tmp_path):
    check_file_functions(f"shelf://{tmp_path}/files")


def test_an_unknown_scheme_names_the_known_ones():
    with pytest.raises(UsageError, match=r"reads gcs:// paths.*gs://.*s3://"):
        storage.stat("gcs://scans/a.svs")


@pytest.mark.parametrize(("scheme", "module", "extra"), [("s3", "boto3", "aws"), ("gs", "google.cloud.storage", "gcp")])
def test_a_missing_extra_is_named(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    for ours in ("s3", "gcs"):
        monkeypatch.delitem(sys.modules, f"imaging_io.storage.{ours}", raising=False)
    monkeypatch.setattr(sending, "_stores", {})
    with pytest.raises(UsageError, match=rf"pip install 'apache-beam\[{extra}\]'"):
        storage.stat(f"{scheme}://scans/a.svs")


def test_configuring_imports_no_beam():
    code = "import sys, imaging_io.storage as s; s.configure({'a': 1}); sys.exit('apache_beam' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(storage.__file__).parents[2])
