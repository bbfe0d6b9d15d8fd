"""`report`: a run, a sweep or a cross-validation to one page that needs no other file; or a comparison of models."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.errors import UserError, require
from pdg_jax.files.arguments import in_buckets, model_folder, readable, updated, written_folder
from pdg_jax.files.paths import local_path
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.findings import in_words
from pdg_jax.reporting.folds import fold_items
from pdg_jax.reporting.page import Section, write_report
from pdg_jax.reporting.pairs import Entrant, compared, distinct_names
from pdg_jax.reporting.run_summary import run_summary
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.study import Study
from pdg_jax.reporting.sweep_sections import sweep_section
from pdg_jax.reporting.sweep_summary import sweep_summary
from pdg_jax.store.crossval import CrossValidation
from pdg_jax.store.opening import open_stored
from pdg_jax.store.run_folder import LISTING, RECORD, is_held

log = logging.getLogger(__name__)

Place = str | os.PathLike[str]


def report(
    folder: Place,
    *others: Place,
    out: Place | None = None,
    data: Place | None = None,
    by: str | Sequence[str] = (),
    analyses: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Writes `report.html` for a run, a sweep or a cross-validation. The page shows some of the data's images.

    It opens with a few sentences that say what the scores show, and what to do next.

    Args:
        folder: The run's, the sweep's or the cross-validation's.
        others: More runs or bundles. The page then compares them all, in pairs, on the images that they share.
        out: The folder to write to. A comparison needs it; by default it is `folder`.
        data: For a comparison: labelled images to score the models on, in place of the runs' own targets.
        by: Columns of the table for the subgroups, as `evaluate` takes them. By default, `data.subgroups`.
        analyses: Whether to draw the heat maps, the clusters and the other figures that run a model.
        overrides: `data.*` and `runtime.*` keys, which say how to read `data`.

    Returns:
        The page's path, or its URL as a string.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.report("runs/demo", analyses=False).name
        'report.html'
    """
    return page_and_summary(folder, others, out, data, by, analyses, overrides)[0]


def page_and_summary(
    folder: Place,
    others: Sequence[Place] = (),
    out: Place | None = None,
    data: Place | None = None,
    by: str | Sequence[str] = (),
    analyses: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[Path, list[str]]:
    """Does `report`'s work, and also returns the paragraphs with which the page opens."""
    columns, summary = by if isinstance(by, str) else ",".join(by), list[str]()
    require(data is not None or not overrides, "report takes --config keys only to read --data.")
    if others:
        require(out is not None, "A comparison needs a folder of its own: --out DIR.")
        require(not columns, "--by is for the report on one run.")
        return _write_comparison([folder, *others], out, data, overrides or {}, summary), summary
    require(data is None, "--data is for comparing models. To score one on other images, use evaluate.")
    return _write_one(folder, out, columns, analyses, summary), summary


@in_buckets(out=written_folder)
def _write_comparison(
    given: Sequence[Place], out: Any, data: Place | None, overrides: Mapping[str, Any], summary: list[str]
) -> Path:
    folders, target = [readable(each, "DIR") for each in given], local_path(out, "--out")
    require(not target.is_file(), f"{out} is a file. --out takes a folder.")
    models, names = [open_stored(Path(model_folder(each))) for each in folders], distinct_names(folders)
    verdicts, sections = compared([Entrant.of(*each, data, overrides) for each in zip(names, models, strict=True)])
    summary += verdicts
    return _written(target, in_words(names), sections, summary)


@in_buckets(folder=updated, out=written_folder)
def _write_one(folder: Place, out: Place | None, columns: str, analyses: bool, summary: list[str]) -> Path:
    root = local_path(folder, "DIR")
    folds = CrossValidation(root)
    if (root / LISTING).exists():
        require(not columns, "--by is for the report on one run. Give the folder of one of the sweep's.")
        sweep = Comparison(root)
        summary += sweep_summary(sweep)
        sections = [sweep_section(sweep, summary), *_examples(sweep, analyses)]
    elif (root / RECORD).exists() or (folds.begun and folds.ensemble.finished):
        run = ReportedRun(Path(model_folder(root)))
        summary += run_summary(run)
        sections = Study(run, analyses).sections(columns)
        if folds.begun:
            sections.insert(-1, Section("Folds", list(fold_items(run, folds.folds))))
    else:
        require(
            not folds.begun, f"The cross-validation in {folder} has not finished. Repeat the command that began it."
        )
        require(not is_held(root), f"{folder} is starting, with nothing to report yet. Try again later.")
        raise UserError(f"{folder} is neither a run nor a sweep: it has no {RECORD} or {LISTING}.")
    return _written(root if out is None else local_path(out, "--out"), root.resolve().name, sections, summary)


def _written(folder: Path, subject: str, sections: Sequence[Section], summary: Sequence[str]) -> Path:
    page = write_report(folder, f"Report on {subject}", sections, summary)
    log.info("Wrote %s, and its tables and charts in %s.", page, folder / "report")
    return page


def _examples(sweep: Comparison, analyses: bool) -> Iterator[Section]:
    """The first finished run of each method."""
    runs: dict[str, ReportedRun] = {}
    for run in (run for variant in sweep.variants for run in sweep.runs_of(variant)[:1]):
        runs.setdefault(run.record.method["name"], run)
    for method, run in runs.items():
        name = re.split(r"[:.]", method)[-1]
        yield Section(f"One run of {name}", Study(run, analyses).in_brief(), f"{name}-")
