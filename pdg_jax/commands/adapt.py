"""`adapt`: a run or a bundle, checked at a new site and fitted to it, as a new bundle."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pdg_jax.adaptation.adapting import Adapted, adapt_model, with_positive
from pdg_jax.adaptation.reading import site_manifest
from pdg_jax.adaptation.request import Request
from pdg_jax.adaptation.source import SITE, source_of_bundle, source_of_run
from pdg_jax.config import RuntimeConfig
from pdg_jax.data.positive import positive_indices
from pdg_jax.deploy.bundling import require_empty, write_bundle
from pdg_jax.deploy.card import earlier_card, site_card
from pdg_jax.devices.hardware import choose_kernels, enable_compilation_cache
from pdg_jax.errors import require
from pdg_jax.evaluation.assessment import open_model
from pdg_jax.evaluation.image_files import made_by_first_release
from pdg_jax.evaluation.trained import TrainedModel, is_bundle
from pdg_jax.files.arguments import in_buckets, read, written_folder
from pdg_jax.files.paths import check_path, lies_in, local_path
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.storage import write_json
from pdg_jax.reporting.page import write_report
from pdg_jax.reporting.site_page import site_sections, site_tables
from pdg_jax.reporting.site_summary import TO_LABEL, assumptions, next_steps, site_summary
from pdg_jax.runs import run_folder
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.task import TASK, stored_task

log = logging.getLogger(__name__)


@in_buckets(workdir=read, out=written_folder)
def adapt(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    sensitivity: float | None = None,
    coverage: float = 0.9,
    to_label: int = 100,
    site_prompt: bool = False,
    prevalence: str | Mapping[str, float] | None = None,
    recentre: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Checks a model at a new site, fits it to that site's labels if there are any, and writes a new bundle.

    Args:
        workdir: A finished run's folder, or a bundle. It is left as it is.
        data: The site's images, as a folder or a table. A row with a blank label is an unlabelled image.
        out: A new or empty folder. It becomes a bundle, with `site.json`, `report.html` and a table of images to label.
        sensitivity: The share of positive images that the threshold must catch. By default `train.sensitivity`.
        coverage: The share of each class's images whose prediction set must hold that class.
        to_label: How many more images to draw for labelling.
        site_prompt: Whether to try a prompt for the site too, which takes much longer.
        prevalence: For a site with no labels: each class's share there, or "same" for source validation's.
        recentre: With `prevalence`: whether to move the site's mean feature to where the source's would be.
        overrides: `data.*` keys that say how to read `data`; `data.target`, which picks the site among its domains;
            `data.positive`; and `runtime.*` keys.

    Returns:
        The content of `site.json`. Its `summary` says it in sentences.

    Example:
        >>> import pdg_jax
        >>> site = pdg_jax.adapt("runs/demo", "synthetic:shapes:10", "at-poster", overrides={"data.target": "poster"})
        >>> site["labelled_images"] == site["after"]["n"] == site["images"]
        True
    """
    folder, destination = local_path(workdir, "--workdir"), local_path(out, "--out").resolve()
    record = None if is_bundle(folder) else run_folder.read_record(folder)
    finished = record is None or (folder / run_folder.RESULTS).exists()
    require(finished, f"{folder} has not finished. Resume it with the command that began it.")
    require_empty(destination)
    check_path(data, "--data")
    require(
        not lies_in(destination, data), f"--out lies inside {data}, where its charts would pass for the site's images."
    )
    request, keys = Request(sensitivity, coverage, to_label, site_prompt, prevalence, recentre), dict(overrides or {})
    target, positive = (str(keys.pop(key, "")) for key in ("data.target", "data.positive"))
    config, runtime = reading_settings({"path": os.fspath(data)}, record, keys)

    enable_compilation_cache()
    trained = open_model(folder, runtime)
    require(
        not trained.graph,
        "This bundle's method has its own `predict`, and a bundle's code is never imported. "
        "Adapt the run that it was exported from.",
    )
    if "data.group_rule" in keys:
        trained = trained.with_group_rule(config.group_rule)
    indices = positive_indices(positive, trained.classes) if positive else trained.calibration.positive
    task = stored_task(folder) | ({"positive": positive} if positive else {})
    manifest = site_manifest(dataclasses.replace(config, target=target), trained.classes, task)
    request.check(trained, manifest, indices)
    source = source_of_run(folder, record, trained) if record else source_of_bundle(folder)
    if positive:
        trained, source = with_positive(trained, source, indices)
    adapted = adapt_model(trained, source, manifest, request, made_by_first_release(folder, record))

    again = ["--workdir", os.fspath(workdir), *([f"--config.data.positive={positive}"] if positive else [])]
    findings = site_summary(adapted.account)
    adapted.account["summary"] = [*findings, *next_steps(adapted.account, again, Path(out))]
    _write(destination, adapted, trained, findings, functools.partial(earlier_card, folder, record), task)
    log.info("Wrote the bundle %s. Open its report.html.", out)
    return adapted.account


def _write(
    destination: Path,
    adapted: Adapted,
    as_it_came: TrainedModel,
    findings: list[str],
    old_card: Callable[[bool], str],
    task: dict[str, Any],
) -> None:
    model, account = adapted.model, adapted.account
    sections = site_sections(account, adapted.site, as_it_came, adapted.fitted)

    def write_site_files(bundle: Path) -> None:
        write_json(bundle / SITE, account)
        write_report(bundle, f"Report on {destination.name}", sections, account["summary"])
        if adapted.to_label is not None:
            write_csv(bundle / TO_LABEL, adapted.to_label)

    def card(has_onnx: bool) -> str:
        return site_card(findings, assumptions(account), site_tables(account), old_card(has_onnx))

    kernels = choose_kernels(RuntimeConfig(precision="float32"), model.layout, model.predictor.architecture)
    in_float32 = dataclasses.replace(model, predictor=dataclasses.replace(model.predictor, kernels=kernels))
    write_bundle(destination, in_float32, card, {"source": adapted.source, TASK: task}, write_site_files)
