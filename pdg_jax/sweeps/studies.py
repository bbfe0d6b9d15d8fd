"""The papers' ablations and sensitivity sweeps. A study is a list of variants: the rows of its table."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Variant:
    name: str
    method: str
    overrides: dict[str, Any] = field(default_factory=dict)
    # For a variant that is a point on a curve: the curve's name, and the key along which it runs.
    curve: str = ""
    axis: str = ""


# Stands for what all variants share, so that a method added later is checked too.
SHARED = Variant("", "erm")


def _curve(method: str, key: str, values: tuple[float, ...]) -> list[Variant]:
    return [
        Variant(f"{method} {key.rpartition('.')[2]}={value}", method, {key: value}, method, key) for value in values
    ]


def _ladder(method: str, sampling: str) -> list[Variant]:
    """Prompts, then the adapter, mixup and the generator."""
    switches = ("method.adapter", "method.mixup", "method.generator")
    rungs = ("+P", "+P +A", "+P +A +M", "+P +A +M +G")
    return [
        Variant("erm", "erm", {"method.sampling": sampling}),
        *(Variant(name, method, {key: at < on for at, key in enumerate(switches)}) for on, name in enumerate(rungs)),
    ]


BIASES = (0, 0.3, 0.5, 0.7, 0.9, 1)
STUDIES: dict[str, list[Variant]] = {
    "doprompt_ablation": [
        Variant("erm", "erm"),
        Variant("doprompt", "doprompt"),
        Variant("no adapter", "doprompt", {"method.adapter": False}),
        Variant("no weight loss", "doprompt", {"method.weight_loss": 0}),
        Variant("no adapted loss", "doprompt", {"method.adapted_loss": 0}),
        Variant("frozen backbone", "doprompt", {"optim.lr": 0}),
    ],
    "epvt_ablation": _ladder("epvt", "balanced"),
    "pldg_ablation": _ladder("pldg", "pooled"),
    "doprompt_length": _curve("doprompt", "method.prompt_length", (2, 4, 8, 16, 32)),
    "doprompt_weight_loss": _curve("doprompt", "method.weight_loss", (0.1, 1, 10)),
    "pldg_length": _curve("pldg", "method.prompt_length", (4, 8, 10, 12, 16)),
    "pldg_clusters": _curve("pldg", "method.clusters", (2, 3, 4, 5)),
    "pldg_blocks": [Variant("pldg", "pldg", {"train.track_clusters": True})],
    "trap_sets": [
        variant for method in ("erm", "epvt", "pldg") for variant in _curve(method, "data.trap_bias", BIASES)
    ],
}
