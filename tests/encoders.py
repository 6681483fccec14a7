"""Tiny models with random weights, saved as their libraries save them."""

import json

import numpy as np

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)


def save_timm(folder, seed=0, size=32):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    arguments = {"img_size": size, "embed_dim": 24, "depth": 1, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments).eval()
    pictures = {"input_size": [3, size, size], "mean": MEAN, "std": DEVIATION}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": arguments}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pictures}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def plain_vectors(forward, images, mean=MEAN, deviation=DEVIATION):
    """Of images in [0, 1] with channels last, by the usual few lines."""
    import torch

    scaled = (np.stack(images) - mean) / deviation
    with torch.no_grad():
        return forward(torch.from_numpy(scaled).permute(0, 3, 1, 2).float()).numpy()
