"""Comparing runs or bundles, in pairs, on the images that they share."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.data.identity import file_keys
from pdg_jax.errors import UserError, listing, require
from pdg_jax.inference.other_data import on_other_data
from pdg_jax.label_text import SEPARATOR
from pdg_jax.reporting.drawing import MOST_SETS
from pdg_jax.reporting.findings import counted, in_words
from pdg_jax.reporting.page import Item, Section
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.bootstrap import Resampled, interval_of_mean, resamples_for
from pdg_jax.scoring.paired import resample_together
from pdg_jax.scoring.score_tables import SCORES, Table, in_points, percent
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.run import Run
from pdg_jax.store.stored import Stored


@dataclass(frozen=True)
class Entrant:
    name: str
    table: PredictionTable
    # For each row: what tells its image from all others.
    images: pd.Index
    group_rule: str
    # Whether the images are source validation, on which it was selected and calibrated.
    tuned_on_them: bool = False

    @classmethod
    def of(
        cls, name: str, stored: Stored, data: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
    ) -> "Entrant":
        if data is not None:
            results, table = on_other_data(stored, data, overrides)
            return cls(name, table, pd.Index(table.rows["file"]), results.group_rule or "none")
        if not isinstance(stored, Run):
            raise UserError(
                f"{stored.folder} is a bundle, which holds no predictions. Give labelled images with --data."
            )
        require(stored.finished, f"{stored.folder} has not finished.")
        require(stored.results.targets or stored.results.validation, f"{stored.folder} scored no image. Give --data.")
        dataset = own_dataset(stored)
        table = ReportedRun(stored.folder).scored(dataset)
        keys = pd.Series(file_keys(dataset.prepared.digests)[table.rows["row"]])
        # A file that is listed twice is paired with its second listing.
        images = pd.Index(keys.astype(str) + "/" + keys.groupby(keys).cumcount().astype(str))
        return cls(
            name, table, images, stored.predictor.group_rule, not (stored.results.targets or stored.record.folds)
        )


def distinct_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's path below what they all share."""
    paths = [each.resolve() for each in folders]
    require(len(set(paths)) == len(paths), "A model is given twice. Name each once.")
    shared = os.path.commonpath([each.parent for each in paths])
    return [each.relative_to(shared).as_posix() for each in paths]


def compared(entrants: Sequence[Entrant]) -> tuple[list[str], list[Section]]:
    """Each pair's verdict, and its section."""
    summary, sections = [], []
    for number, pair in enumerate(itertools.combinations(entrants, 2), 1):
        verdict, *items = _pair_items(*pair)
        summary.append(str(verdict))
        sections.append(Section(f"{pair[0].name} against {pair[1].name}", items, f"pair{number}-"))
    summary.append(
        "The intervals cover the choice of patients, and not that of the seed. A sweep with --seeds gives both."
    )
    if tuned := [each.name for each in entrants if each.tuned_on_them]:
        summary.append(f"These images selected and calibrated {in_words(tuned)}, so its scores are optimistic.")
    return summary, sections


def _shared(first: Entrant, second: Entrant) -> tuple[PredictionTable, PredictionTable]:
    """Row by row the same images, with the first's domains and groups."""
    both, at = f"{first.name} and {second.name}", second.images.get_indexer(first.images)
    spaces = first.table.space, second.table.space
    require(
        set(spaces[0].names) == set(spaces[1].names) and spaces[0].multilabel == spaces[1].multilabel,
        f"{both} have different classes: {listing(spaces[0].names)}, and {listing(spaces[1].names)}.",
    )
    require(
        (at >= 0).any(),
        f"{both} scored no image in common, so they cannot be compared. Give --data images that are new to both.",
    )
    one, other = first.table.take(at >= 0), second.table.take(at[at >= 0])
    labels = [each.rows["label"].str.split(SEPARATOR, regex=False).map(sorted) for each in (one, other)]
    differing = one.rows["path"][labels[0] != labels[1]]
    require(
        not len(differing), f"{both} have different labels for {listing(differing, 3)}. Give --data one table for both."
    )
    return one, replace(other, rows=one.rows, groups=one.groups)


def _pair_items(first: Entrant, second: Entrant) -> Iterator[Item]:
    """The verdict comes first."""
    one, other = _shared(first, second)
    metrics = _metrics(one, other)
    if "sensitivity" in metrics:
        # Even for a model that predicts its most probable class, so that the scores agree with one another.
        one, other = (replace(each, calibration=replace(each.calibration, by_threshold=True)) for each in (one, other))
    size, unit = counted(len(one), "shared image"), "image"
    if one.calibration.by_group and other.calibration.by_group and first.group_rule == second.group_rule != "none":
        one, other, unit = one.pooled(first.group_rule), other.pooled(first.group_rule), "group"
        size += f" in {counted(len(one), 'group')}"
    sites = list(zip(one.by("domain").items(), other.by("domain").values(), strict=True))
    found: dict[str, dict[str, list[Resampled]]] = {}
    for seed, ((site, own), theirs) in enumerate(sites):
        each = {name: resample_together([own, theirs], name, resamples_for(len(one)), seed) for name in metrics}
        found[site] = {name: pair for name, pair in each.items() if not np.isnan([x.estimate for x in pair]).any()}
    overall = {name: pairs for name in metrics if (pairs := [each[name] for each in found.values() if name in each])}
    require(overall, f"{first.name} and {second.name} share too few images, of too few classes, to be compared.")
    leading = next(iter(overall))
    yield _verdict(first.name, second.name, leading, overall[leading], size)

    def table(file: str, title: str, scores: dict[str, list[list[Resampled]]]) -> Table:
        rows = [
            [
                SCORES[name],
                *(percent(float(np.mean([pair[at].estimate for pair in pairs]))) for at in (0, 1)),
                in_points(*_gap(pairs)),
            ]
            for name, pairs in scores.items()
        ]
        caption = f"{title}, by {unit}, in percent. The 95% interval resamples the same groups for both."
        return Table(file, caption, ["score", first.name, second.name, "difference"], rows)

    if len(found) > 1:
        yield table("mean", f"The mean over {len(found)} sites", overall)
    for number, (site, scores) in enumerate(list(found.items())[:MOST_SETS], 1):
        yield table(f"site{number}", f"On {site}", {name: [pair] for name, pair in scores.items()})
    for entrant in (first, second):
        if unshared := len(entrant.table) - len(first.images.intersection(second.images)):
            yield f"{counted(unshared, 'image')} that only {entrant.name} scored are left out."


def _metrics(one: PredictionTable, other: PredictionTable) -> list[str]:
    """The first leads."""
    decided = all(each.calibration.called(each.answers) is not None for each in (one, other))
    findings = [{each.space.names[at] for at in each.calibration.positive} for each in (one, other)]
    if not decided or findings[0] != findings[1]:
        return ["accuracy", "balanced_accuracy", "auc"]
    ranking = "positive_auc" if findings[0] and len(one.space) > 2 else "auc"
    graded = one.space == other.space and one.space.kind == "grades"
    return [ranking, "sensitivity", "specificity", "balanced_accuracy", *["kappa"] * graded]


def _gap(pairs: Sequence[list[Resampled]]) -> tuple[float, list[float] | None]:
    differences = [one.minus(other) for one, other in pairs]
    interval = interval_of_mean(differences) if sum(each.groups for each in differences) > 1 else None
    return float(np.mean([each.estimate for each in differences])), interval


def _verdict(first: str, second: str, metric: str, pairs: Sequence[list[Resampled]], size: str) -> str:
    gap, interval = _gap(pairs)
    if gap < 0:
        first, second, gap, interval = second, first, -gap, interval and [-interval[1], -interval[0]]
    clear = interval and interval[0] > 0
    verdict = f"{first} is better than {second}" if clear else f"{first} and {second} are not shown to differ"
    score = f"{'mean ' * (len(pairs) > 1)}{SCORES[metric]}"
    return f"{verdict}. On {size}, the {score} of {first}, less that of {second}, is {in_points(gap, interval)} points."
