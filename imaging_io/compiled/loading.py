"""Calls a compiled module's entries, from an object file that the workers of one machine share."""

import ctypes
import fcntl
import functools
import hashlib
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

_linking = threading.Lock()


class Compiled:
    """The module of that name in this package. A caller that has a library to go on with gives a `patience`."""

    def __init__(self, module: str, patience: int = 0) -> None:
        self._module, self._patience, self._asked = f"{__package__}.{module}", patience, 0
        self._engine: Any = None
        self._entries: dict[str, Callable[..., int]] = {}

    def is_worth_calling(self) -> bool:
        """Compiling takes seconds, so a small job does without: it pays only once this has been asked often enough."""
        self._asked += 1
        return self._asked > self._patience or self._was_compiled

    def call(self, entry: str, *arguments: np.ndarray | bytes | int) -> int:
        """An array, which must be contiguous, is passed as a pointer. Other threads run meanwhile."""
        function = self._entries.get(entry) or self._link(entry, len(arguments))
        return function(*[one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments])

    @functools.cached_property
    def _was_compiled(self) -> bool:
        return self._object_file().exists()

    def _object_file(self) -> Path:
        return cache.root() / "compiled" / f"{self._module}.{_version()}.o"

    def _link(self, entry: str, arguments: int) -> Callable[..., int]:
        import llvmlite.binding as llvm

        with _linking:
            if self._engine is None:
                code = llvm.ObjectFileRef.from_data(_machine_code(self._module, self._object_file()))
                self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), this_machine())
                self._engine.add_object_file(code)
                self._engine.finalize_object()
            signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arguments)
            return self._entries.setdefault(entry, signature(self._engine.get_function_address(entry)))


def this_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, reloc="pic", codemodel="small", jit=True)


def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _version() -> str:
    """Changes with the source, and with the processor: a cluster's machines may share the folder."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr((sources, _processor())).encode()).hexdigest()[:32]


def _machine_code(module: str, path: Path) -> bytes:
    path.parent.mkdir(exist_ok=True)
    with cache.locked(path.with_suffix(".lock"), fcntl.LOCK_EX):
        if not path.exists():
            command = [sys.executable, "-P", "-m", f"{__package__}.compiling", module, str(path)]
            # numba's own settings are for the user's code. One of them turns compiling off.
            environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
            environment["NUMBA_OPT"] = "0"  # it would optimise each function apart. The child does so with the whole.
            environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *map(str, sys.path)])
            child = subprocess.run(command, env=environment, capture_output=True, text=True)
            if child.returncode:
                cause = child.stderr.strip().rpartition("\n")[2] or f"exit code {child.returncode}"
                raise JobError(f"numba could not compile {module} into {path.parent} ({cause}). Mend that, and resume.")
    return path.read_bytes()
