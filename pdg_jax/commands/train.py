"""`train`: a config to a run folder and its results."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from pdg_jax.config import Settings, flatten
from pdg_jax.data.checks.findings import cheap_findings
from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import settle
from pdg_jax.data.readers.sources import anchored
from pdg_jax.devices.cluster import join_cluster
from pdg_jax.devices.processes import gathered, require_shared_folder, together
from pdg_jax.devices.signals import stoppable
from pdg_jax.errors import UserError, require
from pdg_jax.files.copies import url_of
from pdg_jax.files.paths import check_path
from pdg_jax.files.storage import fingerprint, read_json
from pdg_jax.pretrained.default import AUTO_BACKBONE, ON_A_CPU
from pdg_jax.runs import run_folder
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.former_defaults import pinned_keys
from pdg_jax.runs.preparing import discard_handover, prepare_for
from pdg_jax.runs.run_data import own_collection
from pdg_jax.runs.workdir import following, holding, publish

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Trains a model, or resumes the run in `workdir`, and scores it on the held-out domains.

    Args:
        config: From `load_config` or `default_config`.
        workdir: The run's folder, on a disk or in a bucket. By default it is under `runs/` and named after the config,
            so that the same call resumes it.

    Returns:
        What the run's `results.json` holds: `selected_step`, `validation`, and `targets` by domain.

    Example:
        >>> import pdg_jax
        >>> config = pdg_jax.load_config("demo:erm", {"train.steps": 20, "model.image_size": 16})
        >>> list(pdg_jax.train(config, "runs/demo")["targets"])
        ['poster']
    """
    experiment = _anchored_experiment(config)
    given = workdir or _default_folder(experiment)
    check_path(given, "--workdir")
    with stoppable(lambda: join_cluster(experiment.settings.runtime)), contextlib.ExitStack() as stack:
        run = _entered(given, stack)
        results = _train_in(run, experiment)
        with together():
            if jax.process_index() == 0:
                publish(run)
                discard_handover(run)
        return results


def _entered(given: str | os.PathLike[str], stack: contextlib.ExitStack) -> Path:
    """Process 0 takes the folder first, so that the others read it as it then is."""
    first = jax.process_index() == 0
    with together():
        held = stack.enter_context(holding(given)) if first else None
    with together():
        run = held or stack.enter_context(following(given))
    in_bucket = gathered(url_of(run))
    require(len(set(in_bucket)) == 1, "The processes were given different folders. Give each the same --workdir.")
    if not in_bucket[0]:
        require_shared_folder(run)
    return run


def _train_in(run: Path, experiment: Experiment) -> dict[str, Any]:
    preparing = functools.partial(prepare_for, run)
    with together():
        record = run_folder.earlier_record(run, experiment.plain())
        if record:
            experiment = experiment.with_keys(pinned_keys(record, experiment.plain()))
        settings = experiment.settings
        if record:
            collection = own_collection(run, record, settings.data, preparing)
        else:
            collection = Collection.load(settings.data, settings.model.image_size, preparing)
        require(
            len(set(gathered(collection.fingerprint))) == 1,
            "The processes find different labels at data.path. Give each host the same data, or put them in a bucket.",
        )
    dataset = collection.split(settings.data, settings.seed)
    settle(cheap_findings(dataset))

    # Only now, so that faults in the data are reported without waiting for Orbax and the rest to load.
    from pdg_jax.evaluation.results import notes_on_metric
    from pdg_jax.training.run import train_run

    if record:
        for note in notes_on_metric(settings.train.metric, dataset.manifest.classes, dataset.manifest.ordered):
            log.warning("%s", note)
    return train_run(run, experiment, dataset, record)


def default_workdir(config: ConfigDict) -> Path:
    """Where `train` puts a run that is given no folder."""
    return _default_folder(_anchored_experiment(config))


def _anchored_experiment(config: ConfigDict) -> Experiment:
    experiment = Experiment.parse(config)
    settings = dataclasses.replace(experiment.settings, data=anchored(experiment.settings.data))
    return dataclasses.replace(experiment, settings=settings)


def _default_folder(experiment: Experiment) -> Path:
    """An earlier release had fewer keys to name its folder by. That folder serves while newer keys are unset."""
    if experiment.settings.model.pretrained == AUTO_BACKBONE:
        # One name on every device, and the one that `custom` had before its backbone followed the device.
        experiment = experiment.with_backbone(ON_A_CPU)
    values, name = flatten(experiment.plain()), type(experiment.method).__name__.lower()
    defaults = flatten(dataclasses.replace(experiment, settings=Settings(), method=type(experiment.method)()).plain())

    def named_by(keys: Container[str]) -> Path:
        deciding = {key: value for key, value in values.items() if key in keys and not run_folder.is_free(key)}
        where = [values["data.path"], values["data.sources"]] if values["data.sources"] else values["data.path"]
        return Path("runs", f"{name}-{fingerprint([deciding, where])[:8]}")

    for record in sorted(Path("runs").glob(f"{name}-*/{run_folder.RECORD}")):
        with contextlib.suppress(UserError, KeyError, TypeError, AttributeError):
            known = flatten(read_json(record)["requested"])
            # The recipe sets the gate, so the command that began an earlier run now does too.
            newer = [key for key in values.keys() - {*known, "method.gate"} if not run_folder.is_free(key)]
            if named_by(known) == record.parent and all(values[key] == defaults[key] for key in newer):
                return record.parent
    return named_by(values)
