"""Who was studied: the flow of images and patients, and their characteristics by site and split."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pdg_jax.data.covariates import Covariate, headings_of
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.splits import joined
from pdg_jax.errors import UserError
from pdg_jax.reporting.page import Item
from pdg_jax.scoring.score_tables import UNDEFINED, Table
from pdg_jax.scoring.table import group_numbers

# The kinds of a reader's findings that count images which never reached the manifest.
LEFT_OUT = {
    "labels_dropped": "Left out: no label, or one that data.label_map drops",
    "files_missing": "Left out: the file is missing",
    "rows_repeated": "Left out: a repeated row",
    "masks_left_out": "Left out: a mask, and not an image",
    "images_unlisted": "Left out: not in the metadata",
}
MOST_PARTS, MOST_VALUES = 16, 20


def participant_items(dataset: Dataset, out_of_fold: bool) -> Iterator[Item]:
    """With `out_of_fold`, every source image has both trained and validated."""
    split, groups = dataset.parts, group_numbers(dataset.manifest.rows)
    uses = (
        {"cross-validation": split.train} if out_of_fold else {"training": split.train, "validation": split.validation}
    )
    uses["test"] = split.targets
    yield _flow(dataset, uses, groups)
    parts = {f"{use}, {site}": rows for use, sites in uses.items() for site, rows in sites.items()}
    if len(parts) > MOST_PARTS:
        parts = {use: joined(sites) for use, sites in uses.items() if sites}
    yield _characteristics(dataset, parts, groups)


def _flow(dataset: Dataset, uses: dict[str, dict[str, np.ndarray]], groups: np.ndarray) -> Table:
    manifest, used = dataset.manifest, np.concatenate([joined(sites) for sites in uses.values()])

    def counts(members: np.ndarray) -> list[str]:
        return [f"{len(members):,}", f"{len(np.unique(groups[members])):,}"]

    dropped = [(LEFT_OUT[each.kind], len(each.examples)) for each in manifest.findings if each.kind in LEFT_OUT]
    rows = [["In the data", f"{len(groups) + sum(count for _, count in dropped):,}", ""]] if dropped else []
    rows += [[reason, f"{count:,}", ""] for reason, count in dropped if count]
    rows.append(["With a label and a file", *counts(np.arange(len(groups)))])
    unreadable, leaks = int((~dataset.readable).sum()), dataset.parts.leaks_removed
    reasons = {
        "Left out: the file cannot be read": unreadable,
        "Left out: its patient or picture is also in an earlier split": leaks,
        "Left out: in no split": len(groups) - len(used) - unreadable - leaks,
    }
    rows += [[reason, f"{count:,}", ""] for reason, count in reasons.items() if count > 0]
    rows += [[f"Used for {use}", *counts(joined(sites))] for use, sites in uses.items() if sites]
    caption = "The flow of images. A group is a patient, lesion or slide; an image with none counts as a group."
    return Table("flow", caption, ["step", "images", "groups"], rows)


def _characteristics(dataset: Dataset, parts: dict[str, np.ndarray], groups: np.ndarray) -> Table:
    manifest, members = dataset.manifest, list(parts.values())
    one_each = [each[np.unique(groups[each], return_index=True)[1]] for each in members]
    rows = [[name, *(f"{len(each):,}" for each in sets)] for name, sets in (("images", members), ("groups", one_each))]
    hits, known = manifest.space.indicators(dataset.labels) if len(manifest.classes) <= 2 * MOST_VALUES else ((), ())
    for name, has, given in zip(manifest.classes, np.transpose(hits), np.transpose(known), strict=False):
        rows.append([f"images labelled {name}", *(_share(has[each][given[each]]) for each in members)])
    for heading in headings_of(manifest.rows):
        try:
            column = Covariate.in_rows(manifest.rows, heading, "data.subgroups")
        except UserError:  # The subgroups' section says why.
            continue
        of_groups = groups.max() + 1 < len(groups) and (column.cells.groupby(groups).nunique() == 1).all()
        rows += _column_rows(column, one_each if of_groups else members, "groups" if of_groups else "images")
    caption = "Characteristics, by split and site: a count and its share, or a median and its quartiles."
    return Table("characteristics", caption, ["characteristic", *parts], rows)


def _column_rows(column: Covariate, sets: list[np.ndarray], unit: str) -> Iterator[list[str]]:
    if column.numbers is not None:
        missing = np.isnan(column.numbers)
        yield [f"{column.name}, over {unit}", *(_quartiles(column.numbers[each]) for each in sets)]
        if missing.any():
            yield [f"{unit} with {column.name} not given", *(_share(missing[each]) for each in sets)]
    elif len((values := column.categories()).categories) <= MOST_VALUES:
        for code, name in enumerate(values.categories):
            yield [f"{unit} with {column.name} {name}", *(_share(values.codes[each] == code) for each in sets)]


def _share(flags: np.ndarray) -> str:
    return f"{flags.sum():,} ({flags.mean():.0%})" if len(flags) else UNDEFINED


def _quartiles(numbers: np.ndarray) -> str:
    low, median, high = pd.Series(numbers).quantile([0.25, 0.5, 0.75])
    return (
        UNDEFINED
        if np.isnan(median)
        else "{:g} ({:g} to {:g})".format(*(float(f"{each:.3g}") for each in (median, low, high)))
    )
