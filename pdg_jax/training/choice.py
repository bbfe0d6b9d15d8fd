"""What a new run starts from, where its config leaves that open: the backbone, the image size, and probing or tuning.

Only the sources decide. Tuning is the rule, because a weak probe does not mean weak tuning.
"""

import dataclasses

import numpy as np

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.data.splits import named_domains
from pdg_jax.devices.hardware import choose_kernels, choose_layout
from pdg_jax.devices.processes import together
from pdg_jax.inference.frozen import FrozenBackbone
from pdg_jax.methods.erm import Probe
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.heads import Examples, out_of_fold_predictions
from pdg_jax.training.budget import EPOCHS, SMALLEST_BATCH, WANTED_STEPS
from pdg_jax.training.clock import Clock
from pdg_jax.training.minutes import SECONDS_TO_FINISH, SECONDS_TO_TIME, Workload, too_short
from pdg_jax.training.shortlist import Option, Shortlist, may_probe
from pdg_jax.training.speed import seconds_to_embed
from pdg_jax.training.start import PROBED_IMAGES, PROBED_PER_CLASS, rows_of_each_class

# Tuning left a fifth to three quarters of its own probe's errors. Another backbone's probe must do better than most.
ERRORS_LEFT_BY_TUNING = 1 / 3
# With time to train on fewer images than this, a probe is the better use of it.
FEWEST_TUNED = 600
# This share of the time is kept for preparing the images and compiling, which are not timed before the choice.
RESERVE = 0.1


def within_time(listed: Shortlist, experiment: Experiment, clock: Clock) -> Shortlist:
    """What `train.minutes` allows, from the best. Refuses a time in which nothing fits."""
    train, method, options = experiment.settings.train, experiment.method, listed.options
    challengers = [listed.challenger] if listed.challenger else []
    work, cheapest, runtime = _workload(experiment.settings.data), options[0], experiment.settings.runtime
    layout = choose_layout(runtime)
    kernels = choose_kernels(runtime, layout, cheapest.architecture)
    per_product = seconds_to_embed(cheapest.architecture, kernels, layout, SECONDS_TO_TIME) / cheapest.products
    seconds = (1 - RESERVE) * 60 * train.minutes - clock.seconds()

    def spare(option: Option) -> float:
        return work.spare_passes(seconds, per_product * option.products)

    def trained(option: Option) -> int:
        return work.images_trained(seconds, per_product * option.products)

    if spare(cheapest) < work.smallest_probe:
        needed = (work.scored + work.smallest_probe) * per_product * cheapest.products + SECONDS_TO_FINISH
        raise too_short(train, (needed + clock.seconds()) / (1 - RESERVE), work)
    tuned = method.takes_steps and (trained(cheapest) >= FEWEST_TUNED or not may_probe(experiment))
    wanted = max(EPOCHS * work.training, WANTED_STEPS * SMALLEST_BATCH)
    ample = [each for each in options if (trained(each) >= wanted if tuned else spare(each) >= work.training)]
    compared = max(PROBED_IMAGES, PROBED_PER_CLASS * work.classes)
    challengers = [each for each in challengers if spare(each) >= work.smallest_probe + min(compared, work.training)]
    speed = f"This machine embeds {1 / (per_product * cheapest.products):,.0f} images a second with {cheapest}"
    reasons = [f"{speed}, and has {work.validation + work.targets:,} to score in {train.minutes:g} minutes."]
    if method.takes_steps and not tuned:
        reasons.append("That leaves too little time for tuning.")
    return Shortlist(ample[::-1] or [cheapest], tuned, next(iter(challengers), None), reasons)


def _workload(data: DataConfig) -> Workload:
    """From the manifest alone, and so to within the rounding of the split."""
    with together():
        manifest = read_manifest(data)
    rows = manifest.rows
    held_out = rows["domain"].isin(named_domains(data.target, manifest, "data.target"))
    sources = rows[~held_out & (rows["split"] != "test")]
    validators = sources["domain"].isin(named_domains(data.validation_domains, manifest, "data.validation_domains"))
    supplied = (sources["split"] == "validation") & (data.split == "auto")
    validation = int(validators.sum() or supplied.sum() or data.validation_fraction * len(sources))
    unscored = int(data.validation_fraction * held_out.sum()) if data.target_part == "in" else 0
    fold = len(sources) // data.folds if data.folds else 0
    validation -= validation * fold // max(len(sources), 1)
    targets = len(rows) - len(sources) - unscored + fold
    return Workload(len(sources) - fold - validation, validation, targets, len(manifest.classes))


def choose(listed: Shortlist, experiment: Experiment, dataset: Dataset) -> tuple[Experiment, list[str]]:
    """The experiment with its backbone, image size and method, and the reasons for them."""
    (usual, challenger), reasons, tuned = listed.load(), list(listed.reasons), listed.tuned
    chosen = usual or challenger
    if usual and challenger:
        runtime = experiment.settings.runtime
        layout = choose_layout(runtime)
        errors = [
            _error_rate(FrozenBackbone(weights, choose_kernels(runtime, layout, weights.architecture), layout), dataset)
            for _, weights in (usual, challenger)
        ]
        left_out = "source sites" if len(dataset.sources) > 1 else "source images"
        reasons.append(
            f"On left-out {left_out}, a probe gets {errors[0]:.0%} of each class wrong with {usual[0]}, and "
            f"{errors[1]:.0%} with {challenger[0]}."
        )
        chosen = challenger if errors[1] < errors[0] * (ERRORS_LEFT_BY_TUNING if tuned else 1) else usual
    assert chosen
    option, tuned = chosen[0], tuned and chosen is usual
    reasons.append(f"So the run {'tunes' if tuned else 'fits a probe on'} {option}.")
    experiment = experiment.with_keys({"model.pretrained": option.backbone.name, "model.image_size": option.image_size})
    if not tuned and experiment.method.takes_steps:
        flips = experiment.settings.model.test_flips.replace("auto", "none")
        experiment = dataclasses.replace(experiment, method_name="probe", method=Probe())
        experiment = experiment.with_keys({"model.test_flips": flips})
    return experiment, reasons


def _error_rate(backbone: FrozenBackbone, dataset: Dataset) -> float:
    """A probe's mean error over the classes, on a sample of the training images. Sites are left out in turn."""
    rows = rows_of_each_class(dataset)
    labels, domains = dataset.strata[rows], dataset.manifest.rows["domain"].to_numpy()[rows]
    features = backbone.features(dataset.prepared.records, rows)
    examples = Examples(features, labels, domains, dataset.ties[rows])
    wrong = out_of_fold_predictions(examples, len(dataset.strata_names), features)[0] != labels
    return float(np.mean([wrong[labels == each].mean() for each in np.unique(labels)]))
