"""The defaults that stored runs began with, where today's differ. Such a run goes on as it began."""

from typing import Any

from pdg_jax.config import AUTO, PINNED_ONLY, DataConfig, flatten

# For each key whose default has changed: the former default, and today's.
CHANGED: dict[str, tuple[Any, Any]] = {
    "data.preprocess": ("none", "auto"),
    "data.group_rule": ("mean", "auto"),
    "model.image_size": (224, AUTO),
    "train.probe_c": (0.01, AUTO),
    "method.cluster_epochs": ([0, 5], [0]),
}
FLIPS_OF_PRESET = {"domainbed": "horizontal", "trivial": "horizontal", "medical": "both", "gentle": "both"}


def with_implied_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Adds the `data` keys that the run predates, with the values that it ran by."""
    implied = {
        **dict.fromkeys(("infer_roles", "draw_by_content", "remove_leaks"), False),
        "draft_decoder": True,
        "flips": FLIPS_OF_PRESET.get(record["data"]["augmentation"], "none"),
        "group_rule": "mean",
        "crop": "square",
        "grey_range": "each_image",
        "frame": 0,
    }
    return record | {"data": implied | record["data"]}


def pinned_keys(record: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, the values that make `requested` the config that began this run, had its defaults not changed.

    A key that `requested` sets to anything but today's default is left to be compared.
    """
    if record["data"]["infer_roles"]:
        return {}
    before, now = flatten(record["requested"]), flatten(requested)
    changed = {key: old for key, (old, new) in CHANGED.items() if before.get(key, old) == old and now.get(key) == new}
    defaults = {key: getattr(DataConfig, key) for key in (*PINNED_ONLY, "flips", "crop", "grey_range", "frame")}
    added = {f"data.{key}": record["data"][key] for key, new in defaults.items() if now[f"data.{key}"] == new}
    return changed | added
