"""A sweep's tables and charts: methods by target, differences from ERM, and costs."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pdg_jax.reporting.comparison import CONTROL, FAILED, MEAN, Column, Comparison
from pdg_jax.reporting.drawing import chart, legend, short
from pdg_jax.reporting.page import Item, Section, unless_damaged
from pdg_jax.reporting.rules import TITLES, Choice
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.sweep_summary import MOST_NOTES, earlier_notes_of
from pdg_jax.scoring.score_tables import MISSING, SCORES, UNDEFINED, Table, percent
from pdg_jax.sweeps.logs import failure_of


def sweep_sections(sweep: Comparison) -> list[Section]:
    unfinished = sweep.unfinished
    items: list[Item] = [f"{len(sweep.jobs) - len(unfinished)} of {len(sweep.jobs)} runs have finished."]
    runs = [run for variant in sweep.variants for run in sweep.finished(variant)]
    in_summary = set(earlier_notes_of(sweep)[:MOST_NOTES])
    items += [*dict.fromkeys(note for run in runs for note in run.results.notes if note not in in_summary)]
    if sweep.choices:
        items += [
            *_targets(sweep),
            *unless_damaged(_differences(sweep), "The differences from ERM"),
            *_curves(sweep),
            *_other_scores(sweep),
            *_chosen(sweep),
        ]
    items += [*_settings(sweep), *unless_damaged(_costs(sweep), "The costs")]
    if unfinished:
        states = [[run.name, failure_of(run) if state == FAILED else state] for run, state in unfinished.items()]
        items.append(Table("missing", "Missing runs.", ["run", "why"], states))
    # Whichever file a table is copied from, it says so.
    flagged = [
        dataclasses.replace(item, caption=f"ORACLE selection. {item.caption}")
        if sweep.rule == "oracle" and not isinstance(item, str) and "ORACLE" not in item.caption
        else item
        for item in items
    ]
    return [Section("Comparison", flagged, "oracle-" if sweep.rule == "oracle" else "")]


def _title(column: Column) -> str:
    return "mean" if column == MEAN else column


def _targets(sweep: Comparison) -> Iterator[Item]:
    seeds, metric = len({job.seed for job in sweep.jobs}), SCORES[sweep.metric]
    spread = f"Mean ± {sweep.error_name}, over {seeds} seeds." if seeds > 1 else "One seed."
    how = "at each run's last step" if sweep.unselected else TITLES[sweep.rule]
    caption = f"Target {metric} in percent, {how}. {spread}"
    if sweep.incomplete:
        caption += " * lacks some runs."
    rows = [[variant, *(sweep.cell(variant, column) for column in sweep.columns)] for variant in sweep.variants]
    yield Table("targets", caption, ["method", *map(_title, sweep.columns)], rows)

    single = seeds == 1 and sweep.rule == "validation"

    def draw(axes: Axes, column: Column) -> None:
        for place, variant in enumerate(sweep.variants):
            values = sweep.by_seed(variant, column)
            if not values:
                axes.text(0.5, place, MISSING, transform=axes.get_yaxis_transform(), ha="center", va="center")
                continue
            mean, error = 100 * np.mean(list(values.values())), 100 * sweep.error(list(values.values()))
            bounds = [mean - error, mean + error]
            if single and column != MEAN:
                results = sweep.choices[variant, column, next(iter(values))].candidate.run.results
                bounds = 100 * np.array(results.target_intervals[column][sweep.metric] or [np.nan] * 2)
            axes.plot(bounds, [place] * 2, "C0-", [mean], [place], "C0o")
            axes.annotate(f"{mean:.1f}", (mean, place), (0, 5), textcoords="offset points", ha="center", fontsize=8)
        axes.set_yticks(range(len(sweep.variants)), map(short, sweep.variants))
        axes.set(ylim=(len(sweep.variants) - 0.5, -0.7), title=short(_title(column)), xlabel=f"target {metric}, %")
        axes.margins(x=0.15)

    bars = "Bars are 95% intervals over the target's images." if single else f"A bar is the {sweep.error_name}."
    yield chart("targets", f"The same scores. {bars}", sweep.columns, draw, (3.3, 1.1 + 0.4 * len(sweep.variants)))


def _differences(sweep: Comparison) -> Iterator[Item]:
    rows = []
    for variant in (variant for variant in sweep.variants if variant != CONTROL):
        if gap := sweep.gap(variant, CONTROL, tuple(sweep.targets)):
            intervals = (gap.over_seeds, gap.over_images)
            texts = [" to ".join(map(percent, each)) if each else UNDEFINED for each in intervals]
            rows.append([variant, percent(gap.mean), *texts])
        else:
            rows.append([variant, *[MISSING] * 3])
    if rows and CONTROL in sweep.variants:
        caption = (
            "Points gained over ERM, on average over the targets, paired by seed. One 95% interval is Student's over "
            "the seeds; the other resamples the targets' groups or images. A gain counts if both exclude 0."
        )
        yield Table("differences", caption, ["method", "difference", "over seeds", "over images"], rows)


def _curves(sweep: Comparison) -> Iterator[Item]:
    by_axis = collections.defaultdict[str, dict[str, dict[float, list[float]]]](dict)
    for job in sweep.jobs:
        if job.curve:
            name, axis, value = job.curve
            scores = list(sweep.by_seed(job.variant, sweep.columns[-1]).values())
            by_axis[axis].setdefault(name, {})[value] = scores or [np.nan]
    for axis, curves in by_axis.items():
        yield from _along(sweep, axis, curves, f"-{axis.rpartition('.')[2]}" if len(by_axis) > 1 else "")


def _along(sweep: Comparison, axis: str, curves: dict[str, dict[float, list[float]]], suffix: str) -> Iterator[Item]:
    def draw(axes: Axes, _: None) -> None:
        for name, points in curves.items():
            means, errors = ([100 * f(values) for values in points.values()] for f in (np.mean, sweep.error))
            axes.errorbar(list(points), means, errors, marker="o", capsize=3, label=short(name))
        axes.set(xlabel=axis, ylabel=f"target {SCORES[sweep.metric]}, %")
        legend(axes)

    yield chart(
        f"curve{suffix}", f"The mean over targets against {axis}, with its {sweep.error_name}.", [None], draw, (5, 3.6)
    )
    drops = {name: np.mean(points[min(points)]) - np.mean(points[max(points)]) for name, points in curves.items()}
    rows = [[name, MISSING if np.isnan(drop) else percent(float(drop))] for name, drop in drops.items()]
    yield Table(f"drop{suffix}", f"Points lost from the lowest {axis} to the highest.", ["method", "drop"], rows)


def _other_scores(sweep: Comparison) -> Iterator[Item]:
    """Only under the first rule are a run's final results those of the chosen step."""
    if sweep.rule != "validation":
        return

    def reader(score: str) -> Callable[[Choice, str], Any]:
        return lambda choice, name: choice.candidate.run.results.targets[name].get(score)

    def worst(variant: str) -> str:
        means = {name: np.mean(list(each.values())) for name in sweep.targets if (each := sweep.by_seed(variant, name))}
        name = min(means, key=lambda name: means[name], default="")
        return f"{percent(float(means[name]))} ({name})" if len(means) == len(sweep.targets) else MISSING

    column = sweep.columns[-1]
    rows = [
        [title, *(sweep.cell(variant, column, reader(score)) for variant in sweep.variants)]
        for score, title in SCORES.items()
    ]
    rows = [row for row in rows if set(row[1:]) - {UNDEFINED, MISSING}]
    rows.append([f"worst target's {SCORES[sweep.metric]}", *map(worst, sweep.variants)])
    validation = [sweep.cell(variant, column, lambda choice, _: choice.selection_score) for variant in sweep.variants]
    rows.append(
        [f"source validation {SCORES[sweep.metric]}" + ("" if sweep.unselected else " (used to select)"), *validation]
    )
    caption = "Other scores in percent, on average over the targets."
    caption += f" After ± is the {sweep.error_name}." if len({job.seed for job in sweep.jobs}) > 1 else ""
    yield Table("scores", caption, ["score", *sweep.variants], rows)


def _chosen(sweep: Comparison) -> Iterator[Item]:
    if sweep.rule != "validation" or any(job.settings for job in sweep.jobs):
        rows = [
            [variant, name, str(seed), ", ".join(map("=".join, each.candidate.settings.items())), str(each.step)]
            for (variant, name, seed), each in sweep.choices.items()
        ]
        yield Table("chosen", "What the rule chose.", ["method", "target", "seed", "settings", "step"], rows)


def _settings(sweep: Comparison) -> Iterator[Item]:
    scores = collections.defaultdict[tuple[str, str], list[float]](list)
    for job in sweep.jobs:
        if job.settings and not job.also_held_out and (run := ReportedRun(sweep.folder / job.folder)).finished:
            scores[job.variant, ", ".join(map("=".join, job.settings.items()))].append(run.validation_score)
    if scores:
        rows = [[*key, percent(float(np.mean(each))), str(len(each))] for key, each in scores.items()]
        header = ["method", "settings", "source validation", "runs"]
        yield Table("settings", "Each setting's mean score on source validation, in percent.", header, rows)


def _costs(sweep: Comparison) -> Iterator[Item]:
    costs = {variant: [run.cost() for run in runs] for variant in sweep.variants if (runs := sweep.finished(variant))}
    seconds = {variant: np.mean([cost.seconds for cost in each]) for variant, each in costs.items()}
    rows = [
        [
            variant,
            percent(float(np.mean([run.validation_score for run in sweep.finished(variant)]))),
            f"{np.mean([cost.images for cost in costs[variant]]):,.0f}",
            f"{seconds[variant] / 60:.1f}",
            f"{seconds[variant] / seconds[CONTROL]:.2f}" if CONTROL in seconds else UNDEFINED,
            f"{costs[variant][0].parameters / 1e6:.2f}",
            ", ".join(sorted({cost.devices for cost in costs[variant]})),
        ]
        if variant in costs
        else [variant, *[MISSING] * 6]
        for variant in sweep.variants
    ]
    header = ["method", "source validation", "images seen", "minutes", "time / ERM's", "parameters, M", "devices"]
    yield Table("cost", "The mean run. Its time includes compiling, clustering and validation.", header, rows)
