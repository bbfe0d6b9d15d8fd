"""Which runs a sweep has."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pdg_jax.config import flatten
from pdg_jax.data.readers.benchmarks import for_seed
from pdg_jax.data.readers.sources import anchored
from pdg_jax.errors import listing, require, unknown
from pdg_jax.files.storage import fingerprint
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.listing import Job
from pdg_jax.sweeps.studies import Variant

RULES = ("validation", "leave_one_out", "oracle")
MOST_RUNS = 100_000

Loader = Callable[[str, Mapping[str, Any]], ConfigDict]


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
    size = len(variants) * len(targets) * len(seeds) * len(settings)
    require(size <= MOST_RUNS, f"A sweep has at most {MOST_RUNS:,} runs.")

    for seed, (target, sources), variant in itertools.product(seeds, targets.items(), variants):
        known = keys[variant.name]
        given, *points = ({key: each[key] for key in each if key in known} for each in (overrides, *settings))
        curve = [variant.curve, variant.axis, variant.overrides[variant.axis]] if variant.curve else None
        extra = ["", *sources] if rule == "leave_one_out" else [""]
        for point, also in itertools.product({fingerprint(each): each for each in points}.values(), extra):
            place = {"seed": seed, "data.target": ",".join(filter(None, (*target, also)))}
            tracked = {} if rule == "validation" else {"train.track_targets": True, "train.patience": 0}
            experiment = Experiment.parse(load(variant.method, given | point | variant.overrides | place | tracked))
            if rule != "validation":
                _check_rule(rule, experiment)
            data = for_seed(anchored(experiment.settings.data), seed, given=given | point)
            experiment = dataclasses.replace(experiment, settings=dataclasses.replace(experiment.settings, data=data))
            yield Job(variant.name, list(target), seed, point, also, curve), experiment


def _check_rule(rule: str, experiment: Experiment) -> None:
    name, swad = experiment.method_name, experiment.settings.train.average == "swad"
    require(experiment.method.takes_steps, f"{name} has no steps for --rule {rule} to select. Sweep it separately.")
    require(not swad, f"SWAD selects its own steps on source validation, so it cannot follow --rule {rule}.")
