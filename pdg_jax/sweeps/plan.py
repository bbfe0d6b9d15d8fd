"""Which runs a sweep has, and `sweep.json`, which lists them for the report."""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pdg_jax.config import flatten
from pdg_jax.data.readers.benchmarks import for_seed
from pdg_jax.data.readers.sources import anchored
from pdg_jax.errors import listing, require, unknown
from pdg_jax.files.storage import fingerprint, read_versioned, require_keys, write_json
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.run_folder import LISTING, RECORD
from pdg_jax.sweeps.studies import Variant

KIND, VERSION = "sweep", 2
RULES = ("validation", "leave_one_out", "oracle")
MOST_RUNS = 100_000

Loader = Callable[[str, Mapping[str, Any]], ConfigDict]
# Each variant's dotted keys, before the grid, the target and the seed are applied.
Configs = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Job:
    """One run. The selection rule chooses among the jobs that share a variant, a target and a seed."""

    variant: str
    # The held-out domains.
    targets: list[str]
    seed: int
    settings: dict[str, str]
    # For the leave-one-out rule: a source that this run holds out as well.
    also_held_out: str
    # A variant on a curve: its name, its key and this variant's value.
    curve: list[Any] | None

    @property
    def target(self) -> str:
        return ",".join(self.targets)

    @property
    def comparison(self) -> str:
        """The same for the runs that differ only in their method and its keys."""
        shared = {key: value for key, value in self.settings.items() if not key.startswith("method.")}
        return fingerprint([self.targets, self.also_held_out, self.seed, shared])

    @property
    def folder(self) -> str:
        parts = [self.variant, self.target or "all", f"seed{self.seed}"]
        if self.also_held_out:
            parts.append(f"without-{self.also_held_out}")
        plain = [re.sub(r"[^a-z0-9_.=+-]+", "-", part.lower())[-40:] for part in parts]
        if self.settings or plain != parts:
            # A digest tells apart what the plain name cannot.
            plain.append(fingerprint([parts, self.settings])[:8])
        return "--".join(plain).lstrip(".")


# The key of each of a job's fields in sweep.json.
STORED_NAMES = {each.name: each.name for each in dataclasses.fields(Job)} | {"variant": "arm"}


def settings_to_try(grid: Mapping[str, Sequence[Any]], draws: int) -> list[dict[str, str]]:
    """All of the grid, or `draws` of its points. More draws keep the earlier ones."""
    size = math.prod(map(len, grid.values()))
    require(size, "Each --grid needs values, as in --grid optim.lr=1e-5,5e-5")
    require(draws == 0 or (grid and draws > 0), "--random N draws N settings from --grid.")
    require(min(draws or size, size) <= MOST_RUNS, f"The grid has {size:,} points. Draw some with --random N.")
    if not draws:
        return [dict(zip(grid, map(str, point), strict=True)) for point in itertools.product(*grid.values())]
    rng, drawn = random.Random(0), dict[tuple[int, ...], None]()
    while len(drawn) < min(draws, size):
        drawn[tuple(int(rng.random() * len(values)) for values in grid.values())] = None
    return [{key: str(grid[key][at]) for key, at in zip(grid, point, strict=True)} for point in drawn]


def plan_jobs(
    load: Loader,
    variants: Sequence[Variant],
    targets: Mapping[tuple[str, ...], Sequence[str]],
    seeds: Sequence[int],
    settings: Sequence[dict[str, str]],
    overrides: Mapping[str, Any],
    rule: str,
) -> Iterator[tuple[Job, Experiment]]:
    """`targets` gives each target's source domains. A `method.*` key applies to the methods that have it."""
    keys = {variant.name: flatten(load(variant.method, {}).to_dict()) for variant in variants}
    for key in (*overrides, *settings[0]):
        if not any(key in known for known in keys.values()):
            raise unknown("config key", key, [name for known in keys.values() for name in known])
    fixed = {"seed", "data.target", *overrides, *(key for variant in variants for key in variant.overrides)}
    varied = [key for key in settings[0] if key in fixed]
    require(not varied, f"--grid cannot vary {listing(varied)}, which another flag sets.")
    require(
        len(variants) * len(targets) * len(seeds) * len(settings) <= MOST_RUNS,
        f"A sweep has at most {MOST_RUNS:,} runs.",
    )

    for seed, (target, sources), variant in itertools.product(seeds, targets.items(), variants):
        own = [
            {key: value for key, value in each.items() if key in keys[variant.name]} for each in (overrides, *settings)
        ]
        curve = [variant.curve, variant.axis, variant.overrides[variant.axis]] if variant.curve else None
        extra = ["", *sources] if rule == "leave_one_out" else [""]
        for point, also in itertools.product({fingerprint(each): each for each in own[1:]}.values(), extra):
            place = {"seed": seed, "data.target": ",".join(filter(None, (*target, also)))}
            tracked = {} if rule == "validation" else {"train.track_targets": True, "train.patience": 0}
            experiment = Experiment.parse(load(variant.method, own[0] | point | variant.overrides | place | tracked))
            data = anchored(experiment.settings.data)
            data = for_seed(data, seed, given=own[0] | point)
            _check_rule(rule, experiment, len(sources))
            experiment = dataclasses.replace(experiment, settings=dataclasses.replace(experiment.settings, data=data))
            yield Job(variant.name, list(target), seed, point, also, curve), experiment


def _check_rule(rule: str, experiment: Experiment, sources: int) -> None:
    method, name = experiment.method, experiment.method_name
    if rule != "validation":
        require(method.takes_steps, f"{name} has no steps for --rule {rule} to follow. Give it a sweep of its own.")
        require(
            experiment.settings.train.average != "swad",
            f"SWAD chooses its own steps by source validation, so it cannot follow --rule {rule}.",
        )
    require(
        rule != "leave_one_out" or sources > method.min_domains,
        f"{name} needs {method.min_domains} source domain(s), and --rule leave_one_out one more. There are {sources}.",
    )


def read_listing(folder: Path) -> tuple[str, list[Job]]:
    """The selection rule, and every run that any command has planned here."""
    stored = read_versioned(folder / LISTING, KIND, VERSION)
    cure = "Delete it, and repeat the command that made the sweep."
    require_keys(stored, {"rule": str, "runs": list, "configs": dict}, folder / LISTING, cure)
    for each in stored["runs"]:
        require_keys(each, dict.fromkeys(STORED_NAMES.values(), object), folder / LISTING, cure)
    return stored["rule"], [Job(**{name: each[key] for name, key in STORED_NAMES.items()}) for each in stored["runs"]]


def begun_jobs(folder: Path) -> list[Job]:
    listed = read_listing(folder)[1] if (folder / LISTING).exists() else []
    return [job for job in listed if (folder / job.folder / RECORD).exists()]


def read_configs(folder: Path) -> Configs:
    return read_versioned(folder / LISTING, KIND, VERSION)["configs"]


def write_listing(folder: Path, rule: str, jobs: Sequence[Job], configs: Configs) -> None:
    """Adds to the list, so that a sweep can be widened."""
    if (folder / LISTING).exists():
        before, earlier = read_listing(folder)
        require(before == rule, f"{folder} holds a sweep by the rule {before}. Choose another --workdir.")
        jobs, configs = [*earlier, *jobs], read_configs(folder) | configs
    runs = {
        job.folder: {"folder": job.folder} | {key: getattr(job, name) for name, key in STORED_NAMES.items()}
        for job in jobs
    }
    content = {"rule": rule, "runs": list(runs.values()), "configs": configs}
    write_json(folder / LISTING, {"format": KIND, "format_version": VERSION, **content})
