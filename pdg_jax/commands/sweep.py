"""`sweep`: methods x targets x seeds x settings, one run a folder."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pdg_jax.config import AUTO, DataConfig, parse_section
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.data.splits import named_domains
from pdg_jax.errors import bullets, listing, require, unknown
from pdg_jax.files import copies
from pdg_jax.files.paths import check_path
from pdg_jax.files.threads import cores
from pdg_jax.inference.earlier_model import with_inherited
from pdg_jax.pretrained.default import AUTO_BACKBONE
from pdg_jax.runs.config_files import load_config
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.listing import Job, write_listing
from pdg_jax.store.run import Run
from pdg_jax.store.workdir import holding, publish
from pdg_jax.sweeps import launch, logs, plan, resuming
from pdg_jax.sweeps.resuming import Begun
from pdg_jax.sweeps.slurm import launch_on_slurm, require_none_queued
from pdg_jax.sweeps.studies import SHARED, STUDIES, Variant
from pdg_jax.training.budget import may_shrink_batch
from pdg_jax.urls import as_urls, url_of

log = logging.getLogger(__name__)


def sweep(
    config: str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    methods: Sequence[str] | None = None,
    targets: str | Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    random: int = 0,
    study: str | None = None,
    rule: str = "validation",
    recipe: str | None = None,
    launcher: str = "serial",
    slurm: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[Path] | list[str]:
    """Trains methods x targets x seeds x settings, one run a folder. Called again, it runs what has not finished.

    All methods get one batch size and one number of steps. A failed run does not stop the others. Once they have
    ended, a `UserError` lists the failures.

    Args:
        config: A name, as `load_config` takes it.
        workdir: The sweep's folder, on a disk or in a bucket.
        methods: By default, the config's method.
        targets: The domains to hold out in turn, or "all". By default, the config's `data.target`.
        seeds: By default, the config's seed.
        grid: The values to try for each dotted key.
        random: If above 0, tries this many points drawn from the grid.
        study: The name of a shipped ablation, in place of `methods`.
        rule: How the report selects models: "validation", "leave_one_out" or "oracle".
        recipe: As for `load_config`.
        launcher: "serial"; "gpus", for one run on each GPU; or "slurm".
        slurm: Parameters for submitit.
        overrides: Dotted keys for every run.

    Returns:
        The runs' folders. Those in a bucket are URLs.

    Example:
        >>> import pdg_jax
        >>> keys = {"train.steps": 20, "model.image_size": 16, "optim.lr": 3e-4}
        >>> [run.name for run in pdg_jax.sweep("demo", "runs/sweep", methods=["erm"], overrides=keys)]
        ['erm--poster--seed0']
    """
    for kind, name, valid in (("rule", rule, plan.RULES), ("launcher", launcher, launch.LAUNCHERS)):
        if name not in valid:
            raise unknown(kind, name, valid)
    require(launcher == "slurm" or not slurm, "--slurm needs --launcher slurm.")
    check_path(workdir, "--workdir")
    overrides = dict(overrides or {})
    methods = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
    for key, values in (grid or {}).items():
        require(isinstance(values, Sized) and not isinstance(values, str), f"Give the grid a list of values for {key}.")
    seeds = None if seeds is None else np.atleast_1d(seeds).tolist()

    def load(method: str, keys: Mapping[str, Any]) -> ConfigDict:
        return load_config(f"{os.fspath(config).partition(':')[0]}:{method}", keys, recipe=recipe)

    base = load_config(config, {key: value for key, value in overrides.items() if not key.startswith("method.")})
    gpus: Sequence[str | None] = launch.local_gpus() if launcher == "gpus" else [None]
    if len(gpus) > 1 and base.runtime.workers == AUTO and "runtime.workers" not in (grid or {}):
        overrides["runtime.workers"] = max(cores() // len(gpus) - 1, 0)
    data = parse_section(DataConfig, base.data.to_dict(), "data.")
    settings = plan.settings_to_try(grid or {}, random)
    variants = _variants(methods, study, base.method.name)

    with holding(workdir) as held:
        folder = held.absolute()
        require(not Run(folder).begun, f"{folder} is a run's folder. Give the sweep one of its own.")
        begun = Begun(folder)
        resuming.check_reading(begun, data)
        if base.model.pretrained == AUTO_BACKBONE and "model.pretrained" not in settings[0]:
            overrides |= begun.default_backbone
        fixed = {*overrides, *settings[0]}
        given = {variant.name: fixed | set(variant.overrides) for variant in variants}
        pinned = begun.with_pinned(SHARED.name, Experiment.parse(base), fixed)
        held_out = _targets(with_inherited(pinned).settings.data, targets, rule)
        planned = list(plan.plan_jobs(load, variants, held_out, seeds or [base.seed], settings, overrides, rule))
        untrainable = _untrainable(planned, held_out, begun)
        budget = {} if "train.budget" in fixed or base.train.budget != "auto" else _shared_budget(planned, begun)

        def settled(variant: str, experiment: Experiment) -> Experiment:
            return begun.with_pinned(variant, experiment, given.get(variant, fixed)).with_keys(budget)

        planned = begun.with_same_batches([(job, settled(job.variant, each)) for job, each in planned])
        experiments = {folder / job.folder: experiment for job, experiment in planned}
        configs = resuming.configs_of(load, variants, overrides, settled)

        # Before the runs are looked at, so that one that ends in between is not submitted again.
        queued = require_none_queued(folder, launcher)
        _catch_up(folder)
        waiting = resuming.unfinished(folder, experiments, configs)
        resuming.check_new_data(each for run, each in experiments.items() if not Run(run).begun)
        write_listing(folder, rule, [job for job, _ in planned], configs)
        publish(folder)
        log.info("%d of the sweep's %d runs have finished.", len(experiments) - len(waiting), len(experiments))
        for run in (run for run in waiting if run.folder.name in untrainable):
            logs.note_failure(run.workdir, untrainable[run.folder.name])
        waiting = [run for run in waiting if run.folder.name not in untrainable]
        if launcher == "slurm":
            launch_on_slurm(folder, waiting, queued, slurm or {})
        else:
            launch.launch_locally(waiting, gpus)
        _catch_up(folder)
        failed = [run for run in experiments if not Run(run).finished]
        causes = bullets((f"{run.name}: {logs.failure_of(run) or 'Stopped before its end.'}" for run in failed), 20)
        require(not failed, f"{len(failed)} run(s) did not finish. Fix the causes, and repeat the command:{causes}")
    log.info("All have finished. Next: pdg-jax report %s", workdir)
    return [as_urls(str(run)) for run in experiments] if url_of(folder) else list(experiments)


def _catch_up(folder: Path) -> None:
    """Runs write to a bucket themselves, and not to this command's copy of it."""
    if url_of(folder):
        copies.pull(folder)


def _untrainable(
    planned: Sequence[tuple[Job, Experiment]], sources: Mapping[tuple[str, ...], Sized], begun: Begun
) -> dict[str, str]:
    """By folder, why a leave-one-out run cannot start. Unless the sweep already lists such a run, it is refused."""
    causes, listed = {}, {job.folder for job in begun.jobs}
    for job, each in planned:
        needed, count = each.method.min_domains, len(sources[tuple(job.targets)])
        if job.also_held_out and count <= needed and not Run(begun.folder / job.folder).begun:
            causes[job.folder] = (
                f"Leave {each.method_name} out, or use another --rule in a new sweep. It needs {needed} source "
                f"domain(s), and --rule leave_one_out one more. There are {count}."
            )
            require(job.folder in listed, causes[job.folder])
    return causes


def _shared_budget(planned: Sequence[tuple[Job, Experiment]], begun: Begun) -> dict[str, str]:
    """The budget that the sweep began with, or else the recipe's small batch if all its methods allow that."""
    stepping = [each for _, each in planned if each.method.takes_steps] or [each for _, each in planned]
    full = {
        each.method_name
        for each in stepping
        if not may_shrink_batch(each.settings.train, each.method, bool(each.settings.model.pretrained))
    }
    budget = begun.budget or ("full_batch" if full else "small_batch")
    if budget == "auto":
        log.warning("This sweep began with a budget for each method, and keeps them. Its report says if they differ.")
    elif budget == "small_batch" and full:
        log.warning(
            "%s gets the small batch that this sweep began with, though alone it would get a larger one. To give all "
            "methods the larger, use another --workdir.",
            listing(sorted(full)),
        )
    else:
        log.info("All methods get one batch size and one number of steps: train.budget=%s.", budget)
    return {"train.budget": budget}


def _variants(methods: Sequence[str] | None, study: str | None, default: str) -> list[Variant]:
    if not study:
        names = {method: method.rpartition(":")[2].rpartition(".")[2] for method in methods or [default]}
        distinct = len(set(names.values())) == len(names)
        return [Variant(name if distinct else method, method) for method, name in names.items()]
    if study not in STUDIES:
        raise unknown("study", study, STUDIES)
    require(not methods, "A study has its own methods. Leave out --methods.")
    return STUDIES[study]


def _targets(data: DataConfig, wanted: str | Sequence[str] | None, rule: str) -> dict[tuple[str, ...], list[str]]:
    """Each run's held-out domains, and the source domains that they leave."""
    listed = wanted if wanted is None or isinstance(wanted, str) else ",".join(wanted)
    # A tree's split folders are domains only if they are named as targets.
    manifest = read_manifest(data if listed is None or data.benchmark else dataclasses.replace(data, target=listed))
    trainable = sorted(manifest.rows["domain"][manifest.rows["split"].isin(["", "train"])].unique())
    if listed is None:
        groups = [named_domains(data.target, manifest, "data.target")]
    else:
        require(listed != "all" or len(trainable) > 1, "--targets all needs two domains or more; the data have one.")
        groups = [[name] for name in (trainable if listed == "all" else named_domains(listed, manifest, "--targets"))]
    require(groups and (rule == "validation" or all(groups)), f"--rule {rule} needs held-out domains. Give --targets.")
    return {tuple(group): [name for name in trainable if name not in group] for group in groups}
