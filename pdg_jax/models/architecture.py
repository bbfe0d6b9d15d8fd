"""The description of a backbone, without its weights: a ViT's `Architecture`, or a `ResNetArchitecture`."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from pdg_jax.errors import require, unknown

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Width, depth and heads.
SIZES = {"mini": (64, 3, 4), "Ti": (192, 12, 3), "S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16)}

# How the last block's tokens become an image's features. All but "mean_then_norm" apply the final norm first.
Pooling = Literal["class", "mean", "mean_then_norm", "class_and_mean", "attention"]


def _optional(default: Any) -> Any:
    """A field that `to_json` omits at its default. Stored digests cover that JSON, so new fields must not alter it."""
    return dataclasses.field(default=default, metadata={"optional": True})


class _Standardising:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def standardise(self, pixels: Any) -> Any:
        """From RGB in 0..1 to the scale that the weights were trained on."""
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def from_bytes(self, images: Any) -> Any:
        """The same, from RGB in 0..255."""
        return self.standardise(images.astype(np.float32) / 255)


@dataclass(frozen=True)
class Architecture(_Standardising):
    """A ViT. Its tokens are [class, registers, patches]; the first `placed_tokens` and the patches have positions."""

    width: int
    depth: int
    heads: int
    mlp_width: int
    patch_size: int
    image_size: int
    registers: int = 0
    placed_tokens: int = 1
    layer_scale: bool = False
    pre_norm: bool = False
    patch_bias: bool = True
    qkv_bias: bool = True
    activation: Literal["gelu", "gelu_tanh", "quick_gelu", "silu"] = "gelu"
    epsilon: float = 1e-6
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    # How the library that the weights came from resizes position embeddings.
    antialias_positions: bool = True
    resize_positions: Literal["bicubic", "bilinear"] = _optional("bicubic")

    class_token: bool = _optional(True)
    pooling: Pooling = _optional("class")  # noqa: RUF009
    # Whether there is a table of position embeddings.
    learned_positions: bool = _optional(True)
    # Rotary positions; see `models.vit.rotate`.
    rotary: Literal["none", "dinov3", "eva02"] = _optional("none")
    rotary_base: float = _optional(0.0)
    # EVA-02 scales the patches' coordinates to a grid of this side. 0 leaves them as they are.
    rotary_grid: int = _optional(0)
    # False where `qkv_bias` gives a bias to the queries and the values only, as in BEiT.
    key_bias: bool = _optional(True)
    # down(activation(gate(x)) * up(x)). With SiLU, that is SwiGLU.
    gated_mlp: bool = _optional(False)
    # An extra LayerNorm before the last layer of the attention, or of the MLP.
    attention_norm: bool = _optional(False)
    mlp_norm: bool = _optional(False)

    def __post_init__(self) -> None:
        below = max(self.grid, 1) * self.patch_size
        require(
            self.image_size % self.patch_size == 0,
            f"model.image_size={self.image_size} is not a multiple of the patch size, {self.patch_size}. "
            f"Use {below} or {below + self.patch_size}.",
        )
        require(self.heads > 0 and self.width % self.heads == 0, f"{self.heads} heads do not divide {self.width}.")
        if self.pooling not in get_args(Pooling):
            raise unknown("pooling", self.pooling, get_args(Pooling))
        require(
            self.class_token or self.pooling not in ("class", "class_and_mean"),
            f"The pooling {self.pooling!r} needs a class token, and this ViT has none.",
        )
        require(
            self.rotary == "none" or self.width // self.heads % 4 == 0,
            f"Rotary positions need heads whose size is a multiple of 4, and not {self.width // self.heads}.",
        )

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def leading_tokens(self) -> int:
        """The number of tokens before the patches."""
        return self.class_token + self.registers

    @property
    def products(self) -> int:
        """The multiplications for one image."""
        return self.depth * self.tokens * self.width * (4 * self.width + 2 * self.mlp_width + 2 * self.tokens)

    @property
    def tokens(self) -> int:
        return self.leading_tokens + self.grid**2

    @property
    def feature_width(self) -> int:
        return 2 * self.width if self.pooling == "class_and_mean" else self.width

    def in_words(self) -> str:
        return f"ViT of width {self.width}, depth {self.depth} and patch size {self.patch_size}"

    @classmethod
    def named(cls, size: str, image_size: int, patch_size: int = 0) -> "Architecture":
        """A standard size. Patch size 0 picks the largest, up to 16, that cuts a side into four or more."""
        width, depth, heads = SIZES[size]
        fitting = [side for side in range(4, 17) if image_size % side == 0 and image_size // side >= 4]
        return cls(width, depth, heads, 4 * width, patch_size or max(fitting, default=4), image_size)

    def to_json(self) -> dict[str, Any]:
        return {
            each.name: getattr(self, each.name)
            for each in dataclasses.fields(self)
            if not (each.metadata.get("optional") and getattr(self, each.name) == each.default)
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        return cls(**{**stored, "mean": tuple(stored["mean"]), "std": tuple(stored["std"])})


@dataclass(frozen=True)
class ResNetArchitecture(_Standardising):
    """A 7 x 7 stem and a max pool, then stages of residual blocks. Each stage but the first halves the side."""

    # For each stage, its number of blocks and their output channels.
    blocks: tuple[int, ...]
    widths: tuple[int, ...]
    # For each stage, the channels inside its bottleneck blocks. Empty for basic blocks, which are two 3 x 3 layers.
    inner_widths: tuple[int, ...] = ()
    stem_width: int = 64
    # The number of groups in a bottleneck's 3 x 3 convolution; above 1 in ResNeXt.
    groups: int = 1
    image_size: int = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def depth(self) -> int:
        return sum(self.blocks)

    @property
    def feature_width(self) -> int:
        return self.widths[-1]

    @property
    def grid(self) -> int:
        """The side of the last feature map."""
        return math.ceil(self.image_size / 2 ** (len(self.blocks) + 1))

    @property
    def tokens(self) -> int:
        """Batches are sized in tokens. An image costs a ResNet about what it costs a ViT with patches of 16."""
        return math.ceil(self.image_size / 16) ** 2

    def in_words(self) -> str:
        layers = 2 + self.depth * (3 if self.inner_widths else 2)
        return f"{'ResNeXt' if self.groups > 1 else 'ResNet'}-{layers} with {self.feature_width} features"

    def to_json(self) -> dict[str, Any]:
        return {"family": "resnet", **dataclasses.asdict(self)}


AnyArchitecture = Architecture | ResNetArchitecture


def architecture_from_json(stored: dict[str, Any]) -> AnyArchitecture:
    if stored.get("family") != "resnet":
        return Architecture.from_json(stored)
    fields: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in stored.items()}
    del fields["family"]
    return ResNetArchitecture(**fields)
