"""Config files, the recipes, and `--config.KEY=VALUE`. `ConfigDict` is not used below this module."""

import contextvars
import dataclasses
import functools
import importlib.resources
import json
import logging
import operator
import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pdg_jax.config import (
    AUTO,
    FLOAT32,
    PINNED_ONLY,
    DataConfig,
    RuntimeConfig,
    Settings,
    flatten,
    parse_section,
    plain_value,
)
from pdg_jax.errors import UserError, require, require_local, unknown
from pdg_jax.methods import METHODS, method_class

log = logging.getLogger(__name__)

# What protects the pretrained features. docs/results.md has the evidence.
RECOMMENDED = {
    "model.tune": "auto",
    "model.test_flips": "auto",
    "train.warm_start": True,
    "train.debias": "auto",
    "train.average": "moving",
    "train.average_from": AUTO,
    "optim.lr": AUTO,
    "optim.head_lr": AUTO,
    "optim.warmup_steps": AUTO,
    "optim.clip_norm": 1.0,
    "method.cluster_block": AUTO,
    "method.cluster_statistic": "auto",
    "method.cluster_epochs": (0,),
    "method.centre_classes": True,
    "method.gate": True,
}
RECOMMENDED_AUGMENTATION = {"domainbed": "trivial", "medical": "gentle"}
READING = (
    *("path", "benchmark", "path_column", "label_column", "domain_column", "group_column", "split_column"),
    *("sources", "levels", "label_map", "image_folder", "sheet", "encoding", "skip_unreadable", "group_rule"),
    *("group_pattern", "group_scope", "near_copies", "frame", "grey_range", "subgroups"),
)
# Each wins over those after it.
LENGTHS = ("train.steps", "train.epochs", "train.minutes")
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
RECIPES = ("papers", "recommended")

# Set while `--recipe papers` runs a config file: the file then starts from the papers' defaults, whichever it asks
# for, and its own choices stand.
_from_papers = contextvars.ContextVar("from_papers", default=False)


def default_config(method: str = "erm", recipe: str = "papers") -> ConfigDict:
    """Every key at its default, for a config file to start from.

    Args:
        method: A method's name, or your own as "file.py:Class" or "package.module.Class".
        recipe: "papers", or "recommended" for the recipe that `custom` has.

    Returns:
        A `ConfigDict` with the sections `data`, `model`, `train`, `optim`, `runtime` and `method`.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.default_config("pldg").method.clusters
        4
    """
    _check_recipe(recipe)
    config = ConfigDict(dataclasses.asdict(Settings()))
    config.method = {"name": method, **dataclasses.asdict(method_class(method)())}
    for key in PINNED_ONLY:
        del config.data[key]
    if recipe == "recommended" and not _from_papers.get():
        _recommend(config)
    return config


def load_config(
    name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, recipe: str | None = None
) -> ConfigDict:
    """Runs a config file, and sets keys in what it gives.

    Args:
        name: FILE or FILE:METHOD, where FILE is a Python file or a shipped config, such as "custom" or "pacs".
        overrides: Values by dotted key.
        recipe: "recommended" sets that recipe's keys over the file's. "papers" starts the file from the papers'
            defaults, and keeps its own choices.

    Returns:
        A `ConfigDict` that refuses new keys.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.load_config("pacs:coral", {"method.gamma": 1.0}).method.gamma
        1.0
    """
    require(
        isinstance(name, str | os.PathLike),
        f"Give the config by its name or file, such as 'pacs:erm', not as a {type(name).__name__}. "
        "Its changed keys go in `overrides`.",
    )
    # FILE:/path/to/method.py:Class looks like a URL that has lost a slash.
    if "://" in os.fspath(name):
        require_local(os.fspath(name), "--config")
    file, _, method = os.fspath(name).partition(":")
    path = _find(file)
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"{path} defines no get_config(method). docs/config.md shows a config file.")
    if recipe:
        _check_recipe(recipe)
    context = contextvars.copy_context()
    if recipe == "papers":
        context.run(_from_papers.set, True)
    config = context.run(get_config, method) if method else context.run(get_config)
    require(isinstance(config, ConfigDict), f"get_config in {path} must return what pdg_jax.default_config gives.")
    if recipe == "recommended":
        _recommend(config)
    override(config, overrides or {})
    return config.lock()


def _find(file: str) -> Path:
    path = Path(file).expanduser()
    if path.is_file():
        require(path.suffix == ".py", f"A config is a Python file, which {path} is not.")
        return path
    folder = Path(str(importlib.resources.files("pdg_jax.configs")))
    shipped = {each.stem: each for each in sorted(folder.glob("[a-z]*.py"))}
    name = file.removeprefix("configs/").removesuffix(".py")
    if name not in shipped:
        raise unknown("config", file, shipped)
    if file.endswith(".py"):
        log.info("There is no file %s here, so the shipped config %s is used.", file, name)
    return shipped[name]


def _check_recipe(recipe: str) -> None:
    if recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)


def _recommend(config: ConfigDict) -> None:
    """Changes how the model is trained. The data, the backbone and the budget stay, so that scores can be compared."""
    current, augmentation = flatten(config.to_dict()), config.data.augmentation
    values = {key: value for key, value in RECOMMENDED.items() if key in current}
    if config.method.name not in METHODS:
        # A user's subclass may have a loss of its own, which would never train the gate.
        values.pop("method.gate", None)
    override(config, values | {"data.augmentation": RECOMMENDED_AUGMENTATION.get(augmentation, augmentation)})


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Text, as a command line gives it, is read as the type of the value that it replaces."""
    require(isinstance(overrides, Mapping), "Overrides are a dictionary, such as {'optim.lr': 1e-5}.")
    current = flatten(config.to_dict())
    # The config's own length must give way to one that is asked for here, even in a key that it would win over.
    asked = [at for at, key in enumerate(LENGTHS) if key in current and str(overrides.get(key, 0)) not in ("0", "0.0")]
    released = dict.fromkeys(LENGTHS[: max(asked, default=0)], AUTO)
    # Confounders that are named here are meant to be removed, even under a paper's config.
    debiased = (
        {"train.debias": "auto"} if overrides.get("data.confounders") and current.get("train.debias") == "off" else {}
    )
    for key, value in (released | debiased | dict(overrides)).items():
        require(key not in ("method", "method.name"), "Choose the method with the config: --config FILE:METHOD")
        if key not in current:
            raise unknown("config key", key, current)
        value = plain_value(value)
        value = _from_text(key, value, current[key]) if isinstance(value, str) else value
        *sections, name = key.split(".")
        section = functools.reduce(operator.getitem, sections, config)
        with section.ignore_type():
            # A `ConfigDict` key that held a whole number would refuse a fraction later.
            section[name] = float(value) if type(current[key]) is float and type(value) is int else value


def reading_settings(
    data: DataConfig, overrides: Mapping[str, Any], runtime: RuntimeConfig = FLOAT32
) -> tuple[DataConfig, RuntimeConfig]:
    """With `overrides`, which for a trained model can change only how data are read and where the work runs."""
    config = ConfigDict({"data": dataclasses.asdict(data), "runtime": dataclasses.asdict(runtime)})
    known = flatten(default_config().to_dict())
    for key in overrides:
        if key not in known and not key.startswith("method."):
            raise unknown("config key", key, known)
        require(
            key.startswith("runtime.") or key.removeprefix("data.") in READING,
            f"A trained model cannot take {key}. It takes runtime.* and the data keys that say how files are read.",
        )
    override(config, overrides)
    settings = parse_section(Settings, config.to_dict())
    return settings.data, settings.runtime


def _from_text(key: str, text: str, like: Any) -> Any:
    if isinstance(like, str):
        return text
    if key == "data.sources":
        try:
            return tuple(json.loads(text or "[]"))
        except (ValueError, TypeError) as error:
            raise UserError(
                f'{key} takes JSON, as in [{{"name": "north", "path": "north.csv"}}], or a list in a config file.'
            ) from error
    if isinstance(like, tuple | list):
        items = [item.strip(" '\"") for item in re.sub(r"^[(\[](.*)[)\]]$", r"\1", text).split(",")]
        return tuple(_from_text(key, item, like[0] if like else "") for item in items if item)
    if isinstance(like, bool):
        require(text.lower() in BOOLEANS, f"{key} must be True or False, not {text!r}.")
        return BOOLEANS[text.lower()]
    try:
        number = AUTO if text == "auto" else float(text)
    except ValueError as error:
        raise UserError(f"{key} must be a number, not {text!r}.") from error
    return int(number) if isinstance(like, int) and float(number).is_integer() else number
