"""How much work the check does, and the form of its findings."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdg_jax.models.architecture import Architecture


class Row(NamedTuple):
    check: str
    found: str
    # "pass" or "FAIL" for what must be right, "met" or "missed" for an aim, and nothing for a plain figure.
    verdict: str = ""


def required(check: str, found: str, holds: bool) -> Row:
    return Row(check, found, "pass" if holds else "FAIL")


def aimed(check: str, found: float, aim: float) -> Row:
    return Row(f"{check}; the aim is {aim}", f"{found:.2f}", "met" if found >= aim else "missed")


@dataclass(frozen=True)
class Change:
    """A departure from the tuned step."""

    kernels: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    default_compiler: bool = False


TUNINGS = {
    "every tuning": Change(),
    "plain attention": Change({"attention": "matmul"}),
    "a float32 residual stream": Change({"residual": "float32"}),
    "scales and shifts not absorbed": Change({"absorb_affines": False}),
    "XLA's default options": Change(default_compiler=True),
    "runtime.deterministic": Change(keys={"runtime.deterministic": True}),
}


@dataclass(frozen=True)
class Size:
    # What is timed.
    method: str
    architecture: Architecture
    batch: int
    # Tunings are compared on fewer blocks, which compile sooner.
    tuning_depth: int
    # Of each of a timing's three rounds, and of the whole run.
    round_steps: int
    run_steps: int
    # The methods that take a few steps. Empty means all.
    methods: tuple[str, ...] = ()
    tunings: tuple[str, ...] = tuple(TUNINGS)
    # Of the square matrices whose product gives the device's rate.
    matrix_side: int = 8192


# For the checks whose size does not matter. Its heads have 16 channels, which cuDNN accepts.
SMALL = Architecture(width=32, depth=2, heads=2, mlp_width=64, patch_size=4, image_size=16)
FULL = Size("doprompt", Architecture.named("B", 224), batch=96, tuning_depth=4, round_steps=20, run_steps=620)
TINY = Size("erm", SMALL, 6, 1, 2, 30, methods=("erm",), tunings=("plain attention",), matrix_side=64)
