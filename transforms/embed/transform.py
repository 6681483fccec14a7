"""Embed: adds each image's vector from a frozen encoder."""

import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from imaging_io.errors import UsageError
from transforms.core.batch import Batch
from transforms.core.chain import Chain, PixelStep
from transforms.core.step import Step
from transforms.embed.client import ModelSpec, answer, connect_launcher
from transforms.embed.feed import EmbedBatches, Embedder
from transforms.embed.hub import find_recipe
from transforms.embed.kept import KEEPER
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
        return batches | Step(chain.run.folder if chain else None, EmbedBatches(self._model.embedder), yields=Batch)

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
        if keeper := KEEPER.get():
            spec, facts = keeper.load(spec)
        elif isinstance(pipeline.runner, FnApiRunner):  # the workers are on this machine, and take this model over
            self._connection = connect_launcher(spec)
            facts, _ = answer(self._connection)
        else:
            with connect_launcher(replace(spec, key=uuid.uuid4().hex[:20], devices=("cpu",), precision=None)) as trial:
                facts, _ = answer(trial)
        self.embedder = Embedder(spec, facts)

    def recipe(self) -> dict[str, Any]:
        """For dataset.json. It leaves out where the model lies, which may change."""
        recipe = asdict(self.embedder.spec.recipe) | self.embedder.facts._asdict()
        return {name: list(v) if isinstance(v, tuple) else v for name, v in recipe.items() if name != "source"}
