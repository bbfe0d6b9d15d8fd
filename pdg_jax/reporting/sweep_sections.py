"""A sweep's tables and charts: methods by target, differences from ERM, and costs."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pdg_jax.reporting.comparison import CONTROL, FAILED, Choice, Comparison, Reader
from pdg_jax.reporting.drawing import chart, short
from pdg_jax.reporting.page import Chart, Item, Section, unless_damaged
from pdg_jax.scoring.score_tables import MISSING, SCORES, UNDEFINED, Table, percent
from pdg_jax.sweeps.logs import failure_of

SELECTION = {
    "validation": "selected on source validation",
    "leave_one_out": "selected by leaving one source domain out",
    "oracle": "selected on the target's own labels, so not a fair score",
}


def sweep_section(sweep: Comparison, summary: Sequence[str] = ()) -> Section:
    """The runs' notes are left out where `summary` already has them."""
    items: list[Item] = [f"{len(sweep.finished)} of {len(sweep.jobs)} runs have finished."]
    notes = (note for variant in sweep.variants for run in sweep.runs_of(variant) for note in run.results.notes)
    items += [note for note in dict.fromkeys(notes) if note not in summary]
    if sweep.choices:
        items += [*_targets(sweep), *unless_damaged(_differences(sweep), "The differences from ERM"), *_curves(sweep)]
        items += [*_other_scores(sweep), *_chosen(sweep)]
    items += [*_settings(sweep), *unless_damaged(_costs(sweep), "The costs")]
    if states := [[run.name, failure_of(run) if state == FAILED else state] for run, state in sweep.unfinished.items()]:
        items.append(Table("missing", "Missing runs.", ["run", "why"], states))
    if sweep.rule != "oracle":
        return Section("Comparison", items)
    # A table may be copied from any of its files, so each one carries the warning.
    for at, item in enumerate(items):
        if isinstance(item, Table | Chart):
            items[at] = dataclasses.replace(item, caption=f"ORACLE selection. {item.caption}")
    return Section("Comparison", items, "oracle-")


def _follows_domainbed(sweep: Comparison) -> bool:
    """Whether the tables are for comparing with DomainBed's published ones: one of its data sets, by its split."""
    data = next(iter(sweep.choices.values())).run.settings.data
    return bool(data.benchmark) and data.split == "domainbed"


def _error(sweep: Comparison, by_seed: Sequence[float]) -> float:
    """DomainBed's standard error uses the population's deviation, and is 18% smaller for three seeds."""
    return float(np.std(by_seed, ddof=0 if _follows_domainbed(sweep) or len(by_seed) < 2 else 1) / len(by_seed) ** 0.5)


def _error_name(sweep: Comparison) -> str:
    return "standard error by DomainBed's formula" if _follows_domainbed(sweep) else "standard error"


def _nothing_selected(sweep: Comparison) -> bool:
    """Whether there was one setting, and each run kept its last step."""
    fixed = sweep.rule == "validation" and not any(job.settings for job in sweep.jobs)
    return fixed and not any(each.run.validation_chose(each.run.results) for each in sweep.choices.values())


def _cell(sweep: Comparison, variant: str, targets: Sequence[str], read: Reader | None = None) -> str:
    values = list(sweep.by_seed(variant, targets, read).values())
    if not values or np.isnan(values).any():
        return UNDEFINED if values else MISSING
    partial = any((variant, name) in sweep.incomplete for name in targets)
    error = f" ± {percent(_error(sweep, values))}" if len(values) > 1 else ""
    return percent(float(np.mean(values))) + error + (" *" if partial else "")


def _targets(sweep: Comparison) -> Iterator[Item]:
    seeds, metric = len(sweep.seeds), SCORES[sweep.metric]
    spread = f"Mean ± {_error_name(sweep)}, over {seeds} seeds." if seeds > 1 else "One seed."
    how = "at each run's last step" if _nothing_selected(sweep) else SELECTION[sweep.rule]
    caption = f"Target {metric} in percent, {how}. {spread}" + (" * lacks some runs." if sweep.incomplete else "")
    # Each column's title, by the targets that it averages.
    columns: dict[tuple[str, ...], str] = {(name,): name for name in sweep.targets}
    columns.setdefault(sweep.targets, "mean")
    rows = [[variant, *(_cell(sweep, variant, targets) for targets in columns)] for variant in sweep.variants]
    yield Table("targets", caption, ["method", *columns.values()], rows)

    single = seeds == 1 and sweep.rule == "validation"

    def draw(axes: Axes, targets: tuple[str, ...]) -> None:
        for place, variant in enumerate(sweep.variants):
            if not (values := list(sweep.by_seed(variant, targets).values())):
                axes.text(0.5, place, MISSING, transform=axes.get_yaxis_transform(), ha="center", va="center")
                continue
            mean, error = 100 * np.mean(values), 100 * _error(sweep, values)
            bounds = [mean - error, mean + error]
            if single and len(targets) == 1:
                results = sweep.choices[variant, targets[0], sweep.seeds[0]].run.results
                bounds = 100 * np.array(results.target_intervals[targets[0]][sweep.metric] or [np.nan] * 2)
            axes.plot(bounds, [place] * 2, "C0-", [mean], [place], "C0o")
            axes.annotate(f"{mean:.1f}", (mean, place), (0, 5), textcoords="offset points", ha="center", fontsize=8)
        axes.set_yticks(range(len(sweep.variants)), map(short, sweep.variants))
        axes.set(ylim=(len(sweep.variants) - 0.5, -0.7), title=short(columns[targets]), xlabel=f"target {metric}, %")
        axes.margins(x=0.15)

    bars = "Bars are 95% intervals over the target's images." if single else f"A bar is the {_error_name(sweep)}."
    yield chart("targets", f"The same scores. {bars}", list(columns), draw, (3.3, 1.1 + 0.4 * len(sweep.variants)))


def _differences(sweep: Comparison) -> Iterator[Item]:
    rows = []
    for variant in (variant for variant in sweep.variants if variant != CONTROL):
        if gap := sweep.gap(variant, CONTROL, sweep.targets):
            texts = [" to ".join(map(percent, each or ())) or UNDEFINED for each in (gap.over_seeds, gap.over_images)]
            rows.append([variant, percent(gap.mean), *texts])
        else:
            rows.append([variant, *[MISSING] * 3])
    if rows and CONTROL in sweep.variants:
        caption = (
            "Points gained over ERM, averaged over the targets and paired by seed. A gain counts if both 95% intervals "
            "exclude 0: Student's t over the seeds, and a bootstrap over the targets' groups or images."
        )
        yield Table("differences", caption, ["method", "difference", "over seeds", "over images"], rows)


def _curves(sweep: Comparison) -> Iterator[Item]:
    by_axis = collections.defaultdict[str, dict[str, dict[float, list[float]]]](dict)
    for job in sweep.jobs:
        if job.curve:
            name, axis, value = job.curve
            scores = list(sweep.by_seed(job.variant, sweep.targets).values())
            by_axis[axis].setdefault(name, {})[value] = scores or [np.nan]

    def draw(axes: Axes, axis: str) -> None:
        for name, points in by_axis[axis].items():
            means, errors = np.transpose([(np.mean(each), _error(sweep, each)) for each in points.values()])
            axes.errorbar(list(points), 100 * means, 100 * errors, marker="o", capsize=3, label=short(name))
        axes.set(xlabel=axis, ylabel=f"target {SCORES[sweep.metric]}, %")

    for axis, curves in by_axis.items():
        suffix = f"-{axis.rpartition('.')[2]}" if len(by_axis) > 1 else ""
        caption = f"The mean over targets against {axis}, with its {_error_name(sweep)}."
        yield chart(f"curve{suffix}", caption, [axis], draw, (5, 3.6))
        drops = {name: np.mean(points[min(points)]) - np.mean(points[max(points)]) for name, points in curves.items()}
        rows = [[name, MISSING if np.isnan(drop) else percent(float(drop))] for name, drop in drops.items()]
        yield Table(f"drop{suffix}", f"Points lost from the lowest {axis} to the highest.", ["method", "drop"], rows)


def _other_scores(sweep: Comparison) -> Iterator[Item]:
    """Under any other rule, a run's results may be from another step than the selected one."""
    if sweep.rule != "validation":
        return

    def row(title: str, read: Reader) -> list[str]:
        return [title, *(_cell(sweep, variant, sweep.targets, read) for variant in sweep.variants)]

    def on_target(score: str, choice: Choice, name: str) -> Any:
        return choice.run.results.targets[name].get(score)

    def worst(variant: str) -> str:
        means = {name: np.mean([*each.values()]) for name in sweep.targets if (each := sweep.by_seed(variant, [name]))}
        name = min(means, key=lambda name: means[name], default="")
        return f"{percent(float(means[name]))} ({name})" if len(means) == len(sweep.targets) else MISSING

    metric, used = SCORES[sweep.metric], "" if _nothing_selected(sweep) else " (used to select)"
    rows = [row(title, functools.partial(on_target, score)) for score, title in SCORES.items()]
    rows = [each for each in rows if set(each[1:]) - {UNDEFINED, MISSING}]
    rows.append([f"worst target's {metric}", *map(worst, sweep.variants)])
    rows.append(row(f"source validation {metric}{used}", lambda choice, _: choice.selection_score))
    caption = "Other scores in percent, averaged over the targets."
    caption += f" After ± is the {_error_name(sweep)}." if len(sweep.seeds) > 1 else ""
    yield Table("scores", caption, ["score", *sweep.variants], rows)


def _chosen(sweep: Comparison) -> Iterator[Item]:
    if sweep.rule != "validation" or any(job.settings for job in sweep.jobs):
        rows = [
            [variant, name, str(seed), ", ".join(map("=".join, each.job.settings.items())), str(each.step)]
            for (variant, name, seed), each in sweep.choices.items()
        ]
        yield Table("chosen", "What the rule selected.", ["method", "target", "seed", "settings", "step"], rows)


def _settings(sweep: Comparison) -> Iterator[Item]:
    scores = collections.defaultdict[tuple[str, str], list[float]](list)
    for job, run in sweep.finished:
        if job.settings and not job.also_held_out:
            scores[job.variant, ", ".join(map("=".join, job.settings.items()))].append(run.validation_score)
    if rows := [[*key, percent(float(np.mean(each))), str(len(each))] for key, each in scores.items()]:
        header = ["method", "settings", "source validation", "runs"]
        yield Table("settings", "Each setting's mean score on source validation, in percent.", header, rows)


def _costs(sweep: Comparison) -> Iterator[Item]:
    costs = {variant: [run.cost() for run in runs] for variant in sweep.variants if (runs := sweep.runs_of(variant))}
    seconds = {variant: np.mean([cost.seconds for cost in each]) for variant, each in costs.items()}
    rows = [
        [
            variant,
            percent(float(np.mean([run.validation_score for run in sweep.runs_of(variant)]))),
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
    yield Table("cost", "The mean cost of a run. Time includes compiling, clustering and validation.", header, rows)
