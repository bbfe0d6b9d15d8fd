"""The checks of a split data set, which `train`, `audit` and sweeps share."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.checks.decoded import decoding_findings
from pdg_jax.data.checks.reading import reading_findings
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding, Outcome
from pdg_jax.data.identity import numbered_alike, patient_ids
from pdg_jax.data.leaks import scope_question
from pdg_jax.data.positive import positive_by_name
from pdg_jax.data.splits import joined
from pdg_jax.errors import listing

# Knowing the domain must lift balanced accuracy this far above chance to be called a shortcut.
SHORTCUT_MARGIN = 0.1


def roles(dataset: Dataset) -> pd.DataFrame:
    """The rows that a run uses, each with its `role`: training, validation or target."""
    role = np.full(len(dataset.labels), "", object)
    parts = dataset.parts
    for name, part in (("training", parts.train), ("validation", parts.validation), ("target", parts.targets)):
        role[joined(part)] = name
    return dataset.manifest.rows.assign(role=role)[role != ""]


def dataset_findings(dataset: Dataset) -> list[Finding]:
    rows, config = roles(dataset), dataset.config
    recurring = list(_recurring_ids(dataset))
    return [
        *dataset.unreadable_findings(),
        *(Finding("benchmark", 1, note, "", note=note) for note in dataset.manifest.notes),
        *reading_findings(dataset),
        *decoding_findings(dataset),
        # The leak gate's counts mean nothing until it is known whether recurring ids are the same patients.
        *(recurring or dataset.parts.findings),
        *_copies_with_two_labels(dataset.manifest.rows, pd.Series(dataset.copies.upright_sets)),
        *_missing_classes(rows, dataset.manifest.classes),
        *_shortcut(rows[rows["role"] == "training"]),
        *_unnamed_positive(dataset.manifest.classes, config),
    ]


def _recurring_ids(dataset: Dataset) -> Iterator[Finding]:
    """Ids that recur among the source domains do no harm. In a scored domain, the leak gate would remove them all."""
    manifest, config = dataset.manifest, dataset.config
    if config.group_scope == "auto" and not config.benchmark and config.infer_roles:
        alike = numbered_alike(patient_ids(manifest, "auto"), manifest.rows["domain"])
        if scored := [name for name in alike if name not in dataset.sources]:
            yield scope_question(scored, "another domain")


def _copies_with_two_labels(rows: pd.DataFrame, copies: pd.Series) -> Iterator[Finding]:
    mixed = rows["label"].groupby(copies).transform("nunique") > 1
    if mixed.any():
        message = f"{mixed.sum():,} images are copies of an image that has another label."
        examples = rows["path"][mixed].groupby(copies[mixed]).agg(list).tolist()
        advice = "Look at them, and correct or remove the wrong ones."
        yield Finding("copies_across_labels", int(mixed.sum()), message, advice, examples, note=message)


def _unnamed_positive(classes: tuple[str, ...], config: DataConfig) -> Iterator[Finding]:
    if len(classes) == 2 and not config.positive and not positive_by_name(classes):
        message = "No class is known to be the positive one, so there is no threshold, sensitivity or specificity."
        advice = f"For those, add --config.data.positive={classes[0]} or --config.data.positive={classes[1]}."
        yield Finding("no_positive_class", 1, message, advice, outcome=Outcome.FIXED, note=message)


def _missing_classes(rows: pd.DataFrame, classes: tuple[str, ...]) -> Iterator[Finding]:
    counts = pd.crosstab(rows["domain"], rows["label"]).reindex(columns=classes, fill_value=0)
    gaps = {domain: row.index[row == 0].tolist() for domain, row in counts.iterrows() if not row.all()}
    if gaps:
        described = listing((f"{domain} has no {listing(absent, 4)}" for domain, absent in gaps.items()), 4, "; ")
        message = f"Some classes are missing from a domain: {described}."
        covered = "Scores cover the classes that a domain has."
        advice = f"Check their spelling; data.label_map merges a table's labels. {covered}"
        count, examples = sum(map(len, gaps.values())), [[domain, *absent] for domain, absent in gaps.items()]
        yield Finding("class_missing_from_domain", count, message, advice, examples, note=f"{message} {covered}")
    untrained = sorted(set(classes) - set(rows["label"][rows["role"] == "training"]))
    if untrained:
        message = f"No training image is of the class {listing(untrained)}."
        advice = "The model cannot predict it. Add images, or drop it."
        yield Finding("class_not_trained", len(untrained), message, advice, note=message)


def domain_alone(rows: pd.DataFrame) -> dict[str, float]:
    """The best scores that a guess from the domain alone can reach on these rows, beside those of a constant guess."""
    counts = pd.crosstab(rows["domain"], rows["label"]).to_numpy()
    return {
        "accuracy": float(counts.max(1).sum() / counts.sum()),
        "majority_rate": float(counts.sum(0).max() / counts.sum()),
        "balanced_accuracy": float((counts / counts.sum(0)).max(1).sum() / counts.shape[1]),
        "chance": 1 / counts.shape[1],
    }


def _shortcut(rows: pd.DataFrame) -> Iterator[Finding]:
    scores = domain_alone(rows)
    score, chance = scores["balanced_accuracy"], scores["chance"]
    if score > chance + SHORTCUT_MARGIN:
        message = f"The domain alone predicts the training label: balanced accuracy {score:.0%}, chance {chance:.0%}."
        advice = "A model can learn the site instead. Set data.balance=sampling, and trust only held-out sites' scores."
        note = f"{message} Pooled validation scores may be inflated by that."
        yield Finding("domain_predicts_label", len(rows), message, advice, note=note)
