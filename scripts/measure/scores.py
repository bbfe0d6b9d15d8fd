"""The manual's tables of scores on whole benchmarks. Repeated, it carries on from the runs that have finished."""

import argparse
from collections.abc import Callable

from measure.rival import odir, rival
from measure.runs import PACS, SMALL_RUN, Row, train, with_mean
from measure.shortcuts import offsets, traps
from measure.sides import show
from measure.studies import folds, quality
from pdg_jax.data.readers.benchmarks.domainbed import PUBLISHED
from pdg_jax.data.readers.benchmarks.skin import HAM_SOURCES
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.columns import from_columns
from pdg_jax.scoring.paired import paired_interval


def pacs(flags: argparse.Namespace) -> list[Row]:
    rows = []
    for target in flags.targets or PUBLISHED["pacs"]:
        trained = train(flags, f"pacs-{target}", "custom", PACS | {"data.target": target})
        block = trained.run.results.targets[target]
        rows.append({"Target": target, "Images": block["n"], "Accuracy": 100 * block["accuracy"]})
        rows[-1] |= {"Minutes": trained.minutes, "Model": trained.model}
    return with_mean(rows)


def prompts(flags: argparse.Namespace) -> list[Row]:
    """ERM and DoPrompt on PACS, with one backbone and the same steps."""
    rows, pairs = [], []
    for target in flags.targets or PUBLISHED["pacs"]:
        keys, names = PACS | SMALL_RUN | {"data.target": target, "train.steps": flags.steps}, ("doprompt", "erm")
        runs = [train(flags, f"{name}-{target}", f"custom:{name}", keys) for name in names]
        first, second = (from_columns(each.predictions, each.run.predictor.space, Calibration()) for each in runs)
        pairs.append([(first, second)])
        scores = [100 * each.run.results.targets[target]["accuracy"] for each in runs]
        rows.append({"Target": target, **dict(zip(names, scores, strict=True)), "Difference": scores[0] - scores[1]})
    rows = with_mean(rows)
    for row, compared in zip(rows, [*([each] for each in pairs), pairs], strict=True):
        row["95% interval"] = " to ".join(f"{100 * end:.1f}" for end in paired_interval(compared, "accuracy") or ())
    return rows


def mitoses(flags: argparse.Namespace) -> list[Row]:
    runs = {seed: train(flags, f"mitoses-{seed}", "mitoses", {"seed": seed}) for seed in flags.seeds}
    return with_mean(
        [{"Seed": at, **run.scores(), "Minutes": run.minutes, "Model": run.model} for at, run in runs.items()]
    )


def ham10000(flags: argparse.Namespace) -> list[Row]:
    rows = []
    for target in flags.targets or HAM_SOURCES:
        trained = train(flags, f"ham10000-{target}", "ham10000", {"data.target": target})
        scores = {key.removeprefix(f"{target}, "): value for key, value in trained.scores().items()}
        rows.append({"Left out": target, **scores, "Minutes": trained.minutes, "Model": trained.model})
    return with_mean(rows)


TABLES: dict[str, Callable[[argparse.Namespace], list[Row]]] = {
    table.__name__: table for table in (pacs, prompts, mitoses, ham10000, traps, offsets, rival, odir, folds, quality)
}


def scores(flags: argparse.Namespace) -> None:
    flags.out.mkdir(parents=True, exist_ok=True)
    rows = TABLES[flags.table](flags)
    show([{key: f"{cell:.1f}" if isinstance(cell, float) else cell for key, cell in row.items()} for row in rows])
