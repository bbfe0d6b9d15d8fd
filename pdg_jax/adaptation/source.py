"""What is known of the data that a model came from. A run knows more than a bundle."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.data.dataset import Dataset
from pdg_jax.errors import UserError, brief
from pdg_jax.inference.answers import group_numbers
from pdg_jax.inference.assessment import joined, own_dataset
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.sampling import sample
from pdg_jax.store.bundle import Bundle
from pdg_jax.store.run import Run
from pdg_jax.store.seen import Seen

SITE = "site.json"
# This many validation images are embedded, or this many for each class if that is more.
MOST_EMBEDDED, FOR_EACH_CLASS = 500, 10


class SourceSample(NamedTuple):
    """Some of source validation."""

    features: np.ndarray
    labels: np.ndarray
    domains: np.ndarray
    groups: np.ndarray


@dataclass(frozen=True)
class Source:
    # As `Stored.source_summary` gives it. It may be empty.
    summary: dict[str, Any]
    seen: Seen
    sample: SourceSample | None = None
    # What is lacking, and the fix.
    notes: list[str] = field(default_factory=list)


def source_of(stored: Run | Bundle, trained: TrainedModel) -> Source:
    seen = stored.seen()
    if isinstance(stored, Bundle):
        note = "A bundle holds no images, so the site's features cannot be compared with the source's. The run's can."
        return Source(stored.source_summary(), seen, notes=[note, *stored.record.notes])
    notes, dataset = [], None
    try:
        dataset = own_dataset(stored)
    except UserError as error:
        cause = brief(error).partition(". ")[0].rstrip(".:")
        notes.append(f"The site's features cannot be compared with the source's without the run's own data. {cause}.")
    if dataset and not seen.tensors:
        seen = Seen.of(dataset, [seen] if stored.record.earlier_model else [])
    if dataset and not dataset.parts.validation:
        notes.append("The run has no validation images to compare the site with.")
    embedded = _embed(trained, dataset) if dataset and dataset.parts.validation else None
    return Source(stored.source_summary(), seen, embedded, notes)


def _embed(trained: TrainedModel, dataset: Dataset) -> SourceSample:
    rows = sample(joined(dataset.parts.validation), max(MOST_EMBEDDED, FOR_EACH_CLASS * len(trained.classes)))
    listed = dataset.manifest.rows.iloc[rows]
    features = np.asarray(trained.outputs(dataset.prepared.records, rows).features)
    return SourceSample(features, dataset.labels[rows], pd.factorize(listed["domain"])[0], group_numbers(listed))
