"""Time-based checkpoints, at a step that all processes agree on."""

import time

import jax
import numpy as np

from pdg_jax.devices.mesh import Layout


class CheckpointClock:
    """Says when `minutes` have passed since the last checkpoint. With 0, that never happens."""

    def __init__(self, minutes: float, layout: Layout) -> None:
        self.minutes, self.several = minutes, jax.process_count() > 1
        if self.several:
            self._any = jax.jit(lambda votes: votes.max(), out_shardings=layout.replicated)
            devices = len(layout.mesh.local_devices)
            self._votes = [layout.put_rows(np.full(devices, each, np.int32)) for each in (0, 1)]
        self.restart()

    def restart(self) -> None:
        self._began = time.monotonic()

    def vote(self, anyway: bool) -> jax.Array | bool:
        """Whether any process's time is up, or it wants to save `anyway`. The result is computed asynchronously."""
        wanted = anyway or 0 < 60 * self.minutes <= time.monotonic() - self._began
        return self._any(self._votes[wanted]) if self.several else wanted
