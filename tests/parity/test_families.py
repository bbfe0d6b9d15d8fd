"""The ViTs with gates, rotary positions or pooling, and the files that hold more than a ViT. Run by `make parity`."""

import argparse
import json
import re

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from timm.layers import SwiGLUPacked

import pdg_jax
from pdg_jax.models.binders import backbone_binder
from pdg_jax.pretrained.describe import USUAL_HEADS
from pdg_jax.pretrained.stated import QUICK_GELU_TAGS
from pdg_jax.pretrained.translate import to_timm
from pdg_jax.pretrained.weights import Weights
from tests import families
from tests.parity.layers import (
    PLAIN,
    assert_same_layers,
    assert_timm_takes_it_back,
    converted,
    perturbed,
    timm_blocks,
    timm_features,
    transformers_blocks,
)

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}
HF_SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 80}
HF_VISION = HF_SMALL | {"image_size": 32, "patch_size": 8}
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
# Large enough that the attention is far from even, and the activations differ.
SPREAD = 0.2


def timm_model(name, **arguments):
    return perturbed(timm.create_model(name, **SMALL | arguments), SPREAD)


def save_as_on_the_hub(model, folder, arguments=None, **config):
    """The hub's configs list only the arguments that were changed."""
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    described = {key: model.pretrained_cfg.get(key) for key in ("tag", "mean", "std")}
    usual = {"architecture": model.pretrained_cfg["architecture"], "global_pool": model.global_pool}
    content = usual | {"model_args": SMALL | (arguments or {}), "pretrained_cfg": described} | config
    (folder / "config.json").write_text(json.dumps(content))
    return folder


def hf_model(name, config, **options):
    return perturbed(getattr(transformers, name)(getattr(transformers, config)(**options)), SPREAD)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_giant_patch14_dinov2", {}),
        ("vit_giant_patch14_reg4_dinov2", {}),  # H-optimus-0
        ("vit_small_patch16_dinov3", {}),
        ("vit_small_patch16_dinov3_qkvb", {"global_pool": "token"}),
        ("vit_small_plus_patch16_dinov3_qkvb", {}),
        ("eva02_tiny_patch14_224", {}),
        ("eva02_base_patch14_224", {}),
        ("eva02_base_patch16_clip_224", {}),
        ("eva_giant_patch14_224", {}),
        ("vit_medium_patch16_rope_reg1_gap_256", {}),
        ("vit_base_patch16_siglip_224", {}),
        ("vit_so400m_patch16_siglip_256", {}),
        ("vit_base_patch16_siglip_gap_224", {}),
        ("vit_medium_patch16_reg4_gap_256", {}),
        ("vit_base_patch16_224", {"global_pool": "avg"}),  # MAE, fine-tuned
        ("beit3_base_patch16_224", {}),
    ],
)
def test_timm(name, arguments, tmp_path):
    model = timm_model(name, **arguments)
    weights = converted(save_as_on_the_hub(model, tmp_path, arguments), tmp_path)
    assert weights.architecture.mean == tuple(model.pretrained_cfg["mean"])
    assert weights.architecture.epsilon == model.blocks[0].norm1.eps
    model.set_input_size(img_size=(40, 40))
    assert_same_layers(weights, 40, model.blocks, timm_features(model))
    assert_timm_takes_it_back(weights, 40, tmp_path)


@pytest.mark.parametrize("name", ["eva02_base_patch14_224", "vit_small_patch16_dinov3", "vit_base_patch16_siglip_224"])
def test_what_timm_itself_saves(name, tmp_path):
    model = timm_model(name)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=SMALL, safe_serialization=True)
    assert_same_layers(converted(tmp_path, tmp_path), 32, model.blocks, timm_features(model))


def test_uni2_whose_config_leaves_the_arguments_to_its_card(tmp_path):
    card = {"init_values": 1e-5, "mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8}
    model = timm_model("vit_giant_patch14_224", embed_dim=192, **card | SWIGLU)
    weights = converted(save_as_on_the_hub(model, tmp_path, model_args={}), tmp_path)
    assert_same_layers(weights, 32, model.blocks, timm_features(model))


@pytest.mark.parametrize("registers", [0, 4])
def test_virchow(registers, tmp_path):
    arguments = {"init_values": 1e-5, "reg_tokens": registers, "mlp_ratio": 5.3375, "global_pool": ""}
    model = timm_model("vit_huge_patch14_224", **arguments | SWIGLU)
    weights = converted(save_as_on_the_hub(model, tmp_path, arguments), tmp_path)
    assert weights.architecture.feature_width == 96
    assert_same_layers(weights, 32, model.blocks, timm_features(model))
    assert_timm_takes_it_back(weights, 32, tmp_path)


def test_the_quick_gelu_tags_are_those_that_timm_notes():
    configs = {name: timm.models.get_pretrained_cfg(name) for name in timm.list_pretrained("vit_*_clip_[0-9]*")}
    noted = {name for name, config in configs.items() if "quickgelu" in str(config.notes)}
    assert {name for name in configs if re.fullmatch(QUICK_GELU_TAGS, name)} == noted


@pytest.mark.parametrize("told_by", ["tag", "open_clip_config"])
def test_openai_clip_under_timms_plain_name(told_by, tmp_path):
    model = timm_model("vit_base_patch16_clip_quickgelu_224.openai")
    described = {"tag": "openai" if told_by == "tag" else "mine", "mean": [0.5] * 3, "std": [0.5] * 3}
    save_as_on_the_hub(model, tmp_path, architecture="vit_base_patch16_clip_224", pretrained_cfg=described)
    if told_by == "open_clip_config":
        (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": {"quick_gelu": True}}))
    assert_same_layers(converted(tmp_path, tmp_path), 32, model.blocks, timm_features(model))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("beit_base_patch16_224", "relative position bias"),
        ("eva02_enormous_patch14_clip_224", "norms after"),
        ("vit_base_patch16_rpn_224", "norms after"),
        ("vit_pe_core_base_patch16_224", "neither DINOv3's nor EVA-02's"),
        ("vit_small_patch16_rope_224", "neither DINOv3's nor EVA-02's"),
        ("aimv2_large_patch14_224", "RMSNorm"),
    ],
)
def test_what_is_refused_is_told_why(name, cause, tmp_path):
    with pytest.raises(pdg_jax.UserError, match=cause):
        converted(save_as_on_the_hub(timm_model(name), tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("swin_tiny_patch4_window7_224", "Swin"), ("convnext_atto", "ConvNeXt"), ("vit_tiny_r_s16_p8_224", "hybrid")],
)
def test_other_kinds_of_network_are_named(name, cause, tmp_path):
    with torch.device("meta"):
        shapes = timm.create_model(name).state_dict()
    tensors = {key: torch.zeros([min(side, 2) for side in each.shape]) for key, each in shapes.items()}
    safetensors.torch.save_file(tensors, tmp_path / "weights.safetensors")
    with pytest.raises(pdg_jax.UserError, match=cause):
        converted(tmp_path / "weights.safetensors", tmp_path)


def test_the_usual_heads_are_timms():
    for name in ("vit_so400m_patch14_siglip_224", "vit_giant_patch14_dinov2", "vit_gigantic_patch14_clip_224"):
        with torch.device("meta"):
            model = timm.create_model(name, depth=1)
        assert USUAL_HEADS[model.embed_dim] == model.blocks[0].attn.num_heads


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Dinov2", {"use_swiglu_ffn": True}),
        ("DINOv3ViT", {}),
        ("DINOv3ViT", {"num_register_tokens": 4, "use_gated_mlp": True, "hidden_act": "silu", "rope_theta": 50.0}),
        ("DINOv3ViT", {"num_register_tokens": 4, "key_bias": True}),
        ("DINOv3ViT", {"num_register_tokens": 4, "query_bias": False, "value_bias": False}),
        ("SiglipVision", {}),
    ],
)
def test_transformers(family, options, tmp_path):
    model = hf_model(f"{family}Model", f"{family}Config", **HF_VISION | options)
    model.save_pretrained(tmp_path)
    resizing = {"interpolate_pos_encoding": True} if "Siglip" in family else {}
    weights = converted(tmp_path, tmp_path)
    assert_same_layers(weights, 40, transformers_blocks(model), lambda x: model(x, **resizing).pooler_output)
    assert_timm_takes_it_back(weights, 40, tmp_path)

    # In memory, transformers has other names than in its files.
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert Weights.load(str(tmp_path / "pytorch_model.bin")).fingerprint == weights.fingerprint


def test_siglip_with_its_text_tower(tmp_path):
    model = hf_model("SiglipModel", "SiglipConfig", vision_config=HF_VISION, text_config=HF_SMALL)
    model.save_pretrained(tmp_path)
    vision = model.vision_model
    assert_same_layers(
        converted(tmp_path, tmp_path), 32, transformers_blocks(vision), lambda x: vision(x).pooler_output
    )


@pytest.mark.parametrize("size", [24, 48])
def test_siglip2_naflex(size, tmp_path):
    from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

    model = hf_model("Siglip2VisionModel", "Siglip2VisionConfig", **HF_SMALL, patch_size=8, num_patches=16)
    model.save_pretrained(tmp_path)

    def features(images):
        patches = torch.stack([convert_image_to_patches(image, 8) for image in images])
        return model(patches, torch.ones(patches.shape[:2]), torch.full((len(images), 2), size // 8)).pooler_output

    assert_same_layers(converted(tmp_path, tmp_path), size, transformers_blocks(model), features)


def test_hugging_faces_mae_without_its_decoder(tmp_path):
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 3, "decoder_num_attention_heads": 2}
    model = hf_model("ViTMAEForPreTraining", "ViTMAEConfig", **HF_VISION | decoder, mask_ratio=0.0)
    model.save_pretrained(tmp_path)
    in_order = torch.arange(16.0).expand(2, -1)
    assert_same_layers(
        converted(tmp_path, tmp_path),
        32,
        transformers_blocks(model.vit),
        lambda x: model.vit(x, noise=in_order).last_hidden_state[:, 0],
    )


@pytest.mark.parametrize(
    "options", [{"do_normalize": False}, {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}, {"do_rescale": False}]
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_processor_is_obeyed(options, nested, tmp_path):
    hf_model("ViTModel", "ViTConfig", **HF_VISION).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(do_resize=False, **options)
    processor.save_pretrained(tmp_path)
    if nested:
        (tmp_path / "preprocessor_config.json").unlink()
        (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    theirs = transformers.ViTImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt").pixel_values[0]
    ours = converted(tmp_path, tmp_path).architecture.from_bytes(image)
    np.testing.assert_allclose(ours, theirs.permute(1, 2, 0), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("giant", [False, True])
def test_metas_dinov2_file_resizes_as_transformers_does(giant, tmp_path):
    model = hf_model("Dinov2Model", "Dinov2Config", **HF_VISION | {"image_size": 64}, use_swiglu_ffn=giant)
    model.save_pretrained(tmp_path)
    weights = Weights.load(str(tmp_path))
    tensors = {"mask_token": torch.zeros(1, 48)}
    for name, tensor in to_timm(weights.params, weights.architecture).items():
        tensors[name.replace("fc1", "w12").replace("fc2", "w3") if giant else name] = torch.from_numpy(tensor)
    torch.save(tensors, tmp_path / "dinov2_pretrain.pth")
    metas = converted(tmp_path / "dinov2_pretrain.pth", tmp_path, heads=3)
    assert_same_layers(metas, 24, transformers_blocks(model), lambda x: model(x).pooler_output)


def test_metas_dinov3_file(tmp_path):
    """timm's own reader of these names is the witness."""
    model = timm_model("vit_small_plus_patch16_dinov3_qkvb", global_pool="token")
    renames = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    renames |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    tensors = {"mask_token": torch.zeros(1, 48), "rope_embed.periods": model.rope.periods}
    for name, tensor in model.state_dict().items():
        if name.endswith("q_bias"):
            stacked = [tensor, torch.ones(48), model.state_dict()[name.replace("q_bias", "v_bias")]]
            tensors[name.replace("q_bias", "qkv.bias")] = torch.cat(stacked)
            tensors[name.replace("q_bias", "qkv.bias_mask")] = torch.tensor([1.0, 0, 1]).repeat_interleave(48)
        elif not name.endswith("v_bias"):
            tensors[re.sub("|".join(renames), lambda found: renames[found[0]], name)] = tensor
    model.load_state_dict(timm.models.eva.checkpoint_filter_fn(dict(tensors), model))
    torch.save(tensors, tmp_path / "dinov3.pth")
    assert_same_layers(converted(tmp_path / "dinov3.pth", tmp_path), 32, model.blocks, timm_features(model))


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_a_checkpoint_of_maes_scripts_as_retfound_is(fine_tuned, tmp_path):
    model = timm_model("vit_large_patch16_224", global_pool="avg" if fine_tuned else "token")
    tensors = model.state_dict()
    if not fine_tuned:
        tensors |= {f"decoder_{name}": each for name, each in tensors.items() if name.startswith(("blocks", "norm"))}
        tensors |= {"mask_token": torch.zeros(1, 1, 8), "decoder_pos_embed": torch.zeros(1, 17, 8)}
    torch.save({"model": tensors, "epoch": 799, "args": argparse.Namespace(lr=1e-3)}, tmp_path / "RETFound.pth")
    assert_same_layers(
        converted(tmp_path / "RETFound.pth", tmp_path, heads=3, **PLAIN if fine_tuned else {}),
        32,
        model.blocks,
        timm_features(model),
    )


def test_biomedclips_timm_trunk(tmp_path):
    model = timm_model("vit_base_patch16_224", embed_dim=192, num_classes=0)
    tensors = {f"visual.trunk.{name}": each for name, each in model.state_dict().items()}
    others = ["visual.head.proj.weight", "logit_scale", "text.transformer.encoder.layer.0.output.dense.weight"]
    torch.save(tensors | dict.fromkeys(others, torch.ones(2, 2)), tmp_path / "open_clip_pytorch_model.bin")
    vision = {"timm_model_name": "vit_base_patch16_224", "timm_pool": "", "timm_proj": "linear"}
    config = {"model_cfg": {"vision_cfg": vision}, "preprocess_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.2] * 3}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    weights = converted(tmp_path, tmp_path)
    assert weights.architecture.mean == (0.1, 0.2, 0.3)
    assert_same_layers(weights, 32, model.blocks, timm_features(model))


def test_panderm_which_is_beit_with_absolute_positions(tmp_path):
    beit = timm.models.beit.Beit(**SMALL, init_values=0.1, use_abs_pos_emb=True, global_pool="token", num_classes=0)
    model = perturbed(beit, SPREAD)
    tensors = {f"teacher.{name}": 2 * each for name, each in model.state_dict().items()}
    torch.save(
        tensors | {f"encoder.{name}": each for name, each in model.state_dict().items()}, tmp_path / "panderm.pth"
    )
    weights = converted(tmp_path / "panderm.pth", tmp_path, heads=3, **PLAIN)
    assert_same_layers(weights, 32, model.blocks, timm_features(model))
    assert_timm_takes_it_back(weights, 32, tmp_path)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3_qkvb", "eva02_base_patch14_224"])
def test_a_prompt_is_turned_no_more_than_a_register_is(name, tmp_path):
    """Attention does not see the tokens' order, so timm's model with more leading tokens is the witness."""
    model = timm_model(name)
    weights = converted(save_as_on_the_hub(model, tmp_path), tmp_path).resized(32)
    rng = np.random.default_rng(0)
    images, prompt = rng.normal(size=(2, 32, 32, 3)).astype("f"), rng.normal(size=(2, 3, 48)).astype("f")
    with torch.no_grad():
        tokens, rope = model._pos_embed(model.patch_embed(torch.from_numpy(images).permute(0, 3, 1, 2)))
        tokens = torch.cat([torch.from_numpy(prompt), tokens], dim=1)
        for block in model.blocks:
            block.attn.num_prefix_tokens += 3
            tokens = block(tokens, rope=rope)
        theirs = model.forward_head(model.norm(tokens[:, 3:]), pre_logits=True)
    vit = backbone_binder(weights.architecture)(weights.params)
    np.testing.assert_allclose(vit.encode(vit.embed(images), prompt), theirs, atol=1e-4)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_timm_gives_the_features_that_were_recorded_from_it(family, tmp_path):
    model = timm.create_model(f"local-dir:{families.write_timm_folder(family, tmp_path)}", pretrained=True).eval()
    assert len(timm_blocks(model)) == families.FAMILIES[family].depth
    with torch.no_grad():
        features = timm_features(model)(torch.from_numpy(families.IMAGE).permute(0, 3, 1, 2))[0]
    np.testing.assert_allclose(families.sample_of(features.numpy()), families.FEATURES[family], atol=2e-6)
