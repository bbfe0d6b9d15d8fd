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


def scores_table(caption: str, sets: dict[str, tuple[Any, Any]], names: Iterable[str] = SCORES) -> Table:
    """A column for each set's scores and intervals, and a row for each of the scores `names` that any set has."""
    rows = [["n", *(f"{block['n']:,}" for block, _ in sets.values())]]
    rows += [
        [SCORES[name], *(percent(block.get(name), intervals.get(name)) for block, intervals in sets.values())]
        for name in names
        if any(block.get(name) is not None for block, _ in sets.values())
    ]
    return Table("scores", caption, ["score", *sets], rows)
