"""A new site's images: reading them, passing them through the model once, and leaving out those that are not new."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.checks import group_findings
from pdg_jax.data.findings import Finding, Outcome, require_answers, settle
from pdg_jax.data.identity import ImageKeys, copy_sets, linked_rows, numbered, patient_ids
from pdg_jax.data.leaks import Side, leaked_rows
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.near_copies import HASH_BYTES, picture_hash
from pdg_jax.data.readers.inherited import read_partly_labelled
from pdg_jax.data.readers.source import ImageFile
from pdg_jax.data.splits import named_domains
from pdg_jax.errors import bullets, require
from pdg_jax.files.progress import with_progress
from pdg_jax.inference.image_files import Loaded, loaded_images
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.records import ModelTask
from pdg_jax.store.seen import Seen

log = logging.getLogger(__name__)

# Why an image is left out, as the words that follow a count.
UNREADABLE = "that could not be read"
NOT_NEW = "that the model has already seen, as the same file, a near copy or the same patient"
TWO_LABELS = "whose file occurs twice with different labels"
LEAKED_TEST = "of the test split that share a patient or a picture with the rest"
# The longer side of the picture by which near copies are recognised.
HASHED_SIDE = 256

Files = Iterator[ImageFile]


@dataclass(frozen=True)
class Site:
    # With the manifest's rows, features in half precision, and groups numbered from 0 in a random order.
    images: PredictionTable
    # The files' hashes serve as random numbers, so that no result depends on the order of the rows.
    keys: ImageKeys
    # The adapter's weight for each source domain, averaged over the site.
    domain_weights: np.ndarray | None = None
    # `measure_quality` of the images, if the model checks that.
    quality: np.ndarray | None = None

    @property
    def rows(self) -> pd.DataFrame:
        return self.images.rows

    @property
    def groups(self) -> np.ndarray:
        return self.images.groups

    @functools.cached_property
    def shuffled(self) -> np.ndarray:
        """All rows, group by group, in a random order."""
        return np.lexsort((self.keys.files, self.groups))

    @functools.cached_property
    def labelled(self) -> np.ndarray:
        return self.shuffled[self.images.known[self.shuffled]]

    def take(self, rows: np.ndarray) -> "Site":
        images, keys = self.images.take(rows), self.keys.take(rows)
        images = replace(images, groups=shuffled_groups(images.groups, keys.files))
        return Site(images, keys, self.domain_weights, None if self.quality is None else self.quality[rows])

    def counts(self) -> dict[str, int]:
        return {
            "images": len(self.rows),
            "groups": int(self.groups.max()) + 1,
            "labelled_images": len(self.labelled),
            "labelled_groups": len(np.unique(self.groups[self.labelled])),
        }


def shuffled_groups(groups: np.ndarray, file_hashes: np.ndarray) -> np.ndarray:
    """Numbers the groups from 0, in a random order."""
    lowest = pd.Series(file_hashes).groupby(groups).transform("min").to_numpy()
    # Sort by the low bytes, because a large group's lowest hash tends to be small.
    return np.unique(lowest.byteswap(), return_inverse=True)[1]


def site_manifest(config: DataConfig, classes: tuple[str, ...], task: ModelTask) -> Manifest:
    """The domains that `data.target` names, or all."""
    manifest = read_partly_labelled(config, classes, task.data_keys())
    rows, wanted = manifest.rows, named_domains(config.target, manifest, "data.target") or manifest.domains
    rows = rows[rows["domain"].isin(wanted)].reset_index(drop=True)
    labelled_splits, questions = set(rows["split"][rows["label"] != ""]), []
    if config.split_column and labelled_splits == {"test"}:
        message = "All the labelled images are in the data's test split, which adapt does not fit on."
        advice = "Label others, or add --config.data.split_column='' to fit on these."
        questions.append(Finding("only_test_labels", 1, message, advice, outcome=Outcome.QUESTION))
    if not config.split_column or (rows["split"] == "test").all():
        rows = rows.assign(split="")
    manifest = replace(manifest, rows=rows, domains=tuple(wanted))
    for sentence in manifest.reading:
        log.info("%s", sentence)
    findings = (*manifest.findings, *group_findings(manifest.rows["group"].unique()), *questions)
    settle(findings)
    return replace(manifest, findings=findings)


def read_again(trained: TrainedModel, site: Site, rows: np.ndarray) -> np.ndarray:
    """The pixels of a few of the site's images."""
    images = list(loaded_images(trained, map(ImageFile, site.rows["path"].iloc[rows], site.rows["file"].iloc[rows])))
    gone = [f"{image.path} {image.error}" for image in images if image.error]
    require(not gone, f"The site's files changed while they were being read:{bullets(gone)}")
    return np.array([image.pixels for image in images])


def embed_site(
    trained: TrainedModel, manifest: Manifest, config: DataConfig, seen: Seen, checking: Callable[[Files], Files] = iter
) -> tuple[Site, pd.DataFrame]:
    """The images that are new to the model; and the `path`, `reason` and `kind` of each that is left out."""
    files = checking(map(ImageFile, manifest.rows["path"], manifest.rows["file"]))
    site, unreadable = _embed_readable(trained, manifest, config, files)
    known = seen.reasons(site.keys, site.groups)
    require_answers(known.questions)
    labels = site.rows["label"].where(site.images.known)
    two_labels = (labels.groupby(site.keys.files).transform("nunique") > 1).to_numpy()
    leaked = leaked_rows(np.where(site.rows["split"] == "test", Side.TARGET, Side.TRAINING), site.groups)
    excluded = [known.reasons != "", two_labels, leaked]
    in_both_splits = "is a test image of a patient or picture that is also outside the test split"
    reasons: list[Any] = [known.reasons, "occurs twice, with different labels", in_both_splits]
    kinds = np.select(excluded, [NOT_NEW, TWO_LABELS, LEAKED_TEST], "")
    unusable = site.rows[["path"]].assign(reason=np.select(excluded, reasons, ""), kind=kinds)[kinds != ""]
    left_out = pd.concat([unreadable, unusable], ignore_index=True)
    require(
        len(unusable) < len(site.rows),
        "No image is both readable and new to the model. If the groups only share their ids with other patients, add "
        f"--config.data.group_scope=domain.{_listed(left_out)}",
    )
    if len(left_out):
        log.warning("%s image(s) are left out:%s", f"{len(left_out):,}", _listed(left_out))
    return site.take(np.flatnonzero(kinds == "")) if len(unusable) else site, left_out


def _listed(left_out: pd.DataFrame) -> str:
    return bullets(f"{path} {reason}" for path, reason in zip(left_out["path"], left_out["reason"], strict=True))


def _embed_readable(
    trained: TrainedModel, manifest: Manifest, config: DataConfig, files: Files
) -> tuple[Site, pd.DataFrame]:
    most, task = len(manifest.rows), trained.predictor.spec.task
    logits, features = (
        np.empty((most, task.classes), np.float32),
        np.empty((most, trained.predictor.feature_width), np.float16),
    )
    digests, pictures = np.empty(most, "S16"), np.zeros((most, HASH_BYTES), np.uint8)
    distances, weights = np.empty(most, np.float32), np.zeros(task.domains)
    calibration, errors, measures = trained.calibration, dict[int, str](), []

    def readable(images: Iterator[Loaded]) -> Iterator[Loaded]:
        for row, image in enumerate(images):
            if image.error:
                errors[row] = image.error
            else:
                yield image

    # Synthetic images are all distinct, however alike they look.
    side = HASHED_SIDE if config.near_copies and not config.path.startswith("synthetic:") else 0
    loaded, count = with_progress(loaded_images(trained, files, side), "Embedding the site", most), 0
    for batch, outputs in trained.in_batches(readable(loaded), lambda image: image.pixels):
        found = trained.table(outputs)
        place = slice(count, count + len(batch))
        logits[place] = outputs.logits / calibration.temperature
        features[place] = np.clip(outputs.features, -6e4, 6e4)
        digests[place] = [image.digest for image in batch]
        if side:
            pictures[place] = [picture_hash(image.preview) for image in batch if image.preview]
        distances[place] = np.nan if found.distances is None else found.distances
        if found.domain_weights is not None:
            weights += found.domain_weights.sum(0)
        measures.append(trained.quality([image.pixels for image in batch]))
        count += len(batch)

    unreadable = manifest.rows.iloc[list(errors)][["path"]].assign(reason=list(errors.values()), kind=UNREADABLE)
    require(count, f"No image can be read:{_listed(unreadable)}")
    rows = manifest.rows.drop(unreadable.index).reset_index(drop=True)
    keys = ImageKeys.of(rows, digests[:count], pictures[:count], manifest.sources, config.group_scope)
    patients = patient_ids(replace(manifest, rows=rows), config.group_scope)
    groups = shuffled_groups(linked_rows(numbered(patients, ""), copy_sets(keys)), keys.files)
    quality = None if calibration.quality_floors is None else np.vstack([each for each in measures if each is not None])
    images = PredictionTable.of_logits(
        logits[:count], found.space, calibration, rows, groups=groups, faults=trained.faults(quality)
    )
    images = replace(
        images, features=features[:count], distances=None if found.distances is None else distances[:count]
    )
    return Site(images, keys, weights / count if weights.any() else None, quality), unreadable
