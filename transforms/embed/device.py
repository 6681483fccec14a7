"""Runs the encoder on one device, on batches that are filled across workers."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imaging_io.errors import UsageError
from transforms.embed.client import ModelSpec


@dataclass
class _Request:
    images: np.ndarray  # in the client's shared memory
    taken: int = 0
    results: queue.SimpleQueue[tuple[int, Any]] = field(default_factory=queue.SimpleQueue)  # by first image


class Waiting:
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


class Device:
    def __init__(self, encoder: Any, name: str, spec: ModelSpec) -> None:
        import torch

        self._name, self._is_gpu, self._launching = name, name != "cpu", threading.Lock()
        self.batch_size = spec.batch_size or (128 if self._is_gpu else 16)
        self._dtype = getattr(torch, spec.precision or ("float16" if self._is_gpu else "float32"))
        self._encoder = encoder.to(name, self._dtype)
        if self._is_gpu:
            self._encoder.compile_blocks()

    def start(self, waiting: Waiting) -> None:
        for _ in range(2 if self._is_gpu else 1):  # one readies a batch while the GPU works on the other's
            threading.Thread(target=self._serve, args=(waiting,), daemon=True).start()

    def _serve(self, waiting: Waiting) -> None:
        while True:
            pieces = waiting.take(self.batch_size)
            arrays = [request.images[some] for request, some in pieces]
            try:
                results: Sequence[Any] = np.split(self.run(arrays), np.cumsum([*map(len, arrays)])[:-1])
            except Exception as error:
                results = [error] * len(pieces)
            for (request, some), result in zip(pieces, results, strict=True):
                request.results.put((some.start, result))

    def run(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The vectors of these runs of images."""
        import torch

        count, batch = sum(map(len, arrays)), torch.from_numpy(arrays[0])
        size = max(count, self.batch_size) if self._is_gpu else count  # compiled blocks take one size of batch
        if self._is_gpu or len(arrays) > 1:
            batch = torch.empty((size, *batch.shape[1:]), dtype=batch.dtype, pin_memory=self._is_gpu)
            np.concatenate(arrays, out=batch[:count].numpy())
            batch[count:] = 0
        with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode():
            with self._launching:
                vectors = self._encoder(batch.to(self._name, non_blocking=True), self._dtype)
            return self._checked(vectors.cpu().numpy(), size, count)
        if size == 1:
            raise UsageError(f"{self._name} has no memory for even one image. Free it, or name another in --device.")
        self.batch_size = half = min(self.batch_size, size // 2)
        return np.concatenate([self.run([some.numpy()]) for some in batch[:count].split(half)])

    def _checked(self, vectors: np.ndarray, size: int, count: int) -> np.ndarray:
        if vectors.ndim != 2 or len(vectors) != size:
            raise UsageError(f"The encoder gave the shape {vectors.shape}. It must give one vector for each image.")
        if not np.isfinite(vectors[:count]).all():
            raise UsageError(
                f"The encoder gave a vector that is not finite, in {self._dtype}. Try --precision=float32 or "
                "bfloat16, and check the weights."
            )
        return vectors[:count]


def device_names(asked: Sequence[str]) -> list[str]:
    import torch

    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    names = [one for name in asked for one in (gpus if name.lower() == "cuda" and gpus else [name.lower()])]
    if absent := [name for name in names if name not in ("cpu", *gpus)]:
        raise UsageError(
            f"--device={absent[0]} is not on this machine, where PyTorch finds {', '.join(['cpu', *gpus])}. "
            "Check the driver and PyTorch's build, or leave out --device."
        )
    return list(dict.fromkeys(names)) or gpus or ["cpu"]
