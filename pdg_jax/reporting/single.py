"""How a run trained: its source validation by domain, its curves, and how its clusters behaved."""

import re
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from pdg_jax.reporting.drawing import MOST_SETS, chart, short
from pdg_jax.reporting.page import Item, unless_damaged
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.scoring.score_tables import SCORES, UNDEFINED, Table, percent

NMI = {"nmi_class": "with the classes", "nmi_domain": "with the true domains", "nmi_previous": "with the last clusters"}


def training_items(run: ReportedRun) -> Iterator[Item]:
    if run.finished:
        results, seed = run.results, run.settings.seed
        step = f" Its scores are those after step {results.selected_step}." if results.selected_step else ""
        step = f" It is the ensemble of {run.record.folds} folds." if run.record.folds else step
        yield f"The run in the folder {run.folder.name}/ used the method {results.method}, with seed {seed}.{step}"
        yield from _sources(run)
    yield from unless_damaged(_curves(run), "The training curves")
    yield from unless_damaged(_clusterings(run), "The clusterings")


def _sources(run: ReportedRun) -> Iterator[Item]:
    if blocks := run.results.validation_domains:
        shown = [name for name in SCORES if any(block.get(name) is not None for block in blocks.values())]
        rows = [[SCORES[name], *(percent(block.get(name)) for block in blocks.values())] for name in shown]
        counts = ["n", *(f"{block['n']:,}" for block in blocks.values())]
        use = "select and calibrate" if run.validation_chose(run.results) else "calibrate"
        use = "It is out of fold." if run.record.folds else f"It was used to {use} the model."
        caption = f"Source validation by domain, in percent. {use}"
        yield Table("sources", caption, ["score", *blocks], [counts, *rows])


def _curves(run: ReportedRun) -> Iterator[Item]:
    keys = list(dict.fromkeys(key for line in run.lines for key in line))
    terms = [key for key in keys if re.fullmatch(r"\w*(loss|risk|penalty)|miro|entropy|validation/loss", key)]
    scores = [key for key in keys if key.endswith(f"/{run.metric}") and not key.startswith("oracle/")]
    scores = [key for key in scores if len(run.logged(key)) > 1]
    chosen = run.finished and run.validation_chose(run.results)
    norms = [key for key in keys if key == "prompt_norm"]
    # The scores are source validation's and the first targets'.
    panels = {"loss and its terms": terms, SCORES[run.metric]: scores[: 1 + MOST_SETS], "prompt norm": norms}

    def draw(axes: Axes, title: str) -> None:
        for key in panels[title]:
            label = key if key in terms else key.removesuffix(f"/{run.metric}")
            axes.plot(
                run.logged(key), marker="o" if "/" in key else "", markersize=4, label=short(label), clip_on=False
            )
        if title == SCORES[run.metric]:
            axes.set_ylim(top=min(axes.get_ylim()[1], 1))
        if chosen:
            axes.axvline(run.results.selected_step, color="grey", linestyle=":")
        axes.set(xlabel="step", title=title, xlim=(0, None))

    if terms:
        caption = "Training." if run.finished else "Training so far."
        caption += " The dotted line is the selected step." if chosen else ""
        yield chart("curves", caption, [title for title in panels if panels[title]], draw)


def _clusterings(run: ReportedRun) -> Iterator[Item]:
    rows = []
    for line in (line for line in run.lines if "cluster_sizes" in line):
        scores = [f"{line[key]:.2f}" if key in line else UNDEFINED for key in NMI]
        rows.append([str(line["step"]), ", ".join(map(str, line["cluster_sizes"])), *scores])
    if rows:
        caption = "Each clustering, and its normalised mutual information (NMI)."
        yield Table("clusterings", caption, ["before step", "sizes", *NMI.values()], rows)
    keys = {key for line in run.lines for key in line if re.fullmatch(r"block_\d+/nmi_\w+", key)}
    blocks = sorted({int(re.split("[_/]", key)[1]) for key in keys})

    def draw(axes: Axes, kind: str) -> None:
        for block in blocks:
            values = run.logged(f"block_{block}/{kind}").to_numpy()
            axes.plot(np.arange(len(values)) + (kind == "nmi_previous"), values, marker="o", label=f"block {block}")
        axes.set(title=f"NMI {NMI[kind]}", xlabel="epoch", ylim=(-0.03, 1.03))
        axes.locator_params(axis="x", integer=True)

    if keys:
        kinds = [kind for kind in NMI if any(key.endswith(kind) for key in keys)]
        yield chart("nmi", "Clusters of each block's features. They were logged, and not used to train.", kinds, draw)
    elif rows:
        yield "For NMI by block and epoch, train with train.track_clusters=True."
