"""Putting a run together, in a new folder or in one that it resumes."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import jax

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding, notes_of
from pdg_jax.devices.hardware import (
    choose_kernels,
    choose_layout,
    enable_compilation_cache,
    with_workers,
)
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.processes import together
from pdg_jax.errors import UserError, brief, listing, require
from pdg_jax.inference.earlier_model import EarlierModel, load_start
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.methods.model import ModelSpec
from pdg_jax.models.arrays import Params
from pdg_jax.pretrained.default import AUTO_BACKBONE, chosen_backbone
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_start import check_method, method_digest
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import EarlierModelRecord, Fingerprints, Results, RunRecord
from pdg_jax.store.run import Run
from pdg_jax.store.workdir import publish
from pdg_jax.training import plan
from pdg_jax.training.finish import finish, write_clusters, write_cost
from pdg_jax.training.flips import with_chosen_flips
from pdg_jax.training.inheritance import inherit
from pdg_jax.training.loop import Loop
from pdg_jax.training.run_step import RunStep
from pdg_jax.training.start import with_chosen_discovery

log = logging.getLogger(__name__)


def train_run(
    folder: Path,
    requested: Experiment,
    experiment: Experiment,
    dataset: Dataset,
    resumed: Run | None,
    findings: list[Finding],
) -> Results:
    """`experiment` is `requested` with what it inherits, or with what the `resumed` run has resolved."""
    enable_compilation_cache()
    runtime = requested.settings.runtime
    layout = with_workers(runtime, choose_layout(runtime))
    requested = _with_its_backbone(requested, resumed)
    experiment = experiment.with_backbone(requested.settings.model.pretrained)
    with together():
        weights, weights_fingerprint, earlier = load_start(experiment.settings.model, resumed)
        if resumed:
            check_method(resumed, requested.method)
    kernels = choose_kernels(runtime, layout, weights.architecture)
    if resumed:
        if jax.process_index() == 0:
            resumed.follow_data(requested.settings.data)
        if resumed.finished:
            log.info("%s has already finished.", folder)
            return resumed.results
        batch = experiment.settings.train.batch_size
        require(batch % layout.size == 0, f"{folder} has batches of {batch}. Resume it on devices that divide that.")
    else:
        experiment = with_chosen_flips(experiment, weights, dataset, kernels, layout)
        experiment = plan.resolve(experiment, dataset, layout, weights.architecture)
        experiment = with_chosen_discovery(experiment, weights, dataset, kernels, layout)

    found = experiment.method.discovery
    domains = tuple(f"cluster_{index}" for index in range(found.clusters)) if found else dataset.sources
    if resumed:
        predictor = Predictor.from_record(resumed.predictor)
    else:
        predictor = Predictor.create(experiment, weights.architecture, dataset.manifest.classes, domains)
    predictor = dataclasses.replace(predictor, kernels=kernels)
    step = build_step(experiment, predictor, dataset, layout)
    if resumed:
        run = resumed
    else:
        on_earlier = tuple(notes_of([each for each in findings if "earlier" in each.kind]))
        # With the kernels that `auto` came to.
        as_run = experiment.with_keys({f"runtime.{key}": value for key, value in kernels.describe().items()})
        record = RunRecord(
            settings=as_run.settings,
            method=experiment.plain()["method"],
            requested=requested.plain(),
            predictor=predictor.record(),
            training_images={name: len(rows) for name, rows in dataset.parts.train.items()},
            fingerprints=Fingerprints(dataset.fingerprint, weights_fingerprint),
            method_digest=method_digest(experiment.method),
            notes=tuple(notes_of(findings)),
            split=dataset.parts.to_json(dataset.order),
            has_groups=bool((dataset.manifest.rows["group"] != "").any()),
            earlier_model=EarlierModelRecord(on_earlier) if earlier else None,
        )
        run = Run.begin(folder, record, writing=jax.process_index() == 0)
    _announce(folder, experiment, dataset, layout)
    inherited = _inherited(earlier, step, predictor, quietly=bool(resumed)) if earlier else {}
    with _explaining_memory():
        trained = _train(run, step, predictor, dataset, weights, inherited)
        return finish(run, trained, dataset, [earlier.seen] if earlier else [])


def _with_its_backbone(requested: Experiment, resumed: Run | None) -> Experiment:
    asked = requested.settings.model.pretrained
    name = chosen_backbone(asked, resumed.settings.model.pretrained if resumed else "")
    if asked == AUTO_BACKBONE and not resumed:
        log.info("The backbone is %s, the default on this device. model.pretrained takes another.", name)
    return requested.with_backbone(name)


def _inherited(earlier: EarlierModel, step: RunStep, predictor: Predictor, quietly: bool) -> Params:
    """The parameters that the run takes besides the backbone. It logs what they are."""
    params, account = inherit(earlier, step.method, predictor.classes, predictor.domains, step.spec.shapes)
    if quietly:
        return params
    before, settings = earlier.predictor, step.settings
    sizes = before.architecture.image_size, settings.model.image_size
    resized = "" if sizes[0] == sizes[1] else f" It trained at {sizes[0]} pixels, and model.image_size is {sizes[1]}."
    if settings.train.warm_start and "head.kernel" in params:
        account.append("The warm start refits the inherited head, with a penalty on how far it moves.")
    if settings.train.sensitivity and settings.train.sensitivity == earlier.task.sensitivity:
        account.append(f"The threshold is again set for a sensitivity of {settings.train.sensitivity:g}.")
    log.info("Continuing from %s. The backbone is taken.%s %s", settings.model.pretrained, resized, " ".join(account))
    if before.preprocess != predictor.preprocess:
        log.info("It saw images with the preprocessing %s. This run's is %s.", before.preprocess, predictor.preprocess)
    return params


def build_step(experiment: Experiment, predictor: Predictor, dataset: Dataset, layout: Layout) -> RunStep:
    settings, method, architecture = experiment.settings, experiment.method, predictor.architecture
    task = plan.task_of(settings, dataset, len(predictor.domains), architecture.feature_width)
    spec = ModelSpec(architecture, method, task, settings.model.dropout, predictor.kernels)
    return RunStep(spec, settings, layout, len(dataset.train_rows))


def _announce(run: Path, experiment: Experiment, dataset: Dataset, layout: Layout) -> None:
    train = experiment.settings.train
    log.info(
        "Training %s in %s on %s: %s images of %s; held out: %s.",
        *(experiment.method_name, run, layout.describe()),
        *(f"{len(dataset.train_rows):,}", listing(dataset.sources), listing(dataset.parts.targets) or "nothing"),
    )
    if experiment.method.takes_steps:
        log.info("%d steps of %d images. The first step may wait for compilation.", train.steps, train.batch_size)


def _train(
    run: Run, step: RunStep, predictor: Predictor, dataset: Dataset, weights: Weights, inherited: Params
) -> TrainedModel:
    """Trains to the end and returns the selected model."""
    with Checkpoints(run.folder, writing=True, keep=step.settings.train.keep_checkpoints) as checkpoints:
        loop = Loop(run.folder, step, predictor, dataset, checkpoints)
        loop.start(weights, inherited)
        with together():
            if jax.process_index() == 0:
                machine = {"devices": step.layout.describe(), "deterministic": step.layout.repeats_exactly}
                run.note_machine(loop.done, machine | predictor.kernels.describe())
                publish(run.folder)
        weights.params.clear()
        loop.complete()
    # Read back, so that what is scored is what `evaluate` will find.
    with together():
        selected, selected_step = checkpoints.arrays("selected"), checkpoints.progress()["selected_step"]
    trained = TrainedModel(predictor, selected, Calibration(), selected_step, step.layout)
    clusters = loop.clustering.clusters_at(trained.step, loop.state, loop.done)
    if jax.process_index() == 0:
        write_cost(run.folder, loop.seconds, loop.done, step.settings.train.batch_size, trained)
        if clusters is not None:
            write_clusters(run.folder, dataset, clusters)
    return trained


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"Out of memory: {brief(error)}\n"
            "These save memory and keep the result: runtime.slice_size=8, runtime.remat=True, and on several devices "
            "runtime.fsdp. These change it: a lower train.batch_size or model.image_size, and model.tune=lora."
        ) from error
