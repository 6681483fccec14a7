"""Calls a compiled module's entries, from an object file that the workers of one machine share."""

import ctypes
import fcntl
import functools
import hashlib
import itertools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from imaging_io.errors import JobError
from imaging_io.storage import cache

_loading = threading.Lock()


class Compiled:
    """The module of that name in this package. `patience` is for callers that have a library to go on with."""

    def __init__(self, module: str, patience: int = 0) -> None:
        self._module, self._patience, self._asked = f"{__package__}.{module}", patience, itertools.count(1)
        self._engine: Any = None
        self._entries: dict[str, Callable[..., int]] = {}

    def is_ready(self) -> bool:
        """Compiles once asked `patience` times, so that a small job never waits for that. Loading is far quicker."""
        if self._engine is None:
            asked = next(self._asked)
            try:
                if asked == self._patience or (asked == self._patience // 20 and self._object_file().exists()):
                    self.load()
            except (JobError, OSError) as error:
                logging.getLogger(__name__).warning("Going on with a slower codec. %s", error)
        return self._engine is not None

    def call(self, entry: str, *arguments: np.ndarray | bytes | int) -> int:
        """An array, which must be contiguous, is passed as a pointer. Other threads run meanwhile."""
        function = self._entries.get(entry) or self._link(entry, len(arguments))
        return function(*[one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments])

    def load(self) -> None:
        import llvmlite.binding as llvm

        with _loading:
            if self._engine is None:
                code = llvm.ObjectFileRef.from_data(self.machine_code())
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), this_machine())
                engine.add_object_file(code)
                engine.finalize_object()
                self._engine = engine

    def machine_code(self) -> bytes:
        """Compiles, unless this machine has. Other workers wait for the one that does."""
        path = self._object_file()
        path.parent.mkdir(exist_ok=True)
        with cache.locked(path.with_suffix(".lock"), fcntl.LOCK_EX):
            if not path.exists():
                _compile(self._module, path)
        return path.read_bytes()

    def _object_file(self) -> Path:
        return cache.root() / "compiled" / f"{self._module}.{_version()}.o"

    def _link(self, entry: str, arguments: int) -> Callable[..., int]:
        self.load()
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arguments)
        return self._entries.setdefault(entry, signature(self._engine.get_function_address(entry)))


def this_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)


def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _version() -> str:
    """Changes with the source, and with the processor: a cluster's machines may share the folder."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr((sources, _processor())).encode()).hexdigest()[:32]


def _compile(module: str, path: Path) -> None:
    # numba's own settings are for the user's code. One of them turns compiling off.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"  # numba would optimise each function apart. The child does so with the whole.
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *map(str, sys.path)])
    command = [sys.executable, "-P", "-m", f"{__package__}.compiling", module, str(path)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit code {child.returncode}"
        remedy = "Reinstall numba, or set MICROTOME_CACHE to another folder."
        raise JobError(f"numba could not compile {module} into {path.parent} ({cause}). {remedy}")
