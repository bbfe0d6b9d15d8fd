"""What a ViT is, apart from its weights."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pdg_jax.errors import require

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Width, depth and heads.
SIZES = {"mini": (64, 3, 4), "Ti": (192, 12, 3), "S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16)}


@dataclass(frozen=True)
class Architecture:
    """Tokens are ordered [class, registers, patches]; the first `placed_tokens` and the patches have positions."""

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
    activation: Literal["gelu", "gelu_tanh", "quick_gelu"] = "gelu"
    epsilon: float = 1e-6
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    # Whether the library that the weights came from antialiases when it resizes position embeddings.
    antialias_positions: bool = True

    def __post_init__(self) -> None:
        below = max(self.grid, 1) * self.patch_size
        require(
            self.image_size % self.patch_size == 0,
            f"model.image_size={self.image_size} is not a multiple of the patch size, {self.patch_size}. "
            f"Use {below} or {below + self.patch_size}.",
        )
        require(self.heads > 0 and self.width % self.heads == 0, f"{self.heads} heads do not divide {self.width}.")

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tokens(self) -> int:
        return 1 + self.registers + self.grid**2

    def standardise(self, pixels: Any) -> Any:
        """From RGB in 0..1 to the scale that the weights were trained on."""
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def from_bytes(self, images: Any) -> Any:
        """The same, from RGB in 0..255."""
        return self.standardise(images.astype(np.float32) / 255)

    @classmethod
    def named(cls, size: str, image_size: int, patch_size: int = 0) -> "Architecture":
        """A standard size. Patch size 0 picks the largest, up to 16, that cuts a side into four or more."""
        width, depth, heads = SIZES[size]
        fitting = [side for side in range(4, 17) if image_size % side == 0 and image_size // side >= 4]
        return cls(width, depth, heads, 4 * width, patch_size or max(fitting, default=4), image_size)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        return cls(**{**stored, "mean": tuple(stored["mean"]), "std": tuple(stored["std"])})
