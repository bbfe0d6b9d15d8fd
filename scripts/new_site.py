"""Measures `adapt` at a labelled site: it gets a random sample of the labels, and the other images score the result.

    python scripts/new_site.py RUN... [--draws 10] [--labels 100] [--sensitivity 0.9] [--site-prompt]

Each run's own target is the site, and is embedded once. A draw that `adapt` refuses counts with the unadapted score.
"""

import argparse
import collections
import dataclasses
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import pdg_jax
from pdg_jax.adaptation.choosing import TUNED
from pdg_jax.adaptation.fitting import FitOptions, fit_site
from pdg_jax.adaptation.refits import RefitKind, fit_refit
from pdg_jax.adaptation.site import Site, embed_site, read_again, site_manifest
from pdg_jax.adaptation.site_prompt import PromptLearner
from pdg_jax.config import DataConfig
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.files.allocator import reuse_freed_memory
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.labels import UNKNOWN
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.run import Run
from pdg_jax.store.seen import Seen


def draw(site: Site, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of random whole groups with at least `count` images, and the other rows."""
    order = np.random.default_rng(seed).permutation(site.groups.max() + 1)
    first = np.argsort(order[site.groups], kind="stable")[:count]
    labelled = np.isin(site.groups, site.groups[first])
    return np.flatnonzero(labelled), np.flatnonzero(~labelled)


def score(images: PredictionTable, metric: str) -> float:
    """In percent, for the most probable class."""
    plain = PredictionTable.of_probabilities(images.probabilities, images.space, labels=images.labels)
    return 100 * plain.block()[metric]


def try_default(trained: TrainedModel, site: Site, options: FitOptions, rows: np.ndarray, rest: np.ndarray) -> dict:
    labels, scored = site.images.labels, site.images.take(rest)
    hidden = dataclasses.replace(site.images, labels=np.where(np.isin(np.arange(len(labels)), rows), labels, UNKNOWN))
    before = score(scored, options.metric)
    try:
        fitted = fit_site(trained, dataclasses.replace(site, images=hidden), options)
    except pdg_jax.UserError:
        return {"before": before, "after": before, "kept": "refused"}
    params, kept = fitted.model.params, fitted.report["refit"]["kept"]
    if kept == TUNED:
        outputs = fitted.model.run(read_again(trained, site, rest))
    else:
        outputs = {"logits": scored.features @ params["head.kernel"] + params["head.bias"]}
    after = fitted.model.table(outputs, scored.rows)
    sets, block = after.prediction_sets, after.block()
    assert sets is not None
    found = {
        "before": before,
        "after": score(after, options.metric),
        "reported": score(fitted.after, options.metric),
        "kept": kept,
        "coverage": 100 * pd.Series(sets[np.arange(len(rest)), after.labels]).groupby(after.labels).mean().mean(),
        "set size": sets.sum(1).mean(),
    }
    print(found, file=sys.stderr, flush=True)
    rates = ("sensitivity", "specificity") if options.sensitivity else ()
    return found | {name: 100 * block[name] for name in rates if block.get(name) is not None}


def try_prompt(learner: PromptLearner, site: Site, metric: str, rows: np.ndarray, rest: np.ndarray) -> dict:
    """Both refits are kept whatever cross-validation would say, so that each draw learns one prompt and not six."""

    def refitted(kind: RefitKind, images: PredictionTable) -> float:
        return score(images.take(rest).with_logits(fit_refit(kind, images, rows).logits(images, rest)), metric)

    start = time.process_time()
    model = learner.learn(rows)
    seconds, prompted = time.process_time() - start, learner.embed(model)
    return {
        "head": refitted("head", site.images),
        "prompt": refitted("temperature", prompted),
        "prompt and head": refitted("head", prompted),
        "CPU seconds for a prompt": seconds,
    }


def measure(run: Path, flags: argparse.Namespace) -> None:
    stored, trained = Run(run), pdg_jax.load_model(run)
    data = stored.settings.data
    config = DataConfig(path=data.path, benchmark=data.benchmark, target=flags.target or data.target, split_column="")
    site, _ = embed_site(trained, site_manifest(config, trained.classes, stored.task), config, Seen())
    sensitivity = flags.sensitivity if trained.calibration.positive else None
    options = FitOptions(stored.settings.train.metric, sensitivity, 0.9, tune=flags.tune)
    draws = [draw(site, flags.labels, seed) for seed in range(flags.draws)]
    table = pd.DataFrame([try_default(trained, site, options, *each) for each in draws])
    table["gain"] = table["after"] - table["before"]
    if flags.site_prompt:
        learner = PromptLearner(trained, site, np.arange(len(site.rows)))
        table = table.join(pd.DataFrame([try_prompt(learner, site, options.metric, *each) for each in draws]))
        table["prompt's gain over the head"] = table["prompt and head"] - table["head"]
    print(f"{run}: {options.metric} on {config.target}; kept {dict(collections.Counter(table.pop('kept')))}")
    print(table.agg(["mean", "sem", "count"]).T.round(1).to_string(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--sensitivity", type=float, default=0.9)
    parser.add_argument("--site-prompt", action="store_true", help="also compare a prompt for the site with the head")
    parser.add_argument("--target", help="by default, the run's own")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, help="as for adapt")
    flags = parser.parse_args()
    reuse_freed_memory()
    enable_compilation_cache()
    for run in flags.runs:
        measure(run, flags)


if __name__ == "__main__":
    main()
