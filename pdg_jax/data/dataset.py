"""A config's data: read, prepared and split."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Finding, Outcome, require_answers
from pdg_jax.data.identity import ImageKeys, linked_rows, numbered, patient_ids
from pdg_jax.data.leaks import Side
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.near_copies import HASH_BYTES, Copies, find_near_copies
from pdg_jax.data.offsets import Offsets
from pdg_jax.data.prepare import SKIP_HINT, Prepared, Preparing, prepare, prepare_in_one_range
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.data.splits import Split, content_order, joined, named_domains, split_rows
from pdg_jax.errors import UserError, bullets
from pdg_jax.files.storage import read_tensors, write_tensors
from pdg_jax.label_text import NO_LABELS
from pdg_jax.labels import strata_of

# Ends the fingerprint of data that have DICOM, TIFF, AVIF, .npy or 16-bit colour, and names the rules for those.
DECODER_MARK = "-decoder2"
# Rename it when the search for copies changes its results.
CACHED_COPIES = "copies-2.safetensors"


@dataclass(frozen=True)
class Collection:
    """Labelled images, ready to be read by row number."""

    manifest: Manifest
    prepared: Prepared
    config: DataConfig = field(default_factory=DataConfig, kw_only=True)

    @classmethod
    def load(cls, config: DataConfig, image_size: int) -> Self:
        return cls.of(read_manifest(config), config, image_size)

    @classmethod
    def of(cls, manifest: Manifest, config: DataConfig, image_size: int, preparing: Preparing = prepare) -> Self:
        """Refuses images that cannot be read, unless they are to be skipped."""
        loaded = cls.unchecked(manifest, config, image_size, preparing)
        if loaded.unreadable:
            require_answers([*manifest.findings, *loaded.unreadable_findings()])
        return loaded

    @classmethod
    def unchecked(cls, manifest: Manifest, config: DataConfig, image_size: int, preparing: Preparing = prepare) -> Self:
        rows, targets = manifest.rows, named_domains(config.target, manifest, "data.target")
        held_out = rows["domain"].isin(targets) | (rows["split"] == "test")
        prepared = prepare_in_one_range(rows["file"].tolist(), held_out.to_numpy(), config, image_size, preparing)
        return cls(manifest, prepared, config=config)

    def unreadable_findings(self) -> list[Finding]:
        errors = [list(each) for each in self.unreadable.items()]
        if not errors:
            return []
        message = f"{len(errors):,} image(s) cannot be read."
        if not self.config.skip_unreadable or not self.readable.any():
            advice = f"{SKIP_HINT}." if self.readable.any() else "None of the images can be read."
            return [Finding("unreadable", len(errors), message, advice, errors, Outcome.QUESTION)]
        advice = f"They are skipped:{bullets(map(' '.join, errors))}"
        return [Finding("unreadable", len(errors), message, advice, errors, note=f"{message} They are skipped.")]

    @property
    def unreadable(self) -> dict[str, str]:
        return {self.manifest.rows["path"][row]: error for row, error in self.prepared.errors.items()}

    @property
    def readable(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.manifest.rows)), list(self.prepared.errors))

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self.manifest.labels.values.astype(np.int32)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the files' contents and labels, and not of where they are."""
        return self.digest(self.prepared.errors) + (DECODER_MARK if self.prepared.deep_rows else "")

    def digest(self, unreadable: Iterable[int]) -> str:
        """The fingerprint, without its mark, if these rows were the unreadable ones."""
        rows = self.manifest.rows[["label", "domain", "group", "split"]].iloc[self.order]
        # Installing a decoder can change which files are skipped, and so the splits.
        skipped = ",".join(map(str, np.flatnonzero(np.isin(self.order, list(unreadable)))))
        text = rows.to_csv(index=False, lineterminator="\n") + skipped
        return hashlib.sha256(self.prepared.digests[self.order].tobytes() + text.encode()).hexdigest()[:20]

    @functools.cached_property
    def order(self) -> np.ndarray:
        return content_order(self.manifest, self.config, self.prepared.digests)

    @functools.cached_property
    def copies(self) -> Copies:
        """Identical files, and near copies. The search's result is cached beside the images."""
        prepared, files = self.prepared, numbered(self.prepared.digests, b"")
        hashes = np.zeros((len(files), HASH_BYTES), np.uint8)
        # Each synthetic image is a new one, however like another it comes out.
        if not self.config.near_copies or self.config.path.startswith("synthetic:"):
            return Copies(linked_rows(files), linked_rows(files), hashes)
        cached, readable = prepared.records.folder / CACHED_COPIES, np.flatnonzero(self.readable)
        with contextlib.suppress(OSError, UserError):
            return Copies(**read_tensors(cached))
        # One row for each distinct file, in the order of their digests, so that the order of the rows changes nothing.
        _, first, twin = np.unique(prepared.digests[readable], return_index=True, return_inverse=True)
        sets, upright_sets = np.full((2, len(files)), -1)
        found = find_near_copies(prepared.records.image, readable[first])
        sets[readable], upright_sets[readable], hashes[readable] = (each[twin] for each in found)
        copies = Copies(linked_rows(files, sets), linked_rows(files, upright_sets), hashes)
        with contextlib.suppress(UserError):
            write_tensors(cached, copies._asdict())
        return copies

    @functools.cached_property
    def ties(self) -> np.ndarray:
        """A number for each row, which the rows of one patient or picture share."""
        return linked_rows(numbered(patient_ids(self.manifest, self.config.group_scope), ""), self.copies.sets)

    @functools.cached_property
    def keys(self) -> ImageKeys:
        manifest, digests = self.manifest, self.prepared.digests
        return ImageKeys.of(manifest.rows, digests, self.copies.hashes, manifest.sources, self.config.group_scope)

    def split(self, config: DataConfig, seed: int, earlier: np.ndarray | Side = Side.UNUSED) -> "Dataset":
        """`earlier` is the side on which the model that the run continues saw each row."""
        # If no image can be read, that is the cause to give, and not that none is left to train on.
        digests, usable = self.prepared.digests, self.readable | (not self.readable.any())
        return self.with_split(split_rows(self.manifest, config, seed, digests, usable, self.ties, earlier))

    def with_split(self, split: Split) -> "Dataset":
        return Dataset(self.manifest, self.prepared, split, config=self.config)


@dataclass(frozen=True)
class Dataset(Collection):
    """Training images are also counted by their position in `train_rows`, as the table of clusters is."""

    parts: Split
    offsets: Offsets | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.parts.train)

    @functools.cached_property
    def train_rows(self) -> np.ndarray:
        return np.concatenate(list(self.parts.train.values()))

    @functools.cached_property
    def validation_rows(self) -> np.ndarray:
        return joined(self.parts.validation)

    @functools.cached_property
    def train_labels(self) -> np.ndarray:
        return self.labels[self.train_rows]

    @functools.cached_property
    def strata(self) -> np.ndarray:
        """As `strata_of` gives them. Which label is the rarest is decided by the training images alone."""
        return strata_of(self.labels, self.train_rows)

    @property
    def strata_names(self) -> tuple[str, ...]:
        return (*self.manifest.classes, *[NO_LABELS] * self.manifest.space.multilabel)

    @functools.cached_property
    def train_strata(self) -> np.ndarray:
        return self.strata[self.train_rows]

    @functools.cached_property
    def train_domains(self) -> np.ndarray:
        sizes = [len(rows) for rows in self.parts.train.values()]
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
