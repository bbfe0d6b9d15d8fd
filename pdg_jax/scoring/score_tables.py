"""Tables for people to read, in Markdown and LaTeX. A user's text stays text in each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

MISSING = "missing"
UNDEFINED = "n/a"
LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}
SCORES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auc": "ROC-AUC",
    "positive_auc": "ROC-AUC of the positive classes",
    "kappa": "quadratic kappa",
    "calibration_error": "calibration error",
    "majority_rate": "majority-class rate",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "unfamiliar": "unfamiliar images",
}


def in_markdown(text: Any) -> str:
    return re.sub(r"[\\`*|<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def in_latex(text: Any) -> str:
    return "".join(LATEX.get(mark, mark) for mark in str(text))


@dataclass(frozen=True)
class Table:
    """`name` is that of its files. Every cell is already text."""

    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [" | ".join(map(in_markdown, row)) for row in (self.header, ["---"] * len(self.header), *self.rows)]
        return in_markdown(self.caption) + "\n\n" + "".join(f"| {line} |\n" for line in lines)

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *rows = (" & ".join(map(in_latex, row)) + r" \\" for row in (self.header, *self.rows))
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{in_latex(self.caption)}}}"]
        body = [rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
        return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=self.header, dtype=object)


def percent(value: float | None, interval: list[float] | None = None) -> str:
    if value is None or pd.isna(value):
        return UNDEFINED
    # A bootstrap interval can miss a biased score, such as the calibration error, and would then mislead.
    interval = interval if interval and interval[0] - 1e-9 <= value <= interval[1] + 1e-9 else None
    return f"{100 * value:.1f}" + (f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else "")


def in_points(gap: float | None, interval: list[float] | None = None) -> str:
    """A difference of two scores."""
    if gap is None:
        return UNDEFINED
    return f"{100 * gap:+z.1f}" + (f" ({100 * interval[0]:+z.1f} to {100 * interval[1]:+z.1f})" if interval else "")


def in_percent(probability: float) -> str:
    """Rounding must not make a probability look certain."""
    if probability >= 0.995:
        return "over 99%"
    return "under 1%" if probability <= 0.005 else f"{probability:.0%}"


def label_table(title: str, block: dict[str, Any], intervals: dict[str, Any], name: str = "labels") -> Table:
    """Where an image has several labels: a row for each, and their mean."""
    shown, own = ("auc", "sensitivity", "specificity", "ppv", "npv"), intervals.get("labels", {})
    rows = [
        [
            label,
            f"{each.get('true_positives', 0) + each.get('false_negatives', 0):,} of {each['n']:,}",
            *(percent(each[score], own.get(label, {}).get(score)) for score in shown),
        ]
        for label, each in block["labels"].items()
    ]
    rows.append(["mean", "", *(percent(block[score], intervals.get(score)) for score in shown)])
    caption = f"Each label on {title}, in percent with 95% intervals."
    if rare := [label for label, each in block["labels"].items() if "reason" in each]:
        caption += f" Too few groups have or lack these to score them, so the mean leaves them out: {', '.join(rare)}."
    return Table(name, caption, ["label", "present in", *(SCORES[score] for score in shown)], rows)


def scores_table(caption: str, sets: dict[str, tuple[Any, Any]], names: Iterable[str] = SCORES) -> Table:
    """A column for each set's scores and intervals, and a row for each of the scores `names` that any set has."""
    rows = [["n", *(f"{block['n']:,}" for block, _ in sets.values())]]
    rows += [
        [SCORES[name], *(percent(block.get(name), intervals.get(name)) for block, intervals in sets.values())]
        for name in names
        if any(block.get(name) is not None for block, _ in sets.values())
    ]
    return Table("scores", caption, ["score", *sets], rows)
