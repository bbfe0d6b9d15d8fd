"""Likely wrong labels, from predictions out of fold: confident learning (Northcutt and others, 2021)."""

import numpy as np
import pandas as pd

from pdg_jax.scoring.table import MultiLabelTable, PredictionTable

COLUMNS = ["position", "given", "suggested", "p_given", "p_suggested", "against_class_mean"]


def likely_wrong_labels(table: PredictionTable) -> pd.DataFrame:
    """A row of `COLUMNS` for each doubtful label, the most doubtful first. `position` is its row in the table.

    A class's bar is its mean probability among the images that are labelled with it. A label is doubtful if it is under
    its own bar while another class reaches that class's.
    """
    tasks = [table.one_label(at) for at in range(len(table.space))] if isinstance(table, MultiLabelTable) else [table]
    found = pd.concat([_doubtful(each) for each in tasks], ignore_index=True)
    return found.sort_values(["against_class_mean", "position"], kind="stable", ignore_index=True)


def _doubtful(table: PredictionTable) -> pd.DataFrame:
    rows = np.flatnonzero(table.known & table.answers.judged)
    labels, chances, own = table.labels[rows], table.probabilities[rows], np.arange(len(rows))
    given = chances[own, labels]
    bars = pd.Series(given).groupby(labels).mean().reindex(range(len(table.space)), fill_value=np.inf).to_numpy()
    reached = np.where(chances >= bars, chances, -1)
    suggested = reached.argmax(1)
    names = table.space.decode(labels), table.space.decode(suggested)
    columns = (rows, *names, given, chances[own, suggested], given / np.maximum(bars[labels], 1e-300))
    return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)))[(given < bars[labels]) & (reached.max(1) >= 0)]
