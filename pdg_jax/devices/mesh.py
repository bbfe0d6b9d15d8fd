"""The device mesh and where arrays live on it.

Losses are written over the global batch, so `NamedSharding` is all there is to data parallelism and FSDP.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from pdg_jax.errors import require

AXES = ("data", "fsdp")
# Below this many entries, gathering a tensor costs more than its copies do.
SMALLEST_SHARDED = 4096


@dataclass(frozen=True)
class Layout:
    """Batches are split over all devices; with FSDP, each large tensor of the state is split over `fsdp` of them."""

    mesh: Mesh

    @classmethod
    def create(cls, fsdp: int = 1, devices: Sequence[Any] | None = None) -> "Layout":
        devices = devices or jax.devices()
        require(len(devices) % fsdp == 0, f"runtime.fsdp={fsdp} does not divide the {len(devices)} device(s).")
        # Ordered by process, so that each process holds one run of a batch's rows.
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(-1, fsdp)
        # Under JAX's default, explicit axes, prompts cannot be indexed by domain.
        return cls(Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES)))

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(AXES))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def of_state(self, tree: Any) -> Any:
        """The sharding of each leaf: along its longest axis that `fsdp` divides."""
        ways = self.mesh.shape["fsdp"]

        def place(leaf: Any) -> NamedSharding:
            divisible = [axis for axis, length in enumerate(leaf.shape) if length % ways == 0]
            if ways == 1 or not divisible or math.prod(leaf.shape) < SMALLEST_SHARDED:
                return self.replicated
            longest = max(divisible, key=lambda axis: leaf.shape[axis])
            return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, "fsdp"))

        return jax.tree.map(place, tree)

    def abstract(self, tree: Any) -> Any:
        """The shapes of a state, each with its sharding."""
        return jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            tree,
            self.of_state(tree),
        )

    def put_state(self, tree: Any) -> Any:
        """Places host arrays that every process holds whole."""
        return jax.tree.map(
            lambda leaf, sharding: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__),
            tree,
            self.of_state(tree),
        )

    def put_rows(self, tree: Any) -> Any:
        """Makes a global batch from this process's rows of it."""
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(self.rows, leaf), tree)

    def fetch(self, tree: Any) -> Any:
        """Whole copies on the host. Every process must call this."""

        def whole(leaf: jax.Array) -> np.ndarray:
            return np.array(leaf if leaf.is_fully_addressable else jax.device_put(leaf, self.replicated))

        return jax.tree.map(whole, tree)

    def round_up(self, rows: int) -> int:
        return math.ceil(rows / self.size) * self.size


def own_rows(batch_size: int) -> range:
    """The rows of a global batch that this process reads."""
    share = batch_size // jax.process_count()
    return range(jax.process_index() * share, (jax.process_index() + 1) * share)
