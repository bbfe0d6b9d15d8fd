"""The work that both sides of the step benchmark do."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdg_jax.models.architecture import Architecture

CLASSES, DOMAINS, PROMPT_LENGTH = 7, 3, 4
# Both sides mix each image with that of the next domain by this share, so that their losses can be compared.
SHARE = 0.8


@dataclass(frozen=True)
class Work:
    method: str
    training: bool
    architecture: Architecture
    batch: int
    precision: str
    # Steps in one timed round.
    steps: int
    # Where our side leaves the initial weights for the peer.
    folder: Path

    def rows(self) -> dict[str, np.ndarray]:
        rng, size = np.random.default_rng(0), self.architecture.image_size
        return {
            "images": rng.integers(256, size=(self.batch, size, size, 3), dtype=np.uint8),
            "labels": rng.integers(CLASSES, size=self.batch, dtype=np.int32),
            "domains": (np.arange(self.batch) * DOMAINS // self.batch).astype(np.int32),
        }

    def partners(self) -> np.ndarray:
        return np.roll(np.arange(self.batch), self.batch // DOMAINS)

    def flops(self) -> float:
        """In the matrix products that one image needs. The last block needs next to none."""
        model = self.architecture

        def one_pass(tokens: int) -> float:
            return ((model.depth - 1) * tokens + 1) * 4 * model.width * (2 * model.width + model.mlp_width + tokens)

        plain, prompted = one_pass(model.tokens), one_pass(model.tokens + PROMPT_LENGTH)
        if self.method in ("erm", "fastprompt"):
            return plain * (3 if self.training else 1)
        return plain + prompted * (6 if self.training else 1)
