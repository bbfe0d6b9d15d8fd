"""`adapt`: a run or a bundle, checked at a new site and fitted to it, as a new bundle."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.adaptation.fitting import Wishes, fit_site, require_enough
from pdg_jax.adaptation.labelling import table_to_label
from pdg_jax.adaptation.prevalence import corrected, parse_prevalence, require_correctable
from pdg_jax.adaptation.reading import notes_on_site, site_manifest
from pdg_jax.adaptation.shift import describe_shift
from pdg_jax.adaptation.site import embed_site
from pdg_jax.adaptation.site_prompt import require_promptable
from pdg_jax.adaptation.source import source_of_bundle, source_of_run
from pdg_jax.config import RuntimeConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.deploy.bundling import require_empty, write_bundle
from pdg_jax.deploy.card import earlier_card, site_card
from pdg_jax.devices.hardware import choose_kernels, enable_compilation_cache
from pdg_jax.errors import require
from pdg_jax.evaluation.assessment import open_model
from pdg_jax.evaluation.results import describe_calibration
from pdg_jax.evaluation.trained import TrainedModel, is_bundle
from pdg_jax.files.paths import local_path
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.storage import write_json
from pdg_jax.reporting.page import write_report
from pdg_jax.reporting.site_page import site_sections, site_tables
from pdg_jax.reporting.site_summary import TO_LABEL, assumptions, next_steps, site_summary
from pdg_jax.runs import run_folder
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.training.plan import positive_indices

log = logging.getLogger(__name__)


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
    inside_data = destination.is_relative_to(local_path(data, "--data").resolve())
    require(not inside_data, f"--out lies inside {data}, where its charts would pass for the site's images.")
    _check_flags({"--sensitivity": sensitivity, "--coverage": coverage}, to_label)
    require(prevalence or not recentre, "--recentre does harm unless the prevalence is known. Add --prevalence.")
    keys = dict(overrides or {})
    target, positive = (str(keys.pop(key, "")) for key in ("data.target", "data.positive"))
    config, runtime = reading_settings({"path": os.fspath(data)}, record, keys)

    enable_compilation_cache()
    trained = _open(folder, runtime, positive)
    if "data.group_rule" in keys:
        trained = trained.with_group_rule(config.group_rule)
    shares = parse_prevalence(prevalence, trained.classes) if prevalence else None
    manifest = site_manifest(dataclasses.replace(config, target=target), trained.classes, record)
    _check_labels(manifest, trained, sensitivity, site_prompt, bool(prevalence))
    source = source_of_run(folder, record, trained) if record else source_of_bundle(folder)
    if prevalence:
        require_correctable(source, trained.classes, recentre)
    site, left_out = embed_site(trained, manifest, source.seen)

    inherited = None if positive else source.summary.get("sensitivity")
    wishes = Wishes(source.summary.get("metric", "accuracy"), sensitivity or inherited, coverage, site_prompt)
    fitted = fit_site(trained, site, wishes) if (manifest.rows["label"] != "").any() else None
    adapted = fitted.model if fitted else corrected(trained, site, source, shares, recentre) if prevalence else trained
    labelling = table_to_label(site, to_label)
    account = {
        "classes": list(trained.classes),
        "metric": wishes.metric,
        **site.counts(),
        "source": source.summary,
        "shift": describe_shift(site, source, trained.calibration),
        "prevalence": {"shares": shares if shares is None else shares.tolist(), "recentred": recentre}
        if prevalence
        else None,
        **(fitted.account if fitted else {"refit": None}),
        "calibration": describe_calibration(adapted.calibration, adapted.predictor),
        "to_label": 0 if labelling is None else int((labelling["label"] == "").sum()),
        "left_out": left_out.to_dict("records"),
        "notes": notes_on_site(manifest, site, source),
    }
    found = site_summary(account)
    account["summary"] = [*found, *next_steps(account, workdir, Path(out))]
    sections = site_sections(account, site, trained, fitted)

    def write_site_files(bundle: Path) -> None:
        write_json(bundle / "site.json", account)
        write_report(bundle, f"Report on {destination.name}", sections, account["summary"])
        if labelling is not None:
            write_csv(bundle / TO_LABEL, labelling)

    def card(has_onnx: bool) -> str:
        return site_card(found, assumptions(account), site_tables(account), earlier_card(folder, record, has_onnx))

    # Source validation's answers are those of the model that was trained.
    summary = source.summary if adapted is trained else {"metric": wishes.metric, "sensitivity": wishes.sensitivity}
    write_bundle(destination, _in_float32(adapted), card, summary, write_site_files)
    log.info("Wrote the bundle %s. Open its report.html.", out)
    return account


def _check_flags(shares: dict[str, float | None], to_label: int) -> None:
    for flag, share in shares.items():
        require(share is None or 0 < share < 1, f"{flag} takes a fraction between 0 and 1, such as 0.9, not {share}.")
    require(to_label >= 0, f"--to-label takes a number of images, not {to_label}.")


def _open(folder: Path, runtime: RuntimeConfig, positive: str) -> TrainedModel:
    trained = open_model(folder, runtime)
    require(
        not trained.graph,
        "This bundle's method has its own `predict`, and a bundle's code is never imported. "
        "Adapt the run that it was exported from.",
    )
    if not positive or (indices := positive_indices(positive, trained.classes)) == trained.calibration.positive:
        return trained
    # The threshold was for other classes.
    calibration = dataclasses.replace(trained.calibration, positive=indices, threshold=None)
    return dataclasses.replace(trained, calibration=calibration)


def _check_labels(
    manifest: Manifest, trained: TrainedModel, sensitivity: float | None, site_prompt: bool, prevalence: bool
) -> None:
    """What can be refused before any image is read."""
    rows = manifest.rows[manifest.rows["label"] != ""]
    require(
        trained.calibration.positive or not sensitivity,
        "--sensitivity is about the positive classes. Name them, as in --config.data.positive=melanoma",
    )
    require(
        len(rows) or not sensitivity,
        f"--sensitivity needs labelled images, and there are none. Without that flag, adapt writes {TO_LABEL}.",
    )
    require(not (prevalence and len(rows)), "--prevalence is for a site with no labels. A refit learns it from them.")
    if site_prompt:
        require_promptable(trained, len(rows))
    if len(rows):
        groups = rows["group"].where(rows["group"] != "", "image " + rows["file"]).nunique()
        require_enough(np.array([trained.classes.index(name) for name in rows["label"]]), groups, trained.classes)


def _in_float32(trained: TrainedModel) -> TrainedModel:
    kernels = choose_kernels(RuntimeConfig(precision="float32"), trained.layout, trained.predictor.architecture)
    return dataclasses.replace(trained, predictor=dataclasses.replace(trained.predictor, kernels=kernels))
