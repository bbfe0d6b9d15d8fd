"""`predict`: any number of images to a table of answers, a batch at a time."""

import collections
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pdg_jax.data.checks.reading import group_findings
from pdg_jax.data.findings import settle
from pdg_jax.data.manifest import ReaderLog
from pdg_jax.data.readers.groups import listed_groups
from pdg_jax.data.readers.unlabelled import Unlabelled
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import require
from pdg_jax.files.arguments import in_buckets, read, written_file
from pdg_jax.files.paths import csv_between, lies_in, output_file
from pdg_jax.files.progress import Progress
from pdg_jax.files.spreadsheets import append_csv, open_csv, write_csv
from pdg_jax.files.storage import replacing
from pdg_jax.inference.answers import answer_table, answers, group_table, with_nullable_flags
from pdg_jax.inference.image_files import NewImages, loaded_images
from pdg_jax.inference.loading import load_model
from pdg_jax.inference.trained import TrainedModel

log = logging.getLogger(__name__)


@in_buckets(workdir=read, out=written_file, groups=written_file)
def predict(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    groups: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Classifies files, and writes a row for each. For arrays, use `load_model`.

    Args:
        workdir: A run's folder, or a bundle.
        data: An image, a folder tree or a table of paths. An image that cannot be read gets an `error` and no answer.
        out: The CSV file to write.
        groups: A second CSV file, for one answer for each patient or other group.
        overrides: `data.*` keys that say how to read `data`, and `runtime.*` keys.

    Returns:
        The path of `out`, or its URL as a string.

    Example:
        >>> import pandas as pd, PIL.Image, pdg_jax
        >>> PIL.Image.new("RGB", (64, 48), "teal").save("new.png")
        >>> list(pd.read_csv(pdg_jax.predict("runs/demo", "new.png", "answers.csv")))[:2]
        ['path', 'prediction']
    """
    overrides = overrides or {}
    images = NewImages.of(workdir, data, overrides)
    folder, config = images.model.folder, images.config
    table = output_file(out, ".csv", csv_between("path", "error"), images.spared)
    files = images.files()
    if groups is not None:
        group_file = output_file(groups, ".csv", csv_between("group", "error"), images.spared, "--groups")
        require(not lies_in(group_file, table), "--groups and --out name one file. Give each its own.")
        reader_log = ReaderLog()
        members = listed_groups(config, reader_log)
        settle([*reader_log.findings, *group_findings(members["group"].unique())])
        log.info("%s", " ".join(reader_log.reading))
    enable_compilation_cache()
    trained = load_model(folder, overrides={key: overrides[key] for key in overrides if key.startswith("runtime.")})
    trained = trained.with_decoding(config)
    if "data.group_rule" in overrides:
        trained = trained.with_group_rule(config.group_rule)

    parts = []
    counts: collections.Counter[str] = collections.Counter()
    with replacing(table) as scratch, open_csv(scratch) as file, Progress("Predicting") as progress:
        for part in _tables(trained, files):
            append_csv(file, part, header=not counts)
            flagged = part["unfamiliar"].sum() if "unfamiliar" in part else 0
            counts.update(images=len(part), unreadable=(part["error"] != "").sum(), unfamiliar=flagged)
            progress.advance(len(part))
            if groups is not None:
                parts.append(part)
    log.info("Wrote %s: %s.", table, ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    if counts["unreadable"] == counts["images"]:
        log.warning("No image could be read; the error column says why. For a table, check data.image_folder.")
    if groups is not None:
        by_group = group_table(members, pd.concat(parts, ignore_index=True), trained.predictor, trained.calibration)
        write_csv(group_file, by_group)
        log.info("Wrote %s: %s groups, by the rule %r.", group_file, f"{len(by_group):,}", trained.predictor.group_rule)
    return table


def _tables(trained: TrainedModel, files: Iterator[Unlabelled]) -> Iterator[pd.DataFrame]:
    for images, outputs in trained.in_batches(loaded_images(trained, files), lambda image: image.pixels):
        known = pd.DataFrame([(each.path, each.error) for each in images], columns=["path", "error"], dtype=object)
        found = answer_table(answers(outputs, trained.calibration), trained.predictor, trained.calibration)
        found = with_nullable_flags(found)[known["error"] == ""]
        yield pd.concat([known["path"], found, known["error"]], axis=1)
