"""A new site's images, after one pass through the model."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tqdm import tqdm

from pdg_jax.adaptation.refits import Embedded
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.unlabelled import Unlabelled
from pdg_jax.data.splits import tied_rows
from pdg_jax.errors import bullets, require
from pdg_jax.evaluation.answers import answers
from pdg_jax.evaluation.image_files import Loaded, loaded_images
from pdg_jax.evaluation.seen import file_keys
from pdg_jax.evaluation.trained import TrainedModel
from pdg_jax.runs.run_data import warning_of_changed_decoding

log = logging.getLogger(__name__)

REASONS = {"training": "trained the model", "validation": "validated the model", "site": "already fitted the model"}


@dataclass(frozen=True)
class Site:
    """`rows` are those of the manifest that are in use, and the arrays have an entry for each."""

    rows: pd.DataFrame
    # The features are in half precision.
    images: Embedded
    # From the files' bytes. They stand in for random numbers, so that no result depends on the order of the rows.
    lots: np.ndarray
    distances: np.ndarray | None = None
    # The adapter's weight for each source domain, averaged over the site.
    domain_weights: np.ndarray | None = None

    @property
    def groups(self) -> np.ndarray:
        return self.images.groups

    @functools.cached_property
    def shuffled(self) -> np.ndarray:
        """All rows, group by group, in a random order."""
        return np.lexsort((self.lots, self.groups))

    @functools.cached_property
    def labelled(self) -> np.ndarray:
        return self.shuffled[self.images.labels[self.shuffled] >= 0]

    def counts(self) -> dict[str, int]:
        return {
            "images": len(self.rows),
            "groups": int(self.groups.max()) + 1,
            "labelled_images": len(self.labelled),
            "labelled_groups": len(np.unique(self.groups[self.labelled])),
        }


def shuffled_groups(names: pd.Series, lots: np.ndarray) -> np.ndarray:
    """Numbers the groups from 0, in a random order. Identical files count as one group."""
    tied = tied_rows(pd.DataFrame({"group": names.to_numpy(), "digest": pd.factorize(lots)[0]}))
    lowest = pd.Series(lots).groupby(tied).transform("min").to_numpy()
    # By its last digits, or large groups would come first.
    return np.unique(lowest.byteswap(), return_inverse=True)[1]


def _files(rows: pd.DataFrame) -> Iterator[Unlabelled]:
    return map(Unlabelled, rows["path"], rows["file"])


def read_again(trained: TrainedModel, site: Site, rows: np.ndarray) -> np.ndarray:
    """The pixels of a few of the site's images."""
    images = list(loaded_images(trained, _files(site.rows.iloc[rows])))
    gone = [f"{image.path} {image.error}" for image in images if image.error]
    require(not gone, f"The site's files changed while they were being read:{bullets(gone)}")
    return np.array([image.pixels for image in images])


def embed_site(
    trained: TrainedModel, manifest: Manifest, seen: dict[str, np.ndarray], first_release: bool = False
) -> tuple[Site, pd.DataFrame]:
    """Also gives the `path` and `reason` of each image that is left out. `seen` may be empty."""
    most, task = len(manifest.rows), trained.predictor.spec.task
    logits, features = np.empty((most, task.classes), np.float32), np.empty((most, task.width), np.float16)
    lots, distances, weights = np.empty(most, np.uint64), np.empty(most, np.float32), np.zeros(task.domains)
    left_out: dict[int, str] = {}

    def usable(numbered: tuple[int, Loaded]) -> bool:
        row, image = numbered
        if reason := image.error or _reason_to_leave_out(image, seen):
            left_out[row] = reason
        return not reason

    files = warning_of_changed_decoding(_files(manifest.rows)) if first_release else _files(manifest.rows)
    progress = tqdm(loaded_images(trained, files), total=most, unit="image", leave=False, disable=None)
    count = 0
    for batch, outputs in trained.in_batches(filter(usable, enumerate(progress)), lambda each: each[1].pixels):
        found, place = answers(outputs, trained.calibration), slice(count, count + len(batch))
        logits[place] = outputs.logits / trained.calibration.temperature
        features[place] = np.clip(outputs.features, -6e4, 6e4)
        lots[place] = file_keys(np.array([image.digest for _, image in batch]))
        distances[place] = np.nan if found.distances is None else found.distances
        if found.domain_weights is not None:
            weights += found.domain_weights.sum(0)
        count += len(batch)

    dropped = manifest.rows.iloc[list(left_out)][["path"]].assign(reason=list(left_out.values()))
    described = bullets(f"{path} {reason}" for path, reason in dropped.itertuples(index=False))
    require(count, f"No image is both readable and new to the model:{described}")
    if left_out:
        log.warning("%s image(s) are left out:%s", f"{len(left_out):,}", described)
    rows = manifest.rows.drop(dropped.index).reset_index(drop=True)
    labels, lots = pd.Index(manifest.classes).get_indexer(rows["label"]), lots[:count]
    images = Embedded(logits[:count], features[:count], labels, shuffled_groups(rows["group"], lots))
    known_distances = None if trained.calibration.centres is None else distances[:count]
    return Site(rows, images, lots, known_distances, weights / count if weights.any() else None), dropped


def _reason_to_leave_out(image: Loaded, seen: dict[str, np.ndarray]) -> str:
    (key,) = file_keys(np.array([image.digest]))
    for part, reason in REASONS.items():
        keys = seen.get(part, np.zeros(0, np.uint64))
        if key in keys[keys.searchsorted(key) :][:1]:
            return reason
    return ""
