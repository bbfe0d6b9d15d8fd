"""Planning a run: resolve its automatic settings, then build its model and step. Nothing here runs the model."""

import dataclasses
import logging
import math
from typing import NamedTuple

import numpy as np

from pdg_jax.config import AUTO, Section, Settings, TrainConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.augment import prediction_flips
from pdg_jax.data.positive import group_rule, positive_indices
from pdg_jax.devices.hardware import choose_kernels
from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.clusters import CLUSTER_COUNTS, MAX_IMAGES_FOR_CHOOSING, check_enough_to_cluster, needs_choosing
from pdg_jax.discovery.features import candidate_views, check_depth
from pdg_jax.errors import listing, require
from pdg_jax.inference.earlier_model import Start
from pdg_jax.inference.predictor import Predictor
from pdg_jax.labels import LabelSpace
from pdg_jax.methods import METHODS
from pdg_jax.methods.model import ModelSpec
from pdg_jax.models.architecture import AnyArchitecture, ResNetArchitecture
from pdg_jax.models.classifier import Task
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.run import Run
from pdg_jax.training.budget import (
    CPU_BATCH,
    WARM_START_IMAGES,
    WARM_START_PER_CLASS,
    averaging_start,
    budget,
    erm_steps,
    steps_per_epoch,
)
from pdg_jax.training.memory import fit_to_memory
from pdg_jax.training.run_step import RunStep

log = logging.getLogger(__name__)

# Learning rates for a batch of CPU_BATCH or more. For a smaller batch they scale with the square root of its size.
BACKBONE_RATES = {"all": 5e-6, "attention": 2e-5, "lora": 5e-5}
RESNET_RATE = 2e-5
SCRATCH_RATE, WARM_HEAD_RATE, COLD_HEAD_RATE = 1e-3, 1e-4, 5e-4


class RunPlan(NamedTuple):
    """All that a run needs before its first step. `train` runs it, and `audit` only builds it."""

    experiment: Experiment
    dataset: Dataset
    start: Start
    # This has the kernels, and `step` has the device layout.
    predictor: Predictor
    step: RunStep

    def fitted_to_memory(self) -> "RunPlan":
        """On an accelerator this compiles the step. Every process must call it."""
        return self._replace(step=fit_to_memory(self.step))


def plan_run(
    experiment: Experiment, dataset: Dataset, start: Start, layout: Layout, resumed: Run | None = None
) -> RunPlan:
    """`experiment` has been through `resolve`. A clustering setting that is still automatic takes any valid value."""
    architecture, domains = start.weights.architecture, dataset.sources
    if discovery := experiment.method.discovery:
        views = candidate_views(discovery, architecture.depth)
        check_depth(views, architecture)
        if needs_choosing(discovery):
            (block, statistic), clusters = views[0], max(discovery.clusters, CLUSTER_COUNTS[0])
            discovery = dataclasses.replace(discovery, clusters=clusters, blocks=(block,), statistic=statistic)
            experiment = dataclasses.replace(experiment, method=experiment.method.with_discovery(discovery))
        domains = tuple(f"cluster_{index}" for index in range(discovery.clusters))
    if resumed:
        predictor = Predictor.from_record(resumed.predictor)
    else:
        predictor = Predictor.create(experiment, architecture, dataset.manifest.classes, domains)
    kernels = choose_kernels(experiment.settings.runtime, layout, architecture)
    predictor = dataclasses.replace(predictor, kernels=kernels)
    return RunPlan(experiment, dataset, start, predictor, build_step(experiment, predictor, dataset, layout))


def build_step(experiment: Experiment, predictor: Predictor, dataset: Dataset, layout: Layout) -> RunStep:
    settings, architecture = experiment.settings, predictor.architecture
    task = task_of(settings, dataset, len(predictor.domains), architecture.feature_width)
    spec = ModelSpec(architecture, experiment.method, task, settings.model.dropout, predictor.kernels)
    return RunStep(spec, settings, layout, len(dataset.train_rows))


def resolve(
    experiment: Experiment,
    dataset: Dataset,
    layout: Layout,
    architecture: AnyArchitecture | None = None,
    in_time: int = 0,
) -> Experiment:
    """The experiment with a value for each AUTO outside `runtime` and `method`.

    No architecture means a ViT. `in_time` is as `budget` takes it.
    """
    resnet = isinstance(architecture, ResNetArchitecture)
    if resnet:
        _check_suits_resnet(experiment)
    settings, method = experiment.settings, experiment.method
    train, pretrained, images = settings.train, bool(settings.model.pretrained), len(dataset.train_rows)
    require(
        len(dataset.sources) >= method.min_domains,
        f"{experiment.method_name} needs at least {method.min_domains} source domains, and the data have "
        f"{len(dataset.sources)}: {listing(dataset.sources)}. Add a domain, or use a method that needs none, such as "
        "erm or pldg.",
    )
    if settings.data.multilabel:
        train = _for_several_labels(experiment, dataset)
    else:
        require(len(dataset.manifest.classes) > 1, f"Every image is of the class {dataset.manifest.classes[0]!r}.")
    if discovery := method.discovery:
        require(
            not needs_choosing(discovery) or 4 * max(discovery.clusters, 2) <= min(images, MAX_IMAGES_FOR_CHOOSING),
            "There are too few images to choose the clustering settings.",
        )
        check_enough_to_cluster(discovery.clusters, len(np.unique(dataset.prepared.digests[dataset.train_rows])))
    pools = 1 if method.pooled else len(dataset.sources)
    batch, steps = budget(train, method, pretrained, images, pools, layout, in_time)
    epoch = steps_per_epoch(images, batch)
    plain = erm_steps(method, epoch)
    require(
        plain < steps,
        f"The run has {steps} steps, and would end before its first clustering, which follows step {plain}. "
        "Train longer, or start method.cluster_epochs earlier.",
    )
    by_epoch = train.steps == AUTO and train.epochs != AUTO
    # The recipe was tuned with the final weight average, so only that is evaluated unless a curve is needed.
    only_at_end = train.average == "moving" and not (train.patience or train.track_targets)
    eval_every = epoch if by_epoch else math.ceil(steps / (1 if only_at_end else 5))
    probed = max(WARM_START_IMAGES, WARM_START_PER_CLASS * len(dataset.manifest.classes)) if method.takes_steps else 0
    # With offsets, only the few images that go against the shortcut say much, and a small sample has too few of them.
    probed = 0 if train.debias not in ("off", "auto") else probed
    train = _filled(train, eval_every=eval_every, average_from=steps // 4 + 1, probe_images=probed)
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
    data = dataclasses.replace(
        settings.data,
        positive=_positive(settings, dataset.manifest.classes),
        group_rule=group_rule(settings.data, dataset.manifest),
        grey_range=dataset.prepared.grey_range,
    )
    test_flips = prediction_flips(data) if settings.model.test_flips == "auto" else settings.model.test_flips
    model = dataclasses.replace(settings.model, tune=tune, test_flips=test_flips)
    settings = dataclasses.replace(settings, data=data, model=model, train=train, optim=optim)
    return dataclasses.replace(experiment, settings=settings)


def _for_several_labels(experiment: Experiment, dataset: Dataset) -> TrainConfig:
    """Accuracy says little of rare labels, so ROC-AUC takes its place."""
    train, allowed = experiment.settings.train, [name for name, kind in METHODS.items() if kind.multilabel]
    require(
        experiment.method.multilabel,
        f"{experiment.method_name} needs one label for each image. With data.multilabel, use {listing(allowed)}.",
    )
    require(len(dataset.manifest.classes) > 1, "data.multilabel needs two labels or more. For one, leave it out.")
    require(train.metric != "kappa", "Several labels have no order, and so no kappa. Set train.metric=auc.")
    return dataclasses.replace(train, metric="auc") if train.metric == "accuracy" else train


def _check_suits_resnet(experiment: Experiment) -> None:
    model = experiment.settings.model
    require(
        not experiment.method.has_domain_prompts,
        f"{experiment.method_name} adds prompts to a ViT's tokens, and {model.pretrained} is a ResNet, which has none. "
        "Choose a ViT, such as facebook/dinov2-small, or a method without prompts, such as erm.",
    )
    require(
        model.tune in ("auto", "all"),
        f"model.tune={model.tune} trains a ViT's attention, and {model.pretrained} is a ResNet, which has none. "
        "Set model.tune=all.",
    )


def _filled(section: Section, **values: float) -> Section:
    """`section` with these values in the fields that are AUTO."""
    chosen = {name: value for name, value in values.items() if getattr(section, name) == AUTO}
    return dataclasses.replace(section, **chosen)  # type: ignore[type-var]


def _positive(settings: Settings, classes: tuple[str, ...]) -> str:
    """`data.positive` in the classes' own spelling, after checking what else needs an order or a positive class."""
    if settings.data.multilabel:
        return ""
    data, positive = settings.data, positive_indices(settings.data.positive, classes)
    space = LabelSpace(classes, "grades" if data.classes else "classes")
    advice = f"List {listing(classes, 12)} from the lowest grade, as in --config.data.classes=none,mild,severe"
    require(
        space.has_kappa or settings.train.metric != "kappa",
        f"train.metric=kappa needs the classes' order, which their names do not give. {advice}",
    )
    require(
        space.ordered or positive or data.group_rule != "worst",
        f"data.group_rule=worst needs data.positive, or the classes' order. {advice}",
    )
    return ",".join(classes[index] for index in positive)


def task_of(settings: Settings, dataset: Dataset, domains: int, width: int) -> Task:
    space, labels, weights = dataset.manifest.space, dataset.train_labels, np.zeros(0)
    if settings.data.balance == "weights" and space.multilabel:
        weights = np.maximum((labels == 0).sum(0), 1) / np.maximum((labels == 1).sum(0), 1)
    elif settings.data.balance == "weights":
        counts = np.bincount(labels, minlength=len(space))
        weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
    epoch = steps_per_epoch(len(dataset.train_rows), settings.train.batch_size)
    task = Task(len(space), domains, width, settings.train.steps, settings.optim.lr, epoch, tuple(weights.tolist()))
    return dataclasses.replace(task, known_labels=float((labels >= 0).sum(1).mean())) if space.multilabel else task
