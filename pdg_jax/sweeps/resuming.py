"""Resuming or extending a sweep: what new runs take from those that have begun, and what must not have changed."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.config import AUTO, DataConfig, TrainConfig, flatten
from pdg_jax.data.findings import settle
from pdg_jax.errors import bullets, require
from pdg_jax.inference.earlier_model import load_start, with_inherited
from pdg_jax.pretrained.default import AUTO_BACKBONE, is_a_default
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_data import own_collection
from pdg_jax.runs.run_start import architecture_of, check_method, is_free, run_to_resume
from pdg_jax.store.listing import Configs, Job, read_listing
from pdg_jax.store.records import pins_that_apply
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import LISTING
from pdg_jax.sweeps import plan
from pdg_jax.sweeps.launch import PendingRun
from pdg_jax.sweeps.studies import SHARED, Variant
from pdg_jax.training.new_data import new_dataset
from pdg_jax.urls import url_of

log = logging.getLogger(__name__)


class Begun:
    """The jobs and configs that a sweep's folder lists, and the runs that have begun. There may be none."""

    def __init__(self, folder: Path) -> None:
        listing = read_listing(folder) if (folder / LISTING).exists() else None
        self.folder, self._warned = folder, set[str]()
        self.jobs, self.configs = (listing.jobs, listing.configs) if listing else ([], {})
        self.runs = [(job, run) for job in self.jobs if (run := Run(folder / job.folder)).begun]

    @property
    def budget(self) -> str | None:
        """Their `train.budget`."""
        return self.configs.get(SHARED.name, {}).get("train.budget", "auto") if self.runs else None

    @property
    def default_backbone(self) -> dict[str, Any]:
        """For `model.pretrained=auto`: the key that keeps a sweep on one backbone when it resumes on other devices."""
        names = (run.settings.model.pretrained for job, run in self.runs if "model.pretrained" not in job.settings)
        return {"model.pretrained": name} if is_a_default(name := next(names, "")) else {}

    def with_pinned(self, variant: str, experiment: Experiment, given: Collection[str]) -> Experiment:
        """Keys that the command has `given` are not pinned, so a change in them is refused later."""
        pinned = (pin for _, run in self.runs for pin in run.record.pinned if pin.key not in given)
        stored = self.configs.get(variant) or self.configs.get(SHARED.name, {})
        pins = pins_that_apply(pinned, stored, flatten(experiment.plain()))
        for pin in pins:
            if pin.warning and pin.key not in self._warned:
                self._warned.add(pin.key)
                log.warning("%s %s Its new runs too get %s=%s.", self.folder, pin.warning, pin.key, pin.value)
        return experiment.with_keys({pin.key: pin.value for pin in pins})

    def with_same_batches(self, planned: Sequence[tuple[Job, Experiment]]) -> list[tuple[Job, Experiment]]:
        """Each run takes the batch and steps of one that it is compared with, though the devices may have changed."""
        if self.budget in (None, "auto"):
            return list(planned)
        by_run, by_comparison = {}, dict[str, TrainConfig]()
        for job, run in self.runs:
            # A probe's one step says nothing about the budget.
            if run.settings.train.steps > 1:
                by_run[job.folder] = run.settings.train
                by_comparison.setdefault(job.comparison, run.settings.train)

        def with_batch(job: Job, experiment: Experiment) -> Experiment:
            train, chosen = experiment.settings.train, by_run.get(job.folder) or by_comparison.get(job.comparison)
            if not chosen or not experiment.method.takes_steps or train.batch_size != AUTO or train.is_timed:
                return experiment
            names = ["batch_size", "steps"] if train.steps == train.epochs == AUTO else ["batch_size"]
            return experiment.with_keys({f"train.{name}": getattr(chosen, name) for name in names})

        return [(job, with_batch(job, experiment)) for job, experiment in planned]


def configs_of(
    load: plan.Loader,
    variants: Sequence[Variant],
    overrides: Mapping[str, Any],
    resolved: Callable[[str, Experiment], Experiment],
) -> Configs:
    def config_of(variant: Variant) -> dict[str, Any]:
        known = flatten(load(variant.method, {}).to_dict())
        given = {key: value for key, value in overrides.items() if key in known}
        experiment = Experiment.parse(load(variant.method, given | variant.overrides))
        values = flatten(resolved(variant.name, experiment).plain())
        return {key: values[key] for key in values if not is_free(key) and key not in ("seed", "data.target")}

    shared = {key: value for key, value in config_of(SHARED).items() if not key.startswith("method.")}
    return {SHARED.name: shared} | {variant.name: config_of(variant) for variant in variants}


def unfinished(folder: Path, experiments: Mapping[Path, Experiment], configs: Configs) -> list[PendingRun]:
    """Refuses a folder of other settings, weights or data."""
    begun, has_new_runs, checked = Begun(folder), not all(Run(place).begun for place in experiments), set()
    _check_configs(begun, configs)
    _check_starts(begun, experiments, configs, has_new_runs)

    def check_data(run: Run, data: DataConfig) -> None:
        # Only a benchmark may list other images for another target.
        images = data if data.benchmark else dataclasses.replace(data, target="")
        if (key := (images, run.settings.model.image_size, run.record.fingerprints.data)) not in checked:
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
    if has_new_runs:
        for reason in {run.record.unlike_new_runs for _, run in begun.runs} - {""}:
            log.warning("For a comparison on equal terms, use another --workdir than %s. %s", folder, reason)
    return [PendingRun(at, each.plain(), url_of(at)) for at, each in experiments.items() if not Run(at).finished]


def _check_starts(begun: Begun, experiments: Mapping[Path, Experiment], configs: Configs, has_new_runs: bool) -> None:
    """The backbone and the method's code must be those of the runs that have begun."""
    checked = set()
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
    """The run's own data settings, with the data's current location."""
    moved = dataclasses.replace(run.settings.data, **now.location())
    return moved if run.record.folder_levels else dataclasses.replace(moved, levels=run.settings.data.levels)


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


def check_new_data(experiments: Iterable[Experiment]) -> None:
    """Reports the errors in all these runs' data at once. It prepares their images, after checking their weights."""
    distinct = {
        (each.settings.data, each.settings.model.pretrained, each.settings.model.image_size): each
        for each in experiments
    }
    models = {(each.settings.model.pretrained, each.settings.model.image_size): each for each in distinct.values()}
    for (backbone, _), each in models.items():
        if backbone not in ("", AUTO_BACKBONE):  # The default depends on the device that a run will get.
            load_start(each.settings.model)
    findings = (finding for each in distinct.values() for finding in new_dataset(with_inherited(each).settings)[1])
    settle({finding.message: finding for finding in findings}.values())
