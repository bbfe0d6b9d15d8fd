"""Scores by the columns of the data's table: for `evaluate --by`, and as a report's tables."""

from collections.abc import Iterator
from typing import Any

from pdg_jax.data.covariates import Covariate, listed, split_edges
from pdg_jax.errors import UserError
from pdg_jax.reporting.findings import counted, in_words
from pdg_jax.reporting.page import Item
from pdg_jax.scoring.score_tables import SCORES, Table, in_points, percent
from pdg_jax.scoring.subgroups import subgroup_scores
from pdg_jax.scoring.table import PredictionTable

# By the subgroup's name.
Blocks = dict[str, dict[str, Any]]


def scores_by_columns(table: PredictionTable, columns: str) -> dict[str, Blocks]:
    """`columns` is as `--by` takes it."""
    found = {}
    for name, edges in map(split_edges, listed(columns)):
        found[name] = subgroup_scores(table, name, Covariate.in_rows(table.rows, name, "--by").categories(edges))
    return found


def subgroup_items(table: PredictionTable, columns: list[str], asked: bool) -> Iterator[Item]:
    """Unless the columns were `asked` for, one that cannot be used costs only its own table."""
    found, faults = dict[str, Blocks](), []
    for column in columns:
        try:
            found |= scores_by_columns(table, column)
        except UserError as error:
            if asked:
                raise
            faults.append(str(error))
    if found:
        yield gaps_in_words(found)
    for number, (name, blocks) in enumerate(found.items(), 1):
        yield from _tables(f"subgroups{number}", name, blocks)
    yield from faults


def _shown(block: dict[str, Any]) -> list[str]:
    """Where a threshold decides, accuracy says little."""
    names = [name for name in block["gaps"] if name != "accuracy" or "sensitivity" not in block]
    return [name for name in names if name != "auc" or "positive_auc" not in block]


def gaps_in_words(by: dict[str, Blocks]) -> str:
    """Two subgroups share one gap, so only the first one's counts."""
    gaps = [
        (f"{SCORES[score]} where {column} is {name}", block["gaps"][score], block["gap_intervals"][score])
        for column, blocks in by.items()
        for name, block in list(blocks.items())[: 1 if len(blocks) == 2 else None]
        for score in _shown(block)
        if block["gaps"][score] is not None
    ]
    if not gaps:
        return "The subgroups are too small to compare."
    clear = sorted((each for each in gaps if not each[2][0] <= 0 <= each[2][1]), key=lambda each: -abs(each[1]))
    if not clear:
        return f"No subgroup differs from the other images beyond the margin of error, in {counted(len(gaps), 'gap')}."
    listed_gaps = [
        f"{what} is {abs(100 * gap):.1f} points {'lower' if gap < 0 else 'higher'}" for what, gap, _ in clear
    ]
    return (
        f"Of {counted(len(gaps), 'gap')} between a subgroup and the other images, {len(clear)} lie beyond the "
        f"margin of error; chance would give about {len(gaps) / 20:.1f}. The largest: {in_words(listed_gaps[:3])}."
    )


def _tables(file: str, column: str, blocks: Blocks) -> Iterator[Table]:
    first = next(iter(blocks.values()))
    scores, by_label = _shown(first), any("labels" in block for block in blocks.values())
    rows, gaps = [], []
    for name, block in blocks.items():
        counts = [name, f"{block['n']:,}", f"{block['groups']:,}"]
        rows.append([*counts, *(percent(block[score], block["intervals"][score]) for score in scores)])
        gaps.append([name, *(in_points(block["gaps"][score], block["gap_intervals"][score]) for score in scores)])
    headings = [f"{'mean ' * by_label}{SCORES[score]}" for score in scores]
    reasons: dict[str, list[str]] = {}
    for name, block in blocks.items():
        if "reason" in block:
            reasons.setdefault(block["reason"], []).append(name)
    caption = f"The images' scores by {column}, in percent with 95% intervals."
    caption += "".join(f" For {in_words(names)}: {reason}" for reason, names in reasons.items())
    yield Table(file, caption, [column, "images", "groups", *headings], rows)
    caption = f"By {column}: each subgroup's score less that of the other images, in points with 95% intervals."
    yield Table(f"{file}-gaps", caption, [column, *headings], gaps)
    if by_label:
        labels = list(dict.fromkeys(label for block in blocks.values() for label in block.get("labels", ())))
        cells = [
            [label, *(percent(block.get("labels", {}).get(label, {}).get("auc")) for block in blocks.values())]
            for label in labels
        ]
        yield Table(f"{file}-labels", f"Each label's ROC-AUC by {column}.", ["label", *blocks], cells)


def subgroups_for_terminal(by: dict[str, Blocks]) -> str:
    tables = [next(_tables("", name, blocks)) for name, blocks in by.items()]
    return "\n\n".join(
        [*(f"{each.caption}\n{each.frame().to_string(index=False)}" for each in tables), gaps_in_words(by)]
    )
