"""`report`: a run or a sweep to one page that needs no other file."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import UserError, require
from pdg_jax.files.arguments import in_buckets, updated
from pdg_jax.files.paths import local_path
from pdg_jax.inference.assessment import open_model
from pdg_jax.reporting.analyses import Analysis
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.mistakes import mistakes
from pdg_jax.reporting.page import Item, Section, left_out, unless_damaged, write_report
from pdg_jax.reporting.run_summary import run_summary
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.single import run_items
from pdg_jax.reporting.sweep_sections import sweep_section
from pdg_jax.reporting.sweep_summary import sweep_summary
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.store.run_folder import LISTING, RECORD, is_held

log = logging.getLogger(__name__)


@in_buckets(folder=updated)
def report(folder: str | os.PathLike[str], *, analyses: bool = True) -> Path:
    """Writes `report.html` for a run or a sweep. The page shows some of the images that were scored.

    It opens with a few sentences that say what to do next, and what the scores show.

    Args:
        folder: The run's or the sweep's.
        analyses: Whether to draw the heat maps and the other figures that run the model.

    Returns:
        The page's path, or its URL as a string.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.report("runs/demo", analyses=False).name
        'report.html'
    """
    return page_and_summary(folder, analyses=analyses)[0]


@in_buckets(folder=updated)
def page_and_summary(folder: str | os.PathLike[str], *, analyses: bool = True) -> tuple[Path, list[str]]:
    """Does `report`'s work, and also returns the paragraphs with which the page opens."""
    root = local_path(folder, "DIR")
    if (root / LISTING).exists():
        sweep = Comparison(root)
        summary = sweep_summary(sweep)
        sections = [sweep_section(sweep, summary), *_examples(sweep, analyses)]
    elif (root / RECORD).exists():
        run = ReportedRun(root)
        summary = run_summary(run)
        sections = [Section("Run", [*(run.results.notes if run.finished else []), *_items(run, analyses)])]
    else:
        require(not is_held(root), f"{folder} is starting, with nothing to report yet. Try again later.")
        raise UserError(f"{folder} is neither a run nor a sweep: it has no {RECORD} or {LISTING}.")
    page = write_report(root, f"Report on {root.resolve().name}", sections, summary)
    log.info("Wrote %s, and its tables and charts in %s.", page, root / "report")
    return page, summary


def _examples(sweep: Comparison, analyses: bool) -> Iterator[Section]:
    """The first finished run of each method."""
    runs: dict[str, ReportedRun] = {}
    for run in (run for variant in sweep.variants for run in sweep.runs_of(variant)[:1]):
        runs.setdefault(run.record.method["name"], run)
    for method, run in runs.items():
        name = re.split(r"[:.]", method)[-1]
        yield Section(f"One run of {name}", _items(run, analyses), f"{name}-")


def _items(run: ReportedRun, analyses: bool) -> list[Item]:
    with_images = unless_damaged(_with_images(run, analyses), "The figures that need the images or the model")
    return [*run_items(run), *(with_images if run.finished else [])]


def _with_images(run: ReportedRun, analyses: bool) -> Iterator[Item]:
    dataset, trained = own_dataset(run), None
    if analyses:
        log.info("Analysing %s.", run.folder)
        enable_compilation_cache()
        try:
            trained = open_model(run, run.runtime)
        except UserError as error:
            yield left_out("The heat maps and the analyses", error)
    yield from unless_damaged(mistakes(run, dataset, trained), "The galleries of mistakes")
    if trained:
        yield from Analysis(run, dataset, trained).items()
