"""Builds an encoder in PyTorch, from images in [0, 1] to vectors."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from imaging_io.errors import UsageError
from transforms.embed.hub import CONFIG, read_json, weights_file
from transforms.embed.recipe import EncoderRecipe, Pooling

_HEADS = ("classifier.", "pooler.")  # of transformers' checkpoints; no vector passes through them


class Encoder(nn.Module):
    def __init__(self, recipe: EncoderRecipe, network: nn.Module) -> None:
        super().__init__()
        self.recipe, self.network = recipe, network.eval()
        self._has_token = any(name.endswith(("cls_token", "class_embedding")) for name, _ in network.named_parameters())
        self.pooling: Pooling = recipe.pooling or ("class token" if self._has_token else "mean")

    def forward(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """From uint8, or floats in [0, 1], with one or three channels last."""
        recipe = self.recipe
        scaled = images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1).to(torch.float32, copy=True)
        if recipe.size and scaled.shape[2:] != (recipe.size,) * 2:
            scaled = nn.functional.interpolate(scaled, recipe.size, mode="bilinear", antialias=True)
        if recipe.crop:
            start = (recipe.size - recipe.crop) // 2
            scaled = scaled[..., start : start + recipe.crop, start : start + recipe.crop]
        mean, deviation = (scaled.new_tensor(values).view(-1, 1, 1) for values in (recipe.mean, recipe.deviation))
        scaled *= (1 / 255 if images.dtype == torch.uint8 else 1) / deviation
        if any(recipe.mean):
            scaled -= mean / deviation
        return self._pooled(self._features(scaled.to(dtype)).float())

    def compile_blocks(self) -> None:
        """A transformer's blocks are alike, so they compile once, in seconds. The whole model would take minutes."""
        if self.recipe.library != "own" and self._has_token:
            for name, module in self.network.named_modules():
                if re.fullmatch(r"(blocks|layers|encoder\.layers?)\.\d+", name):
                    module.compile(dynamic=False)

    def digest(self) -> str:
        """Of the weights as loaded, so that it does not depend on the file's format."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def _features(self, images: Tensor) -> Tensor:
        network = self.network
        if self.recipe.library == "own":
            return network(images)
        if self.recipe.library == "transformers":
            return network(pixel_values=images).last_hidden_state
        if self.pooling == "mean of stage 3":
            return network.forward_intermediates(images, [3], stop_early=True, intermediates_only=True)[0]
        features = network.forward_features(images)
        return network.forward_head(features, pre_logits=True) if self.pooling == "head" else features

    def _pooled(self, features: Tensor) -> Tensor:
        if self.pooling == "head":
            return features
        if features.ndim == 4:
            return features.mean((2, 3))
        if self.pooling == "class token and mean":
            patches = features[:, getattr(self.network, "num_prefix_tokens", 1) :]  # registers show no tissue
            return torch.cat([features[:, 0], patches.mean(1)], 1)
        return features[:, 0] if self.pooling == "class token" else features.mean(1)


def load_network(recipe: EncoderRecipe, weights: str | None) -> nn.Module:
    if weights and not os.path.exists(weights):
        raise UsageError(f"--encoder_weights: there is no {weights} on this machine. Give each worker a copy there.")
    path = weights if weights and os.path.isfile(weights) else weights_file(weights or recipe.source)
    tensors = _read_tensors(path)
    if recipe.library == "transformers":
        has_config = weights and os.path.isfile(os.path.join(os.path.dirname(path), CONFIG))
        return _of_transformers(os.path.dirname(path) if has_config else recipe.source, tensors, path)
    # Filling a large model at random first takes many seconds, and memory for a second copy. Only of the presets'
    # transformers is it known that the checkpoint holds every tensor.
    is_whole = (recipe.pooling or "").startswith("class token")
    with torch.device("meta" if is_whole else "cpu"):
        network = timm_network(recipe)
    try:
        result = network.load_state_dict(tensors, strict=False, assign=is_whole)
    except RuntimeError as error:
        raise _misfit(path, str(error).splitlines()[1].strip()) from None
    _check_keys(path, result.missing_keys, result.unexpected_keys)
    return network.float()


def timm_network(recipe: EncoderRecipe) -> nn.Module:
    import timm

    layers = {"SwiGLUPacked": timm.layers.SwiGLUPacked, "SiLU": nn.SiLU}
    arguments = {name: layers.get(str(value), value) for name, value in recipe.arguments.items()}
    if not timm.is_model(recipe.architecture):
        raise UsageError(f"timm {timm.__version__} has no {recipe.architecture}, for {recipe.source}. Upgrade timm.")
    return timm.create_model(recipe.architecture, **arguments)


def _of_transformers(source: str, tensors: Mapping[str, Tensor], path: str) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    described = read_json(source, CONFIG)
    # Only the library's own classes are looked up, so no code that came with the model can run.
    if "auto_map" in described or described.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UsageError(f"{source} needs code of its own, which is never run. Pass the model to Embed from Python.")
    config = transformers.CONFIG_MAPPING[described["model_type"]].from_dict(described)
    network, found = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True, ignore_mismatched_sizes=True
    )
    missing, extra = (
        [key for key in found[kind] if not key.startswith(_HEADS)] for kind in ("missing_keys", "unexpected_keys")
    )
    _check_keys(path, missing + [key for key, *_ in found["mismatched_keys"]], extra)
    if any(key.startswith("pooler.") for key in network.state_dict()):  # filled at random where the file has none
        network.pooler = None
    return getattr(network, "vision_model", network).float()


def _read_tensors(path: str) -> dict[str, Any]:
    from safetensors.torch import load_file

    try:
        return load_file(path) if path.endswith(".safetensors") else dict(torch.load(path, "cpu", weights_only=True))
    except Exception:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors. Fetch it again, or save the model's state_dict alone."
        ) from None


def _check_keys(path: str, missing: list[str], extra: list[str]) -> None:
    if missing or extra:
        cause = f"it has no fitting {sorted(missing)[0]}" if missing else f"the model has no {sorted(extra)[0]}"
        raise _misfit(path, f"{cause}, among {len(missing) + len(extra)} tensors that differ")


def _misfit(path: str, cause: str) -> UsageError:
    return UsageError(f"{path} does not fit the encoder: {cause.rstrip('.')}. Check --encoder and --encoder_weights.")
