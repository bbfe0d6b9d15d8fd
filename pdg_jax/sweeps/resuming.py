"""What a sweep has left to run, and whether that can be compared with the runs that its folder already holds."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.config import DataConfig, flatten
from pdg_jax.errors import bullets, require
from pdg_jax.files.copies import url_of
from pdg_jax.inference.earlier_model import load_start
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_data import own_collection
from pdg_jax.runs.run_start import architecture_of, check_method, is_free, run_to_resume
from pdg_jax.store.listing import Configs
from pdg_jax.store.run import Run
from pdg_jax.sweeps import plan
from pdg_jax.sweeps.continuity import Begun
from pdg_jax.sweeps.launch import PendingRun
from pdg_jax.sweeps.studies import SHARED, Variant

log = logging.getLogger(__name__)


def configs_of(
    load: plan.Loader,
    variants: Sequence[Variant],
    overrides: Mapping[str, Any],
    resolved: Callable[[str, Experiment], Experiment],
) -> Configs:
    def config_of(variant: Variant) -> dict[str, Any]:
        known = flatten(load(variant.method, {}).to_dict())
        given = {key: value for key, value in overrides.items() if key in known}
        values = flatten(
            resolved(variant.name, Experiment.parse(load(variant.method, given | variant.overrides))).plain()
        )
        return {key: values[key] for key in values if not is_free(key) and key not in ("seed", "data.target")}

    shared = {key: value for key, value in config_of(SHARED).items() if not key.startswith("method.")}
    return {SHARED.name: shared} | {variant.name: config_of(variant) for variant in variants}


def unfinished(folder: Path, experiments: Mapping[Path, Experiment], configs: Configs) -> list[PendingRun]:
    """Refuses a folder of other settings, weights or data."""
    begun = Begun.read(folder)
    _check_configs(begun, configs)
    _check_starts(begun, experiments, configs)
    checked = set()

    def check_data(run: Run, data: DataConfig) -> None:
        key = (_deciding_the_images(data), run.settings.model.image_size, run.record.fingerprints.data)
        if key not in checked:
            own_collection(run, data)
            checked.add(key)
        run.follow_data(data)

    now = next(iter(experiments.values())).settings.data
    for job, run in begun.runs:
        if run.folder not in experiments and not any(map(is_free, job.settings)):
            check_data(run, _moved(run, now))
    for place, experiment in experiments.items():
        if resumed := run_to_resume(place, experiment):
            check_data(resumed, experiment.settings.data)
    if not all(Run(place).begun for place in experiments):
        for reason in {run.record.unlike_new_runs for _, run in begun.runs} - {""}:
            log.warning("For a comparison on equal terms, use another --workdir than %s. %s", folder, reason)
    return [
        PendingRun(place, each.plain(), url_of(place)) for place, each in experiments.items() if not Run(place).finished
    ]


def _check_starts(begun: Begun, experiments: Mapping[Path, Experiment], configs: Configs) -> None:
    """The backbone and the method's code must be those of the runs that have begun."""
    has_new_runs, checked = not all(Run(place).begun for place in experiments), set()
    for job, run in begun.runs:
        if run.folder in experiments:
            check_method(run, experiments[run.folder].method)
            source = experiments[run.folder].settings.model.pretrained
        elif "model.pretrained" not in job.settings:
            source = configs.get(job.variant, configs[SHARED.name])["model.pretrained"]
        else:
            continue
        model = dataclasses.replace(run.settings.model, pretrained=source)
        if (key := (model, architecture_of(run), run.record.fingerprints.weights)) not in checked:
            checked.add(key)
            load_start(model, run)
            require(
                not has_new_runs or load_start(model).weights.architecture == architecture_of(run),
                f"New runs would read model.pretrained as another architecture than {run.folder} did, so the sweep "
                "would compare two backbones. Start it again in another --workdir.",
            )


def check_reading(begun: Begun, data: DataConfig) -> None:
    """If the runs need `data.levels` to read their folders again, says so before the targets are looked for."""
    for job, run in begun.runs[:1]:
        if run.record.folder_levels and not any(map(is_free, job.settings)):
            own_collection(run, _moved(run, data))


def _moved(run: Run, now: DataConfig) -> DataConfig:
    """A run's own way of reading its data, in the place where they now lie."""
    moved = dataclasses.replace(run.settings.data, **now.location())
    return moved if run.record.folder_levels else dataclasses.replace(moved, levels=run.settings.data.levels)


def _deciding_the_images(data: DataConfig) -> DataConfig:
    """Only a benchmark may list other images for another target."""
    return data if data.benchmark else dataclasses.replace(data, target="")


def _check_configs(begun: Begun, configs: Configs) -> None:
    """The backbone may have moved, so it is compared by its fingerprint and not here by its name."""
    variants = {name for job, _ in begun.runs for name in (SHARED.name, job.variant)}
    changed = dict.fromkeys(
        f"{key} was {before[key]!r}, and is now {value!r}"
        for variant, before in begun.configs.items()
        if variant in variants
        for key, value in configs.get(variant, {}).items()
        if before.get(key, value) != value and key != "model.pretrained"
    )
    require(
        not changed,
        f"{begun.folder} holds runs of another config, which the report would mix with these. "
        f"Choose another --workdir, or undo:{bullets(changed)}",
    )
