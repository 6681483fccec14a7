"""Calls a compiled module's entries, and decides when it is worth loading."""

import ctypes
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from imaging_io.compiled import object_files
from imaging_io.compiled.linking import linked
from imaging_io.errors import JobError

_loading = threading.Lock()


class Compiled:
    """The module of that name in this package. `patience` is for callers that have a library to go on with."""

    def __init__(self, module: str, patience: int = 0) -> None:
        self._module, self._patience, self._asked = f"{__package__}.{module}", patience, itertools.count(1)
        self._engine: Any = None
        self._entries: dict[str, Callable[..., int]] = {}

    def is_ready(self) -> bool:
        """Compiles once asked `patience` times, so that a small job never waits for that. Loading is far quicker."""
        if self._engine is None and (asked := next(self._asked)) in (self._patience // 50, self._patience):
            try:
                self.load(may_compile=asked == self._patience)
            except JobError as error:
                logging.getLogger(__name__).warning("Going on with a slower codec. %s", error)
        return self._engine is not None

    def call(self, entry: str, *arguments: np.ndarray | bytes | int) -> int:
        """An array, which must be contiguous, is passed as a pointer. Other threads run meanwhile."""
        function = self._entries.get(entry) or self._link(entry, len(arguments))
        return function(*[one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments])

    def load(self, may_compile: bool = True) -> None:
        """Any failure is a JobError, or the scan in hand would get the blame."""
        find = object_files.machine_code if may_compile else object_files.cached_code
        with _loading:
            try:
                if self._engine is None and (code := find(self._module)):
                    self._engine = linked(code)
            except Exception as error:
                cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
                remedy = "Allow the job more memory, or reinstall numba and llvmlite."
                raise JobError(f"Could not compile or load {self._module} ({cause}). {remedy}") from error

    def machine_code(self) -> bytes:
        return object_files.machine_code(self._module)

    def _link(self, entry: str, arguments: int) -> Callable[..., int]:
        self.load()
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arguments)
        return self._entries.setdefault(entry, signature(self._engine.get_function_address(entry)))
