"""Tiny ViTs as timm stores them, with weights from a formula, and the features that timm gives for one image."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

WIDTH = 8
SHAPE = {"img_size": 8, "patch_size": 4, "embed_dim": WIDTH, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
FAMILIES = ("vit_tiny_patch16_224", "vit_small_patch14_dinov2")
# From timm 1.0.32, in float32.
FEATURES = {
    "vit_tiny_patch16_224": [-0.08256, 0.320821, -0.273512, -1.137204, 0.315162, 2.451729, -0.823908, -1.589368],
    "vit_small_patch14_dinov2": [-0.341924, 0.570253, 0.952268, -0.045659, -0.36308, -0.792338, -0.611678, -1.512624],
}


def wave(name, shape):
    """Irregular, and the same with every version of NumPy."""
    steps = np.arange(np.prod(shape)) + zlib.crc32(name.encode()) % 1000
    return np.sin(0.7 * steps**2 % 100).reshape(shape).astype(np.float32)


IMAGE = wave("image", (1, 8, 8, 3))


def write_timm_folder(family, folder):
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 5, WIDTH)}
    layers = {"patch_embed.proj": (WIDTH, 3, 4, 4), "norm": (WIDTH,)}
    for block in ("blocks.0", "blocks.1"):
        layers |= {f"{block}.norm1": (WIDTH,), f"{block}.norm2": (WIDTH,)}
        layers |= {f"{block}.attn.qkv": (3 * WIDTH, WIDTH), f"{block}.attn.proj": (WIDTH, WIDTH)}
        layers |= {f"{block}.mlp.fc1": (2 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 2 * WIDTH)}
        if "dinov2" in family:
            shapes |= {f"{block}.ls1.gamma": (WIDTH,), f"{block}.ls2.gamma": (WIDTH,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    save_file({name: wave(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    described = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3, "num_classes": 0}
    config = {"architecture": family, "num_classes": 0, "model_args": SHAPE, "pretrained_cfg": described}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
