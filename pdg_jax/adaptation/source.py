"""What is known of the data that a model came from. A run knows more than a bundle."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig, parse_section
from pdg_jax.data.dataset import Dataset
from pdg_jax.errors import UserError, brief
from pdg_jax.files.storage import read_json
from pdg_jax.inference.answers import group_numbers
from pdg_jax.inference.assessment import joined, own_dataset
from pdg_jax.inference.source_summary import source_summary
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.sampling import sample
from pdg_jax.store import bundle, run_folder
from pdg_jax.store.seen import Seen

log = logging.getLogger(__name__)

SITE = "site.json"
# In that of a bundle with no `seen.safetensors`, the key for the digests of the labelled files.
FITTED_ON = "fitted_on"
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
    # As `source_summary` gives it. Early bundles have none.
    summary: dict[str, Any]
    seen: Seen
    sample: SourceSample | None = None
    # What is lacking, and the cure.
    notes: list[str] = field(default_factory=list)


def source_of_bundle(folder: Path) -> Source:
    description = bundle.read_description(folder)
    if run_folder.SEEN in description.get("sha256", {}):
        bundle.whole_file(folder, run_folder.SEEN, description)
    summary, seen = description.get("source") or {}, Seen.read(folder)
    notes = ["A bundle holds no images, so the site's features cannot be compared with the source's. The run's can."]
    if not summary:
        notes.append("This older bundle does not know its run's metric, sensitivity or answers on source validation.")
    if not seen.tensors and (folder / SITE).is_file():
        try:
            seen = Seen({"site": np.array([int(key, 16) for key in read_json(folder / SITE)[FITTED_ON]], np.uint64)})
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UserError(
                f"{folder / SITE} is damaged or was edited. Restore it, or adapt the first model."
            ) from error
    return Source(summary, seen, notes=notes)


def source_of_run(run: Path, record: dict[str, Any], trained: TrainedModel) -> Source:
    notes, dataset = [], None
    try:
        dataset = own_dataset(run, record, parse_section(DataConfig, record["data"]))
    except UserError as error:
        cause = brief(error).partition(". ")[0].rstrip(".:")
        notes.append(f"The site's features cannot be compared with the source's without the run's own data. {cause}.")
    seen = Seen.read(run)
    if dataset and not seen.tensors:
        seen = Seen.of(dataset, [seen] if run_folder.EARLIER_MODEL in record else [])
    if dataset and not dataset.parts.validation:
        notes.append("The run has no validation images to compare the site with.")
    embedded = _embed(trained, dataset) if dataset and dataset.parts.validation else None
    return Source(source_summary(run, record), seen, embedded, notes)


def _embed(trained: TrainedModel, dataset: Dataset) -> SourceSample:
    rows = sample(joined(dataset.parts.validation), max(MOST_EMBEDDED, FOR_EACH_CLASS * len(trained.classes)))
    listed = dataset.manifest.rows.iloc[rows]
    features = np.asarray(trained.outputs(dataset.prepared.records, rows).features)
    return SourceSample(features, dataset.labels[rows], pd.factorize(listed["domain"])[0], group_numbers(listed))
