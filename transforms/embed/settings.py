"""The flags of the encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from imaging_io.dataset.manifest import EMBEDDING
from imaging_io.errors import UsageError
from transforms.core.job_settings import DatasetSettings
from transforms.core.settings import setting
from transforms.embed.hub import find_recipe
from transforms.embed.recipe import PRESETS


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(DatasetSettings):
    # An append goes by the recipe and the weights themselves, wherever they lie.
    encoder: str | None = setting(
        None,
        help=f"store each image's vector from this model: a hub id, a folder, or one of {', '.join(PRESETS)}",
        scope="remedy",
    )
    encoder_weights: str | None = setting(
        None,
        help="the encoder's file or folder on each machine's disk (default: from the hub)",
        scope="remedy",
        path=True,
    )
    precision: Literal["float32", "float16", "bfloat16"] | None = setting(
        None, help="of the encoder's arithmetic (default: float16 on a GPU, else float32)"
    )
    device: tuple[str, ...] = setting(
        (), help="cpu, cuda, or a list such as cuda:0,cuda:1 (default: every GPU, else the CPU)", scope="run"
    )
    batch_size: int | None = setting(
        None, help="images that the encoder takes at once (default: 128 on a GPU, else 16)", scope="run", minimum=1
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return super().implied(given) | ({"store": EMBEDDING} if given.get("encoder") else {})

    @staticmethod
    def encoder_size(given: Mapping[str, Any], name: str) -> dict[str, int]:
        """The side that the encoder takes, as a default for the setting `name`."""
        return {name: find_recipe(given["encoder"]).size} if given.get("encoder") and name not in given else {}

    def check(self) -> None:
        super().check()
        if self.encoder and not self.stores(EMBEDDING):
            raise UsageError(f"--store leaves out {EMBEDDING}, which --encoder makes. Add it, or leave out --encoder.")
        if self.encoder_weights and not self.encoder:
            raise UsageError("--encoder_weights needs --encoder, which says how to build the model.")
