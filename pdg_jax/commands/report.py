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
from pdg_jax.inference.assessment import open_model, own_dataset
from pdg_jax.reporting.analyses import Analysis
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.mistakes import mistakes
from pdg_jax.reporting.page import Item, Section, left_out, unless_damaged, write_report
from pdg_jax.reporting.run_summary import run_summary
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.single import run_items
from pdg_jax.reporting.sweep_sections import sweep_sections
from pdg_jax.reporting.sweep_summary import sweep_summary
from pdg_jax.store import run_folder
from pdg_jax.store.run_folder import LISTING

log = logging.getLogger(__name__)


@in_buckets(folder=updated)
def report(folder: str | os.PathLike[str], *, analyses: bool = True) -> Path:
    """Writes `report.html` for a run or a sweep. The page shows some of the images that were scored.

    It opens with a few sentences that say what the scores show, and what to do next.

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
    if not (root / LISTING).exists() and not (root / run_folder.RECORD).exists():
        require(not run_folder.is_held(root), f"{folder} is starting, with nothing to report yet. Try again later.")
        raise UserError(f"{folder} is neither a run nor a sweep: it has no {run_folder.RECORD} or {LISTING}.")
    if (root / LISTING).exists():
        sweep = Comparison.read(root)
        answers = sweep_summary(sweep)
        sections = sweep_sections(sweep) + list(_examples(sweep, analyses))
    else:
        run = ReportedRun(root)
        answers = run_summary(run)
        notes = run.results.notes if run.finished else []
        sections = [Section("Run", [*notes, *run_items(run), *_with_images(run, analyses)])]
    page = write_report(root, f"Report on {root.resolve().name}", sections, answers)
    log.info("Wrote %s, and its tables and charts in %s.", page, root / "report")
    return page, answers


def _examples(sweep: Comparison, analyses: bool) -> Iterator[Section]:
    """The first finished run of each method."""
    runs: dict[str, ReportedRun] = {}
    for run in (run for variant in sweep.variants for run in sweep.finished(variant)[:1]):
        runs.setdefault(run.record.method["name"], run)
    for method, run in runs.items():
        name = re.split(r"[:.]", method)[-1]
        yield Section(f"One run of {name}", [*run_items(run), *_with_images(run, analyses)], f"{name}-")


def _with_images(run: ReportedRun, analyses: bool) -> Iterator[Item]:
    def items() -> Iterator[Item]:
        dataset = own_dataset(run)
        trained = None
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

    if run.finished:
        yield from unless_damaged(items(), "The figures that need the images or the model")
