"""All that turns an image into a vector, the weights aside, and the presets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Pooling = Literal["class token", "class token and mean", "mean", "mean of stage 3", "head"]


@dataclass(frozen=True)
class EncoderRecipe:
    source: str  # a hub id or a folder
    library: Literal["timm", "transformers", "own"]
    pooling: Pooling | None = "class token"  # None where the model's kind decides
    architecture: str = ""  # timm's name
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for timm, with layers by name
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    size: int = 224  # of a sample; 0 for any
    crop: int = 0  # of its centre, where the model takes less


_VIT = {"img_size": 224, "init_values": 1e-5, "num_classes": 0}
_SWIGLU = _VIT | {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
_UNI2 = _SWIGLU | {
    "patch_size": 14,
    "depth": 24,
    "num_heads": 24,
    "embed_dim": 1536,
    "mlp_ratio": 5.33334,
    "no_embed_class": True,
    "reg_tokens": 8,
}
_VIRCHOW = _SWIGLU | {"mlp_ratio": 5.3375}


def _h_optimus(source: str) -> EncoderRecipe:
    mean, deviation = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
    return EncoderRecipe(source, "timm", "class token", "vit_giant_patch14_reg4_dinov2", _VIT, mean, deviation)


PRESETS = {
    "resnet50": EncoderRecipe("timm/resnet50.tv_in1k", "timm", "mean of stage 3", "resnet50"),
    "uni": EncoderRecipe("MahmoodLab/UNI", "timm", "class token", "vit_large_patch16_224", _VIT),
    "uni2-h": EncoderRecipe("MahmoodLab/UNI2-h", "timm", "class token", "vit_giant_patch14_224", _UNI2),
    "virchow": EncoderRecipe("paige-ai/Virchow", "timm", "class token and mean", "vit_huge_patch14_224", _VIRCHOW),
    "virchow2": EncoderRecipe(
        "paige-ai/Virchow2", "timm", "class token and mean", "vit_huge_patch14_224", _VIRCHOW | {"reg_tokens": 4}
    ),
    "h-optimus-0": _h_optimus("bioptimus/H-optimus-0"),
    "h-optimus-1": _h_optimus("bioptimus/H-optimus-1"),
    "gigapath": EncoderRecipe(
        "prov-gigapath/prov-gigapath",
        "timm",
        "class token",
        "vit_giant_patch14_dinov2",
        _VIT | {"patch_size": 16},
        size=256,
        crop=224,
    ),
    "phikon": EncoderRecipe("owkin/phikon", "transformers"),
    "phikon-v2": EncoderRecipe("owkin/phikon-v2", "transformers"),
    "midnight": EncoderRecipe(
        "kaiko-ai/midnight", "transformers", "class token and mean", mean=(0.5,) * 3, deviation=(0.5,) * 3
    ),
}
