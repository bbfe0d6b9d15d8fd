"""Carrying out a run, in a new folder or in one that it resumes."""

import contextlib
import dataclasses
import functools
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

import jax
from msgspec.structs import replace

from pdg_jax.config import flatten
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding, notes_of
from pdg_jax.devices.hardware import choose_layout, enable_compilation_cache, with_workers
from pdg_jax.devices.memory import MORE_MEMORY
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.processes import gathered, together
from pdg_jax.errors import UserError, brief, listing, require
from pdg_jax.inference.earlier_model import EarlierModel, Start
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.methods.base import Prediction
from pdg_jax.models.arrays import Params
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_start import method_digest
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import EarlierModelRecord, Fingerprints, Results, RunRecord
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import OFFSETS
from pdg_jax.store.workdir import publish
from pdg_jax.training.clock import Clock
from pdg_jax.training.debiasing import with_chosen_debias, with_offsets, with_stored_offsets, write_offsets
from pdg_jax.training.finish import finish, write_clusters, write_cost
from pdg_jax.training.inheritance import inherit
from pdg_jax.training.loop import Loop
from pdg_jax.training.minutes import keys_that_fit, say_duration
from pdg_jax.training.pace import Pace, may_move_its_end
from pdg_jax.training.plan import RunPlan, plan_run, resolve
from pdg_jax.training.start import with_chosen_discovery, with_chosen_flips

log = logging.getLogger(__name__)


def begin_run(
    folder: Path,
    requested: Experiment,
    experiment: Experiment,
    dataset: Dataset,
    start: Start,
    findings: list[Finding],
    choices: list[str],
    clock: Clock,
) -> Results:
    """`experiment` is `requested` with the settings that it inherits, and those that `choices` explain."""
    layout, architecture = _layout(requested), start.weights.architecture
    for line in choices:
        log.info("%s", line)
    experiment = with_chosen_flips(experiment, start.weights, dataset, layout)
    experiment, on_offsets = with_chosen_debias(experiment, dataset)
    resolved = resolve(experiment, dataset, layout, architecture)
    dataset = with_offsets(dataset, experiment, start.weights, layout)
    for note in on_offsets:
        log.info("%s", note)
    resolved, timed = with_chosen_discovery(resolved, start.weights, dataset, layout), requested.settings.train.is_timed
    pace = None
    with _explaining_memory():
        if timed:
            experiment = dataclasses.replace(experiment, method=resolved.method)
            keys, timing = keys_that_fit(experiment, dataset, start, layout, clock)
            resolved = resolve(experiment.with_keys(keys), dataset, layout, architecture)
            if may_move_its_end(resolved, requested.settings.train):
                pace = timing.pace(resolved.settings.train, clock)
        plan = plan_run(resolved, dataset, start, layout).fitted_to_memory()
        if not timed:
            say_duration(plan)
    if timed or choices:
        choices = [*choices, _to_repeat(requested, resolved)]
        log.info("%s", choices[-1])
    record = _new_record(plan, requested, findings, choices)
    run = Run.begin(folder, replace(record, notes=(*record.notes, *on_offsets)), writing=jax.process_index() == 0)
    if jax.process_index() == 0:
        write_offsets(run, dataset)
    return _carry_out(run, plan, resumed=False, pace=pace)


def resume_run(run: Run, requested: Experiment, experiment: Experiment, dataset: Dataset, start: Start) -> Results:
    """`experiment` is `requested` with the settings that the run resolved."""
    layout, batch = _layout(requested), experiment.settings.train.batch_size
    if jax.process_index() == 0:
        run.follow_data(requested.settings.data)
    if run.finished:
        log.info("%s has already finished.", run.folder)
        return run.results
    require(batch % layout.size == 0, f"{run.folder} has batches of {batch}. Resume it on devices that divide that.")
    stored = with_stored_offsets(dataset, run)
    if all(gathered(stored is not None)) and stored is not None:
        dataset = stored
    else:
        log.warning("%s is missing or damaged, so the offsets are fitted again.", run.folder / OFFSETS)
        dataset = with_offsets(dataset, experiment, start.weights, layout)
        if jax.process_index() == 0:
            write_offsets(run, dataset)
    return _carry_out(run, plan_run(experiment, dataset, start, layout, run).fitted_to_memory(), resumed=True)


def _layout(requested: Experiment) -> Layout:
    enable_compilation_cache()
    return with_workers(requested.settings.runtime, choose_layout(requested.settings.runtime))


def _to_repeat(requested: Experiment, resolved: Experiment) -> str:
    """The keys that leave nothing to the machine's speed, or to what can be downloaded."""
    keys = ["model.pretrained", "model.image_size", "model.test_flips"]
    keys += ["train.batch_size", "train.steps"] if resolved.method.takes_steps else ["train.probe_images"]
    keys += ["train.probe_images"] if resolved.method.takes_steps and resolved.settings.train.debias != "off" else []
    if requested.settings.train.is_timed and resolved.method.takes_steps:
        keys += ["optim.warmup_steps", "train.average_from"]
    values = flatten(resolved.plain())
    keys += ["runtime.precision"] if values["runtime.precision"] != "auto" else []
    flags = [f"--config.{key}={shlex.quote(str(values[key]))}" for key in keys]
    flags += ["--config.train.minutes=0"] if requested.settings.train.minutes else []
    method = "" if resolved.method_name == requested.method_name else f"use --config FILE:{resolved.method_name} and "
    return f"To repeat these choices, {method}add {' '.join(flags)}"


def _carry_out(run: Run, plan: RunPlan, resumed: bool, pace: Pace | None = None) -> Results:
    experiment, dataset, start, folder, layout = plan.experiment, plan.dataset, plan.start, run.folder, plan.step.layout
    log.info(
        "Training %s in %s on %s: %s images of %s; held out: %s.",
        *(experiment.method_name, folder, layout.describe()),
        *(f"{len(dataset.train_rows):,}", listing(dataset.sources), listing(dataset.parts.targets) or "nothing"),
    )
    if experiment.method.takes_steps:
        train = experiment.settings.train
        log.info("%d steps of %d images. The first step may wait for compilation.", train.steps, train.batch_size)
    inherited = _inherited(plan, start.earlier, quietly=resumed) if start.earlier else {}
    with _explaining_memory():
        trained, outputs = _train(run, plan, inherited, pace)
        return finish(run, trained, dataset, [start.earlier.seen] if start.earlier else [], outputs)


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"Out of memory: {brief(error)}\n"
            "Is another program using the device? runtime.slice_size=8 and runtime.remat=True save memory and keep the "
            f"result. {MORE_MEMORY}"
        ) from error


def _new_record(plan: RunPlan, requested: Experiment, findings: list[Finding], choices: list[str]) -> RunRecord:
    experiment, dataset = plan.experiment, plan.dataset
    kernels = {f"runtime.{key}": value for key, value in plan.predictor.kernels.describe().items()}
    about_earlier = tuple(notes_of(each for each in findings if "earlier" in each.kind))
    return RunRecord(
        settings=experiment.with_keys(kernels).settings,
        method=experiment.plain()["method"],
        requested=requested.plain(),
        predictor=plan.predictor.record(),
        training_images={name: len(rows) for name, rows in dataset.parts.train.items()},
        fingerprints=Fingerprints(dataset.fingerprint, plan.start.fingerprint),
        method_digest=method_digest(experiment.method),
        notes=tuple(notes_of(findings)),
        choices=tuple(choices),
        split=dataset.parts.to_json(dataset.order),
        has_groups=bool((dataset.manifest.rows["group"] != "").any()),
        earlier_model=EarlierModelRecord(about_earlier) if plan.start.earlier else None,
    )


def _inherited(plan: RunPlan, earlier: EarlierModel, quietly: bool) -> Params:
    """In continued training: the parameters that are reused besides the backbone. Logs what they are."""
    step, predictor, settings = plan.step, plan.predictor, plan.experiment.settings
    params, notes = inherit(earlier, step.method, predictor.classes, predictor.domains, step.spec.shapes)
    if quietly:
        return params
    before, size = earlier.predictor, settings.model.image_size
    if before.architecture.image_size != size:
        notes.insert(0, f"It trained at {before.architecture.image_size} pixels, and model.image_size is {size}.")
    if settings.train.warm_start and "head.kernel" in params:
        notes.append("The warm start refits the inherited head, with a penalty on how far it moves.")
    if settings.train.sensitivity and settings.train.sensitivity == earlier.task.sensitivity:
        notes.append(f"The threshold is again set for a sensitivity of {settings.train.sensitivity:g}.")
    if before.preprocess != predictor.preprocess:
        notes.append(f"It saw images with the preprocessing {before.preprocess}. This run's is {predictor.preprocess}.")
    log.info("Continuing from %s. The backbone is reused. %s", settings.model.pretrained, " ".join(notes))
    return params


def _record_steps(run: Run, steps: int) -> None:
    """Before any later step is taken, so that no checkpoint lies past the recorded end."""
    log.info("To end on time, the run now has %d steps. To repeat it, use --config.train.steps=%d.", steps, steps)
    with together():
        run.change_steps(steps, writing=jax.process_index() == 0)
        if jax.process_index() == 0:
            publish(run.folder)


def _train(run: Run, plan: RunPlan, inherited: Params, pace: Pace | None) -> tuple[TrainedModel, Prediction | None]:
    """Trains to the end. Returns the selected model, and its outputs on validation if selection has them."""
    layout, config = plan.step.layout, plan.experiment.settings.train
    with Checkpoints(run.folder, writing=True, keep=config.keep_checkpoints) as checkpoints:
        loop = Loop(plan, checkpoints, pace, functools.partial(_record_steps, run))
        loop.start(inherited)
        with together():
            if jax.process_index() == 0:
                machine = {"devices": layout.describe(), "deterministic": layout.repeats_exactly}
                run.note_machine(loop.done, machine | plan.predictor.kernels.describe())
                publish(run.folder)
        plan.start.weights.params.clear()  # The devices hold them now.
        loop.complete()
    # Read back, so that what is scored is what `evaluate` will find.
    with together():
        selected, selected_step = checkpoints.selected()
    trained = TrainedModel(plan.predictor, selected, Calibration(), selected_step, layout)
    clusters = loop.clustering.clusters_at(trained.step, loop.state, loop.done)
    if jax.process_index() == 0:
        write_cost(run.folder, loop.seconds, loop.done, config.batch_size, trained)
        if clusters is not None:
            write_clusters(run.folder, plan.dataset, clusters)
    return trained, loop.selection.outputs
