"""`train.debias`: giving the model a shortcut's prediction for free, so that it has no reason to learn the shortcut.

    training logits = f(x) + s (log P(y | c) - log P(y))

c is the image's domain or cluster, and its confounders. Prediction uses f(x) alone. This is logit adjustment (Menon and
others, 2021), and the product of experts of Clark and others (2019).
"""

import dataclasses

import numpy as np

from pdg_jax.data.covariates import confounders, is_copy_of_label, listed
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import Sampler
from pdg_jax.data.offsets import Offsets
from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.shortcuts import look_alikes, predictive_power
from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.storage import digest_of, read_tensors, write_tensors
from pdg_jax.methods import METHODS
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.cues import Cue, class_shares
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import OFFSETS
from pdg_jax.training.start import initial_backbone

# `auto` needs the 95% interval of a cue's ROC-AUC to lie above this. A weaker one costs more to remove than it gains.
LEAST_DOMAIN_AUC = 0.7
# Several columns together reach that even in ordinary data.
LEAST_CONFOUNDER_AUC = 0.75
# s is 1, except for clusters. They stand for the shortcut only roughly, and so understate it.
CLUSTER_STRENGTH = 1.5
# No validation image counts for more than this many, however rare its class is in its cell.
MOST_WEIGHT = 5.0


def with_chosen_debias(experiment: Experiment, dataset: Dataset) -> tuple[Experiment, list[str]]:
    """Resolves `train.debias=auto`, and gives a note for the results if there is anything to say."""
    asked, columns = experiment.settings.train.debias, _confounder_columns(dataset)
    if asked == "off" and not columns:
        return experiment, []
    if asked != "off" and not (experiment.method.adds_offsets or type(experiment.method) in METHODS.values()):
        fix = "If its loss takes its logits from `forward`, give it `adds_offsets = True`. Else set train.debias=off."
        require(asked == "auto" and not columns, f"{experiment.method_name} may not use train.debias's offsets. {fix}")
        return experiment.with_keys({"train.debias": "off"}), []
    copied = is_copy_of_label(dataset.train_domains, dataset.train_labels)
    usable_domains = len(dataset.sources) > 1 and not copied
    require(
        asked != "domains" or usable_domains,
        "train.debias=domains needs two source domains or more, one of them with several classes. Use auto.",
    )
    names, chosen = listing(listed(experiment.settings.data.confounders)), asked
    if asked == "auto" and usable_domains and _predicts([_domains(dataset)], dataset, LEAST_DOMAIN_AUC):
        chosen = "domains"
    elif asked == "auto":
        chosen = "confounders" if columns and _predicts(columns, dataset, LEAST_CONFOUNDER_AUC) else "off"
    experiment = experiment.with_keys({"train.debias": chosen})
    if chosen == "off":
        why = (
            "train.debias is off"
            if asked == "off"
            else "they predict the label only weakly; train.debias=confounders insists"
        )
        return experiment, [f"The confounders ({names}) are not removed in training: {why}."] if columns else []
    cues = [{"domains": "its domain", "clusters": "its cluster", "confounders": ""}[chosen], names]
    note = f"In training, each image's logits had an offset from {' and '.join(filter(None, cues))} (train.debias)."
    return experiment, [f"{note} That may lower the scores on source validation, which shares the shortcut."]


def _domains(dataset: Dataset) -> np.ndarray:
    return dataset.manifest.rows["domain"].to_numpy(object)


def _confounder_columns(dataset: Dataset) -> list[np.ndarray]:
    found = confounders(dataset.manifest, dataset.config, dataset.train_rows)
    return [each.cells.to_numpy(object) if each.numbers is None else each.numbers for each in found]


def _source_rows(dataset: Dataset) -> np.ndarray:
    """In an order that sorting the table does not change."""
    return dataset.order[np.isin(dataset.order, [*dataset.train_rows, *dataset.validation_rows])]


def _cue(columns: list[np.ndarray], dataset: Dataset) -> Cue:
    """It is built from the sources alone. Other rows get the first cell, and never use it."""
    rows, cells = _source_rows(dataset), np.zeros(len(dataset.labels), np.int32)
    cue = Cue.of([each[rows] for each in columns])
    cells[rows] = cue.cells
    return Cue(cells, cue.design)


def _predicts(columns: list[np.ndarray], dataset: Dataset, least_auc: float) -> bool:
    """For the positive classes, or on average over the classes, or for any of several labels."""
    aucs, errors = predictive_power(_cue(columns, dataset), dataset, dataset.train_rows)
    lowest = (aucs - 1.96 * errors)[~np.isnan(aucs)]
    return bool(len(lowest)) and (lowest.max() if dataset.manifest.space.multilabel else lowest.mean()) > least_auc


def with_offsets(dataset: Dataset, experiment: Experiment, weights: Weights, layout: Layout) -> Dataset:
    """`experiment` has been through `with_chosen_debias`. Clusters take one pass, which a warm start then reuses."""
    settings, columns, debias = experiment.settings, _confounder_columns(dataset), experiment.settings.train.debias
    if debias == "off":
        return dataset
    if debias == "domains":
        columns.append(_domains(dataset))
    elif debias == "clusters":
        rows, clusters = _source_rows(dataset), np.zeros(len(dataset.labels), int)
        features = initial_backbone(experiment, weights, layout).features(dataset.prepared.records, rows)
        clusters[rows] = look_alikes(features, dataset.labels[rows], settings.seed, layout)[0]
        columns.append(clusters)
    cue, space, labels = _cue(columns, dataset), dataset.manifest.space, dataset.train_labels
    strength = CLUSTER_STRENGTH if debias == "clusters" and len(columns) == 1 else 1.0
    frequencies = Sampler.create(dataset, 1, experiment.method.pooled, settings.data.balance).frequencies()

    def fitted(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return cue.logits(space, labels, dataset.train_rows, counts), space.logits(class_shares(space, labels, counts))

    pooled, sampled = fitted(np.ones(len(labels))), fitted(frequencies)
    given, overall = map(space.probabilities, pooled)
    ratios = np.hstack([(1 - overall) / (1 - given), overall / given]) if space.multilabel else overall / given
    tables = (strength * np.subtract(*pooled), strength * np.subtract(*sampled), np.minimum(ratios, MOST_WEIGHT))
    return dataclasses.replace(dataset, offsets=Offsets(cue.cells, *(each.astype(np.float32) for each in tables)))


def write_offsets(run: Run, dataset: Dataset) -> None:
    """A resumed run reads them, since other devices might find other clusters."""
    if dataset.offsets:
        tensors = dataset.offsets.tensors(dataset.order)
        write_tensors(run.folder / OFFSETS, tensors | {"digest": np.frombuffer(digest_of(tensors).encode(), np.uint8)})


def with_stored_offsets(dataset: Dataset, run: Run) -> Dataset | None:
    """None if the run has offsets, and their file is missing or damaged."""
    if run.settings.train.debias == "off":
        return dataset
    try:
        tensors = read_tensors(run.folder / OFFSETS)
    except (OSError, UserError):
        return None
    intact = tensors.pop("digest", np.zeros(0)).tobytes() == digest_of(tensors).encode()
    return dataclasses.replace(dataset, offsets=Offsets.from_tensors(tensors, dataset.order)) if intact else None
