"""The tables of `train.debias`: what it gains on the trap sets, and what it costs on ordinary data."""

import argparse
from typing import Any

import numpy as np
from scipy import stats

from measure.runs import PACS, SMALL_RUN, Row, train
from pdg_jax.data.readers.benchmarks.domainbed import PUBLISHED
from pdg_jax.data.readers.benchmarks.skin import ALL_ARTIFACTS, HAM_SOURCES

TRAP_RUN = SMALL_RUN | {"data.benchmark": "trap_sets", "data.skip_unreadable": True, "data.near_copies": False}
TRAP_RUN |= {"data.augmentation": "gentle", "train.metric": "auc", "train.batch_size": 12}
TRAP_RUN |= {"train.debias": "off", "train.minutes": 0}
VARIANTS: dict[str, dict[str, Any]] = {
    "auto": {"train.debias": "auto"},
    "artifacts": {"train.debias": "auto", "data.confounders": ",".join(ALL_ARTIFACTS)},
    "clusters": {"train.debias": "clusters"},
    "equal_domains": {"method.sampling": "balanced"},
    "ungated": {"method.gate": False},
    "mean_prompt": {"method.adapter": False},
}


def traps(flags: argparse.Namespace) -> list[Row]:
    """The recipe on the papers' trap sets, cut to the images at hand. A variant is a method and keys of `VARIANTS`."""
    rows = []
    for variant in flags.variants:
        method, *options = variant.split("+")
        keys = TRAP_RUN | {"model.image_size": flags.image_size}
        keys |= {"method.sampling": "pooled"} if method in ("erm", "probe") else {}
        keys |= {} if method == "probe" else {"train.steps": flags.steps}
        keys |= {key: value for option in options for key, value in VARIANTS[option].items()}
        row: Row = {"": variant}
        for bias in flags.biases:
            sets = {at: {"data.trap_bias": bias, "data.trap_repeat": at} for at in flags.repeats}
            runs = [
                train(flags, f"traps-{variant}-{bias}-{at}", f"custom:{method}", keys | each)
                for at, each in sets.items()
            ]
            aucs, errors = (
                100 * np.array([run.run.results.targets["isic"][name] for run in runs])
                for name in ("auc", "calibration_error")
            )
            row[f"Bias {bias}"] = f"{aucs.mean():.1f}" + (f" ± {stats.sem(aucs):.1f}" if len(runs) > 1 else "")
            row[f"Its calibration error at {bias}"] = errors.mean()
        rows.append(row)
    return rows


def offsets(flags: argparse.Namespace) -> list[Row]:
    """What each offset costs a probe where there is no trap, with each of a benchmark's targets held out."""
    rows, probe = [], SMALL_RUN | {"train.minutes": 0, "model.image_size": flags.image_size}
    config, keys, targets = {
        "pacs": ("custom", PACS, PUBLISHED["pacs"]),
        "ham10000": ("ham10000", {"data.balance": "none"}, HAM_SOURCES),
        "mitoses": ("mitoses", {}, [""]),
    }[flags.config]
    for debias in ("off", "auto", "clusters"):
        row: Row = {"train.debias": debias}
        for target in flags.targets or targets:
            own = keys | probe | {"data.target": target, "train.debias": debias}
            run = train(flags, f"offsets-{flags.config}-{target}-{debias}", f"{config}:probe", own).run
            for name, block in run.results.targets.items():
                row[name] = 100 * block["positive_auc" if "positive_auc" in block else run.metric]
        rows.append(row | {"Mean": np.mean(list(row.values())[1:]), "The last run chose": run.settings.train.debias})
    return rows
