"""What each library calls the parts of a ViT."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Naming:
    """A name with `{}` takes `weight` or `bias`. All may stand behind a prefix, such as `vit.` or `module.`."""

    library: str
    patches: str
    class_token: str
    positions: str
    norm: str
    block: str
    norm1: str
    # One stacked projection, or query, key and value.
    qkv: tuple[str, ...]
    out: str
    norm2: str
    up: str
    down: str
    scales: tuple[str, ...] = ()
    registers: tuple[str, ...] = ()
    pre_norm: str = ""


TIMM = Naming(
    "timm",
    patches="patch_embed.proj.{}",
    class_token="cls_token",
    positions="pos_embed",
    norm="norm.{}",
    block="blocks.{}.",
    norm1="norm1.{}",
    qkv=("attn.qkv.{}",),
    out="attn.proj.{}",
    norm2="norm2.{}",
    up="mlp.fc1.{}",
    down="mlp.fc2.{}",
    scales=("ls1.gamma", "ls2.gamma"),
    # DeiT's distillation token acts as a register that has a position. DINOv2's own files use the last name.
    registers=("reg_token", "dist_token", "register_tokens"),
    pre_norm="norm_pre.{}",
)
TORCHVISION = Naming(
    "torchvision",
    patches="conv_proj.{}",
    class_token="class_token",
    positions="encoder.pos_embedding",
    norm="encoder.ln.{}",
    block="encoder.layers.encoder_layer_{}.",
    norm1="ln_1.{}",
    qkv=("self_attention.in_proj_{}",),
    out="self_attention.out_proj.{}",
    norm2="ln_2.{}",
    up="mlp.0.{}",
    down="mlp.3.{}",
)
# The published files predate torchvision's present names for the MLP.
TORCHVISION_PUBLISHED = replace(TORCHVISION, up="mlp.linear_1.{}", down="mlp.linear_2.{}")
OPEN_CLIP = Naming(
    "open_clip",
    patches="conv1.{}",
    class_token="class_embedding",
    positions="positional_embedding",
    norm="ln_post.{}",
    block="transformer.resblocks.{}.",
    norm1="ln_1.{}",
    qkv=("attn.in_proj_{}",),
    out="attn.out_proj.{}",
    norm2="ln_2.{}",
    up="mlp.c_fc.{}",
    down="mlp.c_proj.{}",
    pre_norm="ln_pre.{}",
)
HF_VIT = Naming(
    "transformers",
    patches="embeddings.patch_embeddings.projection.{}",
    class_token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    norm="layernorm.{}",
    block="encoder.layer.{}.",
    norm1="layernorm_before.{}",
    qkv=("attention.attention.query.{}", "attention.attention.key.{}", "attention.attention.value.{}"),
    out="attention.output.dense.{}",
    norm2="layernorm_after.{}",
    up="intermediate.dense.{}",
    down="output.dense.{}",
    registers=("embeddings.distillation_token",),
)
HF_DINOV2 = replace(
    HF_VIT,
    norm1="norm1.{}",
    norm2="norm2.{}",
    up="mlp.fc1.{}",
    down="mlp.fc2.{}",
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    registers=("embeddings.register_tokens",),
)
HF_CLIP = Naming(
    "transformers",
    patches="embeddings.patch_embedding.{}",
    class_token="embeddings.class_embedding",
    positions="embeddings.position_embedding.weight",
    norm="post_layernorm.{}",
    block="encoder.layers.{}.",
    norm1="layer_norm1.{}",
    qkv=("self_attn.q_proj.{}", "self_attn.k_proj.{}", "self_attn.v_proj.{}"),
    out="self_attn.out_proj.{}",
    norm2="layer_norm2.{}",
    up="mlp.fc1.{}",
    down="mlp.fc2.{}",
    pre_norm="pre_layrnorm.{}",  # Spelt so in transformers.
)
NAMINGS = (TIMM, TORCHVISION, TORCHVISION_PUBLISHED, OPEN_CLIP, HF_VIT, HF_DINOV2, HF_CLIP)

# Tensors that are known and not needed: classifiers, poolers, mask tokens, and CLIP's projections and text tower.
UNUSED = (
    r"(.*\.)?(head|head_dist|heads\.head|(cls_|distillation_)?classifier|pooler\.dense)\.(weight|bias)"
    r"|(.*\.)?(mask_token|position_ids)"
    r"|(module\.)?(visual\.proj|visual_projection\.weight|logit_scale|text_projection(\.weight)?|positional_embedding"
    r"|(text_model|transformer|token_embedding|ln_final)\..*)"
)
