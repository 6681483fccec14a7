"""A process that only starts and ends workers. It has no threads, so it can fork a new one in the middle of a job."""

import functools
import gc
import os
import select
import signal
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

from imaging_io.errors import JobError
from pipelines.runners.processes import Target, start_process

_GRACE_SECONDS = 10


class Nursery:
    """The launcher's side. Each worker has a number, and runs `work(number, pipe)`. Any thread may call it."""

    def __init__(self, work: Callable[[int, Connection], None]) -> None:
        self._pipe, theirs = Pipe()
        self._lock = threading.RLock()
        self._workers: dict[int, Connection] = {}
        pid = start_process(functools.partial(_serve, work), self._pipe, theirs)
        self._close = weakref.finalize(self, _close, self._pipe, pid, self._workers)

    def start(self, number: int) -> Connection:
        """The pipe to a new worker. Does not wait for it."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            try:
                self._pipe.send(("start", number))
                send_handle(self._pipe, theirs.fileno(), 0)
            except OSError:
                raise _lost() from None
            self._workers[number] = ours
        return ours

    def wait(self, number: int) -> int:
        """The exit code of a worker that is leaving: negative for a signal. One that lingers is killed."""
        with self._lock:
            try:
                self._pipe.send(("wait", number))
                return self._pipe.recv()
            except (EOFError, OSError):
                raise _lost() from None

    def close(self) -> None:
        """Kills the workers that are left, and waits for them."""
        with self._lock:
            self._close()


def _lost() -> JobError:
    return JobError("A worker was killed, and so was the process that starts workers.")


def _close(pipe: Connection, pid: int, workers: dict[int, Connection]) -> None:
    with suppress(OSError), pipe:
        pipe.send(None)
    with suppress(ChildProcessError):
        if os.waitpid(pid, 0)[1]:  # the nursery was killed, so it has not waited for its workers
            for worker in workers.values():
                _wait_for_orphan(worker)


def _wait_for_orphan(pipe: Connection) -> None:
    """Such a worker leaves by itself. It is no child of ours, so only its pipe tells when it has."""
    if not pipe.closed:
        hang_up = select.poll()
        hang_up.register(pipe, select.POLLHUP)
        hang_up.poll(_GRACE_SECONDS * 1000)


def _serve(work: Callable[[int, Connection], None], launcher: Connection) -> None:
    gc.freeze()  # or the workers' collections would copy every page that they share with us
    gc.enable()
    workers: dict[int, int] = {}
    try:
        with suppress(EOFError, ConnectionError):  # the launcher was killed
            while request := launcher.recv():
                action, number = request
                if action == "start":
                    target = functools.partial(_work_for, os.getpid(), functools.partial(work, number))
                    workers[number] = start_process(target, launcher, Connection(recv_handle(launcher)))
                else:
                    launcher.send(_wait(workers.pop(number)))
    finally:
        for pid in workers.values():
            os.kill(pid, signal.SIGKILL)
        for pid in workers.values():
            os.waitpid(pid, 0)


def _wait(pid: int) -> int:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
    return os.waitstatus_to_exitcode(ended[1])


def _work_for(nursery: int, work: Target, pipe: Connection) -> None:
    threading.Thread(target=_exit_with_parent, args=(nursery,), daemon=True).start()
    work(pipe)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
