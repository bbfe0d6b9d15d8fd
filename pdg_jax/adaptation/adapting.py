"""From a model and a site's images to the adapted model, and the content of `site.json`."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from pdg_jax.adaptation.fitting import FEWEST_GROUPS, FitOptions, Fitted, fit_site, require_enough_labels
from pdg_jax.adaptation.multilabel import fit_each_label
from pdg_jax.adaptation.prevalence import SAME, corrected, parse_prevalence, require_correctable
from pdg_jax.adaptation.site import Site, embed_site, site_manifest
from pdg_jax.adaptation.site_prompt import require_promptable
from pdg_jax.adaptation.source import Source, describe_shift, source_of
from pdg_jax.config import DataConfig
from pdg_jax.data.findings import notes_of
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.positive import group_rule, positive_indices
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.inherited import MARKED, renamed_classes
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.errors import listing, require
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.metrics import COUNTS
from pdg_jax.scoring.quality import fit_floors
from pdg_jax.store.records import ModelTask
from pdg_jax.store.seen import Seen
from pdg_jax.store.stored import Stored
from pdg_jax.urls import as_urls

log = logging.getLogger(__name__)

SCORES_OF_POSITIVES = ("sensitivity", "specificity", "ppv", "npv", "positive_auc", "recall_by_class", *COUNTS)


@dataclass(frozen=True)
class Request:
    """The arguments of `adapt` that have these names, and its keys `data.target` and `data.positive`."""

    sensitivity: float | None
    coverage: float
    to_label: int
    site_prompt: bool
    prevalence: str | Mapping[str, float] | None
    recentre: bool
    tune: bool | None
    target: str
    positive: str

    def __post_init__(self) -> None:
        for flag, share in (("--sensitivity", self.sensitivity), ("--coverage", self.coverage)):
            require(share is None or 0 < share < 1, f"{flag} takes a fraction between 0 and 1, as in 0.9, not {share}.")
        require(self.to_label >= 0, f"--to-label takes a number of images, not {self.to_label}.")
        require(
            self.prevalence or not self.recentre,
            "--recentre does harm unless the prevalence is known. Add --prevalence.",
        )

    def check(self, trained: TrainedModel, manifest: Manifest, positive: tuple[int, ...]) -> None:
        """The checks that can be made before any image is read."""
        rows = manifest.rows[(manifest.rows["label"] != "") & (manifest.rows["split"] != "test")]
        if self.sensitivity:
            require(
                positive or trained.predictor.multilabel,
                "--sensitivity applies to the positive classes, and none was named. Add --config.data.positive=CLASS, "
                f"with one or more of {listing(trained.classes)}.",
            )
            require(len(rows), "--sensitivity needs labelled images. Without that flag, adapt draws some to label.")
        require(len(rows) or not self.tune, "--tune needs labelled images.")
        if self.prevalence:
            require(not trained.predictor.multilabel, "--prevalence needs one label for each image.")
            changes = parse_prevalence(self.prevalence, trained.classes) is not None or self.recentre
            require(changes, f"--prevalence {SAME} changes nothing without --recentre.")
            require(rows.empty, "--prevalence is for a site with no labels. A refit learns it from them.")
        if self.site_prompt:
            require_promptable(trained, len(rows))
        if len(rows):
            groups = rows["group"][rows["group"] != ""].nunique() + int((rows["group"] == "").sum())
            require_enough_labels(rows["label"].to_numpy(), groups)


class Adapted(NamedTuple):
    model: TrainedModel
    # The content of `site.json`.
    report: dict[str, Any]
    site: Site
    # None without labels.
    fitted: Fitted | None
    to_label: pd.DataFrame | None
    # What the new bundle keeps of `Source.summary`.
    source: dict[str, Any]
    # All that the model has now been fitted on.
    seen: Seen
    task: ModelTask


def adapt_model(stored: Stored, trained: TrainedModel, config: DataConfig, request: Request) -> Adapted:
    positive = known_positive(request.positive, trained, stored.task)
    task = msgspec.structs.replace(stored.task, positive=",".join(trained.classes[index] for index in positive))
    if config.group_scope == "auto":
        config = replace(config, group_scope=task.data_keys()["group_scope"])
    manifest = site_manifest(replace(config, target=request.target), trained.classes, task)
    trained = trained.with_group_rule(_group_rule(trained, config, task, manifest))
    request.check(trained, manifest, positive)
    trained, source = _with_positive(trained, source_of(stored, trained), positive)

    labelled, summary = (manifest.rows["label"] != "").any(), source.summary
    sensitivity = request.sensitivity or summary.get("sensitivity")
    require(not labelled or sensitivity != 1, "No number of labels guarantees a sensitivity of 1. Give --sensitivity.")
    if request.prevalence:
        require_correctable(source, trained.classes, request.recentre)
    site, left_out = embed_site(trained, manifest, config, source.seen, stored.checking_decoding)
    is_test = (site.rows["split"] == "test").to_numpy()
    require(not is_test.all(), "Only test images are new to the model. To use them, add --config.data.split_column=''.")
    test = site.take(np.flatnonzero(is_test & site.images.known))
    site = site.take(np.flatnonzero(~is_test)) if is_test.any() else site

    asked = (sensitivity, request.coverage, request.site_prompt, request.tune)
    options = FitOptions(stored.metric, *asked, rule_was_given=config.group_rule != "auto")
    fitted, stated = None, None
    if labelled:
        trained, site = _with_site_floors(trained, site)
        fitted = (fit_each_label if trained.predictor.multilabel else fit_site)(trained, site, options)
    # An earlier site's prediction sets have no guarantee here.
    model = replace(trained, calibration=replace(trained.calibration, set_thresholds=None))
    if fitted:
        model = fitted.model
    elif request.prevalence:
        shares = parse_prevalence(request.prevalence, trained.classes)
        model = corrected(model, site, source, shares, request.recentre)
        stated = {"shares": None if shares is None else shares.tolist(), "recentred": request.recentre}

    renamed = renamed_classes(trained.classes, parse_map(config.label_map), parse_map(task.label_map))
    to_label = table_to_label(site, request.to_label, renamed)
    blanks = 0 if to_label is None else len(to_label) - len(site.labelled)
    on_test = None
    if len(test.rows):
        again, _ = embed_site(model, replace(manifest, rows=test.rows), config, Seen())
        on_test = {"before": test.images.scores_block(), "after": again.images.scores_block()}
    for note in source.notes:
        log.warning("%s", note)
    report = {
        "classes": list(trained.classes),
        "metric": options.metric,
        **site.counts(),
        "source": summary,
        "shift": describe_shift(site, source),
        "prevalence": stated,
        **(fitted.report if fitted else {"refit": None}),
        "test": on_test,
        "calibration": model.calibration.describe(model.predictor.space),
        "to_label": blanks,
        "caveats": _caveats(manifest, site, source),
        "notes": [*source.notes, *manifest.reading, *(f"{each.message} {each.advice}" for each in manifest.findings)],
        "left_out": left_out.to_dict("records"),
    }
    if fitted or stated:
        # The scores on source validation describe the original model, so they are dropped.
        kept = {key: summary[key] for key in ("method", "named_positive") if key in summary}
        summary = kept | {"metric": options.metric, "sensitivity": sensitivity}
    seen = source.seen.with_images("site", site.keys.take(site.labelled)) if fitted else source.seen
    rule = task.group_rule if config.group_rule == "auto" else config.group_rule
    task = msgspec.structs.replace(
        task, group_rule=rule, sensitivity=sensitivity if sensitivity and (positive or task.multilabel) else 0.0
    )
    return Adapted(model, report, site, fitted, to_label, summary, seen, task)


def known_positive(given: str, trained: TrainedModel, task: ModelTask) -> tuple[int, ...]:
    """The positive classes that the user named, now or in training, or that the names imply. Never a guess."""
    if trained.predictor.multilabel:
        require(not given, "Each of this model's labels is positive by itself, so leave data.positive out.")
        return ()
    return trained.calibration.positive if task.positive and not given else positive_indices(given, trained.classes)


def _group_rule(trained: TrainedModel, config: DataConfig, task: ModelTask, manifest: Manifest) -> str:
    """The rule that the user gives. If the model's was automatic, it becomes "worst" when a group's labels differ."""
    if config.group_rule != "auto" or task.group_rule != "auto":
        return config.group_rule
    labelled = replace(manifest, rows=manifest.rows[manifest.rows["label"] != ""])
    config = replace(config, positive=task.positive, classes=task.classes)
    had_no_rule = trained.predictor.group_rule == "none" and task.positive
    if had_no_rule or group_rule(config, labelled) == "worst":
        log.info("Some groups have images that differ in label, so each group counts as its worst image.")
        return "worst"
    return "auto"


def _with_positive(trained: TrainedModel, source: Source, positive: tuple[int, ...]) -> tuple[TrainedModel, Source]:
    """Sets the positive classes. If they change, the old threshold and the scores that depend on them are dropped."""
    summary: dict[str, Any] = source.summary | {"named_positive": bool(positive)}
    if positive != trained.calibration.positive:
        calibration = replace(
            trained.calibration, positive=positive, threshold=None, by_threshold=False, operating_points=None
        )
        trained, summary = replace(trained, calibration=calibration), summary | {"sensitivity": None}
        for name in ("validation", "validation_intervals", "validation_by_group"):
            if summary.get(name):
                summary[name] = {key: each for key, each in summary[name].items() if key not in SCORES_OF_POSITIVES}
    return trained, replace(source, summary=summary)


def _with_site_floors(trained: TrainedModel, site: Site) -> tuple[TrainedModel, Site]:
    """Images that a person could label can be judged, so the site's own range of quality is allowed too."""
    if site.quality is None or trained.calibration.quality_floors is None or not len(site.labelled):
        return trained, site
    floors = np.minimum(trained.calibration.quality_floors, fit_floors(site.quality[site.labelled]))
    trained = replace(trained, calibration=replace(trained.calibration, quality_floors=floors))
    return trained, replace(site, images=replace(site.images, faults=trained.faults(site.quality)))


def _caveats(manifest: Manifest, site: Site, source: Source) -> list[str]:
    """Facts that may invalidate the scores or the guarantees. For the model card, so none names a file or group."""
    found, labelled = notes_of(manifest.findings), site.rows.iloc[site.labelled]
    if (domains := site.rows["domain"].nunique()) > 1:
        found.append(
            f"The images come from {domains:,} domains, which count as one site, so the results describe "
            "their mixture. To take one alone, add --config.data.target=DOMAIN."
        )
    if labelled.empty:
        return found
    found += notes_of(source.seen.blind_spots(labelled["group"]))
    if (labelled["group"] == "").all():
        found.append("No groups were given, so each image counts as another patient's, unless it is a near copy.")
    return found


def table_to_label(site: Site, count: int, renamed: Collection[str]) -> pd.DataFrame | None:
    """Random whole groups with at least `count` blank labels, and then the labelled images, so that none is lost.

    The paths are absolute, so the table may be moved. None if no image is left, or if they lie inside Parquet files.
    The `renamed` classes, whose names are also codes of a label map, are marked so that none is mapped again.
    """
    blank = site.shuffled[~site.images.known[site.shuffled]]
    # If the groups are large, `count` images may be too few groups for cross-validation.
    lacking = max(FEWEST_GROUPS - site.counts()["labelled_groups"], 0) if count else 0
    groups = site.groups[blank]
    chosen = blank[np.isin(groups, [*groups[:count], *pd.unique(groups)[:lacking]])]
    rows = site.rows.iloc[np.concatenate([chosen, site.labelled])]
    if not len(chosen) or (rows["file"].map(embedded.file_on_disk) != rows["file"]).any():
        return None
    labels = rows["label"].replace({name: MARKED.format(name) for name in renamed})
    columns: dict[str, Any] = {"label": labels}
    if (space := site.images.space).multilabel:
        # A column for each label, in which UNKNOWN picks the blank.
        columns = dict(zip(space.names, np.array(["0", "1", ""])[space.encode(rows["label"]).values.T], strict=True))
    return pd.DataFrame({"path": rows["file"].map(as_urls), **columns, "group": rows["group"]})
