"""`adapt`: a run or a bundle, checked at a new site and fitted to it, as a new bundle."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pdg_jax.adaptation.adapting import Adapted, Request, adapt_model
from pdg_jax.config import FLOAT32, DataConfig
from pdg_jax.deploy.bundling import filling, require_empty, write_bundle
from pdg_jax.deploy.card import model_card, site_card
from pdg_jax.devices.hardware import choose_kernels, enable_compilation_cache
from pdg_jax.errors import require
from pdg_jax.files.arguments import SITE_BUNDLE, in_buckets, read, written_folder
from pdg_jax.files.paths import check_path, lies_in, local_path
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.storage import make_private, write_json
from pdg_jax.inference.assessment import open_model
from pdg_jax.inference.predictor import NO_IMPORTS
from pdg_jax.reporting.page import write_report
from pdg_jax.reporting.site_page import site_sections, site_tables
from pdg_jax.reporting.site_summary import TO_LABEL, assumptions, next_steps, site_summary, site_verdict
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.store.bundle import SITE_PATIENTS
from pdg_jax.store.opening import open_stored
from pdg_jax.store.stored import Stored

log = logging.getLogger(__name__)

# The keys that the next command needs too, when it reads the table to label.
STILL_APPLY = ("positive", "group_rule", "group_scope", "group_pattern", "near_copies", "frame", "grey_range")
# The same, but only if blank: that turns off a search of the paths, while a heading is of this table alone.
STILL_APPLY_IF_BLANK = ("group_column", "split_column")


@in_buckets(workdir=read, out=written_folder)
def adapt(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    sensitivity: float | None = None,
    coverage: float = 0.9,
    to_label: int = 100,
    tune: bool | None = None,
    site_prompt: bool = False,
    prevalence: str | Mapping[str, float] | None = None,
    recentre: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Checks a model at a new site, fits it to that site's labels if there are any, and writes a new bundle.

    Args:
        workdir: A finished run's folder, a bundle, or an earlier `out`. It is left as it is.
        data: The site's images, as a folder or a table. A row with a blank label is an unlabelled image.
        out: A new or empty folder. It is made private, and gets `site.json`, `report.html`, a table of images to label,
            and `bundle/`, which works as any bundle does. Share only that: the rest holds patient data.
        sensitivity: The share of positive images that the threshold must catch. By default `train.sensitivity`.
        coverage: The share of each class's images whose prediction set must hold that class.
        to_label: How many more images to draw for labelling.
        tune: Whether to try tuning the backbone on the labels too. By default it is tried where that takes minutes.
        site_prompt: Whether to try a prompt for the site too, which takes much longer.
        prevalence: For a site with no labels: each class's share there, or "same" for source validation's.
        recentre: With `prevalence`: whether to move the site's mean feature to where the source's would be.
        overrides: `data.*` keys that say how to read `data`; `data.target`, which picks the site among its domains;
            `data.positive`; and `runtime.*` keys.

    Returns:
        The content of `site.json`. Its `summary` is the same in sentences.

    Example:
        >>> import pdg_jax
        >>> site = pdg_jax.adapt("runs/demo", "synthetic:shapes:10", "at-poster", overrides={"data.target": "poster"})
        >>> site["labelled_images"] == site["after"]["n"] == site["images"]
        True
    """
    folder, destination = local_path(workdir, "--workdir"), local_path(out, "--out").resolve()
    stored = open_stored(folder)
    require(stored.finished, f"{folder} has not finished. Resume it with the command that began it.")
    require_empty(destination)
    check_path(data, "--data")
    require(not lies_in(destination, data), f"--out lies inside {data}, where its charts would be read as images.")
    keys = dict(overrides or {})
    target, positive = (str(keys.pop(key, "")) for key in ("data.target", "data.positive"))
    request = Request(sensitivity, coverage, to_label, site_prompt, prevalence, recentre, tune, target, positive)
    # The model predicts in float32, as the new bundle will.
    config, runtime = reading_settings(DataConfig(path=os.fspath(data)), keys)

    enable_compilation_cache()
    trained = open_model(stored, runtime).with_decoding(config)
    require(not trained.graph, f"{NO_IMPORTS} Adapt the run that it was exported from.")
    adapted = adapt_model(stored, trained, config, request)

    flags = [
        f"--config.{key}={value}"
        for key, value in (overrides or {}).items()
        if key.removeprefix("data.") in (STILL_APPLY if value != "" else STILL_APPLY_IF_BLANK)
    ]
    report, again = adapted.report, ["--workdir", os.fspath(workdir), *flags]
    verdict = report["verdict"] = site_verdict(report, stored.verdict)
    report["summary"] = [*filter(None, [verdict]), *site_summary(report), *next_steps(report, again, Path(out))]
    _write(destination, adapted, stored)
    log.info("Wrote %s. Open its report.html. Share only %s; the rest holds patient data.", out, Path(out, SITE_BUNDLE))
    return report


def _write(destination: Path, adapted: Adapted, original: Stored) -> None:
    model, report, sections = adapted.model, adapted.report, site_sections(adapted)

    def card(has_onnx: bool) -> str:
        earlier = model_card(original, has_onnx)
        return site_card(report["verdict"], site_summary(report), assumptions(report), site_tables(report), earlier)

    kernels = choose_kernels(FLOAT32, model.layout, model.predictor.architecture)
    model = dataclasses.replace(model, predictor=dataclasses.replace(model.predictor, kernels=kernels))
    with filling(destination) as folder:
        write_json(folder / "site.json", report)
        write_report(folder, f"Report on {destination.name}", sections, report["summary"])
        adapted.seen.write(folder, SITE_PATIENTS)
        if adapted.to_label is not None:
            write_csv(folder / TO_LABEL, adapted.to_label)
        # Each file too, since the folder may be a mount, whose mode only its owner can change.
        for path in (*folder.iterdir(), destination):
            with contextlib.suppress(PermissionError):
                make_private(path)
        write_bundle(folder / SITE_BUNDLE, model, card, adapted.seen, adapted.source, adapted.task, report["verdict"])
