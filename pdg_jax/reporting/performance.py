"""A model's decisions, discrimination, calibration and net benefit, for each set of images that it was scored on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import confusion_matrix, roc_curve

from pdg_jax.reporting.drawing import MOST_LINES, MOST_SETS, chart, short
from pdg_jax.reporting.page import Item
from pdg_jax.scoring.metrics import FEWEST_ON_A_SIDE, net_benefit
from pdg_jax.scoring.table import PredictionTable

# Past these numbers of classes, names and counts no longer fit, and ROC curves are drawn for the largest.
NAMED_CLASSES, ROC_CLASSES = 16, 8
MOST_BINS, CASES_IN_BIN = 10, 20
RISKS = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Performance:
    # By the set's name. A row is an image or, where the model decides for groups, a group.
    sets: dict[str, PredictionTable]
    unit: str

    @classmethod
    def of(cls, sets: dict[str, PredictionTable], group_rule: str) -> "Performance":
        sets = dict(list(sets.items())[:MOST_SETS])
        pooled = {name: each.pooled(group_rule) for name, each in sets.items() if each.calibration.by_group}
        return (
            cls(pooled, "group") if any(len(pooled[name]) < len(sets[name]) for name in pooled) else cls(sets, "image")
        )

    def items(self) -> Iterator[Item]:
        names, first, size = list(self.sets), next(iter(self.sets.values())), (3.7, 3.7)
        if not first.space.multilabel:
            caption = f"Each {self.unit}'s true class against its prediction, shaded by the share of the true class."
            yield chart("confusion", caption, names, self._confusion, size)
        caption = f"Discrimination: the {self.unit}s' sensitivity and specificity at every threshold (ROC curves)."
        yield chart("roc", caption, names, self._roc, size)
        if not first.findings():
            caption = "Calibration: confidence against accuracy. A larger dot has more images."
            yield chart("reliability", caption, names, self._reliability, size)
            return
        caption = f"Calibration: among {self.unit}s with a like predicted risk, the share that has the finding."
        yield chart(
            "reliability", f"{caption} On the dotted line, risks can be taken as they are.", names, self._risks, size
        )
        if panels := [(name, finding) for name in names for finding in self._findings(name)][: 2 * MOST_SETS]:
            caption = (
                "Decision curves. Take the risk at which you would act: the highest line there is the best policy. Net "
                f"benefit is the true positives for each {self.unit}, less the false ones times that risk's odds."
            )
            yield chart("decision_curve", caption, panels, self._net_benefit, size)

    def _findings(self, name: str) -> dict[str, PredictionTable]:
        """Those that enough rows have, and enough lack."""
        table = self.sets[name]
        fewest = FEWEST_ON_A_SIDE if table.space.multilabel else 1
        found = table.findings().items()
        return {key: each for key, each in found if min(each.is_positive.sum(), (~each.is_positive).sum()) >= fewest}

    def _confusion(self, axes: Axes, name: str) -> None:
        table = self.sets[name]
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

    def _roc(self, axes: Axes, name: str) -> None:
        table, points = self.sets[name], []
        for finding, each in list(self._findings(name).items())[: MOST_LINES - 2]:
            axes.plot(*roc_curve(each.is_positive, each.positive_probability)[:2], label=short(finding))
            if (called := each.calibration.called(each.answers)) is not None:
                points.append((called[~each.is_positive].mean(), called[each.is_positive].mean()))
        if not table.findings():
            largest = np.argsort(-np.bincount(table.labels, minlength=len(table.space)), kind="stable")[:ROC_CLASSES]
            for index in np.sort(largest):
                if 0 < (members := table.labels == index).sum() < len(table):
                    curve = roc_curve(members, table.probabilities[:, index])[:2]
                    axes.plot(*curve, label=short(table.space.names[index]))
        if points:
            axes.plot(*np.transpose(points), "ko", markersize=5, label="at the threshold")
        axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
        axes.set(title=short(name), xlabel="1 - specificity", ylabel="sensitivity", aspect=1)

    def _reliability(self, axes: Axes, name: str) -> None:
        images, confidence, accuracy = self.sets[name].scores().reliability()
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.scatter(confidence, accuracy, 8 + 600 * images / images.sum(), alpha=0.8)
        axes.set(title=short(name), xlabel="confidence", ylabel="accuracy", aspect=1)

    def _risks(self, axes: Axes, name: str) -> None:
        for finding, each in list(self._findings(name).items())[:MOST_LINES]:
            count = int(np.clip(len(each) // CASES_IN_BIN, 1, MOST_BINS))
            bins = np.array_split(np.argsort(each.positive_probability, kind="stable"), count)
            means = [(each.positive_probability[rows].mean(), each.is_positive[rows].mean()) for rows in bins]
            axes.plot(*np.transpose(means), marker="o", markersize=4, label=short(finding))
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.set(title=short(name), xlabel="predicted risk", ylabel="observed share", aspect=1)

    def _net_benefit(self, axes: Axes, panel: tuple[str, str]) -> None:
        name, finding = panel
        table = self.sets[name].findings()[finding]
        truth, risk = table.is_positive, np.where(table.answers.judged, table.positive_probability, 1)
        axes.plot(RISKS, net_benefit(truth, risk, RISKS), label="by the model")
        axes.plot(RISKS, net_benefit(truth, np.ones(len(truth)), RISKS), label="act on all")
        axes.plot(RISKS, 0 * RISKS, color="black", label="act on none")
        axes.set(title=f"{short(name)}\n{short(finding)}", xlabel="risk at which to act", ylabel="net benefit")
        axes.set(xlim=(0, 1), ylim=(-0.25 * truth.mean(), 1.1 * truth.mean()))
