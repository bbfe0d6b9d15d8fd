"""What a run's own files show: scores, curves, confusion, ROC, reliability, and how its clusters behaved."""

import functools
import re
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import confusion_matrix, roc_curve

from pdg_jax.inference.results import rules_in_words, score_table
from pdg_jax.reporting.drawing import MOST_SETS, chart, short
from pdg_jax.reporting.page import Item, unless_damaged
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.scoring.score_tables import SCORES, UNDEFINED, Table, percent

# Past these numbers of classes, names and counts no longer fit, and ROC curves are drawn for the largest.
NAMED_CLASSES, ROC_CLASSES = 16, 8
NMI = {"nmi_class": "with the classes", "nmi_domain": "with the true domains", "nmi_previous": "with the last clusters"}


def run_items(run: ReportedRun) -> Iterator[Item]:
    if run.finished:
        results, seed = run.results, run.settings.seed
        step = f" These are its scores after step {results.selected_step}." if results.selected_step else ""
        yield f"The run in the folder {run.folder.name}/ used the method {results.method}, with seed {seed}.{step}"
        yield score_table(results)
        yield from rules_in_words(results)
        yield from _sources(run)
    yield from unless_damaged(_curves(run), "The training curves")
    if run.finished:
        yield from unless_damaged(_prediction_charts(run), "The figures of the predictions")
    yield from unless_damaged(_clusterings(run), "The clusterings")


def _prediction_charts(run: ReportedRun) -> Iterator[Item]:
    if not (sets := list(run.predictions)[:MOST_SETS]):
        return
    if len(sets) < len(run.predictions):
        yield f"The figures show the first {len(sets)} of the {len(run.predictions):,} targets."
    if run.stride > 1:
        yield f"The next figures show one image in {run.stride}."
    for name, caption, draw in (
        ("confusion", "Confusion matrices, shaded by the share of the true class.", _confusion),
        ("roc", "ROC curves: each class, or the positive classes together, against the rest.", _roc),
        ("reliability", "Reliability after temperature scaling. A larger dot has more images.", _reliability),
    ):
        yield chart(name, caption, sets, functools.partial(draw, run), (3.7, 3.7))


def _sources(run: ReportedRun) -> Iterator[Item]:
    if blocks := run.results.validation_domains:
        shown = [name for name in SCORES if any(block.get(name) is not None for block in blocks.values())]
        rows = [[SCORES[name], *(percent(block[name]) for block in blocks.values())] for name in shown]
        counts = ["n", *(f"{block['n']:,}" for block in blocks.values())]
        use = "select and calibrate" if run.validation_chose(run.results) else "calibrate"
        caption = f"Source validation by domain, in percent. It was used to {use} the model."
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


def _confusion(run: ReportedRun, axes: Axes, name: str) -> None:
    table = run.predictions[name]
    classes = np.arange(len(table.space))
    counts = confusion_matrix(table.labels, table.predictions, labels=classes)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(title=short(name), xlabel="predicted", ylabel="true")
    if len(classes) <= NAMED_CLASSES:
        axes.set_xticks(classes, map(short, table.space.names))
        axes.set_yticks(classes, map(short, table.space.names))
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)


def _roc(run: ReportedRun, axes: Axes, name: str) -> None:
    table, block = run.predictions[name], run.blocks[name]
    positive = table.space.encode(run.results.calibration.positive_classes).values
    largest = np.argsort(-np.bincount(table.labels, minlength=len(table.space)), kind="stable")[:ROC_CLASSES]
    for classes in [positive] if len(positive) else np.sort(largest)[:, None]:
        members, label = np.isin(table.labels, classes), " or ".join(table.space.decode(classes))
        if members.any() and not members.all():
            axes.plot(*roc_curve(members, table.probabilities[:, classes].sum(1))[:2], label=short(label))
    if None not in (block.get("sensitivity"), block.get("specificity")):
        axes.plot(1 - block["specificity"], block["sensitivity"], "ko", label="threshold from source validation")
    axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    axes.set(title=short(name), xlabel="1 - specificity", ylabel="sensitivity", aspect=1)


def _reliability(run: ReportedRun, axes: Axes, name: str) -> None:
    images, confidence, accuracy = run.predictions[name].scores().reliability()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.scatter(confidence, accuracy, 8 + 600 * images / images.sum(), alpha=0.8)
    axes.set(title=short(name), xlabel="confidence", ylabel="accuracy", aspect=1)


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
