"""`report`: a run or a sweep to one page that needs no other file."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import require
from pdg_jax.evaluation.assessment import open_model, own_dataset
from pdg_jax.files.paths import local_path
from pdg_jax.reporting.analyses import Analysis, mistakes
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.page import Item, Section, unless_damaged, write_report
from pdg_jax.reporting.runs import Run
from pdg_jax.reporting.single import run_items
from pdg_jax.reporting.sweep_sections import sweep_sections
from pdg_jax.runs import run_folder
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.run_folder import LISTING

log = logging.getLogger(__name__)


def report(folder: str | os.PathLike[str], *, analyses: bool = True) -> Path:
    """Writes `report.html` for a run or a sweep. The page shows some of the images that were scored.

    Args:
        folder: The run's or the sweep's.
        analyses: Whether to draw the figures that run the model.

    Returns:
        The page's path.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.report("runs/demo", analyses=False).name
        'report.html'
    """
    root = local_path(folder, "DIR")
    require(
        (root / LISTING).exists() or (root / run_folder.RECORD).exists(),
        f"{folder} is neither a run nor a sweep: it has no {run_folder.RECORD} or {LISTING}.",
    )
    if (root / LISTING).exists():
        sweep = Comparison.read(root)
        sections = sweep_sections(sweep) + list(_examples(sweep, analyses))
    else:
        run = Run(root)
        notes = run.results["notes"] if run.finished else []
        sections = [Section("Run", [*notes, *run_items(run), *_with_images(run, analyses)])]
    page = write_report(root, f"Report on {root.resolve().name}", sections)
    log.info("Wrote %s, and its tables and charts in %s.", page, root / "report")
    return page


def _examples(sweep: Comparison, analyses: bool) -> Iterator[Section]:
    """The first finished run of each method."""
    runs: dict[str, Run] = {}
    for run in (run for variant in sweep.variants for run in sweep.finished(variant)[:1]):
        runs.setdefault(run.record["method"]["name"], run)
    for method, run in runs.items():
        name = re.split(r"[:.]", method)[-1]
        yield Section(f"One run of {name}", [*run_items(run), *_with_images(run, analyses)], f"{name}-")


def _with_images(run: Run, analyses: bool) -> Iterator[Item]:
    def items() -> Iterator[Item]:
        data, runtime = reading_settings(run.record["data"], run.record, {})
        dataset = own_dataset(run.folder, run.record, data)
        yield from unless_damaged(mistakes(run, dataset), "The galleries of mistakes")
        if analyses:
            log.info("Analysing %s.", run.folder)
            enable_compilation_cache()
            yield from Analysis(run, dataset, open_model(run.folder, runtime)).items()

    if run.finished:
        yield from unless_damaged(items(), "The figures that need the images or the model")
