"""A backbone's weights in our names: loading them from anywhere, resizing them, and storing them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.config import ModelConfig
from pdg_jax.errors import require
from pdg_jax.files.storage import digest_of, read_tensors, read_versioned, require_keys, write_json, write_tensors
from pdg_jax.models.architecture import Architecture
from pdg_jax.pretrained.describe import describe
from pdg_jax.pretrained.sources import read_source
from pdg_jax.pretrained.translate import Foreign, Tensors

KIND, VERSION = "folder of converted weights", 1
DESCRIPTION, TENSORS = "backbone.json", "backbone.safetensors"


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    params: Tensors

    @classmethod
    def load(cls, source: str, **given: Any) -> "Weights":
        """From a folder that `save` wrote, or any source that `convert` takes. `given` are architecture fields."""
        folder = Path(source).expanduser()
        if (folder / DESCRIPTION).exists():
            stored = read_versioned(folder / DESCRIPTION, KIND, VERSION)
            require_keys(stored, {"architecture": dict, "fingerprint": str}, folder / DESCRIPTION, "Convert it again.")
            stated = {name: value for name, value in given.items() if value is not None}
            weights = cls(Architecture.from_json(stored["architecture"] | stated), read_tensors(folder / TENSORS))
            require(weights.fingerprint == stored["fingerprint"], f"{folder / TENSORS} has changed. Convert it again.")
            return weights
        found = read_source(source)
        foreign = Foreign.recognise(found.tensors)
        architecture = describe(foreign, found.documents, given)
        return cls(architecture, foreign.parameters(architecture))

    def save(self, folder: Path) -> None:
        write_tensors(folder / TENSORS, self.params)
        content = {"architecture": dataclasses.asdict(self.architecture), "fingerprint": self.fingerprint}
        write_json(folder / DESCRIPTION, {"format": KIND, "format_version": VERSION, **content})

    @property
    def fingerprint(self) -> str:
        return digest_of(self.params)

    def resized(self, image_size: int) -> "Weights":
        """For another image size, with the bicubic resize of position embeddings that their own library uses."""
        old, new = self.architecture, dataclasses.replace(self.architecture, image_size=image_size)
        if new == old:
            return self
        leading, grid = np.split(self.params["positions"], [old.placed_tokens])
        matrix = _bicubic(old.grid, new.grid, old.antialias_positions)
        grid = np.einsum("ai,bj,ijc->abc", matrix, matrix, grid.reshape(old.grid, old.grid, -1), optimize=True)
        positions = np.concatenate([leading, grid.reshape(new.grid**2, -1)], dtype=np.float32)
        return Weights(new, self.params | {"positions": positions})


def load_backbone(config: ModelConfig) -> tuple[Weights, str]:
    """The weights, which from scratch have no parameters yet, and their fingerprint."""
    if not config.pretrained:
        return Weights(Architecture.named(config.size, config.image_size, config.patch_size), {}), ""
    weights = Weights.load(config.pretrained)
    return weights.resized(config.image_size), weights.fingerprint


def _bicubic(old: int, new: int, antialias: bool) -> np.ndarray:
    """PyTorch's resize as a (new, old) matrix. Its two modes differ in the cubic and the borders; JAX's is neither."""
    a, stretch = (-0.5, max(old / new, 1)) if antialias else (-0.75, 1)
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    x = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / stretch
    weights = np.select([x < 1, x < 2], [((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)])
    return weights / weights.sum(1, keepdims=True) @ np.eye(old)[taps.clip(0, old - 1)]
