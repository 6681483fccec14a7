"""The one process of a machine that holds the encoder. `client` starts it, and it ends with its last client."""

import contextlib
import copy
import mmap
import os
import pickle
import select
import shutil
import socket
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np

from imaging_io.errors import JobError, UsageError
from transforms.core.allocator import keep_freed_memory, share_one_heap
from transforms.embed.client import Facts, ModelSpec, alone_in
from transforms.embed.device import Device, Waiting, device_names
from transforms.embed.hub import missing_extra

_POLL_SECONDS = 0.1


def _start(spec: ModelSpec, waiting: Waiting) -> tuple[Facts, int]:
    """Loads the model on each device. Returns what a client is told: the facts, and the size of a batch."""
    from transforms.embed.model import Encoder, load_network

    names = device_names(spec.devices)
    network = pickle.loads(spec.own_model)() if spec.own_model else load_network(spec.recipe, spec.weights)
    encoder = Encoder(spec.recipe, network)
    facts = Facts(encoder.digest(), encoder.pooling)
    for name in names:
        device = Device(encoder if name == names[-1] else copy.deepcopy(encoder), name, spec)
        if size := spec.recipe.size:
            trial = device.run([np.full((1, size, size, 3), 200, np.uint8)])  # a model that cannot run stops no work
            facts = facts._replace(length=trial.shape[1])
        device.start(waiting)
    keep_freed_memory()  # only now, so that what loading took has been given back
    return facts, device.batch_size


def _for_client(error: Exception) -> Exception:
    """An error that a process without PyTorch can unpickle."""
    if isinstance(error, ImportError) and error.name in ("torch", "timm", "transformers", "safetensors"):
        return missing_extra(error)
    if isinstance(error, UsageError):
        return error
    kind = JobError if isinstance(error, MemoryError | OSError) else UsageError
    return kind(f"The encoder failed with {type(error).__name__}: {str(error).rstrip('.')}. Check the model.")


class _Server:
    def __init__(self, spec: ModelSpec) -> None:
        self._waiting = Waiting()
        self._greeting: tuple[Facts, int] | Exception | None = None
        threading.Thread(target=self._load, args=(spec,), daemon=True).start()

    def run(self, listener: socket.socket, launcher: Connection | None) -> None:
        """Returns when no worker is left. The launcher, which only checks the model, keeps it for the first."""
        folder, workers = os.path.dirname(listener.getsockname()), list[threading.Thread]()
        if launcher:
            (holder := threading.Thread(target=self._serve, args=(launcher,), daemon=True)).start()
        while True:
            if select.select([listener], [], [], _POLL_SECONDS)[0]:
                connection = Connection(listener.accept()[0].detach())
                workers.append(threading.Thread(target=self._serve, args=(connection,), daemon=True))
                workers[-1].start()
            elif not any(one.is_alive() for one in workers or ([holder] if launcher else [])):
                with alone_in(folder):
                    if not select.select([listener], [], [], 0)[0]:
                        shutil.rmtree(folder)
                        return

    def _load(self, spec: ModelSpec) -> None:
        try:
            self._greeting = _start(spec, self._waiting)
        except Exception as error:
            self._greeting = _for_client(error)

    def _serve(self, client: Connection) -> None:
        with contextlib.suppress(EOFError, OSError), client:
            while self._greeting is None:
                if client.poll(_POLL_SECONDS):  # it says nothing before the greeting, so it has gone
                    return
            client.send(self._greeting)
            while True:
                if isinstance(message := client.recv(), tuple):  # the shape and type of new shared memory
                    with open(recv_handle(client), "r+b") as file:
                        images = np.ndarray(message[0], message[1], mmap.mmap(file.fileno(), 0))
                    continue
                answer = self._waiting.embed(images[:message])
                client.send(_for_client(answer) if isinstance(answer, Exception) else answer)


def main() -> None:
    share_one_heap()
    os.environ.setdefault("TORCHDYNAMO_SUPPRESS_ERRORS", "1")  # with no C compiler, blocks run as they are
    spec = pickle.load(sys.stdin.buffer)
    listener, *launcher = map(int, sys.argv[1:])
    _Server(spec).run(socket.socket(fileno=listener), Connection(launcher[0]) if launcher else None)
    os._exit(0)  # the devices' threads never end


if __name__ == "__main__":
    main()
