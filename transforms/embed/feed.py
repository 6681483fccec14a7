"""Feeds a worker's images to its machine's encoder, in full batches."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection

import numpy as np

from imaging_io.dataset.manifest import EMBEDDING
from imaging_io.errors import UsageError
from imaging_io.guard import is_seeking_culprit
from transforms.core.batch import BATCH_BYTES, Batch
from transforms.core.deferred import streaming
from transforms.core.sample import Array, Sample
from transforms.core.step import Holder
from transforms.embed.client import Facts, ModelSpec, answer, connect_worker, share_batch


class Embedder:
    """Gives images' vectors on a worker. It calls on the machine's model at its first image."""

    def __init__(self, spec: ModelSpec, facts: Facts) -> None:
        self.spec, self.facts = spec, facts
        self.vectors = deque[np.ndarray]()  # of the images that were put, as their batches come back
        self._images: np.ndarray | None = None  # room for a batch
        self._count = 0

    def __call__(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for image in images:
            self.put(image)
        self.flush()
        vectors, self.vectors = self.vectors, deque()
        return iter(vectors)

    def put(self, image: np.ndarray) -> None:
        _check_image(image)
        if self._images is None or (self._images.shape[1:], self._images.dtype) != (image.shape, image.dtype):
            self.flush()
            self._images = share_batch(*self._model, image)
        self._images[self._count] = image
        self._count += 1
        if self._count == len(self._images):
            self.flush()

    def flush(self) -> None:
        count, self._count = self._count, 0
        if count:
            self.vectors.extend(answer(self._model[0], count))

    @cached_property
    def _model(self) -> tuple[Connection, int]:
        """The line to it, and the size of its batches."""
        facts, batch_size = answer(connection := connect_worker(self.spec))
        if facts != self.facts:
            raise UsageError(
                "A worker's encoder has other weights than the launcher's. Give every machine the same copy, and "
                "load or seed all the weights of a model of your own."
            )
        return connection, batch_size


class EmbedBatches(Holder):
    """Holds a unit back until the next one's samples have filled the model's batch that has its last samples."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder, self._held = embedder, deque[Batch]()

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        samples = []
        for sample in streaming(batch.samples):  # copying each as it is made finds it still in the cache
            self._embedder.put(sample.image)
            samples.append(sample)
        if not samples:
            yield replace(batch, samples=())
            return
        self._held.append(replace(batch, samples=samples))
        yield from self._finished()
        if is_seeking_culprit() or sum(held.pixel_bytes for held in self._held) > 2 * BATCH_BYTES:
            yield from self.release()

    def release(self) -> Iterator[Batch]:
        self._embedder.flush()
        return self._finished()

    def _finished(self) -> Iterator[Batch]:
        while self._held and len(self._held[0].samples) <= len(self._embedder.vectors):
            batch = self._held.popleft()
            yield replace(batch, samples=tuple(map(self._with_vector, batch.samples)))

    def _with_vector(self, sample: Sample) -> Sample:
        return Sample(*sample[:-1], {**sample.arrays, EMBEDDING: Array(self._embedder.vectors.popleft(), "vector")})


def _check_image(image: np.ndarray) -> None:
    if image.ndim != 3 or image.shape[-1] not in (1, 3):
        raise UsageError(f"An encoder takes flat images of one or three channels, not of the shape {image.shape}.")
    if image.dtype != np.uint8 and (image.dtype.kind != "f" or image.min() < 0 or image.max() > 1.001):
        raise UsageError("An encoder takes uint8, or floats from 0 to 1. Give CT a --window and no --center.")
