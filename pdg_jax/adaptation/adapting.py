"""From a model and a site's images to the adapted model, and the content of `site.json`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.adaptation.fitting import FitOptions, Fitted, fit_site
from pdg_jax.adaptation.labelling import table_to_label
from pdg_jax.adaptation.prevalence import corrected, parse_prevalence, require_correctable
from pdg_jax.adaptation.reading import caveats, notes_on_site
from pdg_jax.adaptation.request import Request
from pdg_jax.adaptation.shift import describe_shift
from pdg_jax.adaptation.site import Site, embed_site
from pdg_jax.adaptation.source import Source
from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.positive import positive_indices
from pdg_jax.errors import require
from pdg_jax.inference.results import describe_calibration
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.store.seen import Seen

SCORES_OF_POSITIVES = ("sensitivity", "specificity", "positive_auc")


class Adapted(NamedTuple):
    model: TrainedModel
    # The content of `site.json`.
    account: dict[str, Any]
    site: Site
    # None without labels.
    fitted: Fitted | None
    to_label: pd.DataFrame | None
    # What the new bundle keeps of `Source.summary`.
    source: dict[str, Any]
    # All that the model has now been fitted on.
    seen: Seen


def adapt_model(
    trained: TrainedModel,
    source: Source,
    manifest: Manifest,
    config: DataConfig,
    request: Request,
    first_release: bool,
    renamed: set[str],
) -> Adapted:
    """`renamed` are the classes whose names are also keys of a label map."""
    labelled, summary = (manifest.rows["label"] != "").any(), source.summary
    sensitivity = request.sensitivity or summary.get("sensitivity")
    require(not labelled or sensitivity != 1, "No number of labels guarantees a sensitivity of 1. Give --sensitivity.")
    if request.prevalence:
        require_correctable(source, trained.classes, request.recentre)
    site, left_out = embed_site(trained, manifest, config, source.seen, first_release)
    is_test = (site.rows["split"] == "test").to_numpy()
    require(not is_test.all(), "Only test images are new to the model. To use them, add --config.data.split_column=''.")
    test = site.take(np.flatnonzero(is_test & site.images.known))
    site = site.take(np.flatnonzero(~is_test)) if is_test.any() else site

    options = FitOptions(summary.get("metric", "accuracy"), sensitivity, request.coverage, request.site_prompt)
    fitted, stated = fit_site(trained, site, options) if labelled else None, None
    # An earlier site's prediction sets have no guarantee here.
    model = dataclasses.replace(trained, calibration=dataclasses.replace(trained.calibration, set_thresholds=None))
    if fitted:
        model = fitted.model
    elif request.prevalence:
        shares = parse_prevalence(request.prevalence, trained.classes)
        model = corrected(model, site, source, shares, request.recentre)
        stated = {"shares": None if shares is None else shares.tolist(), "recentred": request.recentre}

    to_label = table_to_label(site, request.to_label, renamed)
    on_test = None
    if len(test.rows):
        again, _ = embed_site(model, dataclasses.replace(manifest, rows=test.rows), config, Seen())
        on_test = {"before": test.images.scores().block(), "after": again.images.scores().block()}
    report = {
        "classes": list(trained.classes),
        "metric": options.metric,
        **site.counts(),
        "source": summary,
        "shift": describe_shift(site, source),
        "prevalence": stated,
        **(fitted.account if fitted else {"refit": None}),
        "test": on_test,
        "calibration": describe_calibration(model.calibration, model.predictor),
        "to_label": 0 if to_label is None else int((to_label["label"] == "").sum()),
        "caveats": caveats(manifest, site, source),
        "notes": notes_on_site(manifest, source),
        "left_out": left_out.to_dict("records"),
    }
    if fitted or stated:
        # The scores on source validation describe the original model, so they are dropped.
        named = summary.get("named_positive", False)
        summary = {"metric": options.metric, "sensitivity": sensitivity, "named_positive": named}
    assert site.keys
    seen = source.seen.with_images("site", site.keys.take(site.labelled)) if fitted else source.seen
    return Adapted(model, report, site, fitted, to_label, summary, seen)


def known_positive(given: str, trained: TrainedModel, task: dict[str, Any], summary: dict[str, Any]) -> tuple[int, ...]:
    """The positive classes that the user named, now or in training, or that the names imply. Never a guess."""
    if not given and (task.get("positive") or summary.get("named_positive")):
        return trained.calibration.positive
    return positive_indices(given, trained.classes)


def with_positive(trained: TrainedModel, source: Source, positive: tuple[int, ...]) -> tuple[TrainedModel, Source]:
    """Sets the positive classes. If they change, the old threshold and the scores that depend on them are dropped."""
    summary: dict[str, Any] = source.summary | {"named_positive": bool(positive)}
    if positive != trained.calibration.positive:
        calibration = dataclasses.replace(trained.calibration, positive=positive, threshold=None)
        trained, summary = dataclasses.replace(trained, calibration=calibration), summary | {"sensitivity": None}
        for name in ("validation", "validation_intervals", "validation_by_group"):
            if summary.get(name):
                summary[name] = {key: each for key, each in summary[name].items() if key not in SCORES_OF_POSITIVES}
    return trained, dataclasses.replace(source, summary=summary)
