"""A module's machine code: from the cache's folder, which the workers of one machine share, or from a child process.

The folder only saves time. Where it cannot be used, or holds a damaged file, the module is compiled again.
"""

import fcntl
import functools
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from imaging_io.compiled.linking import processor
from imaging_io.errors import StorageError
from imaging_io.storage import cache

_NO_CACHE = OSError, StorageError
_DIGEST_BYTES = hashlib.sha256().digest_size


def machine_code(module: str) -> bytes:
    if code := cached_code(module):
        return code
    with _turn_to_compile(module):
        if not (code := cached_code(module)):
            code = _compile(module)
            with suppress(*_NO_CACHE):
                _path(module).write_bytes(code + hashlib.sha256(code).digest())
    return code


def cached_code(module: str) -> bytes | None:
    """The file ends in a checksum, since damaged code could crash a worker or change pixels."""
    with suppress(*_NO_CACHE):
        data = _path(module).read_bytes()
        if data.endswith(hashlib.sha256(code := data[:-_DIGEST_BYTES]).digest()):
            return code
    return None


@contextmanager
def _turn_to_compile(module: str) -> Iterator[None]:
    """Waits for a worker that is compiling. Should that one leave no file, the others do not queue up again."""
    with ExitStack() as held:
        with suppress(*_NO_CACHE):
            lock = _path(module).with_suffix(".lock")
            lock.parent.mkdir(exist_ok=True)
            try:
                held.enter_context(cache.locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                held.enter_context(cache.locked(lock, fcntl.LOCK_SH))
        yield


def _path(module: str) -> Path:
    return cache.root() / "compiled" / f"{module}.{_version()}.o"


@functools.cache
def _version() -> str:
    """Changes with the source, and with the processor: a cluster's machines may share the folder."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr((sources, sys.platform, processor())).encode()).hexdigest()[:32]


def _compile(module: str) -> bytes:
    # numba's own settings are for the user's code. One of them turns compiling off.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"  # numba would optimise each function apart. The child does so with the whole.
    environment["OPENBLAS_NUM_THREADS"] = "1"  # each thread's buffers would count against a memory cap
    # Our own folder goes last. It may be site-packages, where an old backport would hide a standard module.
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*sys.path, Path(__file__).parents[2]]))
    command = [sys.executable, "-P", "-m", f"{__package__}.compiling", module]
    child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if child.returncode or not child.stdout:
        raise ChildProcessError(_last_line(child.stderr) or f"exit code {child.returncode}")
    return bytes.fromhex(_last_line(child.stdout))


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
