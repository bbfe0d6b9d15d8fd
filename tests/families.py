"""A tiny backbone of each form, with weights from a formula, and what timm gives for one image on them."""

import dataclasses

import numpy as np

from pdg_jax.files.storage import write_json, write_tensors
from pdg_jax.models.architecture import Architecture, ResNetArchitecture
from pdg_jax.models.binders import backbone_binder
from pdg_jax.pretrained.describe import timm_config
from pdg_jax.pretrained.translate import to_timm
from pdg_jax.pretrained.weights import Weights
from tests.timm_values import wave


def _vit(**fields):
    return dataclasses.replace(Architecture(16, depth=2, heads=2, mlp_width=24, patch_size=4, image_size=12), **fields)


_SWIGLU = {"gated_mlp": True, "activation": "silu"}
FAMILIES = {
    "virchow": _vit(**_SWIGLU, layer_scale=True, registers=2, placed_tokens=3, pooling="class_and_mean"),
    "dinov3": _vit(
        rotary="dinov3",
        rotary_base=100.0,
        learned_positions=False,
        placed_tokens=0,
        registers=1,
        layer_scale=True,
        key_bias=False,
        epsilon=1e-5,
    ),
    "eva02": _vit(
        rotary="eva02",
        rotary_base=10_000.0,
        rotary_grid=16,
        key_bias=False,
        **{"attention_norm": True, "mlp_norm": True, "pooling": "mean_then_norm", **_SWIGLU},
    ),
    "siglip": _vit(class_token=False, placed_tokens=0, pooling="attention", activation="gelu_tanh"),
    "resnet": ResNetArchitecture(
        (1, 2, 1, 1), widths=(16, 16, 16, 32), inner_widths=(4, 4, 4, 8), groups=2, image_size=12
    ),
}
# `sample_of` the features, from timm 1.0.32 in float32.
FEATURES = {
    "virchow": [0.042092, 0.630059, 0.030778, -1.901016, -0.560401, -0.389587, -0.439164, -0.827004],
    "dinov3": [0.871423, -1.016914, 0.113916, -2.149163, 0.294532, 1.266935, -2.032228, 1.038949],
    "eva02": [-0.304729, 0.433069, -1.220118, -0.52661, 0.618549, 0.804234, -1.002574, 1.447352],
    "siglip": [-1.23494, 0.493652, -0.68576, 0.935839, 1.892969, 0.664101, 1.766581, 1.129137],
    "resnet": [1.344736, 0.0, 0.0, 0.0, 0.947128, 0.0, 0.0, 0.636716],
}
IMAGE = wave("image", (1, 12, 12, 3))


def sample_of(features):
    return features[:: len(features) // 8]


def weights_of_family(family):
    params = {}
    for name, each in backbone_binder(FAMILIES[family]).shapes.items():
        spread = 1.5 / np.sqrt(np.prod(each.shape[:-1])) if name.endswith("kernel") else 0.3
        params[name] = (name.endswith(("scale", "variance")) + spread * wave(name, each.shape)).astype(np.float32)
    return Weights(FAMILIES[family], params)


def write_timm_folder(family, folder):
    weights = weights_of_family(family)
    write_tensors(folder / "model.safetensors", to_timm(weights.params, weights.architecture))
    write_json(folder / "config.json", timm_config(weights.architecture))
    return folder
