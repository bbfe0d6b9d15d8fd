"""What a sweep has left to run, and whether that can be compared with the runs that its folder already holds."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.config import AUTO, DataConfig, ModelConfig, flatten, parse_section
from pdg_jax.errors import bullets, require
from pdg_jax.files.copies import url_of
from pdg_jax.inference.earlier_model import load_start
from pdg_jax.models.architecture import AnyArchitecture
from pdg_jax.pretrained.default import is_a_default
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_data import is_of_first_release, own_collection, predates_errata
from pdg_jax.runs.run_start import architecture_of, check_backbone, check_method
from pdg_jax.store import run_folder
from pdg_jax.sweeps import plan
from pdg_jax.sweeps.launch import PendingRun
from pdg_jax.sweeps.studies import SHARED, Variant

log = logging.getLogger(__name__)


def configs_of(
    load: plan.Loader,
    variants: Sequence[Variant],
    overrides: Mapping[str, Any],
    settled: Callable[[str, Experiment], Experiment],
) -> plan.Configs:
    def config_of(variant: Variant) -> dict[str, Any]:
        known = flatten(load(variant.method, {}).to_dict())
        given = {key: value for key, value in overrides.items() if key in known}
        values = flatten(
            settled(variant.name, Experiment.parse(load(variant.method, given | variant.overrides))).plain()
        )
        return {
            key: values[key] for key in values if not run_folder.is_free(key) and key not in ("seed", "data.target")
        }

    shared = {key: value for key, value in config_of(SHARED).items() if not key.startswith("method.")}
    return {SHARED.name: shared} | {variant.name: config_of(variant) for variant in variants}


def unfinished(folder: Path, experiments: Mapping[Path, Experiment], configs: plan.Configs) -> list[PendingRun]:
    """Refuses a folder of other settings or data."""
    begun = plan.begun_jobs(folder)
    if begun:
        _check_configs(folder, configs, {SHARED.name, *(job.variant for job in begun)})

    checked = set()

    def check_data(run: Path, record: dict[str, Any], data: DataConfig) -> None:
        key = (_deciding_the_images(data), record["model"]["image_size"], record["fingerprints"]["data"])
        if key not in checked:
            own_collection(run, record, data)
            checked.add(key)
        run_folder.follow_data(run, record, data)

    @functools.cache
    def backbone_of(model: ModelConfig, begun_as: AnyArchitecture | None) -> tuple[AnyArchitecture, str]:
        weights, tensors, _ = load_start(model, begun_as)
        return weights.architecture, tensors

    for job in begun:
        run, stored = folder / job.folder, run_folder.read_record(folder / job.folder)
        if run in experiments:
            check_backbone(run, stored, *backbone_of(experiments[run].settings.model, architecture_of(stored)))
            check_method(run, stored, experiments[run].method)
            require(
                all((each / run_folder.RECORD).exists() for each in experiments)
                or backbone_of(experiments[run].settings.model, None)[0] == architecture_of(stored),
                f"The release that began {run} misread its weights, and new runs would read them correctly, so the "
                "sweep would compare two backbones. Start it again in another --workdir.",
            )
        elif "model.pretrained" not in job.settings:
            moved = {"pretrained": configs.get(job.variant, configs[SHARED.name])["model.pretrained"]}
            model = parse_section(ModelConfig, stored["model"] | moved)
            check_backbone(run, stored, *backbone_of(model, architecture_of(stored)))

    now = next(iter(experiments.values())).settings.data
    for job in begun:
        if folder / job.folder not in experiments and not any(map(run_folder.is_free, job.settings)):
            stored = run_folder.read_record(folder / job.folder)
            check_data(folder / job.folder, stored, _moved(stored, now))

    for run, experiment in experiments.items():
        if record := run_folder.earlier_record(run, experiment.plain()):
            check_data(run, record, experiment.settings.data)
    if len(begun) < len({*experiments, *(folder / job.folder for job in begun)}):
        _warn_of_earlier_selection(folder, begun)
    return [
        PendingRun(run, each.plain(), url_of(run))
        for run, each in experiments.items()
        if not (run / run_folder.RESULTS).exists()
    ]


def _warn_of_earlier_selection(folder: Path, begun: Sequence[plan.Job]) -> None:
    for record in (run_folder.read_record(folder / job.folder) for job in begun):
        asked, train = record["requested"]["train"], record["train"]
        left_open = asked["eval_every"] == AUTO and train["average"] == "moving" and train["select"] == "validation"
        if is_of_first_release(record) and left_open:
            log.warning(
                "An earlier release began %s. Its runs kept the best of several evaluations, even one from before "
                "averaging began; new runs do not. For a comparison on equal terms, use another --workdir.",
                folder,
            )
            return


def check_reading(folder: Path, data: DataConfig) -> None:
    """Refuses a sweep of the first release whose data are now read otherwise, before its targets are looked for."""
    for job in plan.begun_jobs(folder)[:1]:
        record = run_folder.read_record(folder / job.folder)
        if is_of_first_release(record) and not any(map(run_folder.is_free, job.settings)):
            own_collection(folder / job.folder, record, _moved(record, data))


def keys_of_earlier_runs(folder: Path, data: DataConfig) -> dict[str, Any]:
    """The keys that give new runs the labels of the runs that an earlier release left in the folder."""
    records = (run_folder.read_record(folder / job.folder) for job in plan.begun_jobs(folder))
    if data.benchmark != "retinopathy" or not any(map(predates_errata, records)):
        return {}
    log.warning("An earlier release began %s, so its new runs too go without Messidor-1's errata.", folder)
    return {"data.errata": False}


def gate_of_earlier_runs(folder: Path) -> dict[str, Any]:
    """The key that gives new runs the ungated prompts of the runs that an earlier release left in the folder."""
    if not any(
        run_folder.predates_gate(run_folder.read_record(folder / job.folder)) for job in plan.begun_jobs(folder)
    ):
        return {}
    log.warning("An earlier release began %s, so its new runs too go without method.gate.", folder)
    return {"method.gate": False}


def backbone_of_earlier_runs(folder: Path) -> dict[str, Any]:
    """For `model.pretrained=auto`: the key that keeps a sweep on one backbone when it goes on with other devices."""
    jobs = (job for job in plan.begun_jobs(folder) if "model.pretrained" not in job.settings)
    names = (run_folder.read_record(folder / job.folder)["model"]["pretrained"] for job in jobs)
    name = next(names, "")
    return {"model.pretrained": name} if is_a_default(name) else {}


def _moved(record: dict[str, Any], now: DataConfig) -> DataConfig:
    """A run's own way of reading its data, in the place where they now lie."""
    moved = parse_section(DataConfig, record["data"] | run_folder.whereabouts(now))
    return moved if is_of_first_release(record) else dataclasses.replace(moved, levels=record["data"]["levels"])


def _deciding_the_images(data: DataConfig) -> DataConfig:
    """Only a benchmark may list other images for another target."""
    return data if data.benchmark else dataclasses.replace(data, target="")


def _check_configs(folder: Path, configs: plan.Configs, begun: set[str]) -> None:
    """The backbone may have moved, so it is compared by its fingerprint and not here by its name."""
    changed = dict.fromkeys(
        f"{key} was {before[key]!r}, and is now {value!r}"
        for variant, stored in plan.read_configs(folder).items()
        if variant in begun
        for before in [run_folder.IMPLIED_KEYS | stored]
        for key, value in configs.get(variant, {}).items()
        if before.get(key, value) != value and key != "model.pretrained"
    )
    require(
        not changed,
        f"{folder} holds runs of another config, which the report would mix with these. "
        f"Choose another --workdir, or undo:{bullets(changed)}",
    )
