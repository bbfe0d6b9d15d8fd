"""The shapes of a ResNet's layers, from which both the module and the table for weight conversion are built."""

from collections.abc import Iterator
from typing import NamedTuple

from pdg_jax.models.architecture import ResNetArchitecture


class LayerShape(NamedTuple):
    side: int
    inputs: int
    outputs: int
    stride: int = 1
    groups: int = 1


class BlockShape(NamedTuple):
    # Counted from 0: the stage, and the block within it.
    stage: int
    number: int
    layers: tuple[LayerShape, ...]
    shortcut: LayerShape | None


def stem_shape(architecture: ResNetArchitecture) -> LayerShape:
    return LayerShape(7, 3, architecture.stem_width, stride=2)


def block_shapes(architecture: ResNetArchitecture) -> Iterator[BlockShape]:
    inputs = architecture.stem_width
    for stage, (count, outputs) in enumerate(zip(architecture.blocks, architecture.widths, strict=True)):
        for number in range(count):
            stride = 2 if stage > 0 and number == 0 else 1
            if architecture.inner_widths:
                inner = architecture.inner_widths[stage]
                middle = LayerShape(3, inner, inner, stride, architecture.groups)
                layers = [LayerShape(1, inputs, inner), middle, LayerShape(1, inner, outputs)]
            else:
                layers = [LayerShape(3, inputs, outputs, stride), LayerShape(3, outputs, outputs)]
            shortcut = LayerShape(1, inputs, outputs, stride) if stride > 1 or inputs != outputs else None
            yield BlockShape(stage, number, tuple(layers), shortcut)
            inputs = outputs
