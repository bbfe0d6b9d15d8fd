"""Checks of a split data set that need no pixels, so that every training run can afford them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pdg_jax.data.checks.decoded import decoding_remarks
from pdg_jax.data.checks.reading import reading_remarks
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding
from pdg_jax.errors import listing

# Knowing the domain must lift balanced accuracy this far above chance to be called a shortcut.
SHORTCUT_MARGIN = 0.1


def roles(dataset: Dataset) -> pd.DataFrame:
    """The rows that a run uses, each with its `role`: training, validation or target."""
    role = np.full(len(dataset.labels), "", object)
    parts = dataset.parts
    for name, part in (("training", parts.train), ("validation", parts.validation), ("target", parts.targets)):
        for rows in part.values():
            role[rows] = name
    return dataset.manifest.rows.assign(role=role)[role != ""]


def cheap_findings(dataset: Dataset) -> list[Finding]:
    rows = roles(dataset)
    digests = dataset.prepared.digests[rows.index]
    copies = pd.Series(pd.factorize(digests)[0], rows.index)[digests != b""]
    return [
        *(
            Finding("benchmark", 1, note, "docs/benchmarks.md describes the published data.")
            for note in dataset.manifest.notes
        ),
        *reading_remarks(dataset),
        *decoding_remarks(dataset),
        *crossings(rows, rows["group"][rows["group"] != ""], "group", "a group"),
        *crossings(rows, copies, "duplicate", "their bytes"),
        *_missing_classes(rows, dataset.manifest.classes),
        *_shortcut(rows[rows["role"] == "training"]),
    ]


def crossings(rows: pd.DataFrame, ties: pd.Series, kind: str, shared: str) -> Iterator[Finding]:
    """Sets of rows with one value of `ties` that cross a split or a domain or, for copies, disagree on the label."""
    ties = ties[ties.duplicated(keep=False)]
    tied = rows.loc[ties.index]

    def examples(chosen: pd.Series) -> list[list[str]]:
        involved = ties.isin(ties[chosen])
        return tied["path"][involved].groupby(ties[involved]).agg(list).tolist()

    advice = {
        "validation": "Validation scores are too high. "
        + ("Give near copies one group, or remove them." if kind == "near_duplicate" else "Set data.split=stratified."),
        "target": "Those images are not unseen. Remove them from one side.",
    }
    for role, cure in advice.items():
        # Validation selects and calibrates the model, so a target must be apart from that too.
        seen = ["training", "validation"] if role == "target" else ["training"]
        leaked = (tied["role"] == role) & ties.isin(ties[tied["role"].isin(seen)])
        if leaked.any():
            total = (rows["role"] == role).sum()
            message = f"{leaked.sum():,} of the {total:,} {role} images share {shared} with {' or '.join(seen)}."
            yield Finding(f"{kind}_in_{role}", int(leaked.sum()), message, cure, examples(leaked))
    cures = {"domain": "Holding out one of those domains would not hold these out. Keep each in one domain."}
    if kind != "group":
        cures["label"] = "Look at them, and correct or remove the wrong ones."
    for column, cure in cures.items():
        mixed = tied[column].groupby(ties).transform("nunique") > 1
        if mixed.any():
            message = f"{mixed.sum():,} images share {shared} with an image of another {column}."
            yield Finding(f"{kind}_across_{column}s", int(mixed.sum()), message, cure, examples(mixed))


def _missing_classes(rows: pd.DataFrame, classes: tuple[str, ...]) -> Iterator[Finding]:
    counts = pd.crosstab(rows["domain"], rows["label"]).reindex(columns=classes, fill_value=0)
    gaps = {domain: row.index[row == 0].tolist() for domain, row in counts.iterrows() if not row.all()}
    if gaps:
        described = listing((f"{domain} has no {listing(absent, 4)}" for domain, absent in gaps.items()), 4, "; ")
        yield Finding(
            "class_missing_from_domain",
            sum(map(len, gaps.values())),
            f"Some classes are missing from a domain: {described}.",
            "Check their spelling; data.label_map merges a table's labels. Scores cover the classes that a domain has.",
            [[domain, *absent] for domain, absent in gaps.items()],
        )
    untrained = sorted(set(classes) - set(rows["label"][rows["role"] == "training"]))
    if untrained:
        message = f"No training image is of the class {listing(untrained)}."
        yield Finding(
            "class_not_trained", len(untrained), message, "The model cannot predict it. Add images, or drop it."
        )


def domain_alone(rows: pd.DataFrame) -> dict[str, float]:
    """The best scores that a guess from the domain alone can reach on these rows, beside those of a blind guess."""
    counts = pd.crosstab(rows["domain"], rows["label"]).to_numpy()
    return {
        "accuracy": float(counts.max(1).sum() / counts.sum()),
        "majority_rate": float(counts.sum(0).max() / counts.sum()),
        "balanced_accuracy": float((counts / counts.sum(0)).max(1).sum() / counts.shape[1]),
        "chance": 1 / counts.shape[1],
    }


def _shortcut(rows: pd.DataFrame) -> Iterator[Finding]:
    scores = domain_alone(rows)
    if scores["balanced_accuracy"] > scores["chance"] + SHORTCUT_MARGIN:
        yield Finding(
            "domain_predicts_label",
            len(rows),
            f"The domain alone predicts the training label with a balanced accuracy of "
            f"{scores['balanced_accuracy']:.0%}, where chance is {scores['chance']:.0%}.",
            "A model can learn the site instead of the class. Set data.balance=sampling, and trust held-out sites "
            "over pooled validation scores.",
        )
