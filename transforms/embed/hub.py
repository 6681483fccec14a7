"""Finds an encoder's recipe and files: among the presets, in a folder, or on the Hugging Face hub."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from imaging_io.errors import UsageError
from transforms.core.settings import suggestion
from transforms.embed.recipe import PRESETS, EncoderRecipe

CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def missing_extra(error: ImportError) -> UsageError:
    return UsageError(f"--encoder needs {error.name or error}. Install it with: pip install 'microtome[embed]'.")


def find_recipe(encoder: str) -> EncoderRecipe:
    # A preset's hub id means the preset: those models' own configs leave out what they must be given.
    for name, preset in PRESETS.items():
        if encoder.lower() in (name, preset.source.lower()):
            return preset
    if os.path.isdir(folder := os.path.abspath(os.path.expanduser(encoder))):
        return _described(folder)
    if encoder.count("/") != 1 or encoder.startswith((".", "/", "~")):
        raise UsageError(
            f"--encoder={encoder} is no folder, no hub id such as owner/name, and none of {', '.join(PRESETS)}."
            f"{suggestion(encoder.lower(), PRESETS)}"
        )
    return _described(encoder)


def weights_file(source: str) -> str:
    if path := next(filter(None, (find_file(source, name) for name in _WEIGHTS)), None):
        return path
    raise UsageError(f"{source} has neither {' nor '.join(_WEIGHTS)}. Name the file with --encoder_weights.")


@functools.cache
def _download(source: str, name: str) -> str | None:
    """The hub's client keeps one copy for each machine, under a lock."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise missing_extra(error) from None
    try:
        return hf_hub_download(source, name)
    except errors.LocalEntryNotFoundError:
        cause = "cannot be fetched: the hub does not answer, or refuses it"
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        cause = "is gated. Ask for access on its page, and sign in with `hf auth login` or HF_TOKEN"
    except (errors.HfHubHTTPError, errors.HFValidationError):
        cause = "is not on the hub, or not open to you. Check its name, and sign in with `hf auth login` or HF_TOKEN"
    # The client's own text is left out, since it can quote a request.
    raise UsageError(f"The encoder {source} {cause}. Or give a copy on disk with --encoder_weights.")


def find_file(source: str, name: str) -> str | None:
    if os.path.isabs(source):
        return path if os.path.isfile(path := os.path.join(source, name)) else None
    return _download(source, name)


def read_json(source: str, name: str) -> dict[str, Any]:
    if (path := find_file(source, name)) is None:
        raise UsageError(f"{source} has no {name}. Give a model as timm or transformers saves it, or a preset.")
    try:
        with open(path, "rb") as file:
            return dict(json.load(file))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name} of {source} is damaged ({error}). Fetch it again.") from None


def _described(source: str) -> EncoderRecipe:
    config = read_json(source, CONFIG)
    try:
        return _of_timm(source, config) if "architecture" in config else _of_transformers(source)
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{source} does not state its image size, mean and deviation ({error}). Pass it to Embed from Python."
        ) from None


def _of_timm(source: str, config: Mapping[str, Any]) -> EncoderRecipe:
    pictures = config.get("pretrained_cfg", config)
    arguments = {name: config[name] for name in ("num_classes", "global_pool") if name in config}
    arguments |= config.get("model_args", {})
    statistics = tuple(pictures["mean"]), tuple(pictures["std"])
    size = pictures["input_size"][-1]
    return EncoderRecipe(source, "timm", "head", config["architecture"], arguments, *statistics, size)


def _of_transformers(source: str) -> EncoderRecipe:
    pictures = read_json(source, "preprocessor_config.json")
    size = pictures["crop_size"] if pictures.get("do_center_crop") else pictures["size"]
    side = size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
    recipe = EncoderRecipe(source, "transformers", None, mean=(0.0,), deviation=(1.0,), size=side)
    if not pictures.get("do_normalize", True):
        return recipe
    return replace(recipe, mean=tuple(pictures["image_mean"]), deviation=tuple(pictures["image_std"]))
