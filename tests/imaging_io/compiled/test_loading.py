"""When a compiled module is made and loaded, and what happens if it cannot be."""

import subprocess
import sys

import pytest

from imaging_io.compiled import loading
from imaging_io.compiled.loading import Compiled
from imaging_io.errors import JobError
from tests.commands import ROOT


def test_a_machine_compiles_once_and_only_for_a_job_that_is_large_enough(tmp_path, monkeypatch):
    monkeypatch.setenv("MICROTOME_CACHE", str(tmp_path))
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # the user's own business
    first = Compiled("jpeg.lossless", patience=100)
    assert not any(first.is_ready() for _ in range(99))
    assert not list(tmp_path.rglob("*.o"))
    assert first.is_ready() and first.is_ready()
    assert len(list(tmp_path.rglob("*.o"))) == 1

    monkeypatch.setattr(sys, "executable", "false")
    later = Compiled("jpeg.lossless", patience=100)
    assert [later.is_ready() for _ in range(6)] == [False] * 4 + [True] * 2


def test_a_job_goes_on_with_the_library_if_compiling_fails(caplog):
    missing = Compiled("missing", patience=2)
    assert not any(missing.is_ready() for _ in range(5))
    [warning] = caplog.messages
    assert "slower codec" in warning and "No module named 'imaging_io.compiled.missing'" in warning


def test_with_no_library_to_go_on_with_the_job_fails_and_no_file_is_blamed(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(JobError, match=r"could not compile .*exit code 1"):
        Compiled("missing").call("decode")


def test_code_for_another_processor_is_not_loaded(monkeypatch):
    ours = loading._version.__wrapped__()
    monkeypatch.setattr(loading, "_processor", lambda: ("another", "-avx2"))
    assert loading._version.__wrapped__() != ours


def test_a_worker_does_not_import_numba():
    script = "import sys; from imaging_io.compiled.jpeg.encoding import encoder; encoder.load(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "llvmlite" in modules and "numba" not in modules
