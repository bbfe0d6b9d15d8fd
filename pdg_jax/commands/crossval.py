"""`crossval`: grouped folds, a prediction for each image out of fold, and the folds' ensemble."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pdg_jax.config import AUTO
from pdg_jax.errors import bullets, listing, require, unknown
from pdg_jax.files.arguments import ENSEMBLE
from pdg_jax.files.paths import local_path
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.threads import cores
from pdg_jax.methods import METHODS
from pdg_jax.methods.base import Method
from pdg_jax.pretrained.default import AUTO_BACKBONE
from pdg_jax.reporting.folds import WRONG_LABELS, WRONG_LABELS_PAGE, write_wrong_labels
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.runs.run_start import run_to_resume
from pdg_jax.scoring.columns import to_columns
from pdg_jax.store import run_folder
from pdg_jax.store.crossval import CrossValidation
from pdg_jax.store.run import Run
from pdg_jax.sweeps import launch, logs
from pdg_jax.sweeps.resuming import check_new_data
from pdg_jax.sweeps.slurm import launch_on_slurm, require_none_queued
from pdg_jax.training.ensemble import Fold, out_of_fold, write_ensemble
from pdg_jax.training.shortlist import shortlist

log = logging.getLogger(__name__)


def crossval(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    folds: int = 5,
    launcher: str = "serial",
    slurm: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Cross-validates on the source domains, never dividing a group. Called again, it runs what has not finished.

    It writes `predictions.csv`, which is out of fold, and the likely wrong labels. The folder then serves as a model:
    the ensemble of the folds.

    Args:
        config: As `train` takes it. Its targets stay held out, and are scored by the ensemble.
        workdir: A folder on a disk.
        folds: How many.
        launcher: As for `sweep`.
        slurm: Parameters for submitit.

    Returns:
        The ensemble's `results.json`, in which `validation` is out of fold.

    Example:
        >>> import pdg_jax
        >>> config = pdg_jax.load_config("demo:probe", {"model.image_size": 16})
        >>> list(pdg_jax.crossval(config, "runs/folds", folds=2)["targets"])
        ['poster']
    """
    if launcher not in launch.LAUNCHERS:
        raise unknown("launcher", launcher, launch.LAUNCHERS)
    require(launcher == "slurm" or not slurm, "--slurm needs --launcher slurm.")
    require(isinstance(folds, int) and folds > 1, f"--folds takes a whole number from 2, not {folds}.")
    gpus: Sequence[str | None] = launch.local_gpus() if launcher == "gpus" else [None]
    experiment = _for_folds(Experiment.parse(config).with_absolute_paths(), folds, len(gpus))
    folder = local_path(workdir, "--workdir").absolute()

    def carry_out(planned: dict[Path, Experiment]) -> None:
        queued = require_none_queued(folder, launcher)
        for place, each in planned.items():
            run_to_resume(place, each)
        waiting = [launch.PendingRun(place, each.plain()) for place, each in planned.items() if not Run(place).finished]
        if launcher == "slurm":
            launch_on_slurm(folder, waiting, queued, slurm or {})
        else:
            launch.launch_locally(waiting, gpus)
        failed = [place for place in planned if not Run(place).finished]
        causes = bullets(f"{place.name}: {logs.failure_of(place) or 'Stopped before its end.'}" for place in failed)
        require(not failed, f"{len(failed)} fold(s) did not finish. Fix the causes, and repeat the command:{causes}")

    with run_folder.holding(folder):
        stored = _opened(folder, folds, experiment)
        places = [each.folder for each in stored.folds]
        if _chooses_its_model(experiment):
            carry_out({places[0]: experiment})
            experiment = _like(Run(places[0]), experiment)
        else:
            carry_out({place: experiment.with_keys({"data.fold": at}) for at, place in enumerate(places)})
        carry_out({place: experiment.with_keys({"data.fold": at}) for at, place in enumerate(places) if at})
        results = _concluded(stored, experiment).results
    log.info(
        "%s is out of fold, and %s has the likely wrong labels.",
        *(folder / name for name in (run_folder.PREDICTIONS, WRONG_LABELS_PAGE)),
    )
    return results.to_json()


def _for_folds(experiment: Experiment, folds: int, devices: int) -> Experiment:
    settings, method = experiment.settings, type(experiment.method)
    require(not settings.data.folds, "crossval sets data.folds itself. Give --folds.")
    require(
        method in METHODS.values() or method.predict is Method.predict,
        f"{experiment.method_name} has its own `predict`, so its folds cannot form an ensemble. Train each fold "
        "with data.folds and data.fold.",
    )
    keys: dict[str, Any] = {"data.folds": folds, "data.fold": 0}
    if settings.train.is_timed:
        keys["train.minutes"] = settings.train.minutes / folds
    if devices > 1 and settings.runtime.workers == AUTO:
        keys["runtime.workers"] = max(cores() // devices - 1, 0)
    return experiment.with_keys(keys)


def _opened(folder: Path, folds: int, experiment: Experiment) -> CrossValidation:
    stored = CrossValidation(folder)
    if stored.begun and any(each.begun for each in stored.folds):
        count = len(stored.folds)
        require(count == folds, f"{folder} has {count} folds. Give --folds {count}, or choose another --workdir.")
        return stored
    names = (run_folder.RECORD, run_folder.LISTING, run_folder.PREDICTIONS, WRONG_LABELS, WRONG_LABELS_PAGE, ENSEMBLE)
    taken = [name for name in names if (folder / name).exists()]
    require(not taken, f"{folder} has {listing(taken)}, and is no cross-validation's. Choose another --workdir.")
    check_new_data([experiment])
    stored.begin(folds)
    return stored


def _chooses_its_model(experiment: Experiment) -> bool:
    """Whether folds might choose models that cannot be joined. The first fold then chooses for all."""
    data, model, method = experiment.settings.data, experiment.settings.model, experiment.method
    may_flip = data.flips == model.test_flips == "auto" and bool(model.pretrained)
    return bool(shortlist(experiment)) or may_flip or method.discovery is not None


def _like(first: Run, experiment: Experiment) -> Experiment:
    model, chosen = first.settings.model, Experiment.parse(first.record.config)
    keys = {f"model.{name}": getattr(model, name) for name in ("image_size", "test_flips")}
    if experiment.settings.model.pretrained == AUTO_BACKBONE:
        keys["model.pretrained"] = model.pretrained
    keyed = experiment.with_keys(keys | {"data.flips": first.settings.data.flips})
    return dataclasses.replace(keyed, method_name=chosen.method_name, method=chosen.method)


def _concluded(stored: CrossValidation, experiment: Experiment) -> Run:
    """The ensemble's results are written last, so they mark the end."""
    for run in filter(lambda each: each.begun, [*stored.folds, stored.ensemble]):
        run.follow_data(experiment.settings.data)
    datasets = [own_dataset(run) for run in stored.folds]
    written = all((stored.folder / name).exists() for name in (run_folder.PREDICTIONS, WRONG_LABELS, WRONG_LABELS_PAGE))
    if written and stored.ensemble.finished:
        return stored.ensemble
    folds = [
        Fold(run, each, ReportedRun(run.folder).scored(each)) for run, each in zip(stored.folds, datasets, strict=True)
    ]
    table = out_of_fold(folds)
    write_csv(stored.folder / run_folder.PREDICTIONS, to_columns(table, ("path", "domain", "label", "group", "fold")))
    write_wrong_labels(stored.folder, table, datasets[0])
    return stored.ensemble if stored.ensemble.finished else write_ensemble(stored.ensemble.folder, folds)
