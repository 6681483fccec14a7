"""When a compiled module is made and loaded, and what happens if it cannot be."""

import fcntl
import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import imagecodecs
import pytest

from imaging_io.compiled import object_files
from imaging_io.compiled.jpeg.decoding import lossless_decoder
from imaging_io.compiled.loading import Compiled
from imaging_io.errors import JobError, blame_source
from imaging_io.storage import cache
from tests.commands import ROOT


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """An empty cache, and a child that takes no time."""
    stand_in = mock.Mock(return_value=lossless_decoder.machine_code())
    monkeypatch.setattr(object_files, "_compile", stand_in)
    monkeypatch.setenv("MICROTOME_CACHE", str(tmp_path))
    return stand_in


def test_a_machine_compiles_once_and_only_for_a_job_that_is_large_enough(tmp_path, monkeypatch):
    monkeypatch.setenv("MICROTOME_CACHE", str(tmp_path))
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # the user's own business
    (tmp_path / "sitecustomize.py").write_text("import atexit; print('Hello', end=''); atexit.register(print, 'Bye')")
    monkeypatch.syspath_prepend(tmp_path)
    first = Compiled("jpeg.lossless", patience=100)
    assert not any(first.is_ready() for _ in range(99))
    assert not list(tmp_path.rglob("*.o"))
    assert first.is_ready() and first.is_ready()
    assert len(list(tmp_path.rglob("*.o"))) == 1

    monkeypatch.setattr(sys, "executable", "false")
    later = Compiled("jpeg.lossless", patience=100)
    assert [later.is_ready() for _ in range(6)] == [False] + [True] * 5


def test_a_job_goes_on_with_the_library_if_compiling_fails(caplog):
    missing = Compiled("missing", patience=2)
    assert not any(missing.is_ready() for _ in range(5))
    [warning] = caplog.messages
    assert "slower codec" in warning and "No module named 'imaging_io.compiled.missing'" in warning


def test_with_no_library_to_go_on_with_the_job_fails_and_no_file_is_blamed(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(JobError, match=r"Could not compile .*exit code 1"):
        Compiled("missing").call("decode")


def test_no_file_is_blamed_for_a_broken_llvmlite(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    with pytest.raises(JobError, match="reinstall numba and llvmlite"), blame_source("bad_pixels", ""):
        Compiled("jpeg.lossless").load()
    optional = Compiled("jpeg.lossless", patience=20)
    assert not any(optional.is_ready() for _ in range(30))


def test_no_file_is_blamed_for_a_library_that_found_no_room_beside_llvmlite():
    with pytest.raises(ImportError), blame_source("bad_pixels", ""):
        raise imagecodecs.DelayedImportError("jpeg2k_decode")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:200] + bytes(100) + data[300:]],
    ids=["empty", "cut", "blanked"],
)
def test_a_damaged_file_is_compiled_again(compiler, tmp_path, damage):
    Compiled("jpeg.lossless").load()
    [path] = tmp_path.rglob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    assert [Compiled("jpeg.lossless").machine_code() for _ in range(2)] == [compiler.return_value] * 2
    assert compiler.call_count == 2


@pytest.mark.parametrize("refused", ["os.mkdir", "fcntl.flock", "pathlib.Path.write_bytes"])
def test_a_cache_that_cannot_be_written_only_costs_time(compiler, refused):
    codec = Compiled("jpeg.lossless", patience=1)
    with mock.patch(refused, side_effect=PermissionError(13, "Permission denied")):
        assert codec.is_ready()


def test_workers_wait_for_the_one_that_compiles(compiler):
    path = object_files._path("imaging_io.compiled.jpeg.lossless")
    path.parent.mkdir()
    with ThreadPoolExecutor() as workers, cache.locked(path.with_suffix(".lock"), fcntl.LOCK_EX):
        waiting = [workers.submit(Compiled("jpeg.lossless").machine_code) for _ in range(3)]
        assert not wait(waiting, timeout=0.05).done
        path.write_bytes(compiler.return_value + hashlib.sha256(compiler.return_value).digest())
    assert [one.result() for one in waiting] == [compiler.return_value] * 3
    assert not compiler.called


def test_code_for_another_processor_is_not_loaded(monkeypatch):
    ours = object_files._version.__wrapped__()
    monkeypatch.setattr(object_files, "processor", lambda: ("another", "-avx2"))
    assert object_files._version.__wrapped__() != ours


def test_a_worker_does_not_import_numba():
    script = "import sys; from imaging_io.compiled.jpeg.encoding import encoder; encoder.load(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "llvmlite" in modules and "numba" not in modules
