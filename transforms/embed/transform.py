"""Embed: adds each image's vector from a frozen encoder."""

import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from imaging_io.dataset.manifest import EMBEDDING
from imaging_io.errors import UsageError
from transforms.core.batch import Batch
from transforms.core.chain import Chain, PixelStep
from transforms.core.sample import Array
from transforms.core.step import Step
from transforms.embed.client import Facts, ModelClient, ModelSpec
from transforms.embed.hub import find_recipe
from transforms.embed.recipe import EncoderRecipe
from transforms.embed.settings import EmbedSettings


class Embed(PixelStep[EmbedSettings]):
    """Adds the array `embedding`, by --encoder or by the PyTorch module that `model()` returns.

    That module gets float images of shape (N, 3, height, width) in [0, 1], and gives vectors of shape (N, D).
    """

    needs = ("windowed values", "normalised RGB", "RGB")
    applies = ("encoder", "encoder_weights", "precision")

    def __init__(self, settings: EmbedSettings, model: Callable[[], Any] | None = None) -> None:
        super().__init__(settings)
        if (model is None) == (settings.encoder is None):
            raise UsageError("Embed needs either the setting `encoder` or a `model` of your own, and not both.")
        self.own_code = model

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        if chain := Chain.before(batches):
            self.check(chain)
        self._model = CheckedModel(batches.pipeline, self.settings, self.own_code)
        return batches | Step(chain.run.folder if chain else None, _embed_batch, self._model.embedder, yields=Batch)

    def recipe(self) -> dict[str, Any]:
        return {"encoder": self._model.recipe()}


class CheckedModel:
    """An encoder that the launcher has loaded, so that a fault shows before any work."""

    def __init__(self, pipeline: beam.Pipeline, settings: EmbedSettings, own: Callable[[], Any] | None = None) -> None:
        recipe = (
            find_recipe(settings.encoder)
            if settings.encoder
            else EncoderRecipe("", "own", "head", mean=(0.0,), deviation=(1.0,), size=0)
        )
        own_model = cloudpickle.dumps(own) if own else None
        options = settings.device, settings.precision, settings.batch_size
        spec = ModelSpec(uuid.uuid4().hex[:20], recipe, settings.encoder_weights, own_model, *options)
        if isinstance(pipeline.runner, FnApiRunner):  # the workers are on this machine, and take this model over
            self._client = ModelClient.for_launcher(spec)
        else:
            trial = replace(spec, key=uuid.uuid4().hex[:20], devices=("cpu",), precision=None)
            self._client = ModelClient.for_launcher(trial)
            self._client.close()
        self.embedder = Embedder(spec, self._client.facts)

    def recipe(self) -> dict[str, Any]:
        """For dataset.json. It leaves out where the model lies, which may change."""
        recipe = asdict(self.embedder.spec.recipe) | self.embedder.facts._asdict()
        return {name: list(v) if isinstance(v, tuple) else v for name, v in recipe.items() if name != "source"}


class Embedder:
    """Gives images' vectors on a worker. It calls on the machine's model at its first images."""

    def __init__(self, spec: ModelSpec, facts: Facts) -> None:
        self.spec, self.facts = spec, facts
        self._client: ModelClient | None = None

    def __call__(self, images: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        for (shape, dtype), group in itertools.groupby(images, lambda image: (image.shape, image.dtype)):
            like = list(group)
            _check_images(shape, dtype, like)
            yield from self._connected().embed(like)

    def _connected(self) -> ModelClient:
        self._client = self._client or ModelClient.for_worker(self.spec)
        if self._client.facts != self.facts:
            raise UsageError(
                "A worker's encoder has other weights than the launcher's. Give every machine the same copy, and "
                "load or seed all the weights of a model of your own."
            )
        return self._client


def _check_images(shape: tuple[int, ...], dtype: np.dtype, images: Sequence[np.ndarray]) -> None:
    if len(shape) != 3 or shape[-1] not in (1, 3):
        raise UsageError(f"An encoder takes flat images of one or three channels, not of the shape {shape}.")
    if dtype != np.uint8 and (dtype.kind != "f" or any(one.min() < 0 or one.max() > 1.001 for one in images)):
        raise UsageError("An encoder takes uint8, or floats from 0 to 1. Give CT a --window and no --center.")


def _embed_batch(batch: Batch, embedder: Embedder) -> Iterator[Batch]:
    vectors = embedder([sample.image for sample in batch.samples])
    samples = (
        sample._replace(arrays={**sample.arrays, EMBEDDING: Array(vector, "vector")})
        for sample, vector in zip(batch.samples, vectors, strict=True)
    )
    yield replace(batch, samples=tuple(samples))
