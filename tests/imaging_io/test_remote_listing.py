"""--input on an object store: lists, manifests, globs, and the objects that stand for folders."""

import gzip
import os
import threading
import uuid

import pytest

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.listing import check_inputs, list_files
from imaging_io.path_lists import names_remote_files, read_path_list
from imaging_io.storage import sending
from tests.object_stores import object_store

HEADER = "# To download the files in this manifest, run:\n# s5cmd --no-sign-request --endpoint-url {} run a.s5cmd\n"


@pytest.fixture(scope="module", params=["s3", "gs"])
def server(request):
    with object_store(request.param) as running:
        yield running


@pytest.fixture
def folder(server):
    yield f"{server.root}/{uuid.uuid4().hex}"
    server.proxy.access = "open"
    server.proxy.gzipped.clear()


def put(server, folder, names, data=b"x"):
    for name in names:
        storage.write_bytes(f"{folder}/{name}", data)
    server.proxy.log.clear()


def listed(folder, *inputs):
    return [file.path.removeprefix(f"{folder}/") for file in list_files([str(entry) for entry in inputs])]


def test_a_list_of_neighbours_is_one_listing(server, folder, tmp_path):
    names = [f"in/{number:02}.dcm" for number in range(20)]
    put(server, folder, [*names, "in/05.dcm.bak", "in/sub/a.dcm"])
    (path := tmp_path / "list.txt").write_text("".join(f"{folder}/{name}\n" for name in [*names, "in/sub"]))
    check_inputs([str(path)])
    assert server.proxy.traffic()[0] == 1
    found = list_files([str(path)])
    assert server.proxy.traffic()[0] == 1 + 4  # the first line, the listing, and two for the folder
    assert found == [storage.stat(f"{folder}/{name}") for name in [*names, "in/sub/a.dcm"]]

    path.write_text(f"{path.read_text()}{folder}/in/lost.dcm")
    with pytest.raises(UsageError, match=r"line 22: .*lost\.dcm' matches no file"):
        list_files([str(path)])


def test_a_list_is_asked_for_in_parallel_where_listing_is_refused(server, folder, tmp_path, monkeypatch):
    names = [f"{number}.dcm" for number in range(10)]
    put(server, folder, names)
    (tmp_path / "list.txt").write_text("".join(f"{folder}/{name}\n" for name in names))
    server.proxy.access, together = "no listing", threading.Barrier(9, timeout=30)

    def wait_for_the_others(_, path):
        if ".dcm" in path and "0.dcm" not in path:
            together.wait()

    monkeypatch.setattr(server.proxy, "next_fault", wait_for_the_others)
    assert listed(folder, tmp_path / "list.txt") == names


def test_a_glob_lists_only_its_prefix_in_any_letter_case(server, folder):
    put(server, folder, ["abc1/x/a.svs", "aBC2/x/b.SVS", "abc1/y/c.svs", *(f"other/x/{n}.svs" for n in range(5))])
    assert listed(folder, f"{folder}/abc*/x/*.svs") == ["aBC2/x/b.SVS", "abc1/x/a.svs"]
    asked = [path.lower().replace("%2f", "/") for _, path, _ in server.proxy.log]
    assert all(f"{folder[-32:]}/a" in path for path in asked)


def test_large_folders_are_listed_side_by_side_and_each_file_once(server, folder, monkeypatch):
    names = sorted(["0.txt", "z.txt", *(f"a é+/{n // 3}/{n}.dcm" for n in range(9)), "a é+/empty/", "a é+/x.dcm"])
    put(server, folder, names)
    put(server, folder, ["", "a é+/1"], b"")  # these stand for folders
    expected, store = list(storage.walk(folder)), type(sending._store(folder))
    list_page, threads = store.list_page, {}

    def short_page(self, prefix, token, most, deep):
        """The GCS emulator has no pages."""
        threads[prefix.removeprefix(folder)] = threading.current_thread()
        files, at = list_page(self, prefix, None, None, deep)[0], int(token or 0)
        return files[at : at + 4], str(at + 4) if at + 4 < len(files) else None

    monkeypatch.setattr(store, "list_page", short_page)
    assert len(expected) == 12 and sorted(storage.walk(folder)) == sorted(expected)
    assert sorted(storage.walk(f"{folder}/a é+")) == sorted(expected)[1:-1]
    assert threading.current_thread() not in [threads[f"/a é+/{n}/"] for n in range(3)]


def test_a_manifest_takes_one_request_for_each_series(server, folder, tmp_path):
    put(server, folder, ["one/a.dcm", "one/b.dcm", "two/c.dcm", "two-more/d.dcm"])
    endpoint = "https://s3.amazonaws.com" if folder.startswith("s3") else "https://storage.googleapis.com"
    lines = [f"cp s3{folder[2:]}/{series}/*  .\n" for series in ("one", "two")]
    (tmp_path / "cohort.s5cmd").write_text(HEADER.format(endpoint) + "".join(lines))
    assert listed(folder, tmp_path / "cohort.s5cmd") == ["one/a.dcm", "one/b.dcm", "two/c.dcm"]
    assert server.proxy.traffic()[0] == 2


@pytest.mark.parametrize(
    ("name", "text", "entry"),
    [
        ("a.txt", "cp s3://b/s/* .", "s3://b/s/*"),
        ("a_aws.s5cmd", 'cp --show-progress "s3://b/a s/*" "my scans/"', "s3://b/a s/*"),
        ("a.s5cmd", '"sync\ts3://b/s/1.dcm ."', "s3://b/s/1.dcm"),
        ("a_gcs (1).s5cmd", "cp s3://b/s/* .", "gs://b/s/*"),
        ("a.txt", "cp of slide.svs", "cp of slide.svs"),
    ],
)
def test_the_lines_of_a_manifest(tmp_path, name, text, entry):
    (tmp_path / name).write_text(f"# a header\r\n\r\n{text}\r\n")
    assert read_path_list(str(tmp_path / name)) == [(3, entry)]
    assert names_remote_files(str(tmp_path / name)) == ("://" in entry)


def test_objects_that_stand_for_folders_are_passed_over(server, folder):
    put(server, folder, ["in", "in_$folder$", "in/x", "in/x_$folder$", "in/unused_$folder$", "in/empty.svs"], b"")
    put(server, folder, ["in/x.svs", "in/x/deep/a.svs"])
    for entry in (folder, f"{folder}/in", f"{folder}/i*"):
        assert listed(folder, entry) == ["in/empty.svs", "in/x.svs", "in/x/deep/a.svs"]
    assert listed(folder, f"{folder}/in/empty.svs") == ["in/empty.svs"]


def test_an_object_that_gcs_would_unzip_reads_as_the_file_that_was_uploaded(server, folder):
    if folder.startswith("s3"):
        pytest.skip("S3 does not transcode")
    path, data = f"{folder}/labels.csv", b"slide_id,grade\n" + b"".join(b"s%d,1\n" % n for n in range(20_000))
    storage.write_bytes(path, gzip.compress(data))
    server.proxy.gzipped.add(path.removeprefix(f"{server.root}/"))
    assert [file.size for file in (storage.stat(path), *storage.walk(folder))] == [len(data)] * 2
    assert storage.read_bytes(path) == data
    assert storage.read_ranges(path, [(len(data) - 9, 50), (3, 4)]) == [data[-9:], data[3:7]]
    with storage.open_read(path) as stream:
        assert (stream.read(5), stream.read(), stream.seek(0, os.SEEK_END)) == (data[:5], data[5:], len(data))
