"""What a bundle keeps about source validation, to compare a new site with: sums, and no row for any image."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd

from pdg_jax.errors import UserError
from pdg_jax.inference.results import stored_results
from pdg_jax.store import run_folder
from pdg_jax.store.task import task_of_run

log = logging.getLogger(__name__)


def source_summary(run: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Of a finished run. The scores are as in `results.json`, and the two lists have an entry for each class."""
    results = stored_results(run, record)
    summary = {
        "metric": results["metric"],
        "named_positive": bool(task_of_run(record)["positive"]),
        "sensitivity": record["train"]["sensitivity"] or None,
        **{name: results.get(name) for name in ("validation", "validation_intervals", "validation_by_group")},
    }
    if not results["validation"]:
        return summary
    classes, file = record["predictor"]["classes"], run / run_folder.VALIDATION
    columns = [f"p_{name}" for name in classes]
    try:
        table = run_folder.read_table(file, ["prediction", *columns])
    except UserError as error:
        log.warning("A new site's answers cannot be compared with source validation's. %s", error)
        return summary
    probabilities = table[columns].apply(pd.to_numeric, errors="coerce")
    if len(table) != results["validation"]["n"] or probabilities.isna().any(axis=None):
        log.warning("%s was cut or edited, so a new site's answers cannot be compared with it.", file)
        return summary
    shares = table["prediction"].value_counts(normalize=True).reindex(classes, fill_value=0.0)
    return summary | {"predicted_shares": shares.tolist(), "mean_prediction": probabilities.mean().tolist()}
