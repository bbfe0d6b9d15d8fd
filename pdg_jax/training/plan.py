"""Settling what a config leaves to the run: the batch, the budget and the rates."""

import dataclasses
import logging
import math
from typing import Literal, TypeVar

import numpy as np

from pdg_jax.config import AUTO, Settings, TrainConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.augment import PRESETS
from pdg_jax.data.manifest import folded
from pdg_jax.devices.mesh import Layout
from pdg_jax.errors import listing, require, unknown
from pdg_jax.evaluation.predictor import have_order
from pdg_jax.methods.base import Method
from pdg_jax.methods.model import finished_method
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.models.architecture import AnyArchitecture, ResNetArchitecture
from pdg_jax.models.classifier import Task
from pdg_jax.runs.experiment import Experiment

log = logging.getLogger(__name__)

CPU_BATCH, ACCELERATOR_BATCH, FEWEST_PER_DEVICE = 24, 64, 4
# With no budget given: this many epochs, within these numbers of steps. From scratch, ten times as many.
EPOCHS, FEWEST_STEPS, MOST_STEPS = 5, 150, 5000
# From a warm start, many small steps did better than few large ones on the same images; see docs/results.md.
WANTED_STEPS, SMALLEST_BATCH = 600, 6
# At a batch of CPU_BATCH or more. Below it they fall with its square root.
BACKBONE_RATES = {"all": 5e-6, "attention": 2e-5, "lora": 5e-5}
RESNET_RATE = 2e-5
SCRATCH_RATE, WARM_HEAD_RATE, COLD_HEAD_RATE = 1e-3, 1e-4, 5e-4

Section = TypeVar("Section")


def resolve(
    experiment: Experiment, dataset: Dataset, layout: Layout, architecture: AnyArchitecture | None = None
) -> Experiment:
    """The experiment with a value for each AUTO outside `runtime` and `method`; by default, for a ViT."""
    resnet = isinstance(architecture, ResNetArchitecture)
    if resnet:
        check_needs_no_tokens(experiment)
    settings, method = experiment.settings, experiment.method
    train, pretrained, images = settings.train, bool(settings.model.pretrained), len(dataset.train_rows)
    require(
        len(dataset.sources) >= method.min_domains,
        f"{experiment.method_name} needs at least {method.min_domains} source domains, and the data have "
        f"{len(dataset.sources)}: {listing(dataset.sources)}. erm and pldg need no domains.",
    )
    require(len(dataset.manifest.classes) > 1, f"Every image is of the class {dataset.manifest.classes[0]!r}.")
    batch, steps = budget(train, method, pretrained, images, 1 if method.pooled else len(dataset.sources), layout)
    epoch = _steps_per_epoch(images, batch)
    plain = erm_steps(method, epoch)
    require(
        plain < steps,
        f"The run has {steps} steps, and would end before its first clustering, which follows step {plain}. "
        "Train longer, or start method.cluster_epochs earlier.",
    )
    by_epoch = train.steps == AUTO and train.epochs != AUTO
    train = _filled(train, eval_every=epoch if by_epoch else _steps_between_evaluations(train, steps))
    train = _filled(train, average_from=steps // 4 + 1)
    clustered = averaging_start(method, steps, epoch)
    train = dataclasses.replace(
        train,
        batch_size=batch,
        steps=steps if method.takes_steps else 1,
        warm_start=train.warm_start or not method.takes_steps,
        average=train.average if method.takes_steps else "none",
        average_from=max(train.average_from, clustered + 1) if clustered else train.average_from,
    )
    require(dataset.parts.validation or train.average != "swad", "train.average=swad needs validation images.")
    if train.average == "swad" and train.patience:
        log.warning("train.patience is not used with SWAD, which stops by itself once its valley has ended.")
    if train.average == "moving" and train.average_from > steps:
        log.warning("Averaging would begin at step %d of %d, so raw weights are kept.", train.average_from, steps)
    if not dataset.parts.validation:
        log.warning("There are no validation images, so the last step is kept and nothing is calibrated.")

    tune = settings.model.tune
    if tune == "auto":
        tune = "attention" if pretrained and not resnet else "all"
    rate = RESNET_RATE if resnet else BACKBONE_RATES[tune]
    head_rate = WARM_HEAD_RATE if train.warm_start else COLD_HEAD_RATE
    optim = _filled(
        settings.optim,
        lr=rate * math.sqrt(min(batch / CPU_BATCH, 1)) if pretrained else SCRATCH_RATE,
        head_lr=head_rate if pretrained else SCRATCH_RATE,
        warmup_steps=steps // 10,
    )
    data = dataclasses.replace(settings.data, positive=_positive(settings, dataset.manifest.classes))
    model = dataclasses.replace(settings.model, tune=tune, test_flips=_test_flips(settings))
    return dataclasses.replace(
        experiment, settings=dataclasses.replace(settings, data=data, model=model, train=train, optim=optim)
    )


def check_needs_no_tokens(experiment: Experiment) -> None:
    """Refuses what cannot be done with a ResNet."""
    model = experiment.settings.model
    require(
        not isinstance(experiment.method, PromptModel),
        f"{experiment.method_name} adds prompts to a ViT's tokens, and {model.pretrained} is a ResNet, which has none. "
        "Choose a ViT, such as facebook/dinov2-small, or a method without prompts, such as erm.",
    )
    require(
        model.tune in ("auto", "all"),
        f"model.tune={model.tune} trains a ViT's attention, and {model.pretrained} is a ResNet, which has none. "
        "Set model.tune=all.",
    )


def _steps_between_evaluations(train: TrainConfig, steps: int) -> int:
    """The recipe was measured with the whole average, so that is its only candidate unless a curve is asked for."""
    needs_curve = train.patience or train.track_targets
    return steps if train.average == "moving" and not needs_curve else math.ceil(steps / 5)


def _filled(section: Section, **values: float) -> Section:
    chosen = {name: value for name, value in values.items() if getattr(section, name) == AUTO}
    return dataclasses.replace(section, **chosen)  # type: ignore[type-var]


def _test_flips(settings: Settings) -> Literal["none", "horizontal", "both"]:
    """By default, the flips that training takes to keep the label."""
    if settings.model.test_flips != "auto":
        return settings.model.test_flips
    preset = PRESETS[settings.data.augmentation]
    if preset is None:
        return "none"
    return "both" if preset.vertical_flip else "horizontal"


def budget(
    train: TrainConfig, method: Method, pretrained: bool, images: int, pools: int, layout: Layout
) -> tuple[int, int]:
    """The batch size and the steps, for `images` that are drawn equally from `pools`."""
    unit = math.lcm(pools, layout.size)
    if train.batch_size == AUTO:
        usual = CPU_BATCH if layout.platform == "cpu" else max(ACCELERATOR_BATCH, FEWEST_PER_DEVICE * layout.size)
        batch = unit * max(usual // unit, math.ceil(method.min_rows * pools / unit))
    else:
        batch = _given_batch(train.batch_size, method, pools, layout)
    epoch = _steps_per_epoch(images, batch)
    if train.steps != AUTO or train.epochs != AUTO:
        return batch, train.steps if train.steps != AUTO else train.epochs * epoch
    steps = (1 if pretrained else 10) * min(max(EPOCHS * epoch, FEWEST_STEPS), MOST_STEPS)
    if may_shrink_batch(train, method, pretrained):
        seen = max(EPOCHS * images, WANTED_STEPS * SMALLEST_BATCH)
        small = unit * max(seen // WANTED_STEPS // unit, math.ceil(max(SMALLEST_BATCH, method.min_rows * pools) / unit))
        if small < batch:
            batch, steps, epoch = small, seen // small, _steps_per_epoch(images, small)
    # The budget is for the prompts, so any plain ERM before them comes on top.
    steps += erm_steps(method, epoch)
    # A clustering in the last epoch would leave next to nothing to average, so the run ends before it, unless it
    # is the only one.
    start = averaging_start(method, steps, epoch) if train.average != "none" else 0
    return batch, start if start > erm_steps(method, epoch) and steps - start < epoch else steps


def may_shrink_batch(train: TrainConfig, method: Method, pretrained: bool) -> bool:
    """Whether small data get a smaller batch. A loss that compares the rows of a batch needs all of them."""
    left_open = train.batch_size == train.steps == train.epochs == AUTO
    return left_open and pretrained and train.warm_start and method.sliceable


def _steps_per_epoch(images: int, batch: int) -> int:
    return max(images // batch, 1)


def _given_batch(wanted: int, method: Method, pools: int, layout: Layout) -> int:
    """The largest batch up to `wanted` that both the pools and the devices divide, or else the smallest that works."""
    require(
        wanted >= method.min_rows * pools,
        f"train.batch_size={wanted} is too small for {method.min_rows} image(s) from each of {pools} source domains. "
        f"Use at least {method.min_rows * pools}.",
    )
    unit = math.lcm(pools, layout.size)
    batch = unit * max(wanted // unit, math.ceil(method.min_rows * pools / unit))
    if batch != wanted - wanted % pools:
        log.warning(
            "Rounding train.batch_size %s from %d to %d, so that %d devices%s get equal shares. "
            "Any multiple of %d is used as it is, such as %d.",
            *("down" if batch < wanted else "up", wanted, batch, layout.size),
            *(f" and {pools} domains" if pools > 1 else "", unit, batch + unit),
        )
    elif batch != wanted:
        log.info("Rounding train.batch_size down from %d to %d, to draw equally from %d domains.", wanted, batch, pools)
    return batch


def _positive(settings: Settings, classes: tuple[str, ...]) -> str:
    """`data.positive` in the classes' own spelling, after checking what else needs an order or a positive class."""
    data, positive = settings.data, positive_indices(settings.data.positive, classes)
    ordered = have_order(classes, bool(data.classes))
    cure = f"List {listing(classes, 12)} from the lowest grade, as in --config.data.classes=none,mild,severe"
    require(
        ordered or settings.train.metric != "kappa",
        f"train.metric=kappa needs the classes' order, which their names do not give. {cure}",
    )
    require(
        ordered or positive or data.group_rule != "worst",
        f"data.group_rule=worst needs data.positive, or the classes' order. {cure}",
    )
    return ",".join(classes[index] for index in positive)


def positive_indices(listed: str, classes: tuple[str, ...]) -> tuple[int, ...]:
    """The classes that sensitivity is about: by default the second of two. A name with a comma can stand alone."""
    known = {folded(each): index for index, each in enumerate(classes)}
    names = [listed] if folded(listed) in known else [name.strip() for name in listed.split(",") if name.strip()]
    if not names:
        return (1,) if len(classes) == 2 else ()
    for name in names:
        if folded(name) not in known:
            raise unknown("class in data.positive", name, classes)
    indices = tuple(sorted({known[folded(name)] for name in names}))
    require(len(indices) < len(classes), "data.positive names every class. Leave out those that are negative.")
    return indices


def clustering_steps(method: Method, steps: int, epoch: int) -> list[int]:
    """The numbers of updates after which the images are clustered."""
    if not method.discovery:
        return []
    epochs = method.discovery.epochs
    return [step for step in range(0, steps, epoch) if epochs is None or step // epoch in epochs]


def erm_steps(method: Method, epoch: int) -> int:
    """The updates that come before the first clustering, and so have no prompts."""
    return min(method.cluster_epochs) * epoch if isinstance(method, PromptModel) and method.discovery else 0


def averaging_start(method: Method, steps: int, epoch: int) -> int:
    """Prompts that stood for other clusters must not be averaged in. Clusters that only a loss reads do no harm."""
    prompted = type(finished_method(method)) is not Method
    return max(clustering_steps(method, steps, epoch), default=0) if prompted else 0


def task_of(settings: Settings, dataset: Dataset, domains: int, width: int) -> Task:
    classes, weights = len(dataset.manifest.classes), np.zeros(0)
    if settings.data.balance == "weights":
        counts = np.bincount(dataset.train_labels, minlength=classes)
        weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
    epoch = _steps_per_epoch(len(dataset.train_rows), settings.train.batch_size)
    return Task(classes, domains, width, settings.train.steps, settings.optim.lr, epoch, tuple(weights.tolist()))
