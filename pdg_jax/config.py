"""Every setting and its default, as typed dataclasses; docs/config.md says what each means.

A method's own settings are the fields of its class.
"""

import dataclasses
import math
import os
import typing
from dataclasses import dataclass, field
from typing import Any, Literal

from pdg_jax.errors import UserError, require, require_served, unknown


def at_least(minimum: float, default: Any) -> Any:
    """A numeric field with a lower bound, which `parse_section` enforces."""
    return field(default=default, metadata={"minimum": minimum})


# In place of a number: let the run choose.
AUTO = -1
# For `model.image_size=auto`, unless the run continues a model of another size.
IMAGE_SIZE = 224
# Fields of `DataConfig` that no config has. Only a stored run's `pinned` gives them other values.
PINNED_ONLY = ("infer_roles", "draw_by_content", "remove_leaks", "draft_decoder")


def auto_or_at_least(minimum: float, default: Any) -> Any:
    return field(default=default, metadata={"minimum": minimum, "auto": True})


@dataclass(frozen=True)
class SourceConfig:
    """One entry of `data.sources`. A key that is None takes the value that `data` has."""

    name: str = ""
    path: str = ""
    part: Literal["", "train", "validation", "test"] = ""
    label_map: tuple[str, ...] = ()
    path_column: str | None = None
    label_column: str | None = None
    domain_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    split_column: str | None = None
    levels: str | None = None
    image_folder: str | None = None
    sheet: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        require(self.name.strip() and self.path, "Each of data.sources needs a name and a path.")
        for path in (self.path, self.image_folder or ""):
            require_served(path, f"The source {self.name!r}")
        require(
            "," not in self.name, f"The source {self.name!r} needs a name with no comma, as data.target lists names."
        )


@dataclass(frozen=True)
class DataConfig:
    path: str = ""
    sources: tuple[SourceConfig, ...] = ()
    benchmark: str = ""
    target: str = ""
    target_part: Literal["all", "in"] = "all"
    path_column: str = "path"
    label_column: str = "label"
    domain_column: str = "domain"
    group_column: str = "group"
    group_pattern: str = ""
    group_scope: Literal["auto", "all", "domain"] = "auto"
    split_column: str = "split"
    multilabel: bool = False
    confounders: str = ""
    subgroups: str = ""
    near_copies: bool = True
    levels: str = ""
    label_map: tuple[str, ...] = ()
    classes: str = ""
    image_folder: str = ""
    sheet: str = ""
    encoding: str = "utf-8"
    split: Literal["auto", "stratified", "domainbed"] = "auto"
    validation_fraction: float = at_least(0, 0.2)
    validation_domains: str = ""
    folds: int = at_least(0, 0)
    fold: int = at_least(0, 0)
    errata: bool = True
    trap_bias: float = at_least(0, 0.0)
    trap_repeat: int = at_least(1, 1)
    balance: Literal["none", "weights", "sampling", "square_root"] = "none"
    positive: str = ""
    group_rule: Literal["auto", "mean", "worst", "none"] = "auto"
    preprocess: Literal["auto", "none", "shades_of_grey", "fundus", "centre"] = "auto"
    grey_range: str = "auto"
    frame: int = auto_or_at_least(0, AUTO)
    augmentation: Literal["domainbed", "medical", "trivial", "gentle", "none"] = "domainbed"
    flips: Literal["auto", "none", "horizontal", "both", "all"] = "auto"
    crop: Literal["auto", "own_shape", "square"] = "auto"
    stain_jitter: float = at_least(0, 0.0)
    amplitude_mix: float = at_least(0, 0.0)
    skip_unreadable: bool = False
    check_quality: bool = True
    # The rest are `PINNED_ONLY`.
    # Whether patients and splits are looked for, and the user is asked where they are in doubt.
    infer_roles: bool = True
    # Whether validation is drawn by the files' content, or by their position in the data.
    draw_by_content: bool = True
    # Whether the check for leaks also covers near copies, supplied splits and targets.
    remove_leaks: bool = True
    # Whether a large JPEG is decoded at a fraction of its size, as Pillow's `draft` does.
    draft_decoder: bool = False

    def __post_init__(self) -> None:
        require_served(self.path, "data.path")
        require_served(self.image_folder, "data.image_folder")
        require(self.validation_fraction < 1, "data.validation_fraction must be below 1.")
        require(self.amplitude_mix <= 1, "data.amplitude_mix must be at most 1.")
        require(
            self.folds != 1 and self.fold < max(self.folds, 1), "data.fold counts from 0 among 2 data.folds or more."
        )
        require(
            not (self.multilabel and (self.classes or self.positive)),
            "With data.multilabel each label is positive by itself, so leave data.classes and data.positive empty.",
        )

    def location(self) -> dict[str, Any]:
        """The fields that say where the images are."""
        return {key: getattr(self, key) for key in ("path", "image_folder", "sources", "levels")}

    def left_at_default(self) -> set[str]:
        return {key for key, default in vars(DataConfig()).items() if getattr(self, key) == default}


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str = ""
    image_size: int = auto_or_at_least(1, AUTO)
    size: Literal["mini", "Ti", "S", "B", "L"] = "mini"
    patch_size: int = at_least(0, 0)
    dropout: float = at_least(0, 0.1)
    tune: Literal["auto", "all", "attention", "lora"] = "all"
    lora_rank: int = at_least(1, 2)
    test_flips: Literal["auto", "none", "horizontal", "both"] = "none"

    def __post_init__(self) -> None:
        require_served(self.pretrained, "model.pretrained")
        require(self.dropout < 1, "model.dropout must be below 1.")
        require(self.image_size <= 2048, "model.image_size must be at most 2048.")


@dataclass(frozen=True)
class TrainConfig:
    steps: int = auto_or_at_least(1, AUTO)
    epochs: int = auto_or_at_least(1, AUTO)
    minutes: float = at_least(0, 0.0)
    batch_size: int = auto_or_at_least(1, AUTO)
    budget: Literal["auto", "small_batch", "full_batch"] = "auto"
    log_every: int = at_least(1, 10)
    eval_every: int = auto_or_at_least(1, AUTO)
    checkpoint_every: int = at_least(1, 100)
    checkpoint_minutes: float = at_least(0, 10.0)
    keep_checkpoints: int = auto_or_at_least(1, AUTO)
    select: Literal["validation", "last"] = "validation"
    metric: Literal["accuracy", "balanced_accuracy", "macro_f1", "auc", "kappa"] = "accuracy"
    pool_validation: bool = False
    patience: int = at_least(0, 0)
    sensitivity: float = at_least(0, 0.0)
    decision: Literal["threshold", "likeliest"] = "threshold"
    debias: Literal["auto", "off", "domains", "confounders", "clusters"] = "off"
    warm_start: bool = False
    probe_images: int = auto_or_at_least(0, AUTO)
    probe_c: float = auto_or_at_least(1e-9, AUTO)
    average: Literal["none", "moving", "swad"] = "none"
    average_from: int = auto_or_at_least(1, 100)
    swad_tolerance: float = at_least(0, 0.3)
    miro: float = at_least(0, 0.0)
    track_targets: bool = False
    track_clusters: bool = False

    def __post_init__(self) -> None:
        require(self.sensitivity <= 1, "train.sensitivity is a fraction: at most 1.")

    @property
    def is_timed(self) -> bool:
        """Whether `minutes` decides the run's length. Steps or epochs that are given come first."""
        return bool(self.minutes) and self.steps == self.epochs == AUTO


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    momentum: float = at_least(0, 0.9)
    lr: float = auto_or_at_least(0, 5e-6)
    weight_decay: float = at_least(0, 1e-2)
    head_lr: float = auto_or_at_least(0, 5e-4)
    head_weight_decay: float = at_least(0, 1e-2)
    prompt_lr: float = at_least(0, 1e-3)
    prompt_weight_decay: float = at_least(0, 1e-5)
    adapter_lr: float = at_least(0, 1e-4)
    adapter_weight_decay: float = at_least(0, 1e-5)
    warmup_steps: int = auto_or_at_least(0, 0)
    schedule: Literal["constant", "cosine"] = "constant"
    clip_norm: float = at_least(0, 0.0)
    layer_decay: float = at_least(0, 1.0)

    def __post_init__(self) -> None:
        require(self.momentum < 1, "optim.momentum must be below 1.")


@dataclass(frozen=True)
class RuntimeConfig:
    """How the work runs on the machine. These change results by rounding only, so a resumed run may alter them."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "matmul", "cudnn"] = "auto"
    residual: Literal["auto", "float32", "bfloat16"] = "auto"
    deterministic: bool = False
    slice_size: int = auto_or_at_least(0, AUTO)
    remat: bool = False
    fsdp: int = at_least(1, 1)
    workers: int = auto_or_at_least(0, AUTO)
    profile: bool = False
    distributed: bool = False
    coordinator: str = ""
    processes: int = at_least(1, 1)
    process: int = at_least(0, 0)


# For new images, so that a run, its bundle and its ONNX graph decide alike.
FLOAT32 = RuntimeConfig(precision="float32")


@dataclass(frozen=True)
class Settings:
    """A config without its `method` section."""

    seed: int = at_least(0, 0)
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        require(self.seed < 2**32, "seed must be below 2**32.")
        require(
            self.data.positive or self.data.multilabel or not self.train.sensitivity,
            "train.sensitivity is about the positive classes. Name them, as in --config.data.positive=melanoma",
        )
        require(
            self.data.confounders or self.train.debias != "confounders",
            "train.debias=confounders needs columns. Name them, as in --config.data.confounders=scanner,ruler",
        )


Section = typing.TypeVar("Section")


def parse_section(kind: type[Section], values: dict[str, Any], prefix: str = "") -> Section:
    """Builds a dataclass from plain values, checking names, types, choices and bounds. Absent keys keep defaults."""
    hints = typing.get_type_hints(kind)
    fields = {each.name: each for each in dataclasses.fields(typing.cast(Any, kind))}
    parsed = {}
    for name, value in values.items():
        key = prefix + name
        if name not in fields:
            raise unknown("config key", key, [prefix + other for other in fields])
        parsed[name] = _parse_value(hints[name], value, key)
        minimum = fields[name].metadata.get("minimum")
        if minimum is not None and not (fields[name].metadata.get("auto") and value == AUTO):
            require(parsed[name] >= minimum, f"{key} must be at least {minimum}, not {value}.")
    return kind(**parsed)


def _parse_value(hint: Any, value: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        require(hasattr(value, "items"), f"{key} takes keys and their values, as a dict does, not {value!r}.")
        return parse_section(hint, value, f"{key}.")
    value = plain_value(value)
    if hint == str | None:
        return None if value is None else _parse_value(str, value, key)
    if key.endswith("label_map") and hint is not str:
        value = _label_pairs(value)
    if typing.get_origin(hint) is Literal:
        if value not in typing.get_args(hint):
            raise unknown(key, str(value), typing.get_args(hint))
        return value
    if typing.get_origin(hint) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_parse_value(typing.get_args(hint)[0], item, key) for item in items)
    if hint is float and type(value) in (int, float):
        require(math.isfinite(value), f"{key} must be a finite number, not {value}.")
        return float(value)
    if hint is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if hint in (int, float, bool, str) and type(value) is not hint:
        wanted = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}[hint]
        raise UserError(f"{key} must be {wanted}, not {value!r}.")
    return value


def plain_value(value: Any) -> Any:
    """Paths, and NumPy's and JAX's numbers and arrays, as Python's own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(plain_value, value)) if isinstance(value, list | tuple) else value


def _label_pairs(label_map: Any) -> Any:
    """A label map may also be written as a dict, or as on the command line."""
    if hasattr(label_map, "items"):
        return [f"{'' if old is None else old}={'' if new is None else new}" for old, new in label_map.items()]
    return [pair for pair in label_map.split(",") if pair.strip()] if isinstance(label_map, str) else label_map


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dictionary with dotted keys."""
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat
