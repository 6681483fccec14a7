"""Starts a child process by forking where that is safe, and as a new interpreter where it is not."""

import os
import pickle
import signal
import site
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import NoReturn

from apache_beam.internal import pickler

from pipelines.runners.streams import flush_output, tolerating_closed_output
from transforms.core.run import PACKAGES

Target = Callable[[Connection], None]

# Unlike multiprocessing's "spawn", this does not run the caller's script again, so that needs no `__main__` guard.
_NEW_INTERPRETER = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:] = sys.argv[2:]
from pipelines.runners.processes import _run_orders
_run_orders(pipe)
"""
# The functions in which idle thread pools, servers and timers sit.
_WAITS = frozenset({"wait", "select", "accept", "read", "readinto", "_worker", "_wait_for_tstate_lock"})


def start_process(target: Target, ours: Connection, theirs: Connection) -> int:
    """Runs `target(theirs)` in a child, and returns its id. `ours` is a pipe that the child must not hold open."""
    try:
        flush_output()
        # A forked child skips Beam's import, which costs seconds.
        return _fork(target, ours, theirs) if can_fork() else _spawn(target, theirs)
    finally:
        theirs.close()


def can_fork() -> bool:
    """Not on macOS, nor beside a thread at work: OpenBLAS would hang in fork(), and held locks stay held in a child."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return sys.platform == "linux" and all(map(_is_idle, others))


def _is_idle(innermost: FrameType) -> bool:
    """Whether a thread waits in a library, as those that Beam leaves behind do. The caller's code may wake any time."""
    installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    return innermost.f_code.co_name in _WAITS and all(
        frame.f_code.co_filename.startswith(installed)
        or frame.f_globals.get("__name__", "").partition(".")[0] in PACKAGES
        for frame, _ in traceback.walk_stack(innermost)
    )


def _fork(target: Target, ours: Connection, theirs: Connection) -> int:
    _end_opencv_threads()
    if not (pid := os.fork()):
        ours.close()
        _run(target, theirs)
    return pid


def _end_opencv_threads() -> None:
    """A forked child would wait for ever on threads that it does not have. OpenCV starts them again when needed."""
    if cv2 := sys.modules.get("cv2"):
        threads = cv2.getNumThreads()
        cv2.setNumThreads(1)
        cv2.setNumThreads(threads)


def _spawn(target: Target, theirs: Connection) -> int:
    with tempfile.TemporaryFile() as orders:
        pickle.dump((_classes_of_main(), target), orders)
        orders.seek(0)
        descriptor = max(theirs.fileno(), orders.fileno()) + 1  # any number that is not being copied from
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", _NEW_INTERPRETER, str(descriptor), *map(str, sys.path)],
            {"OPENBLAS_NUM_THREADS": "1", "NUMPY_MADVISE_HUGEPAGE": "0", **os.environ},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), descriptor),
                (os.POSIX_SPAWN_DUP2, orders.fileno(), 0),
            ],
        )


def _classes_of_main() -> dict[str, bytes]:
    """A script's or notebook's own classes. Beam pickles elements by class name, which a new interpreter lacks."""
    classes = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if isinstance(value, type) and value.__module__ == "__main__":
            with suppress(Exception):  # most have nothing to do with the job
                classes[name] = pickler.dumps(value)
    return classes


def _run_orders(pipe: Connection) -> None:
    classes, target = pickle.load(sys.stdin.buffer)
    for name, pickled in classes.items():
        with suppress(Exception):
            setattr(sys.modules["__main__"], name, pickler.loads(pickled))
    _run(target, pipe)


def _run(target: Target, pipe: Connection) -> NoReturn:
    """Never returns, since a forked child would go on with the caller's program."""
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher decides when to stop
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        with tolerating_closed_output():
            target(pipe)
        flush_output()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
