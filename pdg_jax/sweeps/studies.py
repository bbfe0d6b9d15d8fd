"""The papers' ablations and sensitivity sweeps. A study is a list of arms: the rows of its table."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Arm:
    name: str
    method: str
    overrides: dict[str, Any] = field(default_factory=dict)
    # For an arm that is a point on a curve: the curve's name, and the key along which it runs.
    curve: str = ""
    axis: str = ""


def _curve(method: str, key: str, values: tuple[float, ...]) -> list[Arm]:
    return [Arm(f"{method} {key.rpartition('.')[2]}={value}", method, {key: value}, method, key) for value in values]


def _ladder(method: str, sampling: str) -> list[Arm]:
    """Prompts, then the adapter, mixup and the generator."""
    switches = ("method.adapter", "method.mixup", "method.generator")
    rungs = ("+P", "+P +A", "+P +A +M", "+P +A +M +G")
    return [
        Arm("erm", "erm", {"method.sampling": sampling}),
        *(Arm(name, method, {key: at < on for at, key in enumerate(switches)}) for on, name in enumerate(rungs)),
    ]


BIASES = (0, 0.3, 0.5, 0.7, 0.9, 1)
STUDIES: dict[str, list[Arm]] = {
    "doprompt_ablation": [
        Arm("erm", "erm"),
        Arm("doprompt", "doprompt"),
        Arm("no adapter", "doprompt", {"method.adapter": False}),
        Arm("no weight loss", "doprompt", {"method.weight_loss": 0}),
        Arm("no adapted loss", "doprompt", {"method.adapted_loss": 0}),
        Arm("frozen backbone", "doprompt", {"optim.lr": 0}),
    ],
    "epvt_ablation": _ladder("epvt", "balanced"),
    "pldg_ablation": _ladder("pldg", "pooled"),
    "doprompt_length": _curve("doprompt", "method.prompt_length", (2, 4, 8, 16, 32)),
    "doprompt_weight_loss": _curve("doprompt", "method.weight_loss", (0.1, 1, 10)),
    "pldg_length": _curve("pldg", "method.prompt_length", (4, 8, 10, 12, 16)),
    "pldg_clusters": _curve("pldg", "method.clusters", (2, 3, 4, 5)),
    "pldg_blocks": [Arm("pldg", "pldg", {"train.track_clusters": True})],
    "trap_sets": [arm for method in ("erm", "epvt", "pldg") for arm in _curve(method, "data.trap_bias", BIASES)],
}
