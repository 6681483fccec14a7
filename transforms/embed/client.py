"""A worker's line to its machine's encoder: a Unix socket in a private folder, and shared memory for the pixels."""

import contextlib
import fcntl
import mmap
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

import numpy as np

from imaging_io.errors import JobError
from transforms.embed.recipe import EncoderRecipe, Pooling

_MAX_SHARED_BYTES = 128 * 2**20  # for each worker


@dataclass(frozen=True)
class ModelSpec:
    key: str  # unique to one Embed of one job; its workers on a machine share a model
    recipe: EncoderRecipe
    weights: str | None
    own_model: bytes | None  # a pickled function, which only the model's process opens
    devices: tuple[str, ...]
    precision: str | None
    batch_size: int | None


class Facts(NamedTuple):
    """What is known of an encoder only once it is loaded."""

    weights: str  # a digest
    pooling: Pooling
    length: int | None = None  # of a vector; unknown for a model that takes images of any size


def connect_worker(spec: ModelSpec) -> Connection:
    """Starts the model's process if the machine has none yet. Its first `answer` is the facts and a batch's size."""
    with alone_in(folder := _folder(spec)), socket.socket(socket.AF_UNIX) as line:
        if not os.path.exists(path := os.path.join(folder, "socket")):
            _start_server(path, spec)
        with _blaming_the_model():
            line.connect(path)
        return Connection(line.detach())


def connect_launcher(spec: ModelSpec) -> Connection:
    """As `connect_worker`. While this is kept open, the model waits for its first worker."""
    ours, theirs = socket.socketpair()
    with alone_in(folder := _folder(spec)), theirs:
        _start_server(os.path.join(folder, "socket"), spec, theirs)
    return Connection(ours.detach())


def share_batch(connection: Connection, batch_size: int, image: np.ndarray) -> np.ndarray:
    """Room for a batch of such images, in memory that the model's process reads too."""
    shape = (max(1, min(batch_size, _MAX_SHARED_BYTES // image.nbytes)), *image.shape)
    with _memory_file() as file, _blaming_the_model():
        file.truncate(shape[0] * image.nbytes)
        connection.send((shape, image.dtype.str))
        send_handle(connection, file.fileno(), 0)
        return np.ndarray(shape, image.dtype, mmap.mmap(file.fileno(), 0))


def answer(connection: Connection, images: int = 0) -> Any:
    """Waits for the model's process. With `images`, it asks for the vectors of that many in the shared batch."""
    with _blaming_the_model():
        if images:
            connection.send(images)
        found = connection.recv()
    if isinstance(found, Exception):
        connection.close()
        raise found
    return found


@contextlib.contextmanager
def alone_in(folder: str) -> Iterator[None]:
    """Makes and locks a folder that no other user can enter. Its last holder may have removed it meanwhile."""
    while True:
        with contextlib.ExitStack() as stack:
            os.makedirs(folder, 0o700, exist_ok=True)
            try:
                stack.callback(os.close, held := os.open(folder, os.O_RDONLY | os.O_NOFOLLOW))
            except FileNotFoundError:
                continue
            if (found := os.fstat(held)).st_uid != os.getuid() or found.st_mode & 0o077:
                raise JobError(f"{folder} is open to another user. Remove it, or set TMPDIR to a folder of your own.")
            fcntl.flock(held, fcntl.LOCK_EX)
            if os.path.exists(folder) and os.path.samestat(found, os.stat(folder)):
                yield
                return


def _folder(spec: ModelSpec) -> str:
    name = f"microtome-model-{spec.key}"
    folder = os.path.join(tempfile.gettempdir(), name)
    return folder if len(os.fsencode(folder)) < 96 else os.path.join("/tmp", name)  # a socket's path is short


def _start_server(path: str, spec: ModelSpec, *more: socket.socket) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        handles = [one.fileno() for one in (listener, *more)]
        # A session of its own keeps Ctrl-C from it. It ends when the interrupted workers do.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "transforms.embed.server", *map(str, handles)],
            stdin=subprocess.PIPE,
            pass_fds=handles,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    with _blaming_the_model(), process.stdin or contextlib.nullcontext() as pipe:
        pickle.dump(spec, pipe)  # type: ignore[arg-type]


def _memory_file() -> Any:
    """Not in /dev/shm, which a container limits to 64 MB."""
    return open(os.memfd_create("samples"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()


@contextlib.contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise JobError(
            "The encoder's process died, most often for want of memory. Lower --batch_size, or allow the job more"
        ) from None
