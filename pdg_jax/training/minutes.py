"""How long a run will take, and fitting it into `train.minutes`."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdg_jax.config import AUTO, TrainConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.augment import prediction_flips
from pdg_jax.data.splits import joined
from pdg_jax.devices.hardware import choose_kernels
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.errors import UserError
from pdg_jax.inference.assessment import FAMILIAR_IMAGES
from pdg_jax.inference.earlier_model import Start
from pdg_jax.inference.frozen import FrozenBackbone
from pdg_jax.inference.predictor import VIEWS
from pdg_jax.methods.model import keys_of
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.budget import WARM_START_IMAGES, clustering_steps
from pdg_jax.training.clock import Clock
from pdg_jax.training.pace import Pace
from pdg_jax.training.plan import RunPlan, plan_run, resolve
from pdg_jax.training.speed import seconds_per_image, seconds_per_step, seconds_to_embed
from pdg_jax.training.start import in_model, probe_rows

log = logging.getLogger(__name__)

# A step on an image takes about this many times as long as a pass without gradients.
PASSES_PER_STEP = 3.2
# Fewer steps than this are not worth taking, and fewer images than this for each class do not make a probe.
FEWEST_STEPS, FEWEST_PER_CLASS = 50, 10
# More time than this many epochs need is not used.
MOST_EPOCHS = 100
# Predictions are averaged over flips only as far as scoring then takes at most this share of the time.
SHARE_FOR_SCORING = 0.25
# The shares of the time that are spent on timing the step and on timing a pass, and the least seconds for each.
SHARES_FOR_TIMING, SECONDS_TO_TIME = (0.012, 0.004), 1.5
# Fitting the head, the last checkpoint, the intervals, and Python's own start and exit take about this long.
SECONDS_TO_FINISH = 14


@dataclass(frozen=True)
class Workload:
    """Numbers of images."""

    training: int
    validation: int
    targets: int
    classes: int

    @classmethod
    def of(cls, dataset: Dataset) -> "Workload":
        parts = (dataset.parts.train, dataset.parts.validation, dataset.parts.targets)
        training, validation, targets = (len(joined(each)) for each in parts)
        return cls(training, validation, targets, len(dataset.manifest.classes))

    @property
    def scored(self) -> int:
        """With the training images that the outlier distance is fitted on."""
        return self.validation + self.targets + (min(FAMILIAR_IMAGES, self.training) if self.validation else 0)

    @property
    def smallest_probe(self) -> int:
        return min(max(FEWEST_PER_CLASS * self.classes, FAMILIAR_IMAGES), self.training)

    def spare_passes(self, seconds: float, per_pass: float) -> float:
        """How many more images could be embedded in this time, besides those that are scored."""
        return (seconds - SECONDS_TO_FINISH) / per_pass - self.scored

    def images_trained(self, seconds: float, per_pass: float) -> int:
        """Roughly how many images the steps could see."""
        return int((self.spare_passes(seconds, per_pass) - min(WARM_START_IMAGES, self.training)) / PASSES_PER_STEP)


def too_short(train: TrainConfig, needed: float, work: Workload) -> UserError:
    minutes = math.ceil(1.2 * needed / 60)
    return UserError(
        f"Set train.minutes to {minutes} or more: {train.minutes:g} is too short on this machine to train and to score "
        f"{work.validation + work.targets:,} images. A lower data.validation_fraction or model.image_size takes less."
    )


def _affordable_flips(experiment: Experiment, work: Workload, per_pass: float) -> str:
    """For `model.test_flips=auto`: the flips of training, or fewer."""
    settings = experiment.settings
    if settings.model.test_flips != "auto":
        return settings.model.test_flips
    views = max(SHARE_FOR_SCORING * 60 * settings.train.minutes / (work.scored * per_pass or math.inf), 1)
    most = min(views, 1 + len(VIEWS[prediction_flips(settings.data)]))
    return [flips for flips, further in VIEWS.items() if 1 + len(further) <= most][-1]


@dataclass(frozen=True)
class Timing:
    """A planned run's speed on this machine, in seconds."""

    plan: RunPlan
    # For an image: its features, and its prediction with all flips.
    embedding: float
    scoring: float
    # The first step, which compiles, and any other.
    first_step: float = 0.0
    step: float = 0.0

    @classmethod
    def measure(cls, plan: RunPlan) -> "Timing":
        step, train, dataset = plan.step, plan.experiment.settings.train, plan.dataset
        budget = 60 * train.minutes
        for_step, for_pass = (max(share * budget, SECONDS_TO_TIME) for share in SHARES_FOR_TIMING)
        state = step.initial_state(keys_of(0)[0], in_model(plan.start.weights.params))
        forward = BatchedForward(plan.predictor, step.architecture, step.layout)
        scoring = seconds_per_image(forward, step.compiled_finished(state), dataset, for_pass)
        embedding = scoring / (1 + len(VIEWS[plan.predictor.flips]))
        if not step.method.takes_steps:
            return cls(plan, embedding, scoring)
        return cls(plan, embedding, scoring, *seconds_per_step(step, state, dataset, for_step))

    def pace(self, train: TrainConfig, clock: Clock) -> Pace:
        """For a run that is resolved to `train`, and is scored only at its end."""
        scored, most = Workload.of(self.plan.dataset).scored, max(_most_steps(self.plan), train.steps)

        def steps_after(done: int, seconds: float) -> int:
            # Part of the steps' change is the machine's, which scoring shares, and part is their own timing's error.
            finishing = scored * self.scoring * math.sqrt(seconds / self.step) + SECONDS_TO_FINISH
            more = int((60 * train.minutes - clock.seconds() - finishing) / seconds)
            return min(max(done + more, done + 1, train.average_from), most)

        return Pace(clock, most, steps_after)

    def seconds(self, steps: int, probe_images: int, eval_every: int) -> float:
        """From now to the end of the run."""
        plan, work = self.plan, Workload.of(self.plan.dataset)
        method, train = plan.step.method, plan.experiment.settings.train
        embedded, scored = (probe_images if train.warm_start else 0), work.scored
        if method.takes_steps:
            evaluations = math.ceil(steps / eval_every)
            scored += (evaluations - 1) * work.validation + (evaluations * work.targets if train.track_targets else 0)
        elif plan.predictor.flips == "none":
            embedded -= min(work.scored - work.validation - work.targets, embedded)
        if method.discovery:
            depth = max(method.discovery.blocks) / plan.step.architecture.depth
            clusterings = len(clustering_steps(method, steps, plan.step.task.steps_per_epoch))
            embedded += int(clusterings * work.training * depth)
        return embedded * self.embedding + scored * self.scoring + steps * self.step + SECONDS_TO_FINISH


def keys_that_fit(
    experiment: Experiment, dataset: Dataset, start: Start, layout: Layout, clock: Clock
) -> tuple[dict[str, Any], Timing]:
    """The keys with which a run ends after `train.minutes`. Only the method of `experiment` is resolved."""
    settings, architecture, work = experiment.settings, start.weights.architecture, Workload.of(dataset)
    kernels = choose_kernels(settings.runtime, layout, architecture)
    per_pass = seconds_to_embed(architecture, kernels, layout, SECONDS_TO_TIME / 2)
    keys: dict[str, Any] = {"model.test_flips": _affordable_flips(experiment, work, per_pass)}
    in_time = max(work.images_trained(60 * settings.train.minutes - clock.seconds(), per_pass), 1)
    if dataset.offsets and experiment.method.takes_steps and settings.train.probe_images == AUTO:
        # Its warm start would take every image. This many take about a quarter of the time.
        keys["train.probe_images"] = max(in_time, WARM_START_IMAGES)
    provisional = resolve(experiment.with_keys(keys), dataset, layout, architecture, in_time)
    if experiment.method.takes_steps:
        keys["train.batch_size"] = provisional.settings.train.batch_size
    timing = Timing.measure(plan_run(provisional, dataset, start, layout).fitted_to_memory())
    if experiment.method.takes_steps:
        return keys | {"train.steps": _steps_that_fit(timing, settings.train, clock)}, timing
    return keys | {"train.probe_images": _images_that_fit(timing, settings.train, clock)}, timing


def _most_steps(plan: RunPlan) -> int:
    return max(MOST_EPOCHS * plan.step.task.steps_per_epoch, FEWEST_STEPS + plan.step.erm_steps)


def _steps_that_fit(timing: Timing, asked: TrainConfig, clock: Clock) -> int:
    plan, train = timing.plan, timing.plan.experiment.settings.train
    probed, evaluations = len(probe_rows(plan.dataset, train.probe_images)), math.ceil(train.steps / train.eval_every)
    fewest, most = FEWEST_STEPS + plan.step.erm_steps, _most_steps(plan)

    def seconds(steps: int) -> float:
        every = math.ceil(steps / evaluations) if asked.eval_every == AUTO else asked.eval_every
        # The schedule is part of the compiled step, so it is compiled again for these steps.
        return timing.first_step + timing.seconds(steps, probed, every)

    _require_time(plan, clock.seconds() + seconds(fewest))
    return _most_that_fit(range(fewest, most + 1), seconds, asked, clock)


def _images_that_fit(timing: Timing, asked: TrainConfig, clock: Clock) -> int:
    """Most of a probe's time goes to the images that it scores. So those are embedded first, and it gets the rest."""
    plan, dataset = timing.plan, timing.plan.dataset
    most = len(probe_rows(dataset, plan.experiment.settings.train.probe_images))
    fewest = min(Workload.of(dataset).smallest_probe, most) if asked.probe_images == AUTO else most
    _require_time(plan, clock.seconds() + timing.seconds(0, fewest, 1))
    backbone = FrozenBackbone(plan.start.weights, plan.predictor.kernels, plan.step.layout)
    rows = np.concatenate([joined(dataset.parts.validation), joined(dataset.parts.targets)])
    if not (backbone.keeps_features and plan.start.weights.params and len(rows)):
        return _most_that_fit(range(fewest, most + 1), lambda count: timing.seconds(0, count, 1), asked, clock)
    records, views = dataset.prepared.records, [(), *VIEWS[plan.predictor.flips]]
    new, began = sum(backbone.count_new(records, rows, axes) for axes in views), clock.seconds()
    for axes in views:
        backbone.features(records, rows, axes)
    if new * timing.embedding > SECONDS_TO_FINISH:
        embedding = (clock.seconds() - began) / new
        timing = dataclasses.replace(timing, embedding=embedding, scoring=len(views) * embedding)
    done = len(rows) * timing.scoring
    return _most_that_fit(range(fewest, most + 1), lambda count: timing.seconds(0, count, 1) - done, asked, clock)


def _require_time(plan: RunPlan, needed: float) -> None:
    train = plan.experiment.settings.train
    if needed > 60 * train.minutes:
        raise too_short(train, needed, Workload.of(plan.dataset))


def _most_that_fit(counts: range, seconds: Callable[[int], float], train: TrainConfig, clock: Clock) -> int:
    """At least the first."""
    spent = clock.seconds()
    fitting = bisect.bisect_right(counts, 60 * train.minutes - spent, key=seconds)
    if fitting == len(counts):
        log.info("The run needs only about %s, so it will end early.", duration(spent + seconds(counts[-1])))
    return counts[max(fitting - 1, 0)]


def say_duration(plan: RunPlan) -> None:
    """Timing takes a few steps and batches, so a very short run goes without."""
    train, work = plan.experiment.settings.train, Workload.of(plan.dataset)
    steps = train.steps if plan.step.method.takes_steps else 0
    probed = len(probe_rows(plan.dataset, train.probe_images))
    if steps > FEWEST_STEPS or (not steps and probed + work.scored > WARM_START_IMAGES):
        seconds = Timing.measure(plan).seconds(steps, probed, train.eval_every)
        log.info("This will take about %s on this machine. train.minutes sets a time.", duration(seconds))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} hours"
