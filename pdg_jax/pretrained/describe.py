"""What tensors cannot tell: the heads, the activation, LayerNorm's epsilon and the normalisation."""

import logging
from typing import Any

from pdg_jax.errors import listing, require
from pdg_jax.models.architecture import IMAGENET_MEAN, IMAGENET_STD, Architecture
from pdg_jax.pretrained.translate import Foreign

log = logging.getLogger(__name__)

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
USUAL_HEADS = {width: width // 64 for width in (192, 256, 320, 384, 512, 640, 768, 896, 1024)} | {1280: 16, 1408: 16}
ACTIVATIONS = {
    **{name: name for name in ("gelu", "gelu_tanh", "quick_gelu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}


def describe(foreign: Foreign, documents: dict[str, Any], given: dict[str, Any]) -> Architecture:
    """What the user gave comes first, then the files beside the weights, then the family's habit, with a warning."""
    structure = foreign.structure()
    stated = {name: value for name, value in _stated(documents, structure["width"]).items() if value is not None}
    stated |= {name: value for name, value in given.items() if value is not None}
    # A config is a second witness to the depth: without it, weights that lack their last block would pass.
    structure["depth"] = stated.pop("depth", structure["depth"])

    clip, from_transformers = structure["pre_norm"], foreign.naming.library == "transformers"
    plain_vit = from_transformers and not clip and not structure["layer_scale"]
    usual: dict[str, Any] = {
        "heads": USUAL_HEADS.get(structure["width"]),
        "activation": "quick_gelu" if clip and from_transformers else "gelu",
        "epsilon": 1e-6,
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        "antialias_positions": not from_transformers or (structure["layer_scale"] and structure["registers"] > 0),
    }
    if clip:
        usual |= {"epsilon": 1e-5, "mean": CLIP_MEAN, "std": CLIP_STD}
    elif plain_vit:
        usual |= {"epsilon": 1e-12, "mean": (0.5,) * 3, "std": (0.5,) * 3}
    fields = usual | stated
    require(
        fields["heads"],
        f"Nothing says how many heads this ViT of width {structure['width']} has. Run `convert --heads N`.",
    )
    require(
        fields["activation"] in ACTIVATIONS, f"The activation {fields['activation']!r} is not a GELU, which we need."
    )
    require(
        len(fields["mean"]) == len(fields["std"]) == 3 and min(fields["std"]) > 0,
        "The mean and std take three numbers each, and std is above 0.",
    )
    if "mean" not in stated and foreign.naming.library != "torchvision":
        assumed = [f"{name} {usual[name]}" for name in ("heads", "activation", "mean", "std") if name not in stated]
        log.warning("No config came with these weights. Assuming %s; `convert` takes other values.", listing(assumed))
    return Architecture.from_json(structure | fields | {"activation": ACTIVATIONS[fields["activation"]]})


def _stated(documents: dict[str, Any], width: int) -> dict[str, Any]:
    config = documents.get("config", {})
    if "architecture" in config:
        arguments, pretrained = config.get("model_args", {}), config.get("pretrained_cfg", config)
        return {
            "heads": arguments.get("num_heads"),
            "depth": arguments.get("depth"),
            "activation": arguments.get("act_layer", "quick_gelu" if "quickgelu" in config["architecture"] else "gelu"),
            "epsilon": config.get("layer_norm_eps"),
            "mean": pretrained.get("mean"),
            "std": pretrained.get("std"),
        }
    if "open_clip_config" in documents and not config:
        model, pixels = (documents["open_clip_config"].get(name, {}) for name in ("model_cfg", "preprocess_cfg"))
        return {
            "heads": width // model.get("vision_cfg", {}).get("head_width", 64),
            "activation": "quick_gelu" if model.get("quick_gelu") else "gelu",
            "mean": pixels.get("mean"),
            "std": pixels.get("std"),
        }
    config, pixels = config.get("vision_config", config), documents.get("preprocessor_config", {})
    return {
        "heads": config.get("num_attention_heads"),
        "depth": config.get("num_hidden_layers"),
        "activation": config.get("hidden_act"),
        "epsilon": config.get("layer_norm_eps"),
        "mean": pixels.get("image_mean"),
        "std": pixels.get("image_std"),
    }


def timm_config(model: Architecture) -> dict[str, Any]:
    """The config.json from which timm builds this ViT. Its CLIP models bring an epsilon of 1e-5, the others 1e-6."""
    return {
        "architecture": "vit_base_patch16_clip_224" if model.pre_norm else "vit_base_patch16_224",
        "num_classes": 0,
        "layer_norm_eps": model.epsilon,
        "model_args": {
            "img_size": model.image_size,
            "patch_size": model.patch_size,
            "embed_dim": model.width,
            "depth": model.depth,
            "num_heads": model.heads,
            "mlp_ratio": (model.mlp_width + 0.5) / model.width,  # timm rounds the product down.
            "qkv_bias": model.qkv_bias,
            "init_values": 1.0 if model.layer_scale else None,
            "reg_tokens": model.registers,
            "no_embed_class": model.placed_tokens != 1 + model.registers,
            "act_layer": model.activation,
        },
        "pretrained_cfg": {
            "input_size": [3, model.image_size, model.image_size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": model.mean,
            "std": model.std,
            "num_classes": 0,
        },
    }
