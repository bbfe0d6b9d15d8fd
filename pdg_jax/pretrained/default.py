"""What `model.pretrained=auto` stands for. docs/results.md compares the candidates."""

import jax

AUTO_BACKBONE = "auto"
ON_A_CPU, ON_AN_ACCELERATOR = "facebook/dinov2-small", "facebook/dinov2-base"


def chosen_backbone(name: str, begun_with: str = "") -> str:
    """`begun_with` is the backbone of a resumed run, which keeps it on whatever device."""
    if name != AUTO_BACKBONE:
        return name
    if is_a_default(begun_with):
        return begun_with
    return ON_A_CPU if jax.default_backend() == "cpu" else ON_AN_ACCELERATOR


def is_a_default(name: str) -> bool:
    return name in (ON_A_CPU, ON_AN_ACCELERATOR)
