"""The one process of a machine that holds the encoder. `client` starts it, and it ends with its last client."""

import contextlib
import copy
import mmap
import os
import pickle
import queue
import select
import shutil
import socket
import sys
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np

from imaging_io.errors import JobError, UsageError
from transforms.embed.client import Facts, ModelSpec, alone_in
from transforms.embed.hub import missing_extra

_POLL_SECONDS = 0.1


@dataclass
class _Request:
    images: np.ndarray  # in the client's shared memory
    taken: int = 0
    results: queue.SimpleQueue[tuple[int, Any]] = field(default_factory=queue.SimpleQueue)  # by first image


class _Waiting:
    """The images of all clients, in the order of their coming."""

    def __init__(self) -> None:
        self._requests, self._changed = deque[_Request](), threading.Condition()

    def embed(self, images: np.ndarray) -> np.ndarray | Exception:
        request, pieces = _Request(images), dict[int, np.ndarray]()
        with self._changed:
            self._requests.append(request)
            self._changed.notify_all()
        while sum(map(len, pieces.values())) < len(images):
            start, result = request.results.get()
            if isinstance(result, Exception):
                return result
            pieces[start] = result
        return np.concatenate([pieces[start] for start in sorted(pieces)])

    def take(self, most: int) -> list[tuple[_Request, slice]]:
        """Up to `most` like images, across clients. A model that has no more to do does not wait for a full batch."""
        with self._changed:
            self._changed.wait_for(lambda: self._requests)
            first, pieces = self._requests[0].images, []
            while most and self._requests:
                images = (request := self._requests[0]).images
                if (images.shape[1:], images.dtype) != (first.shape[1:], first.dtype):
                    break
                count = min(most, len(images) - request.taken)
                pieces.append((request, slice(request.taken, request.taken + count)))
                request.taken, most = request.taken + count, most - count
                if request.taken == len(images):
                    self._requests.popleft()
            return pieces


class _Device:
    def __init__(self, encoder: Any, name: str, spec: ModelSpec) -> None:
        import torch

        self._name, self._batch_size = name, spec.batch_size or (16 if name == "cpu" else 128)
        self._dtype = getattr(torch, spec.precision or ("float32" if name == "cpu" else "float16"))
        self._encoder = encoder.to(name, self._dtype)

    def serve(self, waiting: _Waiting) -> None:
        while True:
            pieces = waiting.take(self._batch_size)
            arrays = [request.images[some] for request, some in pieces]
            try:
                vectors = self.run(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))
                results: Sequence[Any] = np.split(vectors, np.cumsum([len(array) for array in arrays[:-1]], dtype=int))
            except Exception as error:
                results = [_for_client(error)] * len(pieces)
            for (request, some), result in zip(pieces, results, strict=True):
                request.results.put((some.start, result))

    def run(self, images: np.ndarray) -> np.ndarray:
        import torch

        with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode():
            vectors = self._encoder(torch.from_numpy(images).to(self._name), self._dtype).cpu().numpy()
            if vectors.ndim != 2 or len(vectors) != len(images):
                raise UsageError(f"The encoder gave the shape {vectors.shape}. It must give one vector for each image.")
            if not np.isfinite(vectors).all():
                raise UsageError(
                    f"The encoder gave a vector that is not finite, in {self._dtype}. Try --precision=float32 or "
                    "bfloat16, and check the weights."
                )
            return vectors
        if len(images) == 1:
            raise UsageError(f"{self._name} has no memory for even one image. Free it, or name another in --device.")
        self._batch_size = min(self._batch_size, half := len(images) // 2)
        return np.concatenate([self.run(images[:half]), self.run(images[half:])])


def _device_names(asked: Sequence[str]) -> list[str]:
    import torch

    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    names = [one for name in asked for one in (gpus if name.lower() == "cuda" and gpus else [name.lower()])]
    if absent := [name for name in names if name not in ("cpu", *gpus)]:
        raise UsageError(
            f"--device={absent[0]} is not on this machine, where PyTorch finds {', '.join(['cpu', *gpus])}. "
            "Check the driver and PyTorch's build, or leave out --device."
        )
    return list(dict.fromkeys(names)) or gpus or ["cpu"]


def _start(spec: ModelSpec, waiting: _Waiting) -> Facts:
    from transforms.embed.model import Encoder, load_network

    names = _device_names(spec.devices)
    network = pickle.loads(spec.own_model)() if spec.own_model else load_network(spec.recipe, spec.weights)
    encoder = Encoder(spec.recipe, network)
    facts = Facts(encoder.digest(), encoder.pooling)
    for name in names:
        device = _Device(encoder if name == names[-1] else copy.deepcopy(encoder), name, spec)
        if size := spec.recipe.size:
            trial = device.run(np.full((1, size, size, 3), 200, np.uint8))  # a model that cannot run must stop no work
            facts = facts._replace(length=trial.shape[1])
        threading.Thread(target=device.serve, args=(waiting,), daemon=True).start()
    return facts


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
        self._waiting = _Waiting()
        self._greeting: Facts | Exception | None = None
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
                shape, dtype, is_new = client.recv()
                if is_new:
                    with open(recv_handle(client), "r+b") as file:
                        memory = mmap.mmap(file.fileno(), 0)
                client.send(self._waiting.embed(np.ndarray(shape, dtype, memory)))


def main() -> None:
    spec = pickle.load(sys.stdin.buffer)
    listener, *launcher = map(int, sys.argv[1:])
    _Server(spec).run(socket.socket(fileno=listener), Connection(launcher[0]) if launcher else None)
    os._exit(0)  # the devices' threads never end


if __name__ == "__main__":
    main()
