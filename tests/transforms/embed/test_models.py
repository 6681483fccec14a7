"""Each kind of model, and each preset, against a plain forward pass."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from imaging_io.errors import UsageError
from tests.encoders import DEVIATION, MEAN, plain_vectors, save_timm
from tests.slide_files import picture
from transforms.embed.hub import find_recipe
from transforms.embed.recipe import PRESETS

pytestmark = pytest.mark.frameworks

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
H_OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)


def ours(recipe, weights, image):
    import torch

    from transforms.embed.model import Encoder, load_network

    with torch.no_grad():
        encoder = Encoder(recipe, load_network(recipe, str(weights)))
        return encoder(torch.from_numpy(image[None]), torch.float32).numpy()


def token(tokens):
    return tokens[:, 0]


def token_and_mean(first):
    import torch

    return lambda tokens: torch.cat([tokens[:, 0], tokens[:, first:].mean(1)], 1)


@pytest.mark.parametrize(
    ("name", "length", "millions", "heads", "first_patch", "statistics"),
    [
        ("uni", 1024, 303, 16, None, IMAGENET),
        ("uni2-h", 1536, 681, 24, None, IMAGENET),
        ("virchow", 2560, 631, 16, 1, IMAGENET),
        ("virchow2", 2560, 631, 16, 5, IMAGENET),
        ("h-optimus-0", 1536, 1135, 24, None, H_OPTIMUS),
        ("h-optimus-1", 1536, 1135, 24, None, H_OPTIMUS),
        ("gigapath", 1536, 1135, 24, None, IMAGENET),
    ],
)
def test_a_timm_preset_has_its_size_and_its_pooling(tmp_path, name, length, millions, heads, first_patch, statistics):
    import torch

    from transforms.embed.model import timm_network

    with torch.device("meta"):
        whole = timm_network(PRESETS[name])
    assert round(sum(one.numel() for one in whole.parameters()) / 1e6) == millions
    assert whole.blocks[0].attn.num_heads == heads
    assert isinstance(whole.blocks[0].mlp.act, torch.nn.GELU if name == "uni" else torch.nn.SiLU)
    assert whole.embed_dim * (2 if first_patch else 1) == length

    small = replace(PRESETS[name], arguments={**PRESETS[name].arguments, "depth": 1, "embed_dim": 96, "num_heads": 4})
    small = replace(small, arguments={**small.arguments, "init_values": 1.0})  # or the block would do next to nothing
    model = timm_network(small).eval()
    torch.save(model.state_dict(), tmp_path / "weights.bin")
    image = picture(256, 256) if name == "gigapath" else picture(224, 224)
    seen = image[16:240, 16:240] if name == "gigapath" else image
    pool = token_and_mean(first_patch) if first_patch else token
    expected = plain_vectors(lambda x: pool(model.forward_features(x)), [seen / 255], *statistics)
    np.testing.assert_allclose(ours(small, tmp_path / "weights.bin", image), expected, atol=1e-4)


def test_resnet50_is_cut_after_its_third_stage(tmp_path):
    import timm
    import torch

    model, image = timm.create_model("resnet50").eval(), picture(224, 224)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    cut = torch.nn.Sequential(
        model.conv1, model.bn1, model.act1, model.maxpool, model.layer1, model.layer2, model.layer3
    )
    expected = plain_vectors(lambda x: cut(x).mean((2, 3)), [image / 255], *IMAGENET)
    assert expected.shape == (1, 1024)
    np.testing.assert_allclose(ours(PRESETS["resnet50"], tmp_path, image), expected, atol=1e-4)


def save_transformers(folder, kind, **options):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, patch_size=16, image_size=224
    )
    model = getattr(transformers, f"{kind}Model")(config, **options).eval()
    model.save_pretrained(folder)
    return lambda x: model(pixel_values=x).last_hidden_state


@pytest.mark.parametrize(
    ("name", "kind", "options", "statistics"),
    [
        ("phikon", "ViT", {"add_pooling_layer": False}, IMAGENET),
        ("phikon-v2", "Dinov2", {}, IMAGENET),
        ("midnight", "Dinov2", {}, (0.5, 0.5)),
    ],
)
def test_a_transformers_preset_has_its_pooling(tmp_path, name, kind, options, statistics):
    tokens, image = save_transformers(tmp_path, kind, **options), picture(224, 224)
    pool = token_and_mean(1) if name == "midnight" else token
    expected = plain_vectors(lambda x: pool(tokens(x)), [image / 255], *statistics)
    np.testing.assert_allclose(ours(PRESETS[name], tmp_path, image), expected, atol=1e-4)


@pytest.mark.parametrize(("kind", "pool"), [("Dinov2", token), ("SiglipVision", lambda tokens: tokens.mean(1))])
def test_a_transformers_folder_gives_its_crop_size_and_statistics(tmp_path, kind, pool):
    tokens, image = save_transformers(tmp_path, kind), picture(224, 224)
    sizes = {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}, "do_center_crop": True}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(sizes | {"image_mean": MEAN, "image_std": DEVIATION}))
    recipe = find_recipe(str(tmp_path))
    assert recipe.size == 224
    expected = plain_vectors(lambda x: pool(tokens(x)), [image / 255])
    np.testing.assert_allclose(ours(recipe, tmp_path, image), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["timm", "ViT", "Dinov2"])
def test_a_transformers_blocks_are_what_a_gpu_compiles(tmp_path, monkeypatch, kind):
    import torch

    from transforms.embed.model import Encoder, load_network

    save_timm(tmp_path) if kind == "timm" else save_transformers(tmp_path, kind)
    recipe, compiled = find_recipe(str(tmp_path)) if kind == "timm" else PRESETS["phikon"], []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled.append(type(module).__name__))
    Encoder(recipe, load_network(recipe, str(tmp_path))).compile_blocks()
    assert set(compiled) == {"Block" if kind == "timm" else f"{kind}Layer"}


def test_a_presets_hub_id_means_the_preset():
    assert find_recipe("paige-ai/virchow2") == find_recipe("Virchow2") == PRESETS["virchow2"]


@pytest.mark.parametrize("library", ["timm", "transformers"])
@pytest.mark.parametrize("fault", ["missing", "extra", "shape"])
def test_a_checkpoint_must_fit_exactly(tmp_path, library, fault):
    from safetensors.torch import load_file, save_file

    save_timm(tmp_path) if library == "timm" else save_transformers(tmp_path, "Dinov2")
    recipe = find_recipe(str(tmp_path)) if library == "timm" else PRESETS["phikon-v2"]
    tensors = load_file(tmp_path / "model.safetensors")
    name = "norm.bias" if library == "timm" else "layernorm.bias"
    value = tensors.pop(name)
    tensors |= {"missing": {}, "extra": {name: value, "more.bias": value + 1}, "shape": {name: value[:3].clone()}}[
        fault
    ]
    save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(UsageError, match=r"other\.safetensors does not fit the encoder.*bias"):
        ours(recipe, tmp_path / "other.safetensors", picture(32, 32))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_weights_load_as_tensors_only(tmp_path):
    import torch

    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, tmp_path / "weights.bin")
    with pytest.raises(UsageError, match="holds more than tensors"):
        ours(PRESETS["resnet50"], tmp_path / "weights.bin", picture(32, 32))
    assert not (tmp_path / "ran").exists()


def test_a_model_with_code_of_its_own_is_refused(tmp_path):
    save_transformers(tmp_path, "Dinov2")
    config = json.loads((tmp_path / "config.json").read_text()) | {"auto_map": {"AutoModel": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="code of its own"):
        ours(PRESETS["phikon-v2"], tmp_path, picture(224, 224))
