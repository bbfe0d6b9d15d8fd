"""`predict`: any number of images to a table of predictions, a batch at a time."""

import collections
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pdg_jax.data.checks import group_findings
from pdg_jax.data.findings import settle
from pdg_jax.data.manifest import ReaderLog
from pdg_jax.errors import require
from pdg_jax.files.arguments import in_buckets, read, written_file
from pdg_jax.files.paths import csv_between, lies_in, output_file
from pdg_jax.files.progress import Progress
from pdg_jax.files.spreadsheets import append_csv, open_csv, write_csv
from pdg_jax.files.storage import replacing
from pdg_jax.inference.image_files import NewImages, predicted_batches
from pdg_jax.scoring.columns import group_columns, image_columns
from pdg_jax.scoring.decision import NOT_JUDGED

log = logging.getLogger(__name__)


@in_buckets(workdir=read, out=written_file, groups=written_file)
def predict(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    groups: str | os.PathLike[str] | None = None,
    sensitivity: float | None = None,
    threshold: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Classifies files, and writes a row for each. For arrays, use `load_model`.

    Args:
        workdir: A run's folder, or a bundle.
        data: An image, a folder tree or a table of paths. An image that cannot be read gets an `error` and blanks.
        out: The CSV file to write.
        groups: A second CSV file, with one prediction for each patient or other group.
        sensitivity: Decides at the threshold that had this sensitivity on source validation, and not the model's own.
        threshold: Decides at this probability.
        overrides: `data.*` keys that say how to read `data`, and `runtime.*` keys.

    Returns:
        The path of `out`, or its URL as a string.

    Example:
        >>> import pandas as pd, PIL.Image, pdg_jax
        >>> PIL.Image.new("RGB", (64, 48), "teal").save("new.png")
        >>> list(pd.read_csv(pdg_jax.predict("runs/demo", "new.png", "answers.csv")))[:2]
        ['path', 'prediction']
    """
    images = NewImages(workdir, data, overrides or {})
    table = output_file(out, ".csv", csv_between("path", "error"), images.inputs)
    files = images.files()
    if groups is not None:
        group_file = output_file(groups, ".csv", csv_between("group", "error"), images.inputs, "--groups")
        require(not lies_in(group_file, table), "--groups and --out name one file. Give each its own.")
        reader_log = ReaderLog()
        members = images.source.groups(reader_log)
        settle([*reader_log.findings, *group_findings(members["group"].unique())])
        log.info("%s", " ".join(reader_log.reading))
    trained = images.load_model().with_group_rule(images.config.group_rule).at_operating_point(sensitivity, threshold)
    predictor = trained.predictor

    parts = []
    counts: collections.Counter[str] = collections.Counter()
    with replacing(table) as scratch, open_csv(scratch) as file, Progress("Predicting") as progress:
        for _, predictions in predicted_batches(trained, files):
            part = image_columns(predictions, predictor.domains)
            append_csv(file, part, header=not counts)
            flagged = part["unfamiliar"].sum() if "unfamiliar" in part else 0
            counts.update(images=len(part), unreadable=(part["error"] != "").sum(), unfamiliar=flagged)
            if "quality" in part:
                counts["that cannot be judged"] += (part["prediction"] == NOT_JUDGED).sum()
            progress.advance(len(part))
            if groups is not None:
                parts.append(part)
    log.info("Wrote %s: %s.", table, ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    if counts["unreadable"] == counts["images"]:
        log.warning("No image could be read; the error column says why. For a table, check data.image_folder.")
    if groups is not None:
        rows = pd.concat(parts, ignore_index=True)
        by_group = group_columns(members, rows, predictor.space, trained.calibration, predictor.group_rule)
        write_csv(group_file, by_group)
        log.info("Wrote %s: %s groups, by the rule %r.", group_file, f"{len(by_group):,}", predictor.group_rule)
    return table
