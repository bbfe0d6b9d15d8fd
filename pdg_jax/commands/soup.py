"""`soup`: the mean of several runs' weights, as a finished run of its own."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdg_jax.config import flatten
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.arguments import readable
from pdg_jax.files.paths import check_path
from pdg_jax.inference.predictor import VIEWS
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store import run_folder
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import ProgressRecord, RunRecord
from pdg_jax.store.run import Run
from pdg_jax.store.workdir import holding, publish
from pdg_jax.training.debiasing import with_stored_offsets, write_offsets
from pdg_jax.training.finish import finish

# The keys that fix a run's initial weights, split and model. Test-time flips may differ, as the augmentation may.
SHARED = (
    *("seed", "fingerprints.", "predictor.", "training_images.", "train.warm_start", "train.probe_c", "train.debias"),
    *("data.target", "data.split", "data.validation_", "data.confounders", "split.uses"),
)


def soup(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> dict[str, Any]:
    """Averages the weights of finished runs, and scores the mean as a run of its own.

    Args:
        runs: Folders of runs that share a seed, a split and a model. They may differ in how they trained.
        out: The new run's folder.

    Returns:
        What its `results.json` holds.

    Example:
        >>> import pdg_jax
        >>> list(pdg_jax.soup(["runs/demo", "runs/sweep/erm--poster--seed0"], "runs/soup")["targets"])
        ['poster']
    """
    require(not isinstance(runs, str | os.PathLike), "A soup needs a list of two runs or more, not one path.")
    check_path(out, "--out")
    parts = [Run(readable(run, "RUN")) for run in runs]
    require(len(parts) > 1, "A soup needs two runs or more.")
    for part in parts:
        _check(part, parts[0])
    record = _record_of_soup(parts)

    with holding(out, "--out") as target:
        _clear_target(target)
        dataset = with_stored_offsets(own_dataset(parts[0]), parts[0])
        if dataset is None:
            raise UserError(f"{parts[0].folder / run_folder.OFFSETS} is missing or damaged. {run_folder.FINISH_AGAIN}")
        enable_compilation_cache()
        total: dict[str, Any] = {}
        for part in parts:
            trained = TrainedModel.open(part, parts[0].runtime, Calibration())
            total = {name: total.get(name, 0) + value for name, value in trained.params.items()}
        mean = {name: value / len(parts) for name, value in total.items()}
        run = Run.begin(target, record)
        write_offsets(run, dataset)
        with Checkpoints(target, writing=True) as checkpoints:
            checkpoints.save(trained.step, {}, ProgressRecord(trained.step, finished=True), selected=mean)
        predictor = dataclasses.replace(trained.predictor, flips=record.predictor.flips)
        averaged = dataclasses.replace(trained, predictor=predictor, params=mean)
        results = finish(run, averaged, dataset, [part.seen() for part in parts] if record.earlier_model else [])
        publish(target)
        return results.to_json()


def _record_of_soup(parts: Sequence[Run]) -> RunRecord:
    """The first run's, but with only the test-time flips that every run has."""
    first, fewest = parts[0], min(parts, key=lambda part: len(VIEWS[part.predictor.flips]))
    settings = dataclasses.replace(
        first.settings,
        data=dataclasses.replace(first.settings.data, flips=fewest.settings.data.flips),
        model=dataclasses.replace(first.settings.model, test_flips=fewest.settings.model.test_flips),
    )
    return replace(first.record, settings=settings, predictor=fewest.predictor, soup=len(parts), machines=())


def _clear_target(target: Path) -> None:
    """Refuses a folder that is in use, unless it holds an interrupted soup."""
    taken = {name for name in (run_folder.RECORD, run_folder.LISTING, run_folder.RESULTS) if (target / name).exists()}
    if taken == {run_folder.RECORD} and Run(target).record.soup:
        shutil.rmtree(target / run_folder.CHECKPOINTS, ignore_errors=True)
    else:
        require(not taken, f"{target} already holds a run or a sweep. Choose another --out.")
        run_folder.require_no_own_files(target, "--out")


def _check(run: Run, first: Run) -> None:
    own, other = (flatten(each.record.to_json()) | {"predictor.flips": None} for each in (run, first))
    require(run.finished, f"{run.folder} has not finished.")
    require(not run.record.folds, f"{run.folder} is an ensemble, whose models cannot be averaged with others.")
    differing = sorted(key for key in own | other if key.startswith(SHARED) and own.get(key) != other.get(key))
    require(
        not differing,
        f"The runs of a soup share their start, their split and their model, but {run.folder} differs in "
        f"{listing(differing)}. Vary the rates, the augmentation or the steps instead.",
    )
    require(
        own.get("predictor.method.domains") != "discovered",
        f"The prompts of {run.folder} stand for clusters of its own, so they cannot be averaged with another run's.",
    )
