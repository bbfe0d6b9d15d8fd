"""Batches of bytes for the device, through Grain.

A row depends on (seed, step, row) alone. So the number of workers or hosts changes nothing, and a run can resume at
any step.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.augment import augment, preset_of
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.records import Records
from pdg_jax.data.workers import prefetched

# How many uniform numbers each row carries for `colour.augment_colour`.
DRAWS = 18
# A process takes seconds to start, in which threads would have decoded about this many images.
MIN_FOR_WORKERS = 30_000


@dataclass(frozen=True)
class Sampler:
    """Draws with replacement. The batch is cut equally among the pools, in order.

    A pool is a list of strata, and a stratum holds positions in the training split. Each is picked uniformly.
    """

    pools: list[list[np.ndarray]]
    batch_size: int

    @classmethod
    def create(cls, dataset: Dataset, batch_size: int, pooled: bool, by_class: bool) -> "Sampler":
        def divided(positions: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
            order = np.argsort(keys[positions], kind="stable")
            return np.split(positions[order], np.flatnonzero(np.diff(keys[positions][order])) + 1)

        everything = np.arange(len(dataset.train_rows))
        pools = [everything] if pooled else divided(everything, dataset.train_domains)
        return cls([divided(pool, dataset.train_labels) if by_class else [pool] for pool in pools], batch_size)

    def draw(self, row: int, rng: np.random.Generator) -> int:
        pool = self.pools[row * len(self.pools) // self.batch_size]
        stratum = pool[rng.integers(len(pool))]
        return stratum[rng.integers(len(stratum))]


class TrainingBatches:
    """Item `step` is this process's rows of that step's batch."""

    def __init__(self, dataset: Dataset, config: DataConfig, sampler: Sampler, rows: range, size: int, seed: int):
        # Only arrays are kept, because this object is sent to each loader process.
        self.records, self.record_of = dataset.prepared.records, dataset.train_rows
        self.labels, self.domains = dataset.train_labels, dataset.train_domains
        self.preset, self.sampler, self.rows, self.size, self.seed = preset_of(config), sampler, rows, size, seed

    def __call__(self, step: int) -> dict[str, np.ndarray]:
        images = np.empty((len(self.rows), self.size, self.size, 3), np.uint8)
        examples = np.empty(len(self.rows), np.int32)
        draws = np.empty((len(self.rows), DRAWS), np.float32)
        for index, row in enumerate(self.rows):
            rng = np.random.default_rng([self.seed, step, row])
            examples[index] = self.sampler.draw(row, rng)
            draws[index] = rng.random(DRAWS, np.float32)
            images[index] = augment(self.records.image(self.record_of[examples[index]]), self.size, self.preset, rng)
        labels, domains = self.labels[examples], self.domains[examples]
        return {"images": images, "examples": examples, "draws": draws, "labels": labels, "domains": domains}


def training_stream(
    batches: TrainingBatches, start: int, stop: int, workers: int
) -> AbstractContextManager[Iterator[Any]]:
    """Steps `start` to `stop`, prefetched by threads, or by `workers` processes."""
    return prefetched(batches, range(start, stop), len(batches.rows) * 3 * batches.size**2, workers)


@dataclass(frozen=True)
class PlainImages:
    """Some rows of the records, only resized, for a pass without gradients."""

    records: Records
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int, batch_size: int, own: range, workers: int = 0) -> Iterator[np.ndarray]:
        """Batches that are padded with black. Of each, this process gets the rows `own`."""
        make, starts = functools.partial(self._batch, size, own), range(0, len(self), batch_size)
        workers = workers if len(self) >= MIN_FOR_WORKERS else 0
        with prefetched(make, starts, len(own) * 3 * size**2, workers) as stream:
            yield from stream

    def _batch(self, size: int, own: range, start: int) -> np.ndarray:
        images = np.zeros((len(own), size, size, 3), np.uint8)
        for index, row in enumerate(self.rows[start + own.start : start + own.stop]):
            images[index] = resize(self.records.image(row), size)
        return images
