"""From a model and a site's images to the adapted model, and the account that becomes `site.json`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.adaptation.fitting import Fitted, Wishes, fit_site
from pdg_jax.adaptation.labelling import table_to_label
from pdg_jax.adaptation.prevalence import corrected, parse_prevalence, require_correctable
from pdg_jax.adaptation.reading import caveats, notes_on_site
from pdg_jax.adaptation.request import Request
from pdg_jax.adaptation.shift import describe_shift
from pdg_jax.adaptation.site import Site, embed_site
from pdg_jax.adaptation.source import FITTED_ON, Source
from pdg_jax.data.manifest import Manifest
from pdg_jax.errors import require
from pdg_jax.evaluation.results import describe_calibration
from pdg_jax.evaluation.trained import TrainedModel

ABOUT_POSITIVES = ("sensitivity", "specificity", "positive_auc")


class Adapted(NamedTuple):
    model: TrainedModel
    account: dict[str, Any]
    site: Site
    # None without labels.
    fitted: Fitted | None
    to_label: pd.DataFrame | None
    # What the new bundle keeps of `Source.summary`.
    source: dict[str, Any]


def adapt_model(
    trained: TrainedModel, source: Source, manifest: Manifest, request: Request, first_release: bool
) -> Adapted:
    labelled, summary = (manifest.rows["label"] != "").any(), source.summary
    sensitivity = request.sensitivity or summary.get("sensitivity")
    require(not labelled or sensitivity != 1, "No number of labels guarantees a sensitivity of 1. Give --sensitivity.")
    if request.prevalence:
        require_correctable(source, trained.classes, request.recentre)
    site, left_out = embed_site(trained, manifest, source.seen, first_release)

    wishes = Wishes(summary.get("metric", "accuracy"), sensitivity, request.coverage, request.site_prompt)
    fitted, stated = fit_site(trained, site, wishes) if labelled else None, None
    # An earlier site's prediction sets promise nothing here.
    model = dataclasses.replace(trained, calibration=dataclasses.replace(trained.calibration, set_thresholds=None))
    if fitted:
        model = fitted.model
    elif request.prevalence:
        shares = parse_prevalence(request.prevalence, trained.classes)
        model = corrected(model, site, source, shares, request.recentre)
        stated = {"shares": None if shares is None else shares.tolist(), "recentred": request.recentre}

    to_label = table_to_label(site, request.to_label)
    used = np.union1d(source.seen.get("site", site.lots[:0]), site.lots[site.labelled])
    account = {
        "classes": list(trained.classes),
        "metric": wishes.metric,
        **site.counts(),
        "source": summary,
        "shift": describe_shift(site, source, trained.calibration),
        "prevalence": stated,
        **(fitted.account if fitted else {"refit": None}),
        "calibration": describe_calibration(model.calibration, model.predictor),
        "to_label": 0 if to_label is None else int((to_label["label"] == "").sum()),
        "caveats": caveats(manifest, site, source),
        "notes": notes_on_site(manifest, source),
        "left_out": left_out.to_dict("records"),
        FITTED_ON: [f"{key:016x}" for key in used.tolist()],
    }
    if fitted or stated:
        # Source validation's answers were those of the model as it came.
        named = summary.get("named_positive", False)
        summary = {"metric": wishes.metric, "sensitivity": sensitivity, "named_positive": named}
    return Adapted(model, account, site, fitted, to_label, summary)


def with_positive(trained: TrainedModel, source: Source, positive: tuple[int, ...]) -> tuple[TrainedModel, Source]:
    """For these positive classes. A threshold and its scores that were about others are dropped."""
    summary: dict[str, Any] = source.summary | {"named_positive": True}
    if positive != trained.calibration.positive:
        calibration = dataclasses.replace(trained.calibration, positive=positive, threshold=None)
        trained, summary = dataclasses.replace(trained, calibration=calibration), summary | {"sensitivity": None}
        for name in ("validation", "validation_intervals", "validation_by_group"):
            if summary.get(name):
                summary[name] = {key: each for key, each in summary[name].items() if key not in ABOUT_POSITIVES}
    return trained, dataclasses.replace(source, summary=summary)
