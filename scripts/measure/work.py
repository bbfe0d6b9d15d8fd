"""The work that both sides of the step benchmark do."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pdg_jax.models.architecture import AnyArchitecture, Architecture, ResNetArchitecture
from pdg_jax.models.resnet_shapes import LayerShape, block_shapes, stem_shape

CLASSES, DOMAINS, PROMPT_LENGTH = 7, 3, 4
# Both sides mix each image with that of the next domain by this share, so that their losses can be compared.
SHARE = 0.8


def architecture_of(size: str, image_size: int, patch_size: int, depth: int = 0) -> AnyArchitecture:
    """By the flags of these names."""
    if size == "resnet50":
        blocks = (depth,) * 4 if depth else (3, 4, 6, 3)
        return ResNetArchitecture(blocks, (256, 512, 1024, 2048), (64, 128, 256, 512), image_size=image_size)
    vit = Architecture.named("B" if size == "dinov3" else size, image_size, patch_size)
    if size == "dinov3":
        vit = replace(vit, registers=4, layer_scale=True, key_bias=False, epsilon=1e-5)
        vit = replace(vit, rotary="dinov3", rotary_base=100.0, learned_positions=False, placed_tokens=0)
    return replace(vit, depth=depth or vit.depth)


@dataclass(frozen=True)
class Work:
    method: str
    training: bool
    architecture: AnyArchitecture
    batch: int
    precision: str
    # Steps in one timed round.
    steps: int
    # Where our side leaves the initial weights for the peer.
    folder: Path

    def rows(self) -> dict[str, np.ndarray]:
        rng, size = np.random.default_rng(0), self.architecture.image_size
        return {
            "images": rng.integers(256, size=(self.batch, size, size, 3), dtype=np.uint8),
            "labels": rng.integers(CLASSES, size=self.batch, dtype=np.int32),
            "domains": (np.arange(self.batch) * DOMAINS // self.batch).astype(np.int32),
        }

    def partners(self) -> np.ndarray:
        return np.roll(np.arange(self.batch), self.batch // DOMAINS)

    def flops(self) -> float:
        """In the matrix products that one image needs. The last block needs next to none."""
        model = self.architecture
        if isinstance(model, ResNetArchitecture):
            return _resnet_flops(model) * (3 if self.training else 1)

        def one_pass(tokens: int) -> float:
            return ((model.depth - 1) * tokens + 1) * 4 * model.width * (2 * model.width + model.mlp_width + tokens)

        plain, prompted = one_pass(model.tokens), one_pass(model.tokens + PROMPT_LENGTH)
        if self.method in ("erm", "fastprompt"):
            return plain * (3 if self.training else 1)
        return plain + prompted * (6 if self.training else 1)


def _resnet_flops(model: ResNetArchitecture) -> float:
    def of_layer(layer: LayerShape, side: float) -> float:
        return 2 * (layer.side * side / layer.stride) ** 2 * layer.inputs * layer.outputs / layer.groups

    total, side = of_layer(stem_shape(model), model.image_size), model.image_size / 4
    for block in block_shapes(model):
        total += of_layer(block.shortcut, side) if block.shortcut else 0
        for layer in block.layers:
            total, side = total + of_layer(layer, side), side / layer.stride
    return total
