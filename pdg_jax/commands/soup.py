"""`soup`: the mean of several runs' weights, as a finished run of its own."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pdg_jax.config import Settings, flatten, parse_section
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import listing, require
from pdg_jax.files.arguments import readable
from pdg_jax.files.paths import check_path
from pdg_jax.inference.assessment import own_dataset
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store import run_folder
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.seen import Seen
from pdg_jax.store.workdir import holding, publish
from pdg_jax.training.finish import finish

# What gives the runs one start, one split and one model.
SHARED = (
    *("seed", "fingerprints.", "predictor.", "training_images.", "train.warm_start", "train.probe_c"),
    *("data.target", "data.split", "data.validation_", "split.uses"),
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
    folders = [readable(run, "RUN") for run in runs]
    require(len(folders) > 1, "A soup needs two runs or more.")
    records = [run_folder.read_record(folder) for folder in folders]
    for folder, record in zip(folders, records, strict=True):
        _check(folder, record, records[0])
    sections = run_folder.resolved_config(records[0])
    settings = parse_section(Settings, {name: each for name, each in sections.items() if name != "method"})

    with holding(out, "--out") as target:
        _make_room(target)
        dataset = own_dataset(folders[0], records[0], settings.data)
        enable_compilation_cache()
        total: dict[str, Any] = {}
        for folder in folders:
            trained = TrainedModel.open(folder, reading_settings({}, records[0], {})[1], Calibration())
            total = {name: total.get(name, 0) + value for name, value in trained.params.items()}
        mean = {name: value / len(folders) for name, value in total.items()}
        kept = {key: records[0][key] for key in ("requested", "predictor", "training_images", "fingerprints")}
        kept |= {
            key: value
            for key, value in records[0].items()
            if key in (run_folder.EARLIER_MODEL, run_folder.SPLIT, "notes")
        }
        run_folder.write_record(target, sections, **kept, soup=len(folders))
        with contextlib.closing(Checkpoints(target, writing=True)) as checkpoints:
            checkpoints.save(trained.step, {}, {"finished": True, "selected_step": trained.step}, selected=mean)
        averaged = dataclasses.replace(trained, params=mean)
        seen_earlier = list(map(Seen.read, folders)) if run_folder.EARLIER_MODEL in kept else []
        results = finish(target, records[0], settings, averaged, dataset, seen_earlier)
        publish(target)
        return results


def _make_room(target: Path) -> None:
    """A soup that was stopped before its end is made again."""
    taken = {name for name in (run_folder.RECORD, run_folder.LISTING, run_folder.RESULTS) if (target / name).exists()}
    if taken == {run_folder.RECORD} and "soup" in run_folder.read_record(target):
        shutil.rmtree(target / "checkpoints", ignore_errors=True)
    else:
        require(not taken, f"{target} already holds a run or a sweep. Choose another --out.")
        run_folder.require_no_own_files(target, "--out")


def _check(folder: Path, record: dict[str, Any], first: dict[str, Any]) -> None:
    require((folder / run_folder.RESULTS).exists(), f"{folder} has not finished.")
    own, other = flatten(record), flatten(first)
    differing = sorted(key for key in own | other if key.startswith(SHARED) and own.get(key) != other.get(key))
    require(
        not differing,
        f"The runs of a soup share their start, their split and their model, but {folder} differs in "
        f"{listing(differing)}. Vary the rates, the augmentation or the steps instead.",
    )
    require(
        own.get("predictor.method.domains") != "discovered",
        f"The prompts of {folder} stand for clusters of its own, so they cannot be averaged with another run's.",
    )
