"""`train`: a config to a run folder and its results."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from pdg_jax.config import flatten
from pdg_jax.data.checks.findings import cheap_findings
from pdg_jax.data.dataset import Collection
from pdg_jax.data.readers.sources import anchored
from pdg_jax.devices.hardware import join_cluster
from pdg_jax.files.storage import fingerprint
from pdg_jax.runs import run_folder
from pdg_jax.runs.experiment import Experiment

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Trains, or resumes `workdir`, and returns what `results.json` holds.

    With no `workdir`, the folder is under `runs/` and named after the config, so that the same call resumes it.
    """
    experiment = Experiment.parse(config)
    settings = dataclasses.replace(experiment.settings, data=anchored(experiment.settings.data))
    experiment = dataclasses.replace(experiment, settings=settings)
    run = Path(workdir).expanduser() if workdir else _default_folder(experiment)
    join_cluster(settings.runtime)
    with run_folder.holding(run) if jax.process_index() == 0 else contextlib.nullcontext():
        record = run_folder.earlier_record(run, experiment.plain())
        dataset = Collection.load(settings.data, settings.model.image_size).split(settings.data, settings.seed)
        for finding in cheap_findings(dataset):
            log.warning("%s %s", finding.message, finding.advice)

        # Only now, so that faults in the data are reported without waiting for Orbax and the rest to load.
        from pdg_jax.training.run import train_run

        return train_run(run, experiment, dataset, record)


def _default_folder(experiment: Experiment) -> Path:
    deciding = {key: value for key, value in flatten(experiment.plain()).items() if not run_folder.is_free(key)}
    digest = fingerprint([deciding, experiment.settings.data.path])[:8]
    return Path("runs", f"{type(experiment.method).__name__.lower()}-{digest}")
